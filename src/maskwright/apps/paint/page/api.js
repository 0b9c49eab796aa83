// Talking to the server. A stroke stays in the browser's storage until the server has saved it.

import { changed, pause, state, toast } from "./state.js";

const POLL_MILLISECONDS = 1000;
const BAD_REQUEST = 400;
const UNAUTHORIZED = 401;

sessionStorage.tab ??= crypto.randomUUID();
const { tab } = sessionStorage;

export class Refusal extends Error {}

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
  if (state.server.painting && server.painting !== state.server.painting) location.reload();
  if (server.version >= state.server.version) state.server = server;
  state.isOnline = true;
  changed();
}

export const refresh = async () => accept(await getJson("/state", { image: state.image?.key ?? "", tab }));

export const offlineAdvice = () =>
  state.needsToken ? "The server was started again. Open the new address that it printed." : "The server does not answer. Start maskwright paint again.";

export function report(error) {
  toast(error instanceof Refusal ? error.message : offlineAdvice());
}

let queue = Promise.resolve();
const inTurn = (work) => (queue = queue.then(work).catch(report));

/** After all strokes and changes before it. */
export function change(path, body = {}) {
  const image = state.image?.key ?? "";
  return inTurn(async () => {
    await sendWaiting();
    accept(await post(path, { image, tab, ...body }));
  });
}

export const act = (kind, more = {}) => change("/act", { painting: state.server.painting, id: crypto.randomUUID(), action: { kind, ...more } });

const prefix = () => `stroke ${state.server.painting} `;
export const unsaved = () => state.wet.filter((stroke) => !stroke.savedAt);

export function save(mark) {
  const stroke = { image: state.image.key, content: state.image.content, mark, display: state.display, time: Date.now() };
  state.wet.push(stroke);
  queue = queue.then(sendWaiting).catch(lostTouch);
  localStorage.setItem(prefix() + mark.id, JSON.stringify(stroke));
}

async function sendWaiting() {
  for (const stroke of unsaved()) {
    const { image, content, mark, display } = stroke;
    try {
      const server = await post("/act", { painting: state.server.painting, tab, id: mark.id, image, content, action: { kind: "stroke", mark, display } });
      stroke.savedAt = server.version;
      accept(server);
    } catch (error) {
      if (error.status !== BAD_REQUEST) throw error;
      state.wet = state.wet.filter((other) => other !== stroke);
      report(error);
    }
    localStorage.removeItem(prefix() + mark.id);
  }
}

function lostTouch(error) {
  if (error instanceof Refusal) report(error);
  else state.isOnline = false;
  changed();
}

export async function keepInTouch() {
  const kept = Object.keys(localStorage).filter((key) => key.startsWith(prefix()));
  state.wet = kept.map((key) => JSON.parse(localStorage[key])).sort((one, other) => one.time - other.time);
  for (;;) {
    await refresh()
      .then(() => (queue = queue.then(sendWaiting).catch(lostTouch)))
      .catch(lostTouch);
    await pause(POLL_MILLISECONDS);
  }
}
