// The cohort view: statuses, each marker's scores and controls, and agreement with the readers.
const MAX_LISTED_DIFFERENCES = 5;

function formatStatistic(agreement, name, digits = 2) {
  const [low, high] = [agreement[`${name}_low`], agreement[`${name}_high`]];
  const interval = low == null ? "" : ` (95%: ${formatFixed(low, digits)} to ${formatFixed(high, digits)})`;
  return (formatFixed(agreement[name], digits) || "undefined") + interval;
}

function listAgreementPoints(agreement) {
  const getScore = (slide, reader) => slide[reader === "model" ? "compared_value" : reader];
  return slides
    .filter((slide) => slide.marker === agreement.marker)
    .map((slide) => ({ name: slide.slide_id, x: getScore(slide, agreement.second), y: getScore(slide, agreement.first) }))
    .filter(({ x, y }) => x != null && y != null)
    .map((point) => {
      const difference = point.y - point.x;
      const isOutlier = difference < agreement.lower_limit || difference > agreement.upper_limit;
      return { ...point, link: formatRoute({ slide: point.name }), className: isOutlier ? "outlier" : "" };
    });
}

function createConfusionTable({ first, second, confusion }, categories) {
  const createCell = (count, isDiagonal) => createHtml("td", { class: isDiagonal ? "agreed" : null }, formatInteger(count));
  return createHtml("div", { class: "scroll" }, createHtml("table", { class: "confusion" },
    createHtml("tr", {},
      createHtml("th", {}, `${first} ↓`, createHtml("br"), `${second} →`),
      categories.map(({ name }) => createHtml("td", { class: "soft" }, name))),
    confusion.map((counts, rowIndex) => createHtml("tr", {},
      createHtml("th", {}, categories[rowIndex].name),
      counts.map((count, columnIndex) => createCell(count, columnIndex === rowIndex))))));
}

function createDifferenceFigure({ first, second }, points, digits) {
  const getDifference = ({ x, y }) => Math.abs(y - x);
  const worstPoints = points.filter(getDifference).sort((a, b) => getDifference(b) - getDifference(a)).slice(0, MAX_LISTED_DIFFERENCES);
  if (!worstPoints.length) return null;
  const createNumberCells = (tag, texts) => texts.map((text) => createHtml(tag, { class: "number" }, text));
  const table = createHtml("table", {},
    createHtml("tr", {}, createHtml("th", {}, "Slide"), createNumberCells("th", [first, second])),
    worstPoints.map(({ name, x, y }) => createHtml("tr", {},
      createHtml("td", { class: "name" }, createSlideLink(name)),
      createNumberCells("td", [formatFixed(y, digits), formatFixed(x, digits)]))));
  return createFigure(createHtml("div", { class: "scroll differences" }, table), createBold("The largest differences."));
}

function createAgreementSection(agreement, { categories, category_from: categoryFrom }) {
  const { first, second, lower_limit: lowerLimit, upper_limit: upperLimit } = agreement;
  const points = listAgreementPoints(agreement);
  const hasPercentages = agreement.bias != null && categoryFrom !== "rings";
  return [
    createHtml("h3", {}, `${first} against ${second}, on ${formatCount(agreement.slides, "slide")}`),
    createGrid("plots agreement",
      hasPercentages && [
        createFigure(createIdentityPlot(points, `${second} (%)`, `${first} (%)`),
          createBold(`ICC ${formatStatistic(agreement, "icc")}.`), " Each point leads to its slide."),
        createFigure(createBlandAltmanPlot(points, `${first} − ${second}`, agreement),
          createBold(`Bias ${formatStatistic(agreement, "bias", 1)}.`),
          ` Orange points lie outside the limits of agreement, ${formatFixed(lowerLimit)} to ${formatFixed(upperLimit)}.`),
      ],
      createDifferenceFigure(agreement, points, categoryFrom === "rings" ? 0 : 1),
      agreement.confusion && createFigure(createConfusionTable(agreement, categories),
        createBold(`Quadratic weighted kappa ${formatStatistic(agreement, "kappa")}.`))),
  ];
}

function createCategoryFigure(caseRows, categories) {
  const casesByCategory = groupRows(caseRows, (row) => row.category);
  if (!categories.some(({ name }) => casesByCategory.has(name))) return null;
  const table = createHtml("table", {},
    createHtml("tr", {}, createHtml("th", {}, "Category"), createHtml("th", { class: "number" }, "Cases")),
    categories.map(({ name }) => createHtml("tr", {},
      createHtml("td", {}, name),
      createHtml("td", { class: "number" }, formatInteger(casesByCategory.get(name)?.length ?? 0)))));
  return createFigure(createHtml("div", { class: "scroll" }, table), createBold("Cases by category."));
}

function createMarkerSection([markerName, marker]) {
  const filterByMarker = (rows) => rows.filter((row) => row.marker === markerName);
  const usesHotspot = marker.category_from === "hotspot";
  const caseRows = filterByMarker(cases);
  const scores = caseRows.map((row) => (usesHotspot ? row.hotspot_score : row.score)).filter((score) => score != null);
  const cutOffs = marker.category_from === "rings"
    ? []
    : marker.categories.map((category) => category.below ?? category.up_to).filter((cutOff) => cutOff != null);
  const controls = filterByMarker(regions)
    .filter(({ kind, score }) => kind === "control" && score != null)
    .map((row, index) => ({ x: index + 1, y: row.score, name: row.slide_id, link: formatRoute({ slide: row.slide_id }) }));
  const controlAxes = {
    xRange: [0, controls.length + 1],
    yRange: [0, 100],
    xStep: 1,
    xLabel: "Controls, in the sheet's order",
    yLabel: "Score (%)",
  };
  const agreements = filterByMarker(data.agreement);
  return (scores.length || controls.length || agreements.length) && createHtml("section", { class: "card" },
    createHtml("h2", {}, markerName),
    createGrid("plots",
      scores.length && createFigure(createHistogram(scores, cutOffs),
        createBold(`The ${usesHotspot ? "hotspot scores" : "scores"} of ${formatCount(scores.length, "case")}.`),
        cutOffs.length && " The cut-offs are dashed."),
      controls.length && createFigure(createScatterPlot(controlAxes, controls),
        createBold("Controls."), " A trend is a drifting stain."),
      createCategoryFigure(caseRows, marker.categories)),
    agreements.map((agreement) => createAgreementSection(agreement, marker)));
}

function renderCohortView() {
  const tiles = [...groupRows(slides, (slide) => slide.status)].map(([status, rows]) => {
    const link = createHtml("a", { href: formatRoute({ status }) }, formatInteger(rows.length));
    return createTile(createStatusBadge({ status }), link, "", data.statuses[status]);
  });
  replaceContent(getElement("status-counts"), tiles);
  replaceContent(getElement("plots"), Object.entries(data.markers).map(createMarkerSection));
}
