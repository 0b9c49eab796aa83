// What all parts of the page share.

export const byId = (id) => document.getElementById(id);
/** An input, a select, an output or a button. */
export const control = (id) => /** @type {HTMLInputElement} */ (byId(id));
export const dialog = (id) => /** @type {HTMLDialogElement} */ (byId(id));
/** @param {Event} event */
export const targetOf = (event) => /** @type {HTMLElement} */ (event.target);
export const focused = () => /** @type {HTMLElement} */ (document.activeElement);

export const state = {
  server: { version: 0, classes: [], painted: {} },
  isOnline: true,
  needsToken: false,
  images: [],
  /** The one that is open: its key, name, size and tiles. */
  image: null,
  tool: "brush",
  chosenClass: 0,
  display: { bands: null, contrast: 1, brightness: 0 },
  /** Strokes that are drawn by the page itself, until the server's ink has them. */
  wet: [],
  /** The stroke or polygon that is being drawn. */
  drawing: null,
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

export const activeClasses = () => state.server.classes.filter((one) => !one.deleted);
export const colorOf = (number) => state.server.classes.find((one) => one.number === number)?.color ?? "#ffffff";
export const brushWidth = () => Math.round(2 ** control("size").valueAsNumber);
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

const TOAST_MILLISECONDS = 6000;
let toastTimer;

export function toast(text) {
  Object.assign(byId("toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").hidden = true), TOAST_MILLISECONDS);
}
