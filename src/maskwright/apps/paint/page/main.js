// Opening images, what the buttons and keys do, and what the page says.

import { Refusal, act, change, getJson, keepInTouch, offlineAdvice, post, refresh, report, unsaved } from "./api.js";
import { addClass, choose, chooseNext, deleteClass, recolor, rename, showClasses } from "./classes.js";
import { showDisplay, startDisplay } from "./display.js";
import { bindKeys } from "./keys.js";
import { hasPrediction, isAllPredicted, imagery, prediction, updateLayers, visibleTiles } from "./layers.js";
import { redraw } from "./render.js";
import { activeClasses, brushWidth, byId, changed, control, dialog, focused, onChange, state, targetOf, toast } from "./state.js";
import { fillStrip, showStrip } from "./strip.js";
import { abandon, finish, held } from "./tools.js";
import { showReport, showTraining, startJob } from "./training.js";
import { canvas, firstView, fit, moveTo, panBy, view, visibleWindow, zoomBy } from "./view.js";

const PAN_STEP = 120;
const MOST_TILES_ACCEPTED_WHOLE = 16;
let openKey = null;
let busyWith = "";

function notice(title, text = "") {
  byId("notice").hidden = !title;
  byId("notice").querySelector("h1").textContent = title;
  byId("notice").querySelector("p").textContent = text;
}

async function open(key) {
  if (key === state.image?.key && key === openKey) return;
  finish();
  openKey = key;
  const { name } = state.images.find((image) => image.key === key);
  history.replaceState(null, "", `/#${key}`);
  document.title = `${name} - Maskwright paint`;
  try {
    const image = await getJson("/image", { image: key });
    if (openKey !== key) return;
    finish();
    state.image = { key, name, ...image };
    notice("");
    showDisplay(state.image);
    firstView();
    await refresh();
  } catch (error) {
    if (!(error instanceof Refusal)) return report(error);
    state.image = null;
    notice("This image cannot be opened", `${error.message} You can go on with another one below.`);
    changed();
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
  const [top, left, height, width] = visibleWindow();
  state.spot = spot;
  if (spot.y < top || spot.y > top + height || spot.x < left || spot.x > left + width) moveTo(spot.x, spot.y);
}

async function accept() {
  const isWhole = state.image.tiles.length <= MOST_TILES_ACCEPTED_WHOLE;
  const before = state.server.version;
  await act("accept", { window: isWhole ? [0, 0, state.image.height, state.image.width] : visibleWindow() });
  if (state.server.version > before) toast(`${isWhole ? "The prediction" : "What is in view"} is now a label, marked as model-made. Undo takes it back.`);
}

function step(input, steps) {
  input.stepUp(steps);
  changed();
}

function set(changes) {
  Object.assign(state, changes);
  changed();
}

const withImage = (action) => (value) => state.image && action(value);
const actions = {
  tool: (tool) => [finish(), set({ tool })],
  resize: (way) => step(byId("size"), 2 * way),
  fade: (way) => step(byId("opacity"), 2 * way),
  finish,
  abandon,
  undo: () => (state.drawing ? abandon() : act("undo")),
  redo: () => act("redo"),
  chooseClass: (place) => choose(activeClasses()[place]),
  nextClass: chooseNext,
  addClass,
  rename,
  recolor,
  deleteClass,
  nextImage: (way) => state.images.length && open(state.images.at((state.images.findIndex(({ key }) => key === openKey) + way) % state.images.length).key),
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
  display: () => byId("display").toggleAttribute("open") && byId("contrast").focus(),
  train: () => startJob("train"),
  masks: () => startJob("masks"),
  onnx: () => startJob("onnx"),
  cancel: () => change("/cancel"),
  report: showReport,
  help: () => dialog("help").showModal(),
  reload: () => loadImages().catch(report),
};

function hint() {
  if (!state.isOnline) return `${offlineAdvice()} Your strokes wait here until then.`;
  if (busyWith || !state.image) return busyWith;
  if (!imagery.visible().length && imagery.missing().length) return "Loading the image…";
  if (state.drawing?.tool === "polygon") return "Click the corners. Enter or a double click closes the polygon.";
  if (state.spot?.image === state.image.key) return state.spot.said;
  const isPainted = Object.keys(state.server.painted).length > 0;
  if (!isPainted && !state.server.hasStart) return "Paint a stroke on something that you want to find. Then press 2, and paint one on something else.";
  const unseen = prediction.missing().filter(({ id }) => !prediction.pieces.has(id)).length;
  if (unseen) return visibleTiles().length > 1 ? `The model is looking at the image: ${unseen} to go…` : "The model is looking at the image…";
  if (!hasPrediction() && !prediction.missing().length) return "Choose another class, and paint a stroke of that too.";
  return isAllPredicted() ? "" : "Only the middle is predicted. Zoom in on the part that you want to see.";
}

function showAll() {
  updateLayers();
  showClasses();
  showStrip(openKey);
  showTraining();
  for (const button of document.querySelectorAll("[data-tool]")) button.ariaPressed = String(button.getAttribute("data-tool") === state.tool);
  const waiting = unsaved().length;
  const isCurrent = Boolean(state.image) && !waiting && !prediction.missing().length;
  const canPredict = Boolean(state.image) && hasPrediction();
  byId("saved").textContent = waiting ? (state.isOnline ? "Saving…" : `${waiting} not saved yet`) : "All saved";
  byId("saved").className = waiting && !state.isOnline ? "unsaved" : "";
  control("undo").disabled = !state.server.undo;
  control("redo").disabled = !state.server.redo;
  control("next-spot").disabled = control("accept").disabled = !canPredict;
  control("size-shown").value = `${brushWidth()} px`;
  byId("zoom").textContent = `${Math.round(100 * view.zoom)}%`;
  byId("hint").textContent = hint();
  canvas.ariaBusy = String(!isCurrent);
  canvas.classList.toggle("pan", state.tool === "pan" || held.space);
  redraw();
}

addEventListener("click", (event) => {
  const { action, tool } = targetOf(event).closest("button")?.dataset ?? {};
  const isByPointer = event.detail > 0;
  if (isByPointer && focused().matches("button, summary, input[type=range], input[type=checkbox], input[readonly]")) focused().blur();
  if (tool) actions.tool(tool);
  if (action) actions[action]();
});
addEventListener("input", changed);
startDisplay();
new ResizeObserver(changed).observe(canvas);
bindKeys(actions);
onChange(showAll);
await refresh();
keepInTouch();
await actions.reload();
