// What all parts of the page share.

export const byId = (id) => document.getElementById(id);
/** An input, a select, an output or a button. */
export const control = (id) => /** @type {HTMLInputElement} */ (byId(id));
export const dialog = (id) => /** @type {HTMLDialogElement} */ (byId(id));
/** @param {Event} event */
export const targetOf = (event) => /** @type {HTMLElement} */ (event.target);
export const focused = () => /** @type {HTMLElement} */ (document.activeElement);

export const state = {
  /** As the server last told it. Only its answers change this. */
  server: { version: 0, classes: [], painted: {} },
  isOnline: true,
  needsToken: false,
  images: [],
  /** The one that is shown: its key, name, size and tiles. */
  image: null,
  tool: "brush",
  chosenClass: 0,
  display: { bands: null, contrast: 1, brightness: 0 },
  /** Strokes of the outbox, which the page draws itself until the server's ink has them. */
  wet: [],
  /** The stroke, box or cut that is being dragged. */
  drawing: null,
  /** The corners of each image's unfinished polygon, by the image's key. */
  polygons: {},
  /** The clicks that gave the last object, while more can be added. */
  prompt: null,
  /** What a plain click does in the Click and Select tools: "new", "add" or "remove". */
  mode: "new",
  /** The class numbers of the selected objects, by their ids. */
  selected: new Map(),
  pointer: null,
  spot: null,
  isPeeking: false,
  lastActive: 0,
};

const listeners = [];
export const onChange = (listener) => listeners.push(listener);

export function changed() {
  for (const listener of listeners) listener();
}

export function set(changes) {
  Object.assign(state, changes);
  changed();
}

export const activeClasses = () => state.server.classes.filter((one) => !one.deleted);
export const isBackground = ({ name, value }) => value === 0 || name.toLowerCase() === "background";
export const colorOf = (number) => state.server.classes.find((one) => one.number === number)?.color ?? "#ffffff";
export const brushWidth = () => Math.round(2 ** control("size").valueAsNumber);
export const apart = (one, other) => Math.hypot(one[0] - other[0], one[1] - other[1]);
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Writing the same text again would end a selection of it, and have a screen reader repeat it. */
export function write(place, text) {
  if (place.textContent !== text) place.textContent = text;
}

const [TOAST_MILLISECONDS, BRIEF_MILLISECONDS] = [6000, 1500];
let toastTimer;

export function toast(text, { isBrief = false } = {}) {
  Object.assign(byId("toast"), { textContent: text, hidden: false, className: isBrief ? "brief" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").hidden = true), isBrief ? BRIEF_MILLISECONDS : TOAST_MILLISECONDS);
}
