// Talking to the server. Changes of all tabs go one at a time, in the order in which they were made.
// A stroke waits in the outbox, in the browser's storage, until the server has it. Any other change needs the server at once.

import { changed, pause, set, state, toast } from "./state.js";

const POLL_MILLISECONDS = 1000;
const UNAUTHORIZED = 401;
const NEVER_TAKEN = [400, 413];

export class Refusal extends Error {}

/** This tab's name in the history. It is in the storage only between two loads, so a duplicated tab gets its own. */
const tab = sessionStorage.getItem("tab") ?? crypto.randomUUID();
addEventListener("pagehide", () => sessionStorage.setItem("tab", tab));
addEventListener("pageshow", () => sessionStorage.removeItem("tab"));
sessionStorage.removeItem("tab");

async function answered(request) {
  const response = await request;
  state.needsToken = response.status === UNAUTHORIZED;
  if (response.ok) return response;
  if (state.needsToken) throw new Error("The server has a new token."); // As if it were down, so that all waits.
  const { detail } = await response.json();
  throw Object.assign(new Refusal(detail), { status: response.status });
}

export const get = (path, query = {}) => answered(fetch(`${path}?${encodeURIComponent(JSON.stringify(query))}`));
export const getJson = async (path, query) => (await get(path, query)).json();
export const post = async (path, body) => (await answered(fetch(path, { method: "POST", body: JSON.stringify(body) }))).json();

export async function getRaster(path, query) {
  const response = await get(path, query);
  const [height, width] = response.headers.get("Raster-Size").split(" ").map(Number);
  return { height, width, bytes: await response.arrayBuffer() };
}

function accept(server) {
  if (state.server.painting && server.painting !== state.server.painting) {
    location.reload();
    throw new Error("The server has another painting.");
  }
  if (!state.isOnline) toast("The server is back.", { isBrief: true });
  set({ server: server.version >= state.server.version ? server : state.server, isOnline: true });
}

export const refresh = async () => accept(await getJson("/state", { image: state.image?.key ?? "", tab }));

export const offlineAdvice = () =>
  state.needsToken ? "The server was started again. Open the new address that it printed." : "The server does not answer. Start maskwright paint again.";

export function report(error) {
  if (!(error instanceof Refusal)) set({ isOnline: false });
  toast(error instanceof Refusal ? error.message : `That was not done. ${offlineAdvice()}`);
}

const prefix = () => `stroke ${state.server.painting} `;
export const unsaved = () => state.wet.filter(({ isSent }) => !isSent);

function readOutbox() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(prefix()));
  const waiting = keys.map((key) => JSON.parse(localStorage.getItem(key))).filter(Boolean).map(upgraded);
  const sent = state.wet.filter(({ id }) => !waiting.some((one) => one.id === id));
  state.wet = [...sent.map((one) => ({ ...one, isSent: true })), ...waiting.sort((one, other) => one.time - other.time)];
  return waiting;
}

/** Version 0.2 left its strokes in another form. */
function upgraded({ mark: { id = "", ...mark } = {}, display, ...stroke }) {
  return id ? { ...stroke, tab, id, action: { kind: "stroke", mark, display } } : stroke;
}

async function send({ tab: sender, id, image, content, action }) {
  const answer = await post("/act", { painting: state.server.painting, tab: sender, id, image, content, action });
  if (sender === tab) accept(answer);
  else await refresh();
  return answer.made;
}

/** Gives what the last of them made. The one with the id `own` is sent even if another tab was quicker, to learn that. */
async function sendAll(strokes, own) {
  let made;
  for (const stroke of strokes) {
    if (stroke.id !== own && !localStorage.getItem(prefix() + stroke.id)) continue;
    try {
      made = await send(stroke);
    } catch (error) {
      if (!NEVER_TAKEN.includes(error.status)) throw error;
      await refresh(); // If the server has another painting now, the stroke waits for its own.
      state.wet = state.wet.filter(({ id }) => id !== stroke.id);
      made = report(error);
    }
    localStorage.removeItem(prefix() + stroke.id);
  }
  return made;
}

let turnsWaiting = 0;
export const isChanging = () => turnsWaiting > 0;

/** Runs `work` after the strokes and changes that any tab has made so far, and before later ones. */
async function takeTurn(work, own = "") {
  const due = readOutbox();
  turnsWaiting++;
  changed();
  try {
    return await navigator.locks.request(prefix(), async () => work(await sendAll(due, own)));
  } finally {
    turnsWaiting--;
    readOutbox();
    changed();
  }
}

function lostTouch(error) {
  if (error instanceof Refusal) report(error);
  else set({ isOnline: false });
}

const sendWaiting = (own = "") => takeTurn((made) => made, own).catch(lostTouch);
const envelope = (action, image) => ({ tab, id: crypto.randomUUID(), image: image?.key ?? "", content: image?.content, action });

/** Puts a stroke into the outbox. Gives what it made, if the server takes it now. `rings` show an outline until then. */
export function save(action, image, rings = undefined) {
  const stroke = { ...envelope(action, image), rings, time: Math.max(Date.now(), (readOutbox().at(-1)?.time ?? 0) + 1) };
  try {
    localStorage.setItem(prefix() + stroke.id, JSON.stringify(stroke));
  } catch {
    return toast("That stroke is not kept, since the browser's storage is full. Start maskwright paint again, so that those before it are saved.");
  }
  image.lastPoint = action.mark?.points.at(-1) ?? rings?.[0]?.[0];
  state.spot = state.prompt = null;
  return sendWaiting(stroke.id);
}

/**
 * Runs `work` in turn, and gives it the function that sends an action. If it fails, the page says so, and this gives nothing.
 * `work` must not wait for another turn, which would never come.
 */
export async function inTurn(work) {
  const { image } = state;
  if (!state.isOnline) return report(null);
  const sendAction = (action) => {
    state.prompt = null;
    return send(envelope(action, image));
  };
  return takeTurn(() => work(sendAction)).catch(report);
}

/** Gives what the action made, or nothing if it was not done. */
export const act = (action) => inTurn((sendAction) => sendAction(action));

/** A change that is not part of the history. */
export const change = (path, body = {}) => inTurn(() => post(path, body).then(refresh));

async function catchUp() {
  try {
    await refresh();
    if (readOutbox().length && !isChanging()) await sendWaiting();
  } catch (error) {
    lostTouch(error);
  }
}

export async function keepInTouch() {
  addEventListener("focus", catchUp);
  addEventListener("storage", () => [readOutbox(), catchUp()]);
  for (;;) {
    await catchUp();
    await pause(POLL_MILLISECONDS);
  }
}
