// A tiled canvas layer with a dot for each nucleus.
import { L } from "./leaflet.js";
import { fetchJson, getSlideUrl } from "./server.js";

const MAX_CACHED_TILES = 64;
const DOT_RADIUS_UM = 2;
const DOT_BORDER_COLOUR = "#10161f";
// By class index: positive, negative, not tumour, and the same three outside the scored area.
const DOT_STYLES = [
  { layer: "cells", fill: "#ffb000" },
  { layer: "cells", fill: "#56c4ff" },
  { layer: "left_out" },
  { layer: "left_out" },
  { layer: "left_out" },
  { layer: "left_out" },
];

function drawDots(canvas, cells, { scale, left, top, radius, hiddenLayers }) {
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, canvas.width, canvas.height);
  const sprites = DOT_STYLES.map((dot) => !hiddenLayers.has(dot.layer) && createSprite(dot, radius));
  const halfSize = Math.ceil(radius) + 2;
  cells.classes.forEach((classIndex, index) => {
    const [x, y] = [cells.x[index] * scale - left, cells.y[index] * scale - top];
    if (sprites[classIndex])
      context.drawImage(
        sprites[classIndex],
        Math.round(x) - halfSize,
        Math.round(y) - halfSize,
        2 * halfSize,
        2 * halfSize,
      );
  });
}

// Return a disc for a counted cell, or without `fill` a ring for an excluded nucleus.
function createSprite({ fill }, radius) {
  const halfSize = Math.ceil(radius) + 2;
  const canvas = new OffscreenCanvas(2 * halfSize * devicePixelRatio, 2 * halfSize * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.arc(halfSize, halfSize, radius, 0, 2 * Math.PI);
  const lineWidth = Math.min(1, radius / 4);
  if (fill) Object.assign(context, { fillStyle: fill }).fill();
  Object.assign(context, { strokeStyle: DOT_BORDER_COLOUR, lineWidth: fill ? lineWidth : 2.6 * lineWidth }).stroke();
  if (!fill) Object.assign(context, { strokeStyle: "white", lineWidth: 1.3 * lineWidth }).stroke();
  return canvas.transferToImageBitmap();
}

export const CellLayer = L.GridLayer.extend({
  initialize(slug, { mpp, hiddenLayers, onError, ...options }) {
    L.setOptions(this, options);
    Object.assign(this, { slug, mpp, hiddenLayers, onError, tileCache: new Map(), canvases: new Map(), version: 0 });
    this.on("tileunload", ({ tile }) => this.canvases.delete(tile));
  },

  createTile(coords, done) {
    const sidePx = this.options.tileSize * devicePixelRatio;
    const canvas = createHtml("canvas", { width: sidePx, height: sidePx });
    this.canvases.set(canvas, coords);
    this.drawTile(canvas, coords).then(() => done(null, canvas));
    return canvas;
  },

  fetchCells(path) {
    if (this.tileCache.size > MAX_CACHED_TILES) this.tileCache.clear();
    if (!this.tileCache.has(path)) this.tileCache.set(path, fetchJson(getSlideUrl(this.slug, path)));
    return this.tileCache.get(path);
  },

  // Above zoom 0, a tile is a subdivision of a level-0 tile.
  async drawTile(canvas, { x, y, z }) {
    const [version, subdivisions, sidePx] = [this.version, 2 ** Math.max(0, z), this.options.tileSize];
    try {
      const cells = await this.fetchCells(
        `cells/${Math.max(0, -z)}/${Math.floor(x / subdivisions)}/${Math.floor(y / subdivisions)}`,
      );
      if (version !== this.version || !this.canvases.has(canvas)) return;
      const radius = Math.max(1.6, Math.min(5, (DOT_RADIUS_UM / this.mpp) * 2 ** z));
      const offset = { left: (x % subdivisions) * sidePx, top: (y % subdivisions) * sidePx };
      drawDots(canvas, cells, { scale: subdivisions / 10, ...offset, radius, hiddenLayers: this.hiddenLayers });
    } catch (error) {
      this.tileCache.clear();
      if (this.canvases.has(canvas)) this.onError(error);
    }
  },

  // The old dots stay until the new ones are fetched, to avoid flicker.
  repaint({ refetch }) {
    this.version += 1;
    if (refetch) this.tileCache.clear();
    for (const [canvas, coords] of this.canvases) this.drawTile(canvas, coords);
  },
});
