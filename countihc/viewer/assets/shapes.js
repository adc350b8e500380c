// The map's vector overlays (annotations, TMA cores, hotspot), and vertex editing.
import { L, loadLeafletDraw, formatWkt } from "./leaflet.js";
import { showToast } from "./server.js";

export const ANNOTATION_STYLES = {
  tumour: { label: "Tumour", color: "#d55e00" },
  excluded: { label: "Exclusion", color: "#1c2430", dashArray: "7 6" },
  control: { label: "Control", color: "#0072b2", dashArray: "12 5 2 5" },
  checked: { label: "Fully checked", color: "#009e73", dashArray: "2 6" },
};
const MAX_EDITABLE_POINTS = 1500;
const MIN_LABEL_RADIUS_PX = { name: 13, all: 34 }; // A core's radius on the screen.

export class Shapes {
  #editing = null;

  // `screen` holds the selection, and submits the edits.
  constructor(map, screen) {
    Object.assign(this, { map, screen });
    this.handles = L.layerGroup().addTo(map.leaflet);
    map.leaflet.on("zoomend", () => this.#updateLabelDetail());
  }

  #makeSelectable(layer, kind, name) {
    return layer.on("click", (event) => {
      if (this.screen.tools.name !== "move") return;
      L.DomEvent.stop(event);
      this.screen.setSelection({ kind, name });
    });
  }

  #isSelected = (kind, name) => this.screen.selected?.kind === kind && this.screen.selected.name === name;

  #createAnnotationLayer({ name, meaning, polygons }) {
    const { color, dashArray } = ANNOTATION_STYLES[meaning];
    const style = { color, dashArray, weight: this.#isSelected("outline", name) ? 4.5 : 2.5 };
    const fillOpacity = meaning === "excluded" ? 0.25 : 0;
    return this.#makeSelectable(L.polygon(polygons, { ...style, fillOpacity }), "outline", name);
  }

  #createCoreLayer(core, row) {
    const needsReview = row?.status === "needs_review";
    const style = {
      color: core.missing ? "#6b7585" : needsReview ? "#b37400" : "#0072b2",
      dashArray: core.missing ? "4 5" : null,
      weight: this.#isSelected("core", core.name) ? 4.5 : 1.8,
      fillOpacity: 0,
    };
    const isRound = core.missing || !core.polygons.length;
    const border = isRound
      ? L.circle([core.y, core.x], { ...style, radius: core.radius })
      : L.polygon(core.polygons, style);
    const outcome = core.missing
      ? Object.hasOwn(this.screen.state.excluded_by, core.name)
        ? "left out"
        : "lost"
      : formatPercent(row?.score) || formatIdentifier(row?.status ?? "");
    const caseLabel = core.kind === "control" ? "control" : core.case_id;
    const label = createHtml(
      "div",
      {},
      createBold(core.name),
      caseLabel && createHtml("span", {}, caseLabel),
      createHtml("span", {}, outcome),
    );
    const icon = L.divIcon({ html: label, className: "core-label", iconSize: null });
    const marker = L.marker([core.y + core.radius, core.x], { icon, interactive: false, keyboard: false });
    return L.layerGroup([this.#makeSelectable(border, "core", core.name), marker]);
  }

  #updateLabelDetail() {
    const radiusPx = (this.coreRadius ?? 0) * 2 ** this.map.leaflet.getZoom();
    getElement("map").dataset.labels =
      radiusPx >= MIN_LABEL_RADIUS_PX.all ? "all" : radiusPx >= MIN_LABEL_RADIUS_PX.name ? "name" : "none";
  }

  render({ annotations, cores, regions, hotspot }) {
    const { groups } = this.map;
    const rows = new Map(regions.map((row) => [row.region_id, row]));
    for (const name of ["outlines", "grid", "hotspot"]) groups[name].clearLayers();
    for (const core of cores) groups.grid.addLayer(this.#createCoreLayer(core, rows.get(core.name)));
    for (const annotation of annotations) groups.outlines.addLayer(this.#createAnnotationLayer(annotation));
    if (hotspot) {
      const ring = { radius: hotspot.radius, fill: false, interactive: false };
      groups.hotspot.addLayer(L.circle([hotspot.y, hotspot.x], { ...ring, color: "white", weight: 5.5 }));
      groups.hotspot.addLayer(L.circle([hotspot.y, hotspot.x], { ...ring, color: "#cc3d8f", weight: 2.5 }));
    }
    this.coreRadius = cores[0]?.radius;
    this.#updateLabelDetail();
    // Dragging a stale handle would restore a deleted annotation or its previous shape.
    const edited = annotations.find(({ name }) => name === this.#editing?.name);
    if (this.#editing && !(edited && this.#isSelected("outline", edited.name))) this.stopEditing();
  }

  get editedName() {
    return this.#editing?.name;
  }

  // Give each point a handle. Leaflet.draw edits one ring at a time.
  async startEditing({ name, polygons }) {
    if (polygons.flat(2).length > MAX_EDITABLE_POINTS) {
      return showToast(
        "This outline has too many points to edit here: draw another or an exclusion over it, or delete it.",
      );
    }
    await loadLeafletDraw();
    this.stopEditing();
    const style = { weight: 1, color: "#1c2430", fill: false, interactive: false };
    const rings = polygons.map((polygon) => polygon.map((ring) => L.polygon(ring, style)));
    const submitShape = () => {
      const shape = formatWkt(rings.map((polygon) => polygon.map((ring) => ring.getLatLngs()[0])));
      const { meaning } = this.screen.state.annotations.find((annotation) => annotation.name === name);
      this.screen.submitEdit({ kind: "draw", name, meaning, shape });
    };
    for (const ring of rings.flat()) ring.addTo(this.handles).on("edit", submitShape).editing.enable();
    this.#editing = { name };
  }

  stopEditing() {
    this.handles.clearLayers();
    this.#editing = null;
  }
}
