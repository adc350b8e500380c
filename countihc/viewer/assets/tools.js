// The toolbar, and each tool's pointer handling on the map.
import { L, formatWkt } from "./leaflet.js";
import { showToast } from "./server.js";
import { ANNOTATION_STYLES } from "./shapes.js";

const DRAWING_HINT = "Drag around it, or click its corners and press Enter.";
const TOOLS = {
  move: { label: "Move", key: "v" },
  tumour: {
    label: "Tumour",
    key: "t",
    drawsPolygon: true,
    hint: `Only what is outlined as tumour is scored. ${DRAWING_HINT}`,
  },
  excluded: { label: "Exclude", key: "x", drawsPolygon: true, hint: `Leave an area out. ${DRAWING_HINT}` },
  control: { label: "Control", key: "c", drawsPolygon: true, hint: `Score a control apart. ${DRAWING_HINT}` },
  cell: { label: "Cell", key: "m", classes: true, hint: "Click a nucleus's dot." },
  add: { label: "Add", key: "a", classes: true, hint: "Click a nucleus that has no dot." },
  lasso: { label: "Lasso", key: "l", drawsPolygon: true, classes: true, hint: "Drag around nuclei." },
  checked: {
    label: "Checked",
    key: "f",
    drawsPolygon: true,
    hint: `Mark an area where every dot is right. ${DRAWING_HINT}`,
  },
  core: { hint: "Click where the core's centre is." },
};
const CLASS_LABELS = { positive: "Positive", negative: "Negative", other: "Not tumour", removed: "Remove" };
const MIN_DRAG_PX = 6; // A shorter movement is a click.
const CLOSE_RADIUS_PX = 9;
const SIMPLIFY_TOLERANCE_PX = 1.2;

// An annotation replaces any with the same name, so two reviewers' names must not collide.
const createUniqueName = (kind) => `${kind}-${crypto.randomUUID().slice(0, 8)}`;

export class Tools {
  name = "move";
  cellClass = "positive";
  #points = [];
  #press = null;
  #listeners = new AbortController();

  constructor(map, screen) {
    Object.assign(this, { map, screen, leaflet: map.leaflet });
    this.line = L.polyline([], { weight: 2.5, interactive: false }).addTo(this.leaflet);
    const handlers = {
      pointerdown: this.#onPointerDown,
      pointermove: this.#onPointerMove,
      pointerup: this.#onPointerUp,
      pointercancel: this.#clearDrawing,
    };
    for (const [type, handler] of Object.entries(handlers)) {
      const listener = (event) => TOOLS[this.name].drawsPolygon && event.isPrimary && handler.call(this, event);
      getElement("map").addEventListener(type, listener, { signal: this.#listeners.signal });
    }
    this.leaflet.on("click", ({ latlng }) => this.#onClick(latlng));
    this.activate("move");
  }

  activate(name) {
    const { drawsPolygon } = TOOLS[name];
    this.name = name;
    if (name === "add" && this.cellClass === "removed") this.cellClass = "positive";
    this.#clearDrawing();
    this.line.setStyle({ color: ANNOTATION_STYLES[name]?.color ?? "#1c2430" });
    this.leaflet.dragging[drawsPolygon ? "disable" : "enable"]();
    this.leaflet.doubleClickZoom[name === "move" ? "enable" : "disable"]();
    getElement("map").dataset.tool = name;
    this.render();
  }

  #getClassLabels() {
    if (this.screen.state?.has_classes === false) return { negative: "Nucleus", removed: CLASS_LABELS.removed };
    return CLASS_LABELS;
  }

  #selectClass(to) {
    this.cellClass = to;
    this.activate(TOOLS[this.name].classes && !(this.name === "add" && to === "removed") ? this.name : "cell");
  }

  render() {
    const classes = this.#getClassLabels();
    if (!(this.cellClass in classes)) this.cellClass = "negative";
    const createButton = (label, title, isPressed, onclick) => {
      const node = createHtml("button", { title, "aria-pressed": isPressed }, label);
      return Object.assign(node, { onclick, disabled: !this.screen.state?.has_counts });
    };
    const toolButtons = Object.entries(TOOLS).map(([name, { label, key }]) => {
      return (
        label && createButton(label, `${label} (${key.toUpperCase()})`, name === this.name, () => this.activate(name))
      );
    });
    const classButtons = Object.entries(classes).map(([to, label], index) => {
      const content = [createHtml("i", { class: `key ${to}` }), label];
      return (
        !(this.name === "add" && to === "removed") &&
        createButton(content, index + 1, to === this.cellClass, () => this.#selectClass(to))
      );
    });
    const createGroup = (nodes) => createHtml("div", { class: "group" }, nodes);
    const wholeSlideButton = createButton("Whole slide", "Whole slide (W)", null, () =>
      this.map.fitToBounds(this.map.tissueBounds),
    );
    const undoButton = createButton("Undo", "Undo your last change (Ctrl+Z)", null, () => this.screen.undoLast());
    replaceContent(
      getElement("tools"),
      createGroup(toolButtons.slice(0, 4)),
      createGroup(toolButtons.slice(4)),
      undoButton,
      Object.assign(wholeSlideButton, { disabled: false }),
    );
    const { hint, classes: hasClasses } = TOOLS[this.name];
    replaceContent(getElement("hint"), hasClasses && createGroup(classButtons), createHtml("span", {}, hint)).hidden =
      !hint;
  }

  #onClick({ lng: x, lat: y }) {
    if (this.name === "move") return this.screen.setSelection(null);
    if (TOOLS[this.name].drawsPolygon) return;
    if (!this.map.bounds.contains([y, x])) return showToast("That place is outside the image.");
    if (this.name === "core") {
      this.screen.submitEdit({ kind: "move_core", name: this.screen.selected.name, x, y });
      return this.activate("move");
    }
    if (!this.map.isCellLayerVisible) return showToast("Zoom in until the cells show.");
    this.screen.submitEdit({ kind: this.name === "add" ? "add_cell" : "click_cell", x, y, to: this.cellClass });
  }

  #onPointerDown(event) {
    if (event.button || event.target.closest(".leaflet-control")) return;
    getElement("map").setPointerCapture(event.pointerId);
    this.#press = { origin: this.leaflet.mouseEventToContainerPoint(event), isDragging: false };
  }

  #onPointerMove(event) {
    const [press, position] = [this.#press, this.leaflet.mouseEventToContainerPoint(event)];
    if (press && !press.isDragging && position.distanceTo(press.origin) > MIN_DRAG_PX) {
      press.isDragging = true;
      this.#points.push(this.leaflet.containerPointToLatLng(press.origin));
    }
    const point = this.leaflet.containerPointToLatLng(position);
    if (press?.isDragging) this.#points.push(point);
    if (this.#points.length) this.line.setLatLngs([...this.#points, point]);
  }

  #onPointerUp() {
    const press = this.#press;
    if (!press) return;
    this.#press = null;
    const isAt = (point) =>
      point && this.leaflet.latLngToContainerPoint(point).distanceTo(press.origin) < CLOSE_RADIUS_PX;
    if (press.isDragging || isAt(this.#points[0]) || isAt(this.#points.at(-1))) return this.#finishPolygon();
    this.#points.push(this.leaflet.containerPointToLatLng(press.origin));
    this.line.setLatLngs(this.#points);
  }

  #clearDrawing() {
    this.#points = [];
    this.#press = null;
    this.line.setLatLngs([]);
  }

  #removeLastVertex() {
    this.#points.pop();
    this.line.setLatLngs(this.#points);
  }

  #finishPolygon() {
    const screenPoints = L.LineUtil.simplify(
      this.#points.map((point) => this.leaflet.project(point)),
      SIMPLIFY_TOLERANCE_PX,
    );
    this.#clearDrawing();
    if (screenPoints.length < 3) return showToast("An outline needs three corners or more.");
    const shape = formatWkt([[screenPoints.map((point) => this.leaflet.unproject(point))]]);
    if (this.name === "lasso") return this.screen.submitEdit({ kind: "mark_cells", shape, to: this.cellClass });
    const editFields =
      this.name === "checked" ? { kind: "check_area" } : { kind: "draw", meaning: this.name, is_new: true };
    this.screen.submitEdit({ ...editFields, name: createUniqueName(this.name), shape });
    // The click event for this pointerup is still pending, and would select the shape under it.
    setTimeout(() => this.activate("move"));
  }

  // Return the handler for `key`, if there is one.
  getKeyHandler({ key }) {
    if (key === "Enter" && this.#points.length) return () => this.#finishPolygon();
    if ((key === "Backspace" || key === "Delete") && this.#points.length) return () => this.#removeLastVertex();
    if (key === "Escape" && this.#points.length) return () => this.#clearDrawing();
    if (key === "Escape" && this.name !== "move") return () => this.activate("move");
    if (!this.screen.state?.has_counts) return null;
    const name = Object.keys(TOOLS).find((tool) => TOOLS[tool].key === key);
    const to = Object.keys(this.#getClassLabels())[key - 1];
    return name ? () => this.activate(name) : to && (() => this.#selectClass(to));
  }

  remove() {
    this.#listeners.abort();
  }
}
