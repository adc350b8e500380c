// The evaluation page's plots and worst images.
function createLabelSetPlots({ name: setName, images, agreement }) {
  const makePoint = (row, x, y) => {
    const index = data.worst.findIndex((worst) => worst.row.set === setName && worst.row.image === row.image);
    return { x, y, name: row.image, ...(index >= 0 && { link: `#worst-${index}`, className: "outlier" }) };
  };
  const counts = images.map((row) => makePoint(row, row.true_cells, row.cells));
  const scoredImages = agreement.bias == null ? [] : images.filter((row) => row.true_score != null);
  const scores = scoredImages.map((row) => makePoint(row, row.true_score, row.score ?? 0));
  const maxCount = 1.05 * findMax([10, ...counts.flatMap(({ x, y }) => [x, y])]);
  const limitsText = agreement.lower_limit == null
    ? ""
    : ` and the limits of agreement, ${formatFixed(agreement.lower_limit)} to ${formatFixed(agreement.upper_limit)},`;
  return [
    scores.length && [
      createFigure(createIdentityPlot(scores, "Marked score (%)", "Model's score (%)"),
        createBold("Scores."), " Each point is an image."),
      createFigure(createBlandAltmanPlot(scores, "Model − marked (points)", agreement),
        createBold("Their errors."), ` The bias${limitsText} ${limitsText ? "are" : "is"} dashed.`),
    ],
    createFigure(createIdentityPlot(counts, "Marked cells", "Counted cells", [0, maxCount]),
      createBold("Counts."), counts.some(({ link }) => link) && " Orange points lead to their images, below."),
  ];
}

// A point is [x, y, isPositive, isUnmatched].
function createWorstImageSection({ row, field }, index) {
  const radiusPx = MARKER_RADIUS_UM / field.mpp;
  const createPanel = (title, points, cellCount, score, unmatchedText) => createFieldFigure(
    field,
    field.mpp,
    createSvg("g", { class: "cells" },
      points.map((point) => [createCellMarker(point, radiusPx), point[3] && createRingMarker(point, 3.2 * radiusPx)])),
    createBold(`${title}: ${formatCount(cellCount, "cell")}${score == null ? "" : `, ${formatPercent(score)} positive`}.`),
    ` ${formatInteger(cellCount - row.matched)} ${unmatchedText}.`);
  const hasClasses = "score" in row || "true_score" in row;
  const legend = createLegend(
    hasClasses && [createCellMarker([0, 0, true], 4), "positive"],
    [createCellMarker([0, 0, false], 5), hasClasses ? "negative" : "cell"],
    [createRingMarker([0, 0], 5.5), "no match"]);
  const missedText = hasClasses ? "were missed, or given the other class" : "were missed";
  const cropNote = "The pictures show the part with the most differences, and the numbers are of all of it.";
  return createHtml("section", { id: `worst-${index}`, class: "part" },
    createHtml("div", { class: "heading" },
      createHtml("h3", {}, row.image),
      createHtml("span", { class: "soft" }, `Set: ${row.set}. Case: ${row.case}`),
      createHtml("span", { class: "end" }, legend)),
    createGrid("pair",
      createPanel("Marked", field.true_points, row.true_cells, row.true_score, missedText),
      createPanel("Counted", field.predicted_points, row.cells, row.score, "match no mark")),
    field.is_cropped && createHtml("p", { class: "soft" }, cropNote));
}

function createLossPlot({ stage, losses }) {
  const lines = Object.values(losses).map((points) => points.map(([step, loss]) => [step, Math.log10(loss)]));
  if (!lines.length) return null;
  const logLosses = lines.flat().map(([, value]) => value);
  const axes = {
    xRange: [0, findMax(lines.flat().map(([step]) => step))],
    yRange: [Math.floor(-findMax(logLosses.map((value) => -value))), Math.floor(findMax(logLosses)) + 1],
    xStep: 1,
    yStep: 1,
    formatYTick: (exponent) => (Math.abs(exponent) < 4 ? String(Number(`1e${exponent}`)) : `1e${exponent}`),
    xLabel: "Step",
    yLabel: "Loss",
  };
  const createSwatch = (index) => createSvg("rect", { x: -7, y: -1.5, width: 14, height: 3, fill: getLineColour(index) });
  const legend = createLegend(...Object.keys(losses).map((name, index) => [createSwatch(index), name]));
  return createFigure(createLinePlot(axes, lines), createBold(`${stage} `), legend);
}

data.sets.forEach((labelSet, index) => replaceContent(getElement(`plots-${index}`), createLabelSetPlots(labelSet)));
if (data.worst.length) replaceContent(getElement("worst"), data.worst.map(createWorstImageSection));
if (data.curves.length) replaceContent(getElement("curves"), data.curves.map(createLossPlot));
