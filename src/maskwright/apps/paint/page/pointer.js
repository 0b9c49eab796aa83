// The state machine for the mouse, the pen and fingers on the canvas. Only their own events start a gesture.
//
//   idle     -- press --> pressed, or dragging with a brush, or panning
//   pressed  -- lift: a tap --> idle          -- move --> dragging
//   dragging -- lift --> idle                 -- a second finger, at once --> panning
//   panning  -- the last lift --> idle
//
// Whatever else would change the image, the view or the focus waits with `whenIdle`.

import { redraw } from "./render.js";
import { apart, changed, state } from "./state.js";
import { canvas, inImage, panBy, zoomBy } from "./view.js";

const [MAIN_BUTTON, RIGHT_BUTTON, PEN_ERASER_BUTTON] = [0, 2, 5];
/** In screen pixels: how far a tap may slide. */
const SLOP = { mouse: 4, pen: 6, touch: 10 };
const DOUBLE_TAP_MILLISECONDS = 500;
const PINCH_MILLISECONDS = 300;
const PEN_NEARBY_MILLISECONDS = 1000;
const WHEEL_NOTCH = 50;

/**
 * @typedef {{point: [number, number], slop: number, isRepeat: boolean, adds: boolean, removes: boolean}} Press
 * @typedef {{move(point: [number, number]): void, end(): void, cancel?(): void}} Gesture
 * @typedef {object} Tool
 * @property {(press: Press) => void} [tap] Without it, the drag starts with the press.
 * @property {(press: Press) => void} [rightTap]
 * @property {(press: Press) => Gesture | void} [drag] If there is none, a drag is a tap where it began.
 * @property {(press: Press | null) => void} [hover]
 */

/** @type {Record<string, Tool>} */
let tools;
/** @type {{name: "idle" | "pressed" | "dragging" | "panning", tool?: Tool, press?: Press, first?: PointerEvent, gesture?: Gesture}} */
let now = { name: "idle" };
/** The latest event of each pointer that takes part. */
const down = new Map();
let waiting = [];
let lastTap = null;
let penSeen = -Infinity;
export const held = { space: false };

const isIdle = () => now.name === "idle";
export const whenIdle = (work) => (isIdle() ? work() : new Promise((resolve) => waiting.push(resolve)).then(work));
const onScreen = ({ clientX, clientY }) => [clientX, clientY];
const slopOf = (event) => SLOP[event.pointerType] ?? SLOP.mouse;
const choice = () => [state.tool, state.chosenClass, state.mode, state.image.key].join();

function become(next) {
  now = next;
  state.lastActive = performance.now();
  if (isIdle()) {
    down.clear();
    state.drawing = null;
    for (const resolve of waiting) resolve();
    waiting = [];
  }
  changed();
}

/** Drops the gesture in progress. Gives whether there was one. */
export function cancel() {
  const { name, gesture } = now;
  gesture?.cancel?.();
  become({ name: "idle" });
  return name !== "idle";
}

/** @returns {Press} */
function pressOf(event) {
  const isRepeat =
    lastTap?.choice === choice() && event.timeStamp - lastTap.event.timeStamp < DOUBLE_TAP_MILLISECONDS && apart(onScreen(event), onScreen(lastTap.event)) < slopOf(event);
  return { point: inImage(event), slop: slopOf(event), isRepeat, adds: event.shiftKey, removes: event.altKey };
}

function press(event) {
  if (!state.image) return;
  const isFinger = event.pointerType === "touch";
  const wasFinger = now.first?.pointerType === "touch";
  const isPinch = isFinger && wasFinger && (now.name !== "dragging" || event.timeStamp - now.first.timeStamp < PINCH_MILLISECONDS);
  if (!isIdle() && !isPinch && !(wasFinger && !isFinger)) return; // A resting hand.
  const fingers = isPinch ? [...down] : [];
  if (!isIdle()) cancel();
  for (const [id, latest] of [...fingers, [event.pointerId, event]]) down.set(id, latest);
  canvas.setPointerCapture(event.pointerId);

  const tool = tools[event.button === PEN_ERASER_BUTTON ? "eraser" : state.tool];
  const next = { tool, press: pressOf(event), first: event };
  const isBesidePen = isFinger && event.timeStamp - penSeen < PEN_NEARBY_MILLISECONDS;
  const pans = isPinch || isBesidePen || held.space || state.tool === "pan" || ![MAIN_BUTTON, PEN_ERASER_BUTTON].includes(event.button);
  if (pans) become({ ...next, name: "panning" });
  else if (tool.tap) become({ ...next, name: "pressed" });
  else become({ ...next, name: "dragging", gesture: tool.drag(next.press) || undefined });
}

function pan(event) {
  const before = down.get(event.pointerId);
  const other = [...down.values()].find((one) => one !== before);
  panBy((before.clientX - event.clientX) / down.size, (before.clientY - event.clientY) / down.size);
  const spread = (one) => Math.max(apart(onScreen(one), onScreen(other)), 1);
  if (other) zoomBy(spread(event) / spread(before), inImage(other));
}

const hasSlid = (event) => apart(onScreen(event), onScreen(now.first)) > now.press.slop;

function move(event) {
  if (!state.image) return;
  if (event.pointerType === "pen") penSeen = event.timeStamp;
  if (down.has(event.pointerId) && !event.buttons) lose(event);
  if (down.has(event.pointerId)) {
    const gesture = now.name === "pressed" && hasSlid(event) && now.tool.drag?.(now.press);
    if (gesture) become({ ...now, name: "dragging", gesture });
    if (now.name === "panning") pan(event);
    for (const step of [...(event.getCoalescedEvents?.() ?? []), event]) now.gesture?.move(inImage(step));
    down.set(event.pointerId, event);
  } else if (!isIdle()) return;
  state.pointer = event.pointerType === "touch" ? null : inImage(event);
  tools[state.tool].hover?.(isIdle() && state.pointer ? pressOf(event) : null);
  redraw();
}

function lift(event) {
  if (event.pointerType === "pen") penSeen = event.timeStamp;
  if (!down.delete(event.pointerId) || down.size) return;
  const { name, tool, press, first, gesture } = now;
  const isRightTap = name === "panning" && first.button === RIGHT_BUTTON && !hasSlid(event);
  lastTap = hasSlid(event) ? null : { event, choice: choice() };
  gesture?.end();
  if (name === "pressed") tool.tap(press);
  if (isRightTap) tool.rightTap?.(press);
  become({ name: "idle" });
}

/** The lift will never be seen. What a brush has drawn so far is kept, unless the system took it for a palm. */
function lose(event) {
  if (event.pointerId !== undefined && !down.has(event.pointerId)) return;
  const isPalm = event.type === "pointercancel" && event.pointerType === "touch";
  if (!isPalm && !now.tool?.tap) now.gesture?.end();
  cancel();
}

/** A mouse's wheel and a pinch zoom. Two fingers on a trackpad, which move in small steps, pan. */
function wheel(event) {
  event.preventDefault();
  if (!state.image || now.name === "dragging") return;
  const isWheel = event.deltaMode !== 0 || (event.deltaX === 0 && Math.abs(event.deltaY) >= WHEEL_NOTCH && event.wheelDeltaY % 120 === 0);
  if (isWheel) zoomBy(event.deltaY < 0 ? 1.25 : 0.8, inImage(event));
  else if (event.ctrlKey || event.metaKey) zoomBy(Math.exp(-event.deltaY / 100), inImage(event));
  else panBy(event.deltaX, event.deltaY);
}

function leave() {
  state.pointer = null;
  tools[state.tool].hover?.(null);
  changed();
}

/** @param {Record<string, Tool>} byName */
export function bindPointer(byName) {
  tools = byName;
  const handlers = { pointerdown: press, pointermove: move, pointerup: lift, pointercancel: lose, lostpointercapture: lose, pointerleave: leave, wheel };
  for (const [name, handler] of Object.entries(handlers)) canvas.addEventListener(name, handler, { passive: false });
  // A fast stroke with a finger would also be a fling, and the next tap on a button would only stop that.
  for (const name of ["contextmenu", "touchmove"]) canvas.addEventListener(name, (event) => event.preventDefault(), { passive: false });
  addEventListener("blur", lose);
  addEventListener("keydown", () => (lastTap = null));
}
