// The Select tool, and what can be done to objects.

import { getJson, inTurn } from "./api.js";
import { OBJECT_SHIFT, classOf } from "./colors.js";
import { ink } from "./layers.js";
import { state, toast } from "./state.js";
import { extend } from "./tools.js";
import { contains, wholeImage } from "./view.js";

let checkedAt = "";

/** Only objects that can be seen stay selected, so that none is changed out of sight. */
export function pruneSelection() {
  if (!state.selected.size || !state.image || ink.missing().length) return;
  const wanted = ink.wanted().map(({ id }) => id);
  const now = JSON.stringify([state.server.version, wanted, [...state.selected.keys()]]);
  if (checkedAt === now) return;
  checkedAt = now;
  const seen = new Map();
  for (const id of wanted) {
    for (const code of new Uint32Array(ink.pieces.get(id).content?.bytes)) {
      if (code >> OBJECT_SHIFT && state.selected.has(code >>> OBJECT_SHIFT)) seen.set(code >>> OBJECT_SHIFT, classOf(code));
    }
  }
  state.selected = new Map([...state.selected.keys()].filter((id) => seen.has(id)).map((id) => [id, seen.get(id)]));
  if (state.selected.size === 1) [state.chosenClass] = state.selected.values();
}

function pick({ point, adds, isRepeat }) {
  if (isRepeat) return;
  const { key } = state.image;
  const keepsOthers = adds || state.mode === "add";
  const [x, y] = point.map(Math.floor);
  const isInside = contains(wholeImage(), point);
  inTurn(async () => {
    const { object = 0, number = 0 } = isInside ? await getJson("/object", { image: key, x, y }) : {};
    if (key !== state.image?.key) return;
    if (!keepsOthers) state.selected.clear();
    if (object && !state.selected.delete(object)) state.selected.set(object, number);
    if (number && !object) toast("That label is no object. Click and Polygon make objects, of any class but background.");
  });
}

/** The selection is read in turn, after the taps before this. */
const withSelected = (least, work) =>
  inTurn((send) => (state.selected.size < least ? toast(`Select ${least > 1 ? "two objects" : "an object"} first.`) : work(send, [...state.selected.keys()])));

const forEachSelected = (action) =>
  withSelected(1, async (send, objects) => {
    for (const object of objects) await send({ ...action, object });
  });

export const deleteObjects = () => forEachSelected({ kind: "delete-object" });
export const reclassObjects = (number) => forEachSelected({ kind: "reclass-object", number });
export const mergeObjects = () => withSelected(2, (send, objects) => send({ kind: "merge-objects", objects }));

function split(points) {
  withSelected(1, async (send, [object, ...others]) => {
    if (others.length) return toast("Select only the object to split.");
    await send({ kind: "split-object", object, points });
    state.selected.clear();
  });
}

export const select = {
  tap: pick,
  drag({ point }) {
    const points = [point];
    state.drawing = { tool: "cut", points };
    return { move: (to) => extend(points, to), end: () => split(points) };
  },
};
