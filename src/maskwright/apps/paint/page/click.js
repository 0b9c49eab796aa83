// The Click tool. Clicks wait in order until the server has encoded the view, and other tools go on working meanwhile.

import { Refusal, post, report, save } from "./api.js";
import { apart, changed, pause, state, toast } from "./state.js";
import { hasClass } from "./tools.js";
import { contains, meet, view, visibleWindow, wholeImage } from "./view.js";

const SETTLE_MILLISECONDS = 350;
const HOVER_MILLISECONDS = 50;
const POLL_MILLISECONDS = 200;
/** In screen pixels. A smaller box is a click that slid. */
const MIN_BOX = 12;

export const clicks = {
  /** Those that have no outline yet. */
  waiting: [],
  /** What the server gave for the place under the pointer. */
  preview: null,
};
let [wishedView, readyView] = ["", ""];
let hovered = null;
let isPreviewing = false;

const viewNow = () => ({ image: state.image.key, window: visibleWindow(), display: state.display });
export const isMissing = () => !state.server.click || state.server.click.status === "missing";
export const isEncoding = () => state.tool === "click" && !isMissing() && readyView !== JSON.stringify(viewNow());

/** Has the server encode the view, once that has settled. */
export async function encodeView() {
  const wish = state.image && state.isOnline && isEncoding() && !clicks.waiting.length ? JSON.stringify(viewNow()) : "";
  if (wish === wishedView) return;
  wishedView = wish;
  if (!wish) return;
  await pause(SETTLE_MILLISECONDS);
  try {
    while (wishedView === wish && !(await post("/click/view", JSON.parse(wish))).ready) await pause(POLL_MILLISECONDS);
  } catch (error) {
    if (error instanceof Refusal) report(error);
  }
  if (wishedView !== wish) return;
  readyView = wish;
  changed();
  preview();
}

/** What to ask the server: for a new object, or for the last one with this click more. */
function request({ view: seen, point, box, mode }) {
  const last = mode !== "new" && state.prompt?.request.image === seen.image ? state.prompt.request : null;
  const points = point ? [[...point, Number(mode !== "remove")]] : [];
  if (!last) return mode === "remove" ? null : { ...seen, points, box };
  const window = contains(last.window, point) ? last.window : seen.window;
  return { ...last, window, points: [...last.points, ...points] };
}

function clickOf({ point, adds, removes }) {
  const mode = removes ? "remove" : adds ? "add" : state.mode;
  return { view: viewNow(), image: state.image, number: state.chosenClass, point, box: null, mode };
}

async function preview() {
  if (isPreviewing) return;
  isPreviewing = true;
  for (let asked = null; hovered && hovered !== asked && !isEncoding() && !clicks.waiting.length; ) {
    asked = hovered;
    await pause(HOVER_MILLISECONDS);
    const wanted = hovered && request(hovered);
    asked = hovered;
    const answer = wanted && (await post("/click/outline", wanted).catch(() => null));
    clicks.preview = answer?.ready && hovered ? { ...answer, request: wanted } : null;
    if (answer && !answer.ready) readyView = "";
    changed();
  }
  isPreviewing = false;
}

function forget(click) {
  clicks.waiting = clicks.waiting.filter((other) => other !== click);
  clicks.preview = null;
}

async function outline(click) {
  const wanted = request(click);
  if (!wanted) return toast("Click an object first. Then click what does not belong to it.");
  const before = wanted.points.length > 1 || (wanted.box && click.point) ? state.prompt : null;
  state.prompt = before;
  const isPreviewed = JSON.stringify(clicks.preview?.request) === JSON.stringify(wanted);
  let answer = isPreviewed ? clicks.preview : await post("/click/outline", wanted);
  while (!answer.ready && clicks.waiting.includes(click)) {
    if (isMissing()) return;
    const { image, window, display } = wanted;
    if ((await post("/click/view", { image, window, display })).ready) answer = await post("/click/outline", wanted);
    else await pause(POLL_MILLISECONDS);
  }
  if (!clicks.waiting.includes(click)) return;
  if (!answer.patch) return toast("Nothing was found there. Drag a box around it, or zoom in.");
  const [number, object] = [before?.number ?? click.number, before?.object];
  forget(click); // From here on, Undo finds it in the history.
  const made = await save({ kind: "outline", number, patch: answer.patch, object }, click.image, answer.rings);
  const id = made && (object ?? made.objects?.[0]);
  state.prompt = id ? { request: wanted, number, object: id, before } : made ? null : before;
}

let queue = Promise.resolve();

function take(click) {
  if (isMissing() || !hasClass()) return;
  if (!state.isOnline) return report(null);
  clicks.waiting.push(click);
  queue = queue.then(async () => {
    if (clicks.waiting.includes(click)) await outline(click).catch(report);
    forget(click);
    changed();
  });
}

function tap(press) {
  if (!press.isRepeat && contains(wholeImage(), press.point)) take(clickOf(press));
}

function takeBox(press, start, end) {
  if (apart(start, end) * view.zoom < MIN_BOX) return tap(press);
  const [top, left, height, width] = visibleWindow();
  const [[x0, x1], [y0, y1]] = [0, 1].map((axis) => [start[axis], end[axis]].sort((one, other) => one - other));
  if (!meet([y0, x0, y1 - y0, x1 - x0], [top, left, height, width])) return;
  const box = [Math.max(x0, left), Math.max(y0, top), Math.min(x1, left + width), Math.min(y1, top + height)];
  take({ ...clickOf(press), point: null, box, mode: "new" });
}

export const click = {
  tap,
  rightTap: (press) => tap({ ...press, removes: true }),
  drag(press) {
    const points = [press.point, press.point];
    state.drawing = { tool: "box", points };
    return { move: (to) => (points[1] = to), end: () => takeBox(press, points[0], points[1]) };
  },
  hover(press) {
    hovered = press && !isMissing() && contains(wholeImage(), press.point) ? clickOf(press) : null;
    if (hovered) preview();
    else clicks.preview = null;
  },
};
