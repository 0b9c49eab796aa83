// Class numbers from the server, as bitmaps.

import { control, state } from "./state.js";

const AREA = 256;
const opaque = (red, green, blue, alpha = 255) => (red | (green << 8) | (blue << 16) | (alpha << 24)) >>> 0;
const DISPUTED = [opaque(255, 255, 255), opaque(255, 0, 0)];
const STRIPE = 2;

/** Bitmaps that were made with another of these are out of date. */
export const styleNow = () => JSON.stringify([state.server.classes, ...["outlines", "uncertainty"].map((id) => control(id).checked), control("opacity").value]);

function palette(alpha = 255) {
  const colors = new Uint32Array(AREA);
  for (const { number, color, deleted } of state.server.classes) {
    if (!deleted) colors[number] = opaque(...[1, 3, 5].map((at) => parseInt(color.slice(at, at + 2), 16)), alpha);
  }
  return colors;
}

function bitmap({ height, width }, colorAt) {
  const made = new OffscreenCanvas(Math.max(width, 1), Math.max(height, 1));
  const image = new ImageData(made.width, made.height);
  const pixels = new Uint32Array(image.data.buffer);
  for (let at = 0; at < height * width; at++) pixels[at] = colorAt(at);
  made.getContext("2d").putImageData(image, 0, 0);
  return made;
}

function isEdge(numbers, at, width) {
  const differs = (other) => numbers[other] !== undefined && numbers[other] !== 0 && numbers[other] !== numbers[at];
  const column = at % width;
  return differs(at - width) || differs(at + width) || (column > 0 && differs(at - 1)) || (column < width - 1 && differs(at + 1));
}

const plane = ({ height, width, bytes }, number) => new Uint8Array(bytes, number * height * width, height * width);
const alphaNow = () => Math.round(255 * control("opacity").valueAsNumber);

/** A brush is solid. Areas let the image through, a little less than the prediction does. */
export function inkBitmap(raster) {
  const codes = new Uint32Array(raster.bytes);
  const [solid, sheer] = [palette(), palette(Math.min(alphaNow() + 40, 255))];
  return bitmap(raster, (at) => (codes[at] & AREA ? sheer : solid)[codes[at] % AREA]);
}

export function classBitmap(raster, alpha) {
  const [numbers, colors] = [plane(raster, 0), palette(alpha)];
  return bitmap(raster, (at) => colors[numbers[at]]);
}

export function overlayBitmap(raster) {
  if (control("uncertainty").checked) {
    const uncertainty = plane(raster, 1);
    return bitmap(raster, (at) => opaque(uncertainty[at], uncertainty[at] * 0.85, 0, 170 + uncertainty[at] / 5));
  }
  if (!control("outlines").checked) return classBitmap(raster, alphaNow());
  const [numbers, colors] = [plane(raster, 0), palette()];
  return bitmap(raster, (at) => (isEdge(numbers, at, raster.width) ? colors[numbers[at]] : 0));
}

export function disputeBitmap(raster) {
  const isDisputed = plane(raster, 2);
  const stripe = (at) => Math.floor(((at % raster.width) + Math.floor(at / raster.width)) / STRIPE) % 2;
  return bitmap(raster, (at) => (isDisputed[at] ? DISPUTED[stripe(at)] : 0));
}
