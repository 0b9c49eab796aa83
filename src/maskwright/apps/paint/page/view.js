// Which part of the image is on the screen. A window is [top, left, height, width] in the image's pixels.

import { byId, changed, state } from "./state.js";

const SQUARE = 512;
const MAX_ZOOM = 40;
const MARGIN = 0.96;
const LARGE_SIDE = 6000;
const FIRST_ZOOM_OF_LARGE = 0.5;

export const canvas = /** @type {HTMLCanvasElement} */ (byId("canvas"));
/** `x` and `y` are the image's pixel in the middle of the screen. */
export const view = { x: 0, y: 0, zoom: 1 };

const fittingZoom = () => MARGIN * Math.min(canvas.clientWidth / state.image.width, canvas.clientHeight / state.image.height);

export function moveTo(x, y, zoom = view.zoom) {
  view.zoom = Math.min(Math.max(zoom, fittingZoom() / 2), Math.max(MAX_ZOOM, fittingZoom()));
  view.x = Math.min(Math.max(x, 0), state.image.width);
  view.y = Math.min(Math.max(y, 0), state.image.height);
  changed();
}

export const fit = () => moveTo(state.image.width / 2, state.image.height / 2, fittingZoom());

/** A large scene opens on its middle, because all of it takes long to read. */
export function firstView() {
  const { width, height } = state.image;
  moveTo(width / 2, height / 2, Math.max(width, height) > LARGE_SIDE ? FIRST_ZOOM_OF_LARGE : fittingZoom());
}

export const panBy = (across, down) => moveTo(view.x + across / view.zoom, view.y + down / view.zoom);

export function zoomBy(factor, [x, y] = [view.x, view.y]) {
  const before = { ...view };
  moveTo(view.x, view.y, view.zoom * factor);
  const kept = before.zoom / view.zoom;
  moveTo(x + (before.x - x) * kept, y + (before.y - y) * kept);
}

const rounded = (value) => Math.round(value * 100) / 100;

/** @returns {[number, number]} */
export function inImage({ clientX, clientY }) {
  const box = canvas.getBoundingClientRect();
  return [rounded(view.x + (clientX - box.left - box.width / 2) / view.zoom), rounded(view.y + (clientY - box.top - box.height / 2) / view.zoom)];
}

export const wholeImage = () => [0, 0, state.image.height, state.image.width];
/** @type {(window: number[], point: number[]) => boolean} */
export const contains = ([top, left, height, width], [x, y]) => y >= top && y < top + height && x >= left && x < left + width;

export function visibleWindow() {
  const [across, down] = [canvas.clientWidth, canvas.clientHeight].map((side) => side / 2 / view.zoom);
  const [top, left] = [view.y - down, view.x - across].map((place) => Math.max(Math.floor(place), 0));
  const bottom = Math.min(Math.ceil(view.y + down), state.image.height);
  return [top, left, bottom - top, Math.min(Math.ceil(view.x + across), state.image.width) - left];
}

export const meet = (one, other) => [0, 1].every((at) => one[at] < other[at] + other[at + 2] && other[at] < one[at] + one[at + 2]);

export function nearestFirst(things, [x, y] = [view.x, view.y]) {
  const distance = ({ window: [top, left, height, width] }) => Math.hypot(left + width / 2 - x, top + height / 2 - y);
  return things.sort((one, other) => distance(one) - distance(other));
}

/** Those of the level that suits the zoom, with at least `density` values for each CSS pixel. */
export function visibleSquares(density) {
  const level = Math.min(Math.max(Math.floor(-Math.log2(view.zoom * density)), 0), 9);
  const side = SQUARE << level;
  const [top, left, height, width] = visibleWindow();
  const squares = [];
  for (let row = Math.floor(top / side); row * side < top + height; row++) {
    for (let column = Math.floor(left / side); column * side < left + width; column++) {
      const size = [Math.min(side, state.image.height - row * side), Math.min(side, state.image.width - column * side)];
      const query = { image: state.image.key, level, row, column };
      squares.push({ id: JSON.stringify(query), query, window: [row * side, column * side, ...size] });
    }
  }
  return nearestFirst(squares);
}
