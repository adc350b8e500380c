// The deep-zoom map and its raster layers. At zoom 0, a screen pixel is a level-0 pixel.
import { updateHashParams, getHashParams } from "./url.js";
import { CellLayer } from "./cells.js";
import { L, PIXEL_CRS, boxToBounds } from "./leaflet.js";
import { fetchJson, showError, getSlideUrl } from "./server.js";

const TILE_PX = 512;
const MIN_ZOOM = -14;
const MIN_SCREEN_MPP = 0.12;
const MAX_SCALE_BAR_PX = 140;
const PAN_STEP_PX = 80;
const LAYER_LABELS = {
  heat: "Heat map, from afar",
  cells: "Cells, from near",
  left_out: "Nuclei left out",
  tissue: "Tissue",
  artefacts: "Artefacts",
  outlines: "Outlines",
  hotspot: "Hotspot",
  grid: "TMA grid",
};

function addCornerControl(map, position, className) {
  const node = createHtml("div", { class: className });
  Object.assign(L.control({ position }), { onAdd: () => node }).addTo(map);
  return node;
}

const createLegendItem = (kind, label) => createHtml("span", {}, createHtml("i", { class: `key ${kind}` }), label);

export class SlideMap {
  hiddenLayers = new Set();
  groups = { outlines: L.layerGroup(), hotspot: L.layerGroup(), grid: L.layerGroup(), heat: L.layerGroup() };
  #countsKey;
  #maxHeatPercent = null;

  constructor(slug, metadata) {
    const { width, height, mpp } = metadata.image;
    Object.assign(this, { slug, metadata, mpp, bounds: boxToBounds([0, 0, width, height]) });
    this.tissueBounds = metadata.tissue_box ? boxToBounds(metadata.tissue_box) : this.bounds;
    this.minCellZoom = -Math.max(0, Math.floor(Math.log2(metadata.max_cell_layer_mpp / mpp)));
    this.leaflet = L.map("map", {
      crs: PIXEL_CRS,
      minZoom: MIN_ZOOM,
      maxZoom: Math.max(1, Math.round(Math.log2(mpp / MIN_SCREEN_MPP))),
      zoomSnap: 0.25,
      wheelPxPerZoomLevel: 90,
      maxBounds: this.bounds.pad(1),
      attributionControl: false,
      fadeAnimation: false,
      boxZoom: false,
      keyboard: false, // Leaflet would take keys only while the map has the focus.
    });
    this.leaflet.setMinZoom(Math.min(0, this.leaflet.getBoundsZoom(this.bounds)) - 1);
    ["overview", "image", "heat", "mask", "cells"].forEach((name, order) => {
      this.leaflet.createPane(name).style.zIndex = 200 + order;
    });
    this.scaleBar = addCornerControl(this.leaflet, "bottomleft", "scale-bar");
    this.legend = addCornerControl(this.leaflet, "bottomright", "legend");
    this.leaflet.on("zoomend", () => this.#renderLayers());
    this.syncFromUrl();
    this.leaflet.on("moveend", () => this.#saveViewToUrl());
    this.#addImage();
  }

  #createTileLayer(path, options) {
    const url = getSlideUrl(this.slug, path.replace("*", "{level}/{x}/{y}"));
    const defaults = { tileSize: TILE_PX, bounds: this.bounds, minZoom: MIN_ZOOM, keepBuffer: 1 };
    return L.tileLayer(url, {
      ...defaults,
      level: ({ z }) => -z,
      maxNativeZoom: 0,
      updateWhenZooming: false,
      ...options,
    });
  }

  #addImage() {
    const { tissue_box: box, coarsest_level: coarsestLevel } = this.metadata;
    if (box)
      L.imageOverlay(getSlideUrl(this.slug, "overview"), boxToBounds(box), { pane: "overview" }).addTo(this.leaflet);
    if (coarsestLevel == null) return;
    const image = this.#createTileLayer("image/*", { pane: "image", minZoom: -coarsestLevel - 0.5 }).addTo(
      this.leaflet,
    );
    image.once("tileerror", ({ tile }) =>
      fetchJson(tile.src).catch((error) => error.name === "Error" && showError(error)),
    );
  }

  syncFromUrl() {
    const { x, y, zoom, hide } = getHashParams();
    this.hiddenLayers.clear();
    for (const name of (hide ?? "").split(".")) if (name in LAYER_LABELS) this.hiddenLayers.add(name);
    if ([x, y, zoom].every((value) => Number.isFinite(+value)))
      this.leaflet.setView([+y, +x], +zoom, { animate: false });
    else this.fitToBounds(this.tissueBounds);
    this.#renderLayers();
    this.groups.cells?.repaint({ refetch: false });
  }

  fitToBounds(bounds) {
    this.leaflet.fitBounds(bounds, { padding: [24, 24], animate: false });
  }

  pan(direction, { isFast }) {
    this.leaflet.panBy(L.point(direction).multiplyBy(PAN_STEP_PX * (isFast ? 3 : 1)), { animate: false });
  }

  zoom(step) {
    this.leaflet.setZoom(this.leaflet.getZoom() + step, { animate: false });
  }

  #saveViewToUrl() {
    const { lat, lng } = this.leaflet.getCenter();
    if (getHashParams().slide === this.slug)
      updateHashParams({ x: Math.round(lng), y: Math.round(lat), zoom: this.leaflet.getZoom() });
  }

  get isCellLayerVisible() {
    return Math.round(this.leaflet.getZoom()) >= this.minCellZoom;
  }

  toggleLayers(...names) {
    const shouldHide = names.some((name) => !this.hiddenLayers.has(name));
    for (const name of names) this.hiddenLayers[shouldHide ? "add" : "delete"](name);
    updateHashParams({ hide: [...this.hiddenLayers].join(".") });
    this.#renderLayers();
    this.groups.cells?.repaint({ refetch: false });
  }

  #renderLayers() {
    const areCellsVisible = this.isCellLayerVisible;
    const visibility = { heat: !areCellsVisible && !this.hiddenLayers.has("heat"), cells: areCellsVisible };
    for (const [name, layer] of Object.entries(this.groups)) {
      if (visibility[name] ?? !this.hiddenLayers.has(name)) layer.addTo(this.leaflet);
      else layer.remove();
    }
    for (const checkbox of getElement("layers").querySelectorAll("input"))
      checkbox.checked = !this.hiddenLayers.has(checkbox.name);
    this.#renderScaleBar();
    this.#renderLegend();
  }

  #renderScaleBar() {
    const umPerPx = this.mpp / 2 ** this.leaflet.getZoom();
    const maxUm = MAX_SCALE_BAR_PX * umPerPx;
    const lengthUm = [5, 2, 1]
      .map((digit) => digit * 10 ** Math.floor(Math.log10(maxUm)))
      .find((length) => length <= maxUm);
    this.scaleBar.textContent = lengthUm >= 1000 ? `${lengthUm / 1000} mm` : `${lengthUm} µm`;
    this.scaleBar.style.width = `${lengthUm / umPerPx}px`;
  }

  #renderLegend() {
    const countedItems = this.hasClasses
      ? [createLegendItem("positive", "Positive"), createLegendItem("negative", "Negative")]
      : createLegendItem("negative", "Nucleus");
    const cellLegend = this.groups.cells && [countedItems, createLegendItem("left_out", "Left out")];
    const hasHeat = this.#maxHeatPercent && !this.hiddenLayers.has("heat");
    const heatLegend =
      hasHeat && createHtml("span", {}, "0", createHtml("i", { class: "ramp" }), `${this.#maxHeatPercent}% positive`);
    replaceContent(this.legend, this.isCellLayerVisible ? cellLegend : heatLegend).hidden =
      !this.legend.children.length;
  }

  #renderLayerControls(state) {
    const unavailable = { heat: !this.hasClasses, hotspot: !state.hotspot, grid: !state.tma };
    const checkboxes = Object.entries(LAYER_LABELS).map(([name, label]) => {
      const checkbox = Object.assign(createHtml("input", { type: "checkbox", name }), {
        onchange: () => this.toggleLayers(name),
      });
      return !unavailable[name] && createHtml("label", {}, checkbox, createHtml("i", { class: `key ${name}` }), label);
    });
    replaceContent(
      getElement("layers").lastChild,
      checkboxes,
      createMuted(createHtml("kbd", {}, "H"), " hides the dots and the heat map"),
    );
  }

  async #loadHeatMap() {
    const requestedKey = this.#countsKey;
    const heat = await fetchJson(getSlideUrl(this.slug, "heat"));
    if (requestedKey !== this.#countsKey || this.isRemoved) return;
    const overlay = L.imageOverlay(heat.image, boxToBounds(heat.box), { pane: "heat", opacity: 0.65 });
    this.groups.heat.clearLayers().addLayer(overlay);
    this.#maxHeatPercent = heat.top;
    this.#renderLegend();
  }

  // Render the layers that depend on the counts in `state`.
  render(state) {
    getElement("layers").hidden = !state.has_counts;
    if (!state.has_counts) return;
    this.hasClasses = state.has_classes;
    const isFirst = !this.groups.cells;
    if (isFirst) {
      // Leaflet rounds a zoom to choose its tiles, but not to compare it with `minZoom`.
      const gridOptions = {
        tileSize: TILE_PX,
        bounds: this.bounds,
        minZoom: this.minCellZoom - 0.5,
        updateWhenZooming: false,
      };
      const drawingOptions = { pane: "cells", mpp: this.mpp, hiddenLayers: this.hiddenLayers, onError: showError };
      this.groups.cells = new CellLayer(this.slug, { ...gridOptions, ...drawingOptions, keepBuffer: 1 });
      this.groups.tissue = this.#createTileLayer("mask/*", { pane: "mask" });
      this.groups.artefacts = this.#createTileLayer("mask/*?show=artefacts", { pane: "mask" });
    }
    if (isFirst || state.counts_key !== this.#countsKey) {
      this.#countsKey = state.counts_key;
      this.groups.cells.repaint({ refetch: true });
      if (this.hasClasses) this.#loadHeatMap().catch(showError);
    }
    this.#renderLayerControls(state);
    this.#renderLayers();
  }

  remove() {
    this.isRemoved = true;
    this.leaflet.off("moveend zoomend").stop().remove();
  }
}
