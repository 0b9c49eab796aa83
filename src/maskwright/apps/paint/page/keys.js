// The keyboard, and the sheet that lists it.

import { byId, element, targetOf } from "./state.js";

/**
 * How the sheet shows the keys, what they do, and the action with what it is given for each key.
 * @type {[string, string, string, Record<string, unknown>][]}
 */
const KEYS = [
  ["B E P F M", "Brush, eraser, polygon, fill, move", "tool", { b: "brush", e: "eraser", p: "polygon", f: "fill", m: "pan" }],
  ["[ ]", "Smaller or larger brush", "resize", { "[": -1, "]": 1 }],
  ["Enter", "Close the polygon", "finish", { Enter: null }],
  ["Esc", "Drop the polygon", "abandon", { Escape: null }],
  ["Ctrl+Z", "Undo a stroke", "undo", { "Ctrl+z": null }],
  ["Ctrl+Shift+Z", "Redo it", "redo", { "Ctrl+Shift+z": null, "Ctrl+y": null }],
  ["1 to 9", "Choose a class", "chooseClass", Object.fromEntries([..."123456789"].map((key, place) => [key, place]))],
  ["↑ ↓", "The class above or below", "nextClass", { ArrowUp: -1, ArrowDown: 1 }],
  ["C", "Add a class", "addClass", { c: null }],
  ["F2", "Rename it", "rename", { F2: null }],
  ["K", "Give it another colour", "recolor", { k: null }],
  ["Shift+Delete", "Delete it", "deleteClass", { "Shift+Delete": null, "Shift+Backspace": null }],
  ["← →", "The image before or after", "nextImage", { ArrowLeft: -1, ArrowRight: 1 }],
  ["N", "Go to the spot most worth painting", "nextSpot", { n: null }],
  ["+", "Zoom in; so do the wheel and a pinch", "zoomIn", { "+": null, "=": null }],
  ["−", "Zoom out", "zoomOut", { "-": null }],
  ["0", "Fit the image", "fit", { 0: null }],
  ["Shift+arrows", "Move", "pan", { "Shift+ArrowLeft": [-1, 0], "Shift+ArrowRight": [1, 0], "Shift+ArrowUp": [0, -1], "Shift+ArrowDown": [0, 1] }],
  ["Hold Space", "Drag to move; so does the right button", "holdSpace", { " ": true }],
  ["Hold H", "See the image alone", "peek", { h: true }],
  [", .", "Fainter or stronger prediction", "fade", { ",": -1, ".": 1 }],
  ["O U D", "Outlines, uncertainty, disagreement", "toggle", { o: "outlines", u: "uncertainty", d: "disputes" }],
  ["I", "Contrast and bands", "display", { i: null }],
  ["A", "Accept the prediction as the label", "accept", { a: null }],
  ["T", "Train the full model", "train", { t: null }],
  ["R", "Show its report", "report", { r: null }],
  ["?", "This sheet", "help", { "?": null }],
];

function nameOf({ key, ctrlKey, metaKey, shiftKey, altKey }) {
  const hasControl = (ctrlKey || metaKey) && !altKey; // Some keyboards type brackets with both.
  const hasShift = shiftKey && (key.length > 1 || hasControl);
  return `${hasControl ? "Ctrl+" : ""}${hasShift ? "Shift+" : ""}${key.length > 1 ? key : key.toLowerCase()}`;
}

export function bindKeys(actions) {
  byId("help").querySelector("dl").append(...KEYS.flatMap(([keys, what]) => [element("dt", {}, keys), element("dd", {}, what)]));
  addEventListener("keydown", (event) => {
    const name = nameOf(event);
    const isTyping = targetOf(event).matches("input[type=text]:not([readonly])");
    const isForControl = targetOf(event).matches("button, input, select, summary, a") && /^(Enter| |Arrow.*)$/.test(name);
    const [, , action, values] = KEYS.find((entry) => name in entry[3]) ?? [];
    if (!action || isTyping || isForControl || document.querySelector("dialog[open]")) return;
    event.preventDefault();
    actions[action](values[name] ?? undefined);
  });
  const letGo = () => [actions.holdSpace(false), actions.peek(false)];
  addEventListener("keyup", (event) => [" ", "h", "H"].includes(event.key) && letGo());
  addEventListener("blur", letGo);
}
