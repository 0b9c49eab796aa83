// Labels and the prediction as colours. They are drawn for the screen's pixels, so lines are equally thick at any zoom.
// A label is even and has a border. The prediction is hatched, has none, and is left out under labels.

import { control, isBackground, state } from "./state.js";
import { view } from "./view.js";

/** A code of the ink has the class number, then a bit for an area, then the object's id. */
const AREA = 256;
export const OBJECT_SHIFT = 9;
export const classOf = (code) => code & (AREA - 1);
const isBrush = (code) => code > 0 && code < AREA;

const rgba = (red, green, blue, alpha = 255) => (red | (green << 8) | (blue << 16) | (alpha << 24)) >>> 0;
const [WHITE, RED, CASING] = [rgba(255, 255, 255), rgba(255, 0, 0), rgba(0, 0, 0, 210)];
/** It covers most of an image, in which faint objects must still be seen. */
const BACKGROUND_OPACITY = 0.45;
const HATCH = 8;
const STRIPE = 4;

/** `lighter` is the fraction of white. */
function palette(alpha = 255, lighter = 0) {
  const colors = new Uint32Array(AREA);
  for (const one of state.server.classes) {
    const { number, color, deleted } = one;
    const [red, green, blue] = [1, 3, 5].map((at) => (1 - lighter) * parseInt(color.slice(at, at + 2), 16) + lighter * 255);
    if (!deleted) colors[number] = rgba(red, green, blue, Math.min(alpha < 255 && isBackground(one) ? alpha * BACKGROUND_OPACITY : alpha, 255));
  }
  return colors;
}

function bitmap({ height, width }, pixels) {
  const made = new OffscreenCanvas(width, height);
  made.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), width, height), 0, 0);
  return made;
}

const plane = (number) => ({ height, width, bytes }) => new Uint8Array(bytes, number * height * width, height * width);
const codesOf = ({ bytes }) => new Uint32Array(bytes);

export function classBitmap(raster, alpha) {
  const colors = palette(alpha);
  return raster.width ? bitmap(raster, Uint32Array.from(plane(0)(raster), (number) => colors[number])) : new OffscreenCanvas(1, 1);
}

/** Along one axis: the first of the screen's pixels whose middle lies in a piece, and the cell under each. */
function cellsUnder(screenSide, middle, start, side, cells) {
  const origin = screenSide / 2 + (start - middle) * view.zoom;
  const [first, end] = [origin, origin + side * view.zoom].map((at) => Math.min(Math.max(Math.ceil(at - 0.5), 0), screenSide));
  const under = Int32Array.from({ length: end - first }, (_, at) => Math.min(((first + at + 0.5 - origin) * cells) / (side * view.zoom), cells - 1));
  return { first, under, skips: cells > side * view.zoom };
}

/** The pieces' values on the screen. With `keepsStrokes`, a brush's cell that falls between two pixels is not lost. */
function onScreen(size, pieces, valuesOf, keepsStrokes = false) {
  const screen = new Uint32Array(size.height * size.width);
  for (const { window, content } of pieces) {
    if (!content.width) continue;
    const values = valuesOf(content);
    const rows = cellsUnder(size.height, view.y, window[0], window[2], content.height);
    const { first, under, skips } = cellsUnder(size.width, view.x, window[1], window[3], content.width);
    for (let y = 0; y < rows.under.length; y++) {
      const [row, line] = [rows.under[y] * content.width, (rows.first + y) * size.width + first];
      for (let x = 0; x < under.length; x++) screen[line + x] = values[row + under[x]];
      if (!keepsStrokes || !skips) continue;
      const [top, bottom] = [y ? rows.under[y] : 0, Math.min(rows.under[y + 1] ?? content.height, rows.under[y] + 3)];
      for (let cellRow = Math.max(top, rows.under[y] - 2); cellRow < bottom; cellRow++) {
        for (let x = 0; x < under.length; x++) {
          const end = Math.min(x + 1 < under.length ? under[x + 1] : content.width, under[x] + 3);
          for (let cell = x ? under[x] : Math.max(under[0] - 2, 0); cell < end; cell++) {
            const code = values[cellRow * content.width + cell];
            if (isBrush(code) || !screen[line + x]) screen[line + x] = code;
          }
        }
      }
    }
  }
  return screen;
}

function paintPrediction(pixels, size, pieces, codes, alpha) {
  const { width } = size;
  if (control("uncertainty").checked) {
    const [numbers, uncertainty] = [0, 1].map((number) => onScreen(size, pieces, plane(number)));
    for (let at = 0; at < pixels.length; at++) if (numbers[at]) pixels[at] = rgba(uncertainty[at], uncertainty[at] * 0.85, 0, 170 + uncertainty[at] / 5);
    return;
  }
  const numbers = onScreen(size, pieces, plane(0));
  const [solid, sheer, faint] = [palette(), palette(alpha), palette(alpha * 0.5)];
  const isOutlined = control("outlines").checked;
  const differs = (at, other) => numbers[other] > 0 && numbers[other] !== numbers[at];
  for (let y = 0, at = 0; y < size.height; y++) {
    for (let x = 0; x < width; x++, at++) {
      if (!numbers[at] || codes[at]) continue;
      if (!isOutlined) pixels[at] = ((x + y) % HATCH < HATCH / 2 ? sheer : faint)[numbers[at]];
      else if (differs(at, at - width) || differs(at, at + width) || (x > 0 && differs(at, at - 1)) || (x < width - 1 && differs(at, at + 1))) pixels[at] = solid[numbers[at]];
    }
  }
}

/** Where two labels meet, the one that lies on top keeps its pixels, and the other's give it a dark casing. */
function paintLabels(pixels, { height, width }, codes, alpha) {
  const [solid, sheer, strong, border] = [palette(), palette(alpha), palette(alpha + 60, 0.3), palette(255, 0.45)];
  const selected = new Set(state.selected.keys());
  const ranks = new Uint32Array(codes.length);
  for (let at = 0, last = 0, rank = 0, color = 0; at < codes.length; at++) {
    const code = codes[at];
    if (code !== last) {
      const [object, isSelected] = [code >>> OBJECT_SHIFT, selected.has(code >>> OBJECT_SHIFT)];
      color = (isBrush(code) ? solid : isSelected ? strong : sheer)[classOf(code)];
      rank = code && ((object ? code | AREA : code) | (isBrush(code) ? 1 << 30 : 0) | (isSelected ? 1 << 29 : 0));
      last = code;
    }
    ranks[at] = rank;
    if (code) pixels[at] = color;
  }
  const around = (at, step, pick) => pick(ranks[at - step], ranks[at + step], ranks[at - step * width], ranks[at + step * width]);
  for (let y = 2; y < height - 2; y++) {
    for (let at = y * width + 2, end = at + width - 4; at < end; at++) {
      const rank = ranks[at];
      const isEven = rank === ranks[at - 2] && rank === ranks[at + 2] && rank === ranks[at - 2 * width] && rank === ranks[at + 2 * width];
      if (isEven && rank === ranks[at - 1] && rank === ranks[at + 1] && rank === ranks[at - width] && rank === ranks[at + width]) continue;
      if (around(at, 1, Math.max) > rank) pixels[at] = CASING;
      else if (rank & (1 << 29)) pixels[at] = WHITE;
      else if (rank && !isBrush(codes[at]) && (around(at, 1, Math.min) < rank || (codes[at] >>> OBJECT_SHIFT && around(at, 2, Math.max) > rank))) pixels[at] = border[classOf(codes[at])];
    }
  }
}

function paintDisputes(pixels, size, pieces) {
  const isDisputed = onScreen(size, pieces, plane(2));
  for (let at = 0; at < pixels.length; at++) {
    if (isDisputed[at]) pixels[at] = ((at % size.width) + Math.floor(at / size.width)) % (2 * STRIPE) < STRIPE ? WHITE : RED;
  }
}

let kept = { key: "", contents: [], bitmap: null };

/** All that lies over the image, for a screen of this size. It is made again only when something in it has changed. */
export function overlay(size, inkPieces, predicted) {
  const settings = [...["outlines", "uncertainty", "disputes"].map((id) => control(id).checked), control("opacity").value];
  const key = JSON.stringify([size, view, settings, state.server.classes, [...state.selected.keys()]]);
  const contents = [...inkPieces, ...predicted].map(({ content }) => content);
  if (key === kept.key && contents.length === kept.contents.length && contents.every((one, at) => one === kept.contents[at])) return kept.bitmap;
  const alpha = 255 * control("opacity").valueAsNumber;
  const pixels = new Uint32Array(size.height * size.width);
  const codes = onScreen(size, inkPieces, codesOf, true);
  paintPrediction(pixels, size, predicted, codes, alpha);
  paintLabels(pixels, size, codes, alpha + 20);
  if (control("disputes").checked) paintDisputes(pixels, size, predicted);
  kept = { key, contents, bitmap: bitmap(size, pixels) };
  return kept.bitmap;
}
