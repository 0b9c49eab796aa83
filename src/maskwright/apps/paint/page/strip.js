// The thumbnails. Their predictions are fetched only while nothing else is going on.

import { get, getJson, getRaster } from "./api.js";
import { classBitmap } from "./colors.js";
import { Layer, hasPrediction, prediction, tilesOf } from "./layers.js";
import { byId, changed, element, state } from "./state.js";

const IDLE_MILLISECONDS = 2000;
const MAX_TILES = 16;
const STEP = 4;
const ALPHA = 130;
const MARKS = { model: "model-made", hand: "painted", click: "painted", file: "loaded" };

const entries = new Map();
const inSight = new Set();
let isLoading = false;
let current = null;

const watcher = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) inSight[isIntersecting ? "add" : "delete"](entries.get(target.getAttribute("data-key")));
  changed();
}, { root: byId("strip") });

const guesses = new Layer({
  wanted: () => [...inSight].flatMap(({ image }) => (image?.tiles.length <= MAX_TILES ? tilesOf(image, { step: STEP }) : [])),
  stamp: () => state.server.version,
  fetchPiece: (query) => getRaster("/overlay", query),
  mustWait: () =>
    Boolean(state.drawing) ||
    performance.now() - state.lastActive < IDLE_MILLISECONDS ||
    state.server.job?.status === "running" ||
    !state.image ||
    !hasPrediction() ||
    prediction.missing().length > 0,
});

export function fillStrip(open) {
  watcher.disconnect();
  inSight.clear();
  const buttons = document.createDocumentFragment();
  for (const { key, name } of state.images) {
    const canvas = element("canvas", { width: 0 });
    const button = element("button", { title: name, onclick: () => open(key) }, canvas, element("span", {}, name.split("/").at(-1)));
    button.dataset.key = key;
    entries.set(key, { key, button, canvas });
    watcher.observe(buttons.appendChild(button));
  }
  byId("strip").replaceChildren(buttons);
}

async function loadNext() {
  const entry = [...inSight].find((one) => !one.wasTried);
  if (isLoading || !entry || !state.isOnline) return;
  isLoading = entry.wasTried = true;
  try {
    const image = { key: entry.key, ...(await getJson("/image", { image: entry.key })) };
    Object.assign(entry, { bitmap: await createImageBitmap(await (await get("/thumbnail", { image: entry.key })).blob()), image });
  } catch {
    entry.isUnreadable = true;
  }
  isLoading = false;
  changed();
}

function draw(entry) {
  const { canvas, bitmap, image } = entry;
  const pieces = [...guesses.pieces.values()].filter(({ query, content }) => query.image === entry.key && content);
  const drawn = JSON.stringify([pieces.map(({ stamp }) => stamp), state.server.classes]);
  if (entry.drawn === drawn) return;
  entry.drawn = drawn;
  const context = Object.assign(canvas, { width: bitmap.width, height: bitmap.height }).getContext("2d");
  const [top, left, height, width] = image.thumbnail;
  context.drawImage(bitmap, 0, 0);
  context.scale(bitmap.width / width, bitmap.height / height);
  for (const { content, window } of pieces) context.drawImage(classBitmap(content, ALPHA), window[1] - left, window[0] - top, window[3], window[2]);
}

export function showStrip(openKey) {
  const isModelGone = state.image && !prediction.missing().length && !hasPrediction();
  if (isModelGone) guesses.pieces.clear();
  if (current !== entries.get(openKey)) {
    current?.button.removeAttribute("aria-current");
    current = entries.get(openKey);
    current?.button.setAttribute("aria-current", "true");
    current?.button.scrollIntoView({ inline: "nearest" });
  }
  for (const entry of inSight) {
    const origin = Object.keys(MARKS).find((one) => state.server.painted[entry.key]?.includes(one));
    if (origin || entry.isUnreadable) entry.button.dataset.mark = MARKS[origin] ?? "unreadable";
    else delete entry.button.dataset.mark;
    if (entry.bitmap) draw(entry);
  }
  loadNext();
  guesses.update();
}
