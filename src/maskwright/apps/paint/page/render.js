// Drawing the canvas.

import { disputeBitmap, inkBitmap, overlayBitmap, styleNow } from "./colors.js";
import { ink, imagery, prediction } from "./layers.js";
import { brushWidth, colorOf, control, state } from "./state.js";
import { canvas, view } from "./view.js";

const SPOT_RADIUS = 28;
const SHARP_FROM_ZOOM = 3;
const screen = canvas.getContext("2d");
const inkCanvas = new OffscreenCanvas(1, 1);
let isDue = false;

function start(surface) {
  const ratio = devicePixelRatio;
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((side) => Math.max(Math.round(side * ratio), 1));
  if (surface.width !== width || surface.height !== height) Object.assign(surface, { width, height });
  const context = surface.getContext("2d");
  const scale = view.zoom * ratio;
  context.reset();
  context.setTransform(scale, 0, 0, scale, width / 2 - view.x * scale, height / 2 - view.y * scale);
  return Object.assign(context, { imageSmoothingEnabled: view.zoom < SHARP_FROM_ZOOM, lineCap: "round", lineJoin: "round" });
}

/** On whole pixels of the screen, so that neighbours show no seam. */
function place(context, bitmap, [top, left, height, width], { replaces = false } = {}) {
  const matrix = context.getTransform();
  const [x, right] = [left, left + width].map((at) => Math.round(matrix.a * at + matrix.e));
  const [y, bottom] = [top, top + height].map((at) => Math.round(matrix.d * at + matrix.f));
  context.save();
  context.resetTransform();
  if (replaces) context.clearRect(x, y, right - x, bottom - y);
  context.drawImage(bitmap, x, y, right - x, bottom - y);
  context.restore();
}

function colored(piece, color, style) {
  if (piece.style !== style) Object.assign(piece, { style, colored: new Map() });
  if (!piece.colored.has(color)) piece.colored.set(color, color(piece.content));
  return piece.colored.get(color);
}

/** Those of the present zoom come last. Others fill in until they are there. */
function inOrder(layer) {
  const wanted = new Set(layer.wanted().map(({ id }) => id));
  return layer.visible().sort((one, other) => Number(wanted.has(one.id)) - Number(wanted.has(other.id)));
}

function trace(context, { tool, number, points, width }, { isOpen = false } = {}) {
  context.save();
  context.globalCompositeOperation = number ? "source-over" : "destination-out";
  context.strokeStyle = context.fillStyle = colorOf(number);
  context.lineWidth = tool === "brush" ? width : 2 / view.zoom;
  context.beginPath();
  for (const [x, y] of [points[0], ...points]) context.lineTo(x, y);
  context.lineTo(points.at(-1)[0] + 0.01, points.at(-1)[1]);
  context.stroke();
  if (tool === "polygon") {
    context.globalAlpha = isOpen ? 0.25 : 0.6;
    context.fill();
  }
  context.restore();
}

function ring([x, y], radius) {
  screen.beginPath();
  screen.arc(x, y, radius, 0, 2 * Math.PI);
  for (const [color, width] of Object.entries({ black: 3.5, white: 1.5 })) {
    Object.assign(screen, { strokeStyle: color, lineWidth: width / view.zoom }).stroke();
  }
}

function drawInk(style) {
  const context = start(inkCanvas);
  for (const piece of inOrder(ink)) place(context, colored(piece, inkBitmap, style), piece.window, { replaces: true });
  for (const { image, mark } of state.wet) if (image === state.image.key) trace(context, mark);
  const { drawing, pointer } = state;
  if (drawing?.tool === "polygon") trace(context, { ...drawing, points: [...drawing.points, pointer ?? drawing.points[0]] }, { isOpen: true });
  else if (drawing) trace(context, drawing);
  screen.save();
  screen.resetTransform();
  screen.drawImage(inkCanvas, 0, 0);
  screen.restore();
}

function draw() {
  isDue = false;
  start(canvas);
  if (!state.image) return;
  for (const piece of inOrder(imagery)) place(screen, piece.content, piece.window);
  if (!state.isPeeking) {
    const style = styleNow();
    const predicted = prediction.visible();
    for (const piece of predicted) place(screen, colored(piece, overlayBitmap, style), piece.window);
    drawInk(style);
    if (control("disputes").checked) for (const piece of predicted) place(screen, colored(piece, disputeBitmap, style), piece.window);
  }
  if (state.spot?.image === state.image.key) ring([state.spot.x, state.spot.y], SPOT_RADIUS / view.zoom);
  if (state.drawing?.tool === "polygon") ring(state.drawing.points[0], 5 / view.zoom);
  if (state.pointer && ["brush", "eraser"].includes(state.tool)) ring(state.pointer, brushWidth() / 2 + 1 / view.zoom);
}

export function redraw() {
  if (!isDue) requestAnimationFrame(draw);
  isDue = true;
}
