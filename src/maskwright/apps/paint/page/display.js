// Contrast and bands. They change only what is seen, and the browser keeps them for each painting.

import { byId, changed, control, element, state } from "./state.js";
import { visibleWindow } from "./view.js";

/** `contrast` is the slider's value, a power of 2. `stretches` has the window that sets black and white, by image. */
const usual = () => ({ bands: null, contrast: 0, brightness: 0, stretches: {} });
const storageKey = () => `display ${state.server.painting}`;
const selects = () => [...byId("bands").querySelectorAll("select")];
let settings = usual();
let shownImage = null;

function apply() {
  const { key, bands: names, shown } = shownImage;
  const bands = settings.bands?.every((band) => band < names.length) ? settings.bands : null;
  selects().forEach((select, place) => {
    select.selectedIndex = (bands ?? shown)[place];
  });
  control("contrast").valueAsNumber = settings.contrast;
  control("brightness").valueAsNumber = settings.brightness;
  state.display = { bands, contrast: 2 ** settings.contrast, brightness: settings.brightness, stretch_to: settings.stretches[key] ?? null };
  changed();
}

function change(changes) {
  if (!state.image) return;
  settings = { ...settings, ...changes };
  apply();
  localStorage.setItem(storageKey(), JSON.stringify(settings));
}

const stretchToView = () =>
  state.image && change({ contrast: 0, brightness: 0, stretches: { ...settings.stretches, [state.image.key]: visibleWindow() } });

export function startDisplay() {
  byId("display").append(
    element("div", { className: "row" },
      element("button", { id: "stretch", title: "Take black and white from the part that is in view", onclick: stretchToView }, "Fit to the view"),
      element("button", { id: "reset-display", onclick: () => change(usual()) }, "Reset")),
  );
  for (const id of ["contrast", "brightness"]) byId(id).addEventListener("input", () => change({ [id]: control(id).valueAsNumber }));
  byId("bands").addEventListener("input", () => change({ bands: selects().map((select) => select.selectedIndex) }));
}

/** For the image that has just been opened. */
export function showDisplay(image) {
  shownImage = { key: state.image?.key, ...image };
  settings = { ...usual(), ...JSON.parse(localStorage.getItem(storageKey())) };
  byId("bands").hidden = image.bands.length < 2;
  for (const select of selects()) select.replaceChildren(...image.bands.map((name) => element("option", {}, name)));
  apply();
}
