// The tools that make strokes: the brush, the eraser, the fill and the polygon.

import { save } from "./api.js";
import { apart, brushWidth, changed, state, toast } from "./state.js";
import { contains, meet, view, wholeImage } from "./view.js";

const NO_CLASS = 0;
const MAX_POINTS = 10000;
const MIN_STEP = 0.7;
const MIN_CORNERS = 3;
/** In screen pixels. */
const SAME_PLACE = 2;

export const hasClass = () => Boolean(state.chosenClass || toast("Add a class first."));

function touchesImage({ points, width }) {
  const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]));
  const [top, left] = [Math.min(...ys) - width / 2, Math.min(...xs) - width / 2];
  return meet([top, left, Math.max(...ys) + width / 2 - top, Math.max(...xs) + width / 2 - left], wholeImage());
}

function saveMark(mark, object = undefined) {
  takenBack = {};
  if (touchesImage(mark)) save({ kind: "stroke", mark, display: state.display, object }, state.image);
}

export function extend(points, point) {
  if (apart(point, points.at(-1)) >= MIN_STEP) points.push(point);
}

function stroke(number, start, object = undefined) {
  const mark = { tool: "brush", number, points: [start], width: brushWidth() };
  state.drawing = mark;
  return {
    move(point) {
      extend(mark.points, point);
      if (mark.points.length > MAX_POINTS) saveMark({ ...mark, points: mark.points.splice(0, Infinity, point) }, object);
    },
    end: () => saveMark(mark, object),
  };
}

export const brush = {
  drag({ point }) {
    const [[object, number] = [undefined, state.chosenClass]] = state.selected.size === 1 ? state.selected : [];
    if (hasClass()) return stroke(number, point, object);
  },
};

export const eraser = { drag: ({ point }) => stroke(NO_CLASS, point) };

export const fill = {
  tap({ point, isRepeat }) {
    if (!isRepeat && contains(wholeImage(), point) && hasClass()) saveMark({ tool: "fill", number: state.chosenClass, points: [point], width: 1 });
  },
};

/** Of the unfinished polygon on this image. It stays through a change of tool, class or image, and through a reload. */
export const corners = () => state.polygons[state.image?.key] ?? [];
/** For each image, the polygons that Redo brings back. */
let takenBack = {};

function setCorners(points) {
  if (points.length) state.polygons[state.image.key] = points;
  else delete state.polygons[state.image.key];
  changed();
}

function addCorner(point) {
  takenBack = {};
  setCorners([...corners(), point]);
}

export const canTakeBack = () => state.tool === "polygon" && corners().length > 0;
export const canPutBack = () => state.tool === "polygon" && takenBack[state.image?.key]?.length > 0;
export const putBack = () => setCorners(takenBack[state.image.key].pop());
export const forgetTakenBack = () => (takenBack = {});
export const canClose = () => corners().length >= MIN_CORNERS;

export function takeBack(count = 1) {
  takenBack[state.image.key] = [...(takenBack[state.image.key] ?? []), corners()];
  setCorners(corners().slice(0, -count));
}

export function closePolygon() {
  const mark = { tool: "polygon", number: state.chosenClass, points: corners(), width: 1 };
  if (!canClose()) return toast("A polygon needs three corners.");
  if (!touchesImage(mark)) return toast("That polygon lies outside the image.");
  if (!hasClass()) return;
  saveMark(mark);
  setCorners([]);
}

const screenDistance = (one, other) => apart(one, other) * view.zoom;

export const polygon = {
  tap({ point, slop, isRepeat }) {
    const isOn = (corner, reach) => corner && screenDistance(corner, point) <= reach;
    const isOnLast = isOn(corners().at(-1), SAME_PLACE);
    const hasJustClosed = isRepeat && !corners().length;
    if (canClose() && (isOn(corners()[0], slop + 1) || (isOnLast && isRepeat))) closePolygon();
    else if (!isOnLast && !hasJustClosed) addCorner(point);
  },
  /** Moves the corner under the pointer, or a new one. */
  drag({ point, slop }) {
    const before = corners();
    const distances = before.map((corner) => screenDistance(corner, point));
    const nearest = Math.min(...distances);
    if (nearest > 2 * slop) addCorner(point);
    const place = nearest > 2 * slop ? before.length : distances.indexOf(nearest);
    return {
      move: (to) => setCorners(corners().with(place, to)),
      end: forgetTakenBack,
      cancel: () => setCorners(before),
    };
  },
};
