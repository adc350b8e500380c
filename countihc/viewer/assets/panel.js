// The side panel: a slide's result, the decision on it, its annotations and its history.
import { L, boxToBounds, formatWkt } from "./leaflet.js";
import { createButton, createHeading, createSelect, createNotice, createRow, formatTime } from "./components.js";
import { ANNOTATION_STYLES } from "./shapes.js";
import { renderScopeSection, renderThresholdsSection } from "./thresholds.js";
import { renderAlignmentsSection, renderTmaSection } from "./tma.js";
import { createStatusBadges } from "./worklist.js";

const VERDICT_LABELS = { accept: "Accepted", reject: "Rejected" };
const MAX_LISTED_ANNOTATIONS = 50;
const HISTORY_PAGE_SIZE = 100;

function renderScore({ row: slide, percent: positivePercent, tma }) {
  const renderWithheld = (explanation) =>
    createRow(
      createHtml("b", { id: "score", class: "withheld" }, formatPercent(positivePercent)),
      createMuted(explanation),
    );
  if (tma && positivePercent != null) return renderWithheld("of all the cores' cells. Each case has its own score.");
  if (slide.score != null) {
    const interval =
      slide.score_low != null && `Interval: ${formatFixed(slide.score_low)} to ${formatFixed(slide.score_high)}`;
    return createRow(
      createHtml("b", { id: "score" }, formatPercent(slide.score)),
      createHtml("div", {}, slide.category, interval && createMuted(interval)),
    );
  }
  if (positivePercent == null) return null;
  return renderWithheld("of the cells. This is not a score.");
}

function formatHotspot({ hotspot_score: score }, { positive, cells }) {
  const count = `${formatInteger(positive)} / ${formatCount(cells, "cell")}`;
  return score == null ? count : `${formatPercent(score)} (${count})`;
}

function renderResultSection(screen) {
  const { row: slide, hotspot, descriptions, stale_correction_count: staleCount } = screen.state;
  const goToHotspot = ({ x, y, radius }) =>
    screen.map.fitToBounds(boxToBounds([x - radius, y - radius, 2 * radius, 2 * radius]));
  const modelValues = [
    formatPercent(slide.model_score),
    slide.model_cells != null && formatCount(slide.model_cells, "cell"),
  ];
  const intensityScores = screen.state.tma ? [] : screen.state.intensity_scores;
  const metrics = [
    ["Cells", formatInteger(slide.cells)],
    ["Positive", formatInteger(slide.positive)],
    ["All nuclei", formatInteger(slide.nuclei)],
    ["Tissue", slide.tissue_mm2 != null && `${formatFixed(slide.tissue_mm2, 2)} mm²`],
    [
      "Hotspot",
      hotspot &&
        createButton(formatHotspot(slide, hotspot), () => goToHotspot(hotspot), { class: "link", title: "Go there" }),
    ],
    ["H-score", intensityScores.includes("h_score") && formatInteger(slide.h_score)],
    ["Allred", intensityScores.includes("allred") && formatInteger(slide.allred)],
  ].filter(([, value]) => value);
  return [
    createRow(createHtml("h2", {}, slide.slide_id), createStatusBadges(slide, descriptions)),
    createMuted(
      !screen.state.tma && `Case ${slide.case_id} · `,
      slide.marker,
      slide.cells != null && !slide.validated && " · unvalidated model",
    ),
    renderScore(screen.state),
    createHtml(
      "dl",
      {},
      metrics.map(([name, value]) => createHtml("div", {}, createHtml("dt", {}, name), createHtml("dd", {}, value))),
    ),
    slide.corrections?.length > 0 &&
      createNotice("plain", `Corrected. The model's own: ${modelValues.filter(Boolean).join(" of ") || "none"}.`),
    slide.reason && createNotice("", renderMessage(slide.reason)),
    staleCount > 0 &&
      createButton("Keep the earlier corrections", () => screen.submitEdit({ kind: "keep_corrections" })),
    slide.accepted_despite &&
      createHtml(
        "details",
        { class: "soft" },
        createHtml("summary", {}, "Accepted despite"),
        renderMessage(slide.accepted_despite),
      ),
    slide.flags
      .filter((flag) => flag !== "corrected")
      .map((flag) => createMuted(createHtml("span", { class: "flag" }, formatIdentifier(flag)), descriptions[flag])),
  ];
}

function renderSignatureSection({ state }) {
  const signature = state.signature;
  if (!signature)
    return state.row.review && createNotice("plain", `${VERDICT_LABELS[state.row.review]} in the slide sheet.`);
  const description = `${VERDICT_LABELS[signature.verdict]} by ${signature.reviewer}, ${formatTime(signature.time)}.`;
  if (state.is_signature_stale)
    return createNotice("", createBold("Lapsed: "), "the result has changed. ", createHtml("s", {}, description));
  return createNotice(
    signature.verdict === "accept" ? "good" : "bad",
    description,
    signature.note && createHtml("div", { class: "note" }, signature.note),
  );
}

function renderAnnotationControls(screen, { name, meaning, polygons }) {
  const deleteButton = createButton("Delete", () => screen.submitEdit({ kind: "erase", name }));
  if (meaning === "checked") return createRow(deleteButton);
  const options = ["tumour", "excluded", "control"].map((value) => [value, ANNOTATION_STYLES[value].label]);
  const getWkt = () => formatWkt(polygons.map((rings) => rings.map((ring) => ring.map((point) => L.latLng(point)))));
  const isEdited = screen.shapes.editedName === name;
  const toggleEditing = async () => {
    if (isEdited) screen.shapes.stopEditing();
    else await screen.shapes.startEditing({ name, polygons });
    screen.panel.render();
  };
  return [
    createRow(
      createSelect("Meaning", options, meaning, (newMeaning) =>
        screen.submitEdit({ kind: "draw", name, meaning: newMeaning, shape: getWkt() }),
      ),
      createButton(isEdited ? "Done" : "Edit points", toggleEditing),
      deleteButton,
    ),
    isEdited && createMuted("Drag a point, click one to remove it, or drag a pale one to add it."),
  ];
}

function renderAnnotationsSection(screen) {
  const { annotations, regions, has_counts: hasCounts } = screen.state;
  if (!hasCounts) return null;
  const scores = new Map(regions.map((region) => [region.region_id, region.score]));
  const isSelected = ({ name }) => screen.selected?.kind === "outline" && screen.selected.name === name;
  const listedAnnotations = annotations.filter(
    (annotation, index) => index < MAX_LISTED_ANNOTATIONS || isSelected(annotation),
  );
  const items = listedAnnotations.map((annotation) => {
    const toggleSelection = () => {
      const bounds = L.polygon(annotation.polygons).getBounds();
      if (bounds.isValid() && !screen.map.leaflet.getBounds().intersects(bounds)) screen.map.fitToBounds(bounds);
      screen.setSelection(isSelected(annotation) ? null : { kind: "outline", name: annotation.name });
    };
    const name = createButton(
      [createHtml("i", { class: `key ${annotation.meaning}` }), annotation.name],
      toggleSelection,
      { class: "link" },
    );
    const summary = createRow(
      name,
      createMuted(ANNOTATION_STYLES[annotation.meaning].label),
      formatPercent(scores.get(annotation.name)),
    );
    return createHtml(
      "li",
      { class: isSelected(annotation) ? "chosen" : null },
      summary,
      isSelected(annotation) && renderAnnotationControls(screen, annotation),
    );
  });
  return [
    createHeading("Outlines"),
    annotations.length ? createHtml("ul", {}, items) : createMuted("None: all the tissue is scored."),
    annotations.length > listedAnnotations.length &&
      createMuted(`And ${formatInteger(annotations.length - listedAnnotations.length)} more: click one on the slide.`),
  ];
}

function renderHistorySection(screen) {
  const { state, panel } = screen;
  const items = state.history.slice(0, panel.historyLength).map(({ id, text, reviewer, time, undo, remark }) => {
    const status = undo ? `Undone by ${undo.reviewer}` : remark;
    const description = createHtml(
      "div",
      {},
      createHtml(undo ? "s" : "span", {}, text),
      createMuted(`${reviewer}, ${formatTime(time)}`, status && `. ${status}`),
    );
    return createHtml(
      "li",
      {},
      createRow(
        description,
        createButton(undo ? "Redo" : "Undo", () => screen.undoEvent(undo?.id ?? id)),
      ),
    );
  });
  const hiddenCount = state.history.length - items.length;
  const showAll = () => {
    panel.historyLength = Infinity;
    panel.render();
  };
  const expander = hiddenCount > 0 && createButton(`Show ${formatCount(hiddenCount, "earlier action")}`, showAll);
  return items.length > 0 && [createHeading("History"), createHtml("ul", {}, items), expander];
}

// Each section's renderer and inputs. It is rendered again only when those change, so a control keeps its focus.
const SECTIONS = {
  result: [renderResultSection, ({ state }) => [state.row, state.hotspot, state.stale_correction_count]],
  signature: [renderSignatureSection, ({ state }) => [state.signature, state.is_signature_stale, state.row.review]],
  tma: [renderTmaSection, ({ state, selected }) => [state.tma, state.counts_key, state.row, selected]],
  alignments: [renderAlignmentsSection, ({ state }) => state.tma?.alignments ?? null],
  scope: [renderScopeSection, ({ state }) => state.has_counts],
  thresholds: [
    renderThresholdsSection,
    ({ state, panel }) => [state.histograms, state.overrides, state.slide_settings, state.identity, panel.scope],
  ],
  outlines: [
    renderAnnotationsSection,
    ({ state, selected, shapes }) => [state.counts_key, state.row, selected, shapes?.editedName],
  ],
  history: [renderHistorySection, ({ state, panel }) => [state.history, panel.historyLength]],
};

export class Panel {
  scope = "slide";
  historyLength = HISTORY_PAGE_SIZE;
  #renderedInputs = {};

  constructor(screen) {
    this.screen = screen;
    for (const name of Object.keys(SECTIONS)) getElement(name).replaceChildren();
    replaceContent(getElement("result"), createMuted("Reading the slide…"));
    getElement("decision").hidden = true;
    getElement("panel").scrollTop = 0;
    for (const verdict of Object.keys(VERDICT_LABELS)) getElement(verdict).onclick = () => screen.signDecision(verdict);
  }

  render() {
    for (const [name, [renderSection, getInputs]] of Object.entries(SECTIONS)) {
      const inputsJson = JSON.stringify(getInputs(this.screen));
      if (inputsJson === this.#renderedInputs[name]) continue;
      this.#renderedInputs[name] = inputsJson;
      const focusedLabel = getElement(name).contains(document.activeElement) && document.activeElement.ariaLabel;
      replaceContent(getElement(name), renderSection(this.screen));
      if (focusedLabel)
        getElement(name)
          .querySelector(`[aria-label="${CSS.escape(focusedLabel)}"]`)
          ?.focus();
    }
    getElement("decision").hidden = !this.screen.state.code;
    this.renderBusyState();
  }

  // Signing is disabled while requests are pending or the QC findings are incomplete.
  renderBusyState() {
    const isReady = !this.screen.isBusy && Boolean(this.screen.state?.is_finished);
    getElement("panel").ariaBusy = !isReady;
    for (const verdict of Object.keys(VERDICT_LABELS))
      getElement(verdict).disabled = !isReady || !this.screen.state.code;
  }

  // Force the next render, to reset the controls after a rejected edit.
  invalidate() {
    this.#renderedInputs = {};
  }

  renderFailure() {
    replaceContent(getElement("result"), createNotice("bad", getElement("toast").textContent));
  }
}
