// Drawing the canvas.

import { clicks } from "./click.js";
import { overlay } from "./colors.js";
import { ink, imagery, prediction } from "./layers.js";
import { brushWidth, colorOf, state } from "./state.js";
import { corners } from "./tools.js";
import { canvas, view } from "./view.js";

const SPOT_RADIUS = 28;
const SHARP_FROM_ZOOM = 3;
const CLICK_COLORS = ["#ff5252", "#3ddc84"];
const screen = canvas.getContext("2d");
const inkCanvas = new OffscreenCanvas(1, 1);
let isDue = false;

const screenSize = () => ({ height: Math.max(canvas.clientHeight, 1), width: Math.max(canvas.clientWidth, 1) });
/** So many of the screen's pixels, in the image's. */
const px = (length) => length / view.zoom;

function start(surface) {
  const ratio = devicePixelRatio;
  const [height, width] = Object.values(screenSize()).map((side) => Math.round(side * ratio));
  if (surface.width !== width || surface.height !== height) Object.assign(surface, { width, height });
  const context = surface.getContext("2d");
  const scale = view.zoom * ratio;
  context.reset();
  context.setTransform(scale, 0, 0, scale, width / 2 - view.x * scale, height / 2 - view.y * scale);
  return Object.assign(context, { imageSmoothingEnabled: view.zoom < SHARP_FROM_ZOOM, lineCap: "round", lineJoin: "round" });
}

/** On whole pixels of the screen, so that neighbours show no seam. Without a window, it covers the screen. */
function place(context, bitmap, window = null) {
  const matrix = context.getTransform();
  const [x, right] = window ? [window[1], window[1] + window[3]].map((at) => Math.round(matrix.a * at + matrix.e)) : [0, canvas.width];
  const [y, bottom] = window ? [window[0], window[0] + window[2]].map((at) => Math.round(matrix.d * at + matrix.f)) : [0, canvas.height];
  context.save();
  context.resetTransform();
  context.drawImage(bitmap, x, y, right - x, bottom - y);
  context.restore();
}

function pathOf(lines, isClosed = false) {
  const path = new Path2D();
  for (const [[x, y], ...others] of lines) {
    path.moveTo(x - 0.001, y); // A single point is a dot.
    for (const [across, down] of [[x, y], ...others]) path.lineTo(across, down);
    if (isClosed) path.closePath();
  }
  return path;
}

/** A line with a dark casing, which shows on any image. */
function line(context, path, color, { width = px(1.5), isDashed = false, opacity = 0 } = {}) {
  context.save();
  Object.assign(context, { fillStyle: color, globalAlpha: opacity }).fill(path, "evenodd");
  Object.assign(context, { strokeStyle: "#000c", lineWidth: width + px(2), globalAlpha: 1 }).stroke(path);
  context.setLineDash(isDashed ? [px(5), px(5)] : []);
  Object.assign(context, { strokeStyle: color, lineWidth: width }).stroke(path);
  context.restore();
}

function ring([x, y], radius, color = "white", options = {}) {
  const path = new Path2D();
  path.arc(x, y, radius, 0, 2 * Math.PI);
  line(screen, path, color, options);
}

function trace(context, { tool, number, points, width }) {
  const path = pathOf([points], tool === "polygon");
  if (number) return line(context, path, colorOf(number), tool === "polygon" ? { opacity: 0.5 } : { width: Math.max(width, px(tool === "fill" ? 8 : 1)) });
  context.save();
  Object.assign(context, { globalCompositeOperation: "destination-out", lineWidth: width }).stroke(path);
  context.restore();
}

function drawLabels() {
  const wet = state.wet.filter(({ image }) => image === state.image.key);
  const context = wet.length || state.drawing ? start(inkCanvas) : screen; // The eraser must not cut into the image.
  place(context, overlay(screenSize(), ink.visible(), prediction.visible()));
  for (const { action, rings } of wet) {
    if (rings) line(context, pathOf(rings, true), colorOf(action.number), { opacity: 0.5 });
    else trace(context, action.mark);
  }
  if (state.drawing?.tool === "brush") trace(context, state.drawing);
  if (context !== screen) place(screen, inkCanvas);
}

function drawPolygon() {
  const [points, color, isActive] = [corners(), colorOf(state.chosenClass), state.tool === "polygon"];
  if (!points.length) return;
  line(screen, pathOf([points]), color, { isDashed: !isActive, opacity: 0.2 });
  if (isActive && state.pointer) line(screen, pathOf([[points.at(-1), state.pointer]]), color, { isDashed: true });
  for (const point of points) ring(point, px(point === points[0] ? 5 : 2.5), "white", { opacity: point === points[0] ? 0 : 1 });
}

const drawBox = ([x0, y0, x1, y1]) => line(screen, pathOf([[[x0, y0], [x1, y0], [x1, y1], [x0, y1]]], true), "white", { isDashed: true });

function drawClicks() {
  const { preview, waiting } = clicks;
  const isHere = (request) => state.tool === "click" && request?.image === state.image.key;
  if (isHere(preview?.request)) line(screen, pathOf(preview.rings ?? [], true), "white", { isDashed: true, opacity: 0.2 });
  for (const [x, y, adds] of isHere(state.prompt?.request) ? state.prompt.request.points : []) ring([x, y], px(2), CLICK_COLORS[adds], { opacity: 1 });
  for (const { image, point, box } of waiting) {
    if (image.key !== state.image.key) continue;
    if (box) drawBox(box);
    else ring(point, px(7), "white", { isDashed: true });
  }
}

function draw() {
  isDue = false;
  start(canvas);
  if (!state.image) return;
  for (const piece of imagery.visible()) place(screen, piece.content, piece.window);
  if (!state.isPeeking) drawLabels();
  drawPolygon();
  drawClicks();
  const { drawing, pointer, spot } = state;
  if (drawing?.tool === "box") drawBox(drawing.points.flat());
  if (drawing?.tool === "cut") line(screen, pathOf([drawing.points]), CLICK_COLORS[0]);
  if (spot?.image === state.image.key) ring([spot.x, spot.y], px(SPOT_RADIUS));
  if (pointer && ["brush", "eraser"].includes(state.tool)) ring(pointer, brushWidth() / 2 + px(1));
}

export function redraw() {
  if (!isDue) requestAnimationFrame(draw);
  isDue = true;
}
