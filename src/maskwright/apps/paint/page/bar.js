// The bars above the image: the tools, their options, what is saved, and a hint on what to do next.

import { isChanging, offlineAdvice, unsaved } from "./api.js";
import { clicks, isEncoding, isMissing } from "./click.js";
import { hasPrediction, imagery, ink, isAllPredicted, prediction, visibleTiles } from "./layers.js";
import { held } from "./pointer.js";
import { brushWidth, byId, control, state, write } from "./state.js";
import { canClose, canPutBack, canTakeBack, corners } from "./tools.js";
import { canvas, view } from "./view.js";

function clickHint() {
  if (isMissing()) return "";
  if (state.server.click.status === "loading") return state.server.click.advice;
  if (isEncoding()) return "Looking at this view… You can click already, or paint on.";
  if (state.prompt) return "Shift+click adds to this object, and Alt+click removes. A plain click starts the next.";
  return "Click an object, or drag a box around it. Zoom in on small ones.";
}

function toolHint() {
  const { tool, selected } = state;
  if (tool === "click") return clickHint();
  if (tool === "polygon") return canClose() ? "Enter or a click on the first corner closes it. Corners can be dragged." : "Click the corners.";
  if (tool === "select" && selected.size) return selected.size > 1 ? `${selected.size} objects are selected.` : "Drag a line across it to split it. The brush adds to it.";
  if (tool === "select") return state.server.objects ? "Click an object. Shift+click selects more." : "This image has no objects. Click and Polygon make them.";
  if (clicks.waiting.length) return "Your click gets its outline in a moment…";
  if (corners().length) return "An unfinished polygon waits here. Choose Polygon to close it or drop it.";
  if (tool === "brush" && selected.size === 1) return "The brush adds to the selected object.";
  return "";
}

function modelHint() {
  if (state.spot?.image === state.image.key) return state.spot.said;
  const isPainted = Object.keys(state.server.painted).length > 0;
  if (!isPainted && !state.server.hasStart) return "Paint a stroke on something that you want to find. Then choose class 2, and paint one on something else.";
  const unseen = prediction.missing().filter(({ id }) => !prediction.pieces.has(id)).length;
  if (unseen) return visibleTiles().length > 1 ? `The model is looking at the image: ${unseen} to go…` : "The model is looking at the image…";
  if (!hasPrediction() && !prediction.missing().length) return "Choose another class, and paint a stroke of that too.";
  if (!isAllPredicted()) return "Only the middle is predicted. Zoom in on the part that you want to see.";
  return state.tool === "brush" && state.server.objects ? "A stroke belongs to no object. To add to an object, select it first." : "";
}

function hint(busyWith) {
  if (!state.isOnline) return `${offlineAdvice()} Your strokes wait here until then.`;
  if (busyWith || !state.image) return busyWith;
  if (!imagery.visible().length && imagery.missing().length) return "Loading the image…";
  return toolHint() || modelHint();
}

function showOptions() {
  const { tool, mode, selected } = state;
  for (const button of document.querySelectorAll("button[data-action=tool], button[data-action=mode]")) {
    button.ariaPressed = String([tool, mode].includes(button.getAttribute("value")));
  }
  for (const options of document.querySelectorAll("[data-for]")) options.toggleAttribute("hidden", !options.getAttribute("data-for").includes(tool));
  control("size-shown").value = `${brushWidth()} px`;
  control("close").disabled = !canClose();
  control("drop").disabled = !corners().length;
  control("merge").disabled = selected.size < 2;
  control("delete").disabled = control("reclass").disabled = !selected.size;
  byId("deselect").hidden = !selected.size || tool === "select";
  byId("advice").hidden = tool !== "click" || !isMissing();
  write(byId("advice").querySelector("p"), state.server.click?.advice ?? "");
}

export function showBars(busyWith) {
  showOptions();
  const waiting = unsaved().length;
  const isSaving = isChanging() || clicks.waiting.length > 0;
  const isStuck = waiting > 0 && (!state.isOnline || !isSaving);
  write(byId("saved"), isStuck ? `${waiting} not saved yet` : !state.isOnline ? "No server" : isSaving ? "Saving…" : "All saved");
  byId("saved").className = isStuck || !state.isOnline ? "unsaved" : "";
  for (const [id, isLocal] of Object.entries({ undo: canTakeBack() || clicks.waiting.length > 0, redo: canPutBack() })) {
    const next = state.server[id];
    Object.assign(byId(id), { disabled: !isLocal && !(next && state.isOnline), title: next && !isLocal ? next.label : "" });
  }
  control("next-spot").disabled = control("accept").disabled = !state.image || !state.isOnline || !hasPrediction();
  byId("get-labels").inert = !state.isOnline || waiting > 0 || !Object.keys(state.server.painted).length;
  write(byId("objects"), state.image ? `${state.server.objects} object${state.server.objects === 1 ? "" : "s"} here` : "");
  write(byId("zoom"), `${Math.round(100 * view.zoom)}%`);
  write(byId("hint"), hint(busyWith));
  canvas.ariaBusy = String(!state.image || Boolean(busyWith) || isSaving || waiting > 0 || [ink, prediction].some((layer) => layer.missing().length));
  canvas.dataset.tool = held.space ? "pan" : state.tool;
}
