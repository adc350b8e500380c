// One slide's panel: its result, its review, its preview and its regions.
const REGIONS_PER_PAGE = 1000;
const CORRECTION_LABELS = { threshold: "DAB threshold", tumour_threshold: "tumour cut-off", is_tma: "finding that it is a TMA" };
const createNotice = (id, className, ...children) => createHtml("div", { id, class: `notice ${className}` }, children);
const formatCorrections = (row) => formatList(row.corrections.map((name) => CORRECTION_LABELS[name] ?? name));

function createTile(title, value, unit, detail) {
  return value && createHtml("div", { class: "tile" },
    createHtml("span", { class: "soft" }, title),
    createHtml("b", {}, value, createHtml("small", {}, unit)),
    createHtml("span", { class: "soft" }, detail));
}

function createSlideTiles(slide) {
  const { category_from: categoryFrom } = data.markers[slide.marker];
  const categorySource = { hotspot: "By the hotspot", rings: "By the cells' rings" }[categoryFrom];
  const interval = formatInterval(slide);
  return createHtml("div", { id: "figures", class: "tiles" },
    createTile(isTma(slide) ? "All cores pooled" : "Score", formatFixed(slide.score), "%",
      interval && ["95% interval ", createHtml("span", { class: "number" }, interval)]),
    slide.corrections?.length && createTile("The model's own", formatFixed(slide.model_score), "%", "Before a person's changes"),
    createTile("Category", slide.category, "", categorySource),
    createTile("Hotspot", formatFixed(slide.hotspot_score), "%"),
    hasIntensityScore(slide, "h_score") && createTile("H-score", formatFixed(slide.h_score, 0), " of 300"),
    hasIntensityScore(slide, "allred") && createTile("Allred", formatFixed(slide.allred, 0), " of 8"),
    createTile(slide.population === "all" ? "Nuclei" : "Tumour cells", formatInteger(slide.cells), "",
      slide.positive != null && `${formatInteger(slide.positive)}\u00a0positive, ${formatInteger(slide.negative)}\u00a0negative`));
}

function formatTimestamp(isoTimestamp) {
  const date = new Date(isoTimestamp);
  if (Number.isNaN(date.getTime())) return isoTimestamp;
  return `${date.toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short", timeZone: "UTC" })} UTC`;
}

function createDecisionNotice(slide) {
  const isAccepted = slide.review === "accept";
  const reviewerText = slide.reviewer ? ` by ${slide.reviewer}` : "";
  const timeText = slide.reviewed_at ? ` on ${formatTimestamp(slide.reviewed_at)}` : "";
  return createNotice("decision", isAccepted ? "good" : "bad",
    createBold(isAccepted ? "Accepted" : "Rejected"),
    `${reviewerText}${timeText}`,
    reviewerText || timeText ? "." : " in the slide sheet.",
    slide.review_note && createHtml("p", { class: "review-note" }, slide.review_note),
    slide.accepted_despite && createHtml("p", { class: "soft" }, "Despite this doubt: ", renderMessage(slide.accepted_despite)));
}

function createCorrectionNotice(slide) {
  const modelResult = slide.model_score == null ? "counted" : `gave ${formatPercent(slide.model_score)} of`;
  return createNotice("correction", "plain",
    createBold("Corrected."), ` A person changed the ${formatCorrections(slide)}.`,
    slide.model_cells != null && ` The model alone ${modelResult} ${formatCount(slide.model_cells, "cell")}.`);
}

function createReasonNotice(slide) {
  const needsReview = slide.status === "needs_review";
  const reviewHint = "To accept, reject or correct it, run `countihc view` on the results folder.";
  return createNotice("slide-reason", needsReview ? "" : "plain",
    createBold(data.statuses[slide.status]),
    slide.reason && createHtml("p", {}, renderMessage(slide.reason)),
    needsReview && !slide.core_map_template && createHtml("p", { class: "on-screen" }, renderMessage(reviewHint)));
}

// Each of `entries` is a term and its value. An entry with no value is omitted.
const createDefinitionList = (entries) => createHtml("dl", { class: "terms" },
  entries.filter((entry) => entry?.[1]).map(([term, value]) => [createHtml("dt", {}, term), createHtml("dd", {}, value)]));

function createFlagList(slide) {
  const flags = (slide.flags ?? []).filter((flag) => flag !== "corrected" || !slide.corrections?.length);
  const entries = flags.map((flag) => [createFlagTag(flag), data.flags[flag] ?? formatIdentifier(flag)]);
  if (isUnvalidated(slide)) entries.push([createUnvalidatedTag(), UNVALIDATED_MESSAGE]);
  return entries.length && Object.assign(createDefinitionList(entries), { id: "flags" });
}

function createSlideDetails(slide) {
  const caseRow = !isTma(slide) && caseByKey.get(getCaseKey(slide));
  const isCounted = slide.cells != null;
  const entries = [
    caseRow?.slides > 1 && caseRow.score != null &&
      ["The case", `${formatPercent(caseRow.score)}, from ${describeCaseParts(caseRow)}`],
    ["Tissue", slide.tissue_mm2 != null &&
      `${formatFixed(slide.tissue_mm2, 2)} mm², with ${formatInteger(slide.cells_per_mm2 ?? 0)} cells per mm²`],
    ["Artefacts left out", formatArtefactAreas(slide)],
    ["All nuclei", slide.nuclei > slide.cells &&
      [formatInteger(slide.nuclei), slide.score_all != null && `, of which ${formatPercent(slide.score_all)} are positive`]],
    ["Heterogeneity", slide.heterogeneity != null && `${formatFixed(slide.heterogeneity)} points between squares of 500 µm`],
    ["Positive means", slide.positive != null &&
      (slide.threshold == null ? "The model's own call" : `A DAB optical density of ${slide.threshold} or more`)],
    ["Tumour cut-off", isCounted && formatFixed(slide.tumour_threshold, 2)],
    ["Calibration", slide.calibration],
    ["Pixel size", slide.mpp && `${Number(slide.mpp.toPrecision(4))} µm`],
    ["Model", slide.model],
  ];
  return entries.some((entry) => entry?.[1]) && [createHtml("h3", {}, "Details"), createDefinitionList(entries)];
}

function createRegionTable(slide) {
  const slideRegions = getRegions(slide);
  // A single tissue component would repeat the slide's row.
  if (slideRegions.every(({ kind }) => kind === "tissue") && slideRegions.length < 2) return null;
  const container = createHtml("div", { id: "regions" });
  const rows = slideRegions.map((row) => (row.reason === slide.reason ? { ...row, reason: null } : row));
  const columns = dropEmptyColumns(rows, [
    makeTextColumn("Region", "region_id", (row) => [createHtml("div", { class: "name" }, row.region_id), createMuted(row.kind)]),
    isTma(slide) && makeTextColumn("Case", "case_id"),
    statusColumn,
    scoreColumn,
    makeTextColumn("Category", "category"),
    cellsColumn,
    makeNumberColumn("mm²", "tissue_mm2", (row) => formatFixed(row.tissue_mm2, 2)),
  ]);
  const getNotes = (row) => [row.reason, formatArtefactAreas(row) && `Left out: ${formatArtefactAreas(row)}.`];
  const options = { pageSize: REGIONS_PER_PAGE, noun: "region", getNotes };
  options.onChange = (changes) => {
    Object.assign(options, changes);
    renderTable(container, columns, sortRows(rows, options.sort), options);
  };
  options.onChange({});
  return [createHtml("h3", {}, "Regions"), container];
}

function renderSlide(slide) {
  const printButton = Object.assign(createHtml("button", { class: "end" }, "Print"), { onclick: () => print() });
  const caseLabel = isTma(slide)
    ? "Tissue microarray"
    : ["Case ", createHtml("a", { href: formatRoute({ view: "cases", case: slide.case_id }) }, slide.case_id)];
  const viewerHint = "To see every cell, at any place and zoom, run `countihc view` on the results folder.";
  replaceContent(getElement("slide"),
    createHtml("div", { class: "heading" },
      createHtml("h2", { id: "slide-name" }, slide.slide_id), createStatusBadge(slide), printButton),
    createHtml("p", { class: "soft" }, caseLabel, ` · ${slide.marker}`),
    slide.status !== "ok" && !(slide.status === "rejected" && slide.review) && createReasonNotice(slide),
    slide.review && createDecisionNotice(slide),
    slide.corrections?.length && createCorrectionNotice(slide),
    slide.cells != null && createSlideTiles(slide),
    createFlagList(slide),
    createSlidePreview(slide),
    slide.cells != null && createHtml("p", { id: "viewer-hint", class: "soft on-screen" }, renderMessage(viewerHint)),
    createRegionTable(slide),
    createSlideDetails(slide));
}
