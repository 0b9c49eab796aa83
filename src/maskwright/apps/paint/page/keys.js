// The state machine for the focus, the keys, and the sheet that lists them. Keys go to one of these:
//
//   page     the shortcuts. A click on a button, a slider or a list leaves them here.
//   control  one that was reached with Tab. It gets Enter, Space and the arrows.
//   text     a field that was clicked on or asked for, until Enter, Esc or a press elsewhere.
//   dialog   one that was asked for.

import { whenIdle } from "./pointer.js";
import { apart, byId, element, focused, targetOf } from "./state.js";

/**
 * How the sheet shows the keys, what they do, and the action with what it is given for each key.
 * @type {[string, string, string?, Record<string, unknown>?][]}
 */
const KEYS = [
  ["B E P F", "Brush, eraser, polygon, fill", "tool", { b: "brush", e: "eraser", p: "polygon", f: "fill" }],
  ["S V M", "Click, select, move", "tool", { s: "click", v: "select", m: "pan" }],
  ["[ ]", "Smaller or larger brush", "resize", { "[": -1, "]": 1 }],
  ["Enter", "Close the polygon", "finish", { Enter: null }],
  ["Esc", "Drop the polygon or the selection", "abandon", { Escape: null }],
  ["Shift+click", "Add to the outline or the selection"],
  ["Alt+click", "Remove from the outline"],
  ["Delete", "Delete the selected objects", "deleteObjects", { Delete: null, Backspace: null }],
  ["J", "Merge them", "mergeObjects", { j: null }],
  ["Ctrl+Z", "Undo, or take back a corner", "undo", { "Ctrl+z": null }],
  ["Ctrl+Shift+Z", "Redo", "redo", { "Ctrl+Shift+z": null, "Ctrl+y": null }],
  ["1 to 9", "Choose a class", "chooseClass", Object.fromEntries([..."123456789"].map((key, place) => [key, place]))],
  ["↑ ↓", "The class above or below", "nextClass", { ArrowUp: -1, ArrowDown: 1 }],
  ["C", "Add a class", "addClass", { c: null }],
  ["F2", "Rename it", "rename", { F2: null }],
  ["K", "Give it another colour", "recolor", { k: null }],
  ["Shift+Delete", "Delete the class", "deleteClass", { "Shift+Delete": null, "Shift+Backspace": null }],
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
/** Actions that a double click or a held key does again. */
const REPEATED = new Set(["undo", "redo", "resize", "fade", "zoomIn", "zoomOut", "pan", "nextImage", "nextClass"]);
/** Actions that do not wait for the end of a stroke. */
const IMMEDIATE = new Set(["undo", "abandon", "holdSpace", "peek"]);
/** In screen pixels. */
const SAME_PLACE = 20;
const TEXT = "input[type=text], input[type=number]";

let isTabbing = false;

function focusState() {
  if (document.querySelector("dialog[open]")) return "dialog";
  if (focused().matches(TEXT)) return "text";
  return isTabbing && focused() !== document.body ? "control" : "page";
}

function nameOf({ key, code, ctrlKey, metaKey, shiftKey, altKey }) {
  const hasControl = (ctrlKey || metaKey) && !altKey; // Some keyboards type brackets with both.
  const hasShift = shiftKey && (key.length > 1 || hasControl);
  if (hasControl && /^\P{ASCII}$/u.test(key)) key = code.at(-1); // Ctrl+Z, in another alphabet.
  return `${hasControl ? "Ctrl+" : ""}${hasShift ? "Shift+" : ""}${key.length > 1 ? key : key.toLowerCase()}`;
}

/** Binds the keys, and the buttons that have a `data-action`, whose `value` it is given. */
export function bindActions(actions) {
  byId("help").querySelector("dl").append(...KEYS.map(([keys, what]) => element("div", {}, element("dt", {}, keys), element("dd", {}, what))));
  const run = (action, value) => (IMMEDIATE.has(action) ? actions[action](value) : whenIdle(() => actions[action](value)));

  addEventListener("keydown", (event) => {
    isTabbing ||= event.key === "Tab";
    const [name, focus] = [nameOf(event), focusState()];
    const [, , action, values] = KEYS.find((entry) => name in (entry[3] ?? {})) ?? [];
    const isForPage = focus === "page" || (focus === "control" && !/^(Enter| |Arrow.*)$/.test(name));
    if (!action || !isForPage) return;
    event.preventDefault();
    if (focus === "page") focused().blur();
    if (!event.repeat || REPEATED.has(action)) run(action, values[name] ?? undefined);
  }, { capture: true }); // Before a field gives up the focus for this same key.
  const letGo = () => [actions.holdSpace(false), actions.peek(false)];
  addEventListener("keyup", (event) => [" ", "h", "H"].includes(event.key) && letGo());
  addEventListener("blur", letGo);

  addEventListener("pointerdown", (event) => {
    isTabbing = false;
    if (!targetOf(event).closest("button, input, select")) focused().blur();
  }, { capture: true });

  // By its place, since another row's button may have moved under the pointer. A touch screen counts taps far apart.
  let lastClick = [0, 0];
  const isSecondClick = (event) => {
    const button = targetOf(event).closest("button");
    return event.detail > 1 && apart([event.clientX, event.clientY], lastClick) < SAME_PLACE && button && !REPEATED.has(button.dataset.action);
  };
  addEventListener("mousedown", (event) => isSecondClick(event) && event.preventDefault());
  addEventListener("click", (event) => {
    if (isSecondClick(event)) return event.stopPropagation();
    lastClick = [event.clientX, event.clientY];
    const button = targetOf(event).closest("button");
    if (button?.dataset.action) run(button.dataset.action, button.value || undefined);
  }, { capture: true });
}
