// The image, the ink and the prediction, in pieces. Each layer fetches one piece at a time, always the most
// urgent one as things are then. So nothing stale is asked for, and an old piece stays until its new one is there.

import { Refusal, get, getRaster, report, unsaved } from "./api.js";
import { changed, pause, state } from "./state.js";
import { meet, nearestFirst, visibleSquares, visibleWindow } from "./view.js";

const PIECES_KEPT = 160;
const MAX_PREDICTED = 64;
const RETRY_MILLISECONDS = 1500;

export class Layer {
  pieces = new Map();
  isFetching = false;

  /** `wanted` lists pieces, the most urgent first. One that was fetched with another `stamp` is out of date. */
  constructor({ wanted, stamp, fetchPiece, mustWait = () => false }) {
    this.wanted = wanted;
    this.stamp = stamp;
    this.fetchPiece = fetchPiece;
    this.mustWait = mustWait;
  }

  missing() {
    return state.image ? this.wanted().filter(({ id }) => this.pieces.get(id)?.stamp !== this.stamp()) : [];
  }

  async update() {
    const [piece] = this.isFetching || !state.isOnline || this.mustWait() ? [] : this.missing();
    if (!piece) return;
    this.isFetching = true;
    const stamp = this.stamp();
    try {
      this.keep({ ...piece, stamp, content: await this.fetchPiece(piece.query) });
    } catch (error) {
      if (error instanceof Refusal) {
        if (piece.query.image === state.image?.key) report(error);
        this.keep({ ...piece, stamp, content: null });
      } else await pause(RETRY_MILLISECONDS);
    }
    this.isFetching = false;
    changed();
  }

  keep(piece) {
    this.pieces.delete(piece.id);
    this.pieces.set(piece.id, piece);
    if (this.pieces.size > PIECES_KEPT) this.pieces.delete(this.pieces.keys().next().value);
  }

  /** The wanted ones come last. Those of another zoom fill in until they are there. */
  visible() {
    const window = visibleWindow();
    const wanted = new Set(this.wanted().map(({ id }) => id));
    const found = [...this.pieces.values()].filter((one) => one.content && one.query.image === state.image.key && meet(one.window, window));
    return found.sort((one, other) => Number(wanted.has(one.id)) - Number(wanted.has(other.id)));
  }
}

export function tilesOf(image, more = {}) {
  return image.tiles.map((window, tile) => ({ id: `${image.key} ${tile}`, query: { image: image.key, tile, ...more }, window }));
}

export function visibleTiles() {
  const window = visibleWindow();
  return tilesOf(state.image).filter((tile) => meet(tile.window, window));
}

export const isAllPredicted = () => visibleTiles().length <= MAX_PREDICTED;

export const imagery = new Layer({
  wanted: () => visibleSquares(devicePixelRatio),
  stamp: () => JSON.stringify(state.display),
  fetchPiece: async (query) => createImageBitmap(await (await get("/square", { ...query, display: state.display })).blob()),
});

export const ink = new Layer({
  wanted: () => visibleSquares(1),
  stamp: () => state.server.version,
  fetchPiece: (query) => getRaster("/ink", query),
});

export const prediction = new Layer({
  wanted: () => nearestFirst(nearestFirst(visibleTiles()).slice(0, MAX_PREDICTED), state.image.lastPoint),
  stamp: () => state.server.version,
  fetchPiece: (query) => getRaster("/overlay", query),
  mustWait: () => unsaved().length > 0,
});

export const hasPrediction = () => prediction.visible().some(({ content }) => content.width > 0);

export function updateLayers() {
  if (state.image && !ink.missing().length) state.wet = unsaved();
  for (const layer of [imagery, prediction, ink]) layer.update();
}
