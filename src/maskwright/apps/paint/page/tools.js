// The mouse, the pen, fingers and the trackpad on the canvas.

import { save } from "./api.js";
import { redraw } from "./render.js";
import { brushWidth, changed, focused, state, toast } from "./state.js";
import { canvas, inImage, meet, panBy, view, zoomBy } from "./view.js";

const NO_CLASS = 0;
const PEN_ERASER_BUTTON = 5;
const MOST_POINTS = 10000;
const CLOSING_DISTANCE = 9;
const LEAST_STEP = 0.7;
const WHEEL_NOTCH = 50;

const touches = new Map();
let isPanning = false;
let drawingPointer = null;
export const held = { space: false };

const rounded = (point) => point.map((value) => Math.round(value * 100) / 100);
const apart = (one, other) => Math.hypot(one[0] - other[0], one[1] - other[1]);
const newMark = (tool, number, point) => ({ id: crypto.randomUUID(), tool, number, points: [rounded(point)], width: tool === "brush" ? brushWidth() : 1 });

function touchesImage({ points, width }) {
  const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]));
  const [top, left] = [Math.min(...ys) - width / 2, Math.min(...xs) - width / 2];
  const box = [top, left, Math.max(...ys) + width / 2 - top, Math.max(...xs) + width / 2 - left];
  return meet(box, [0, 0, state.image.height, state.image.width]);
}

export function finish() {
  const mark = state.drawing;
  state.drawing = null;
  if (mark && (mark.tool !== "polygon" || mark.points.length > 2) && touchesImage(mark)) {
    state.image.lastPoint = mark.points.at(-1);
    state.spot = null;
    save(mark);
  }
  changed();
}

export function abandon() {
  state.drawing = state.spot = null;
  changed();
}

function addCorner(point) {
  const corners = state.drawing.points;
  const isNear = (corner) => apart(corner, point) * view.zoom < CLOSING_DISTANCE;
  if (corners.length > 2 && (isNear(corners[0]) || isNear(corners.at(-1)))) finish();
  else corners.push(rounded(point));
}

function press(event) {
  if (!state.image) return;
  focused().blur();
  canvas.setPointerCapture(event.pointerId);
  if (event.pointerType === "touch" && drawingPointer?.pointerType === "pen") return; // A resting hand.
  touches.set(event.pointerId, event);
  const erases = state.tool === "eraser" || event.button === PEN_ERASER_BUTTON;
  isPanning = state.tool === "pan" || held.space || touches.size > 1 || (event.button !== 0 && event.button !== PEN_ERASER_BUTTON);
  if (touches.size > 1 && state.drawing?.tool === "brush") abandon();
  if (isPanning) return;
  if (!erases && !state.chosenClass) return toast("Add a class first.");

  const point = inImage(event);
  if (state.drawing?.tool === "polygon") addCorner(point);
  else state.drawing = erases ? newMark("brush", NO_CLASS, point) : newMark(state.tool, state.chosenClass, point);
  if (state.drawing?.tool === "fill") finish();
  drawingPointer = event;
  changed();
}

function pan(event) {
  const before = touches.get(event.pointerId);
  const other = [...touches.values()].find((touch) => touch !== before);
  panBy((before.clientX - event.clientX) / touches.size, (before.clientY - event.clientY) / touches.size);
  if (!other) return;
  const spread = (touch) => Math.max(Math.hypot(touch.clientX - other.clientX, touch.clientY - other.clientY), 1);
  zoomBy(spread(event) / spread(before), inImage(other));
}

function extend(event) {
  for (const step of [...(event.getCoalescedEvents?.() ?? []), event]) {
    const point = inImage(step);
    if (apart(point, state.drawing.points.at(-1)) >= LEAST_STEP) state.drawing.points.push(rounded(point));
  }
  if (state.drawing.points.length < MOST_POINTS) return;
  const { number, points } = state.drawing;
  finish();
  state.drawing = newMark("brush", number, points.at(-1));
}

function move(event) {
  if (!state.image) return;
  if (touches.has(event.pointerId)) {
    state.lastActive = performance.now();
    if (isPanning) pan(event);
    else if (state.drawing?.tool === "brush") extend(event);
    touches.set(event.pointerId, event);
  }
  state.pointer = inImage(event);
  redraw();
}

function release(event) {
  if (!touches.delete(event.pointerId)) return;
  state.lastActive = performance.now();
  drawingPointer = null;
  if (state.drawing?.tool === "brush") finish();
}

/** A mouse's wheel and a pinch zoom. Two fingers on a trackpad, which move in small steps, pan. */
function wheel(event) {
  event.preventDefault();
  if (!state.image) return;
  const isWheel = event.deltaMode !== 0 || (event.deltaX === 0 && Math.abs(event.deltaY) >= WHEEL_NOTCH && event.wheelDeltaY % 120 === 0);
  if (isWheel) zoomBy(event.deltaY < 0 ? 1.25 : 0.8, inImage(event));
  else if (event.ctrlKey || event.metaKey) zoomBy(Math.exp(-event.deltaY / 100), inImage(event));
  else panBy(event.deltaX, event.deltaY);
}

function leave() {
  state.pointer = null;
  redraw();
}

const handlers = { pointerdown: press, pointermove: move, pointerup: release, pointercancel: release, pointerleave: leave, wheel };
for (const [name, handler] of Object.entries(handlers)) canvas.addEventListener(name, handler, { passive: false });
canvas.addEventListener("contextmenu", (event) => event.preventDefault());
