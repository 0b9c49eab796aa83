// Opening images, and what the buttons and keys do.

import { Refusal, act, change, getJson, inTurn, keepInTouch, post, refresh, report } from "./api.js";
import { showBars } from "./bar.js";
import { addClass, choose, chooseNext, deleteClass, recolor, rename, showClasses } from "./classes.js";
import { click, clicks, encodeView } from "./click.js";
import { showDisplay, startDisplay } from "./display.js";
import { bindActions } from "./keys.js";
import { updateLayers } from "./layers.js";
import { bindPointer, cancel, held, whenIdle } from "./pointer.js";
import { redraw } from "./render.js";
import { deleteObjects, mergeObjects, pruneSelection, reclassObjects, select } from "./select.js";
import { activeClasses, byId, changed, control, dialog, onChange, set, state, toast } from "./state.js";
import { fillStrip, showStrip } from "./strip.js";
import { brush, canPutBack, canTakeBack, closePolygon, corners, eraser, fill, forgetTakenBack, polygon, putBack, takeBack } from "./tools.js";
import { showReport, showTraining, startJob } from "./training.js";
import { canvas, contains, firstView, fit, moveTo, panBy, view, visibleWindow, wholeImage, zoomBy } from "./view.js";

const PAN_STEP = 120;
const MAX_TILES_ACCEPTED_WHOLE = 16;
/** The image that is shown, or that could not be read; and the one that is on its way. */
let [openKey, wishedKey] = [null, null];
let busyWith = "";

function notice(title, text = "") {
  byId("notice").hidden = !title;
  byId("notice").querySelector("h1").textContent = title;
  byId("notice").querySelector("p").textContent = text;
}

function show(key, image) {
  if (corners().length && key !== openKey) toast(`The unfinished polygon stays on ${state.image.name}.`);
  const { name } = state.images.find((one) => one.key === key);
  history.replaceState(null, "", `/#${key}`);
  document.title = `${name} - Maskwright paint`;
  openKey = key;
  Object.assign(state, { image: null, prompt: null, selected: new Map() });
  if (image instanceof Refusal) return notice("This image cannot be opened", `${image.message} You can go on with another one below.`);
  state.image = { key, name, ...image };
  notice("");
  showDisplay(state.image);
  firstView();
}

/** The page stays on the image that it shows until the other one is there, and no stroke is in progress. */
async function open(key) {
  wishedKey = key;
  if (key === state.image?.key) return changed();
  changed();
  try {
    const image = await getJson("/image", { image: key }).catch((error) => (error instanceof Refusal ? error : Promise.reject(error)));
    await whenIdle(() => wishedKey === key && show(key, image));
    await refresh();
  } catch (error) {
    if (wishedKey === key) wishedKey = openKey;
    report(error);
  }
}

async function loadImages() {
  const { folder, images } = await getJson("/images");
  Object.assign(state, { images, image: null });
  fillStrip(open);
  if (!images.length) return notice("There are no images yet", `Put PNG, JPEG or TIFF files into ${folder}`);
  await open((images.find(({ key }) => `#${key}` === location.hash) ?? images[0]).key);
}

async function busy(text, work) {
  if (busyWith) return;
  busyWith = text;
  changed();
  await work().catch(report);
  busyWith = "";
  changed();
}

async function nextSpot() {
  const spot = await post("/spot", {});
  await open(spot.image);
  state.spot = spot;
  await whenIdle(() => state.image?.key === spot.image && !contains(visibleWindow(), [spot.x, spot.y]) && moveTo(spot.x, spot.y));
}

async function accept() {
  const isWhole = state.image.tiles.length <= MAX_TILES_ACCEPTED_WHOLE;
  const isDone = await act({ kind: "accept", window: isWhole ? wholeImage() : visibleWindow() });
  if (isDone) toast(`${isWhole ? "The prediction" : "What is in view"} is now a label, marked as model-made. Undo takes it back.`);
}

/** Undo or redo. An action on another image is first brought into view. */
function travel(kind) {
  const shown = state.image?.key;
  forgetTakenBack();
  return inTurn(async (send) => {
    const [next, { prompt }] = [state.server[kind], state];
    if (!next) return toast(`Nothing to ${kind}.`);
    if (next.image && next.image !== shown) {
      if (!state.images.some(({ key }) => key === next.image)) await loadImages();
      await open(next.image);
      return toast(`The next thing to ${kind} is in this image: ${next.label}. Press again to ${kind} it.`);
    }
    await send({ kind });
    if (kind === "undo") state.prompt = prompt?.before;
    toast(`${kind === "undo" ? "Undone" : "Redone"}: ${next.label}`, { isBrief: true });
  });
}

/** What is not saved yet goes first: a stroke in progress, a corner, a click that waits for its outline. */
function undo() {
  if (cancel()) return;
  if (canTakeBack()) takeBack();
  else if (clicks.waiting.pop()) changed();
  else travel("undo");
}

function abandon() {
  if (cancel()) return;
  if (canTakeBack()) takeBack(Infinity);
  set({ spot: null, prompt: null, mode: "new", selected: new Map() });
}

function chooseTool(tool) {
  if (!["select", "brush", "eraser", "pan"].includes(tool)) state.selected.clear();
  click.hover(null);
  set({ tool, mode: "new" });
}

function step(input, steps) {
  input.stepUp(steps);
  changed();
}

const withImage = (action) => (value) => state.image && action(value);
const actions = {
  tool: chooseTool,
  mode: (mode) => set({ mode: mode === state.mode ? "new" : mode }),
  resize: (way) => step(byId("size"), 2 * way),
  fade: (way) => step(byId("opacity"), 2 * way),
  finish: () => canTakeBack() && closePolygon(),
  abandon,
  undo,
  redo: () => (canPutBack() ? putBack() : travel("redo")),
  deleteObjects: () => (canTakeBack() ? takeBack() : deleteObjects()),
  mergeObjects,
  chooseClass: (place) => choose(activeClasses()[place]?.number),
  nextClass: chooseNext,
  addClass,
  rename,
  recolor,
  deleteClass,
  nextImage: (way) => state.images.length && open(state.images.at((state.images.findIndex(({ key }) => key === wishedKey) + way) % state.images.length).key),
  nextSpot: () => busy("Looking for the spot most worth painting…", nextSpot),
  accept: withImage(() => busy("Accepting the prediction…", accept)),
  zoomIn: withImage(() => zoomBy(1.4)),
  zoomOut: withImage(() => zoomBy(1 / 1.4)),
  fit: withImage(fit),
  pan: withImage(([across, down]) => panBy(across * PAN_STEP, down * PAN_STEP)),
  holdSpace(isHeld) {
    held.space = isHeld;
    changed();
  },
  peek: (isPeeking) => set({ isPeeking }),
  toggle: (id) => byId(id).click(),
  display: () => byId("display").toggleAttribute("open"),
  train: () => startJob("train"),
  masks: () => startJob("masks"),
  onnx: () => startJob("onnx"),
  cancel: () => change("/cancel"),
  report: showReport,
  help: () => dialog("help").showModal(),
  reload: () => loadImages().catch(report),
};

const sessionKey = () => `session ${state.server.painting}`;

/** What a reload keeps. */
function remember() {
  const { tool, chosenClass, polygons } = state;
  sessionStorage.setItem(sessionKey(), JSON.stringify({ tool, chosenClass, polygons, size: control("size").value, place: { ...view, key: openKey } }));
}

function showAll() {
  updateLayers();
  pruneSelection();
  encodeView();
  showClasses();
  showStrip(openKey);
  showTraining();
  showBars(busyWith || (wishedKey === openKey ? "" : "Opening the image…"));
  remember();
  redraw();
}

await refresh();
const { place, size = control("size").value, ...remembered } = JSON.parse(sessionStorage.getItem(sessionKey())) ?? {};
Object.assign(state, remembered);
control("size").value = size;
addEventListener("input", changed);
startDisplay();
byId("reclass").addEventListener("change", () => {
  if (control("reclass").value) reclassObjects(Number(control("reclass").value));
  control("reclass").value = "";
});
new ResizeObserver(changed).observe(canvas);
bindPointer({ brush, eraser, polygon, fill, click, select, pan: {} });
bindActions(actions);
onChange(showAll);
keepInTouch();
await actions.reload();
if (state.image && place?.key === openKey) moveTo(place.x, place.y, place.zoom);
