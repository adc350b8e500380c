// Small SVG plots. A point is {x, y}, with an optional `name`, `link` and `className`.
const PLOT_LAYOUT = { width: 360, height: 270, left: 50, right: 346, top: 10, bottom: 228 };
const LINE_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#1c2430"];

const getLineColour = (index) => LINE_COLOURS[index % LINE_COLOURS.length];

function computeTicks([low, high], minStep = 0) {
  const magnitude = 10 ** Math.floor(Math.log10((high - low) / 6));
  const step = Math.max(minStep, magnitude * [1, 2, 5, 10].find((factor) => (high - low) / (factor * magnitude) <= 6));
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(6)));
}

// `drawData` takes the two scale functions and returns elements. `guides` are dashed lines, each [x1, y1, x2, y2].
function createPlot({ xRange, yRange, xLabel, yLabel, guides = [], xStep, yStep, formatYTick = String }, drawData) {
  const { width, height, left, right, top, bottom } = PLOT_LAYOUT;
  const scaleX = (value) => left + ((right - left) * (value - xRange[0])) / (xRange[1] - xRange[0]);
  const scaleY = (value) => bottom - ((bottom - top) * (value - yRange[0])) / (yRange[1] - yRange[0]);
  const createLine = (className, [x1, y1, x2, y2]) =>
    createSvg("line", { class: className, x1: scaleX(x1), y1: scaleY(y1), x2: scaleX(x2), y2: scaleY(y2) });
  const createText = (anchor, position, text) => createSvg("text", { "text-anchor": anchor, ...position }, text);
  return createSvg("svg", { class: "plot", viewBox: `0 0 ${width} ${height}` },
    computeTicks(xRange, xStep).map((value) => createText("middle", { x: scaleX(value), y: bottom + 17 }, String(value))),
    computeTicks(yRange, yStep).map((value) => [
      createLine("rule", [xRange[0], value, xRange[1], value]),
      createText("end", { x: left - 7, y: scaleY(value) + 4 }, formatYTick(value)),
    ]),
    createText("middle", { x: (left + right) / 2, y: height - 6 }, xLabel),
    createText("middle", { transform: `translate(12 ${(top + bottom) / 2}) rotate(-90)` }, yLabel),
    guides.map((guide) => createLine("guide", guide)),
    drawData(scaleX, scaleY));
}

const createScatterPlot = (axes, points) => createPlot(axes, (scaleX, scaleY) => points.map((point) => {
  const geometry = { cx: scaleX(point.x), cy: scaleY(point.y), r: points.length > 300 ? 2.5 : 4.5 };
  const tooltip = point.name && createSvg("title", {}, point.name);
  const circle = createSvg("circle", { class: `mark ${point.className ?? ""}`, ...geometry }, tooltip);
  return point.link ? createSvg("a", { href: point.link }, circle) : circle;
}));

// Each of `lines` is a list of [x, y].
const createLinePlot = (axes, lines) => createPlot(axes, (scaleX, scaleY) => lines.map((points, index) =>
  createSvg("polyline", { stroke: getLineColour(index), points: points.map(([x, y]) => `${scaleX(x)},${scaleY(y)}`).join(" ") })));

function createHistogram(scores, cutOffs) {
  const binCounts = Array(20).fill(0);
  for (const score of scores) binCounts[Math.min(19, Math.floor(score / 5))]++;
  const yMax = 1.1 * findMax(binCounts);
  const guides = cutOffs.map((cutOff) => [cutOff, 0, cutOff, yMax]);
  const axes = { xRange: [0, 100], yRange: [0, yMax], yStep: 1, xLabel: "Score (%)", yLabel: "Cases", guides };
  return createPlot(axes, (scaleX, scaleY) => binCounts.map((count, index) => {
    const size = { width: scaleX(5) - scaleX(0) - 1, height: scaleY(0) - scaleY(count) };
    return createSvg("rect", { class: "mark", x: scaleX(5 * index), y: scaleY(count), ...size });
  }));
}

// Return the shortest of the standard axis ranges that holds `scores`.
const getScoreRange = (scores) => [0, [25, 50, 100].find((limit) => findMax(scores) <= limit) ?? 100];

// Return a scatter plot of `points` with the line y = x.
function createIdentityPlot(points, xLabel, yLabel, range = getScoreRange(points.flatMap(({ x, y }) => [x, y]))) {
  return createScatterPlot({ xRange: range, yRange: range, xLabel, yLabel, guides: [[0, 0, range[1], range[1]]] }, points);
}

// Return a plot of y - x against (x + y) / 2 for `points`.
function createBlandAltmanPlot(points, yLabel, { bias, lower_limit: lowerLimit, upper_limit: upperLimit }) {
  const differences = points.map((point) => ({ ...point, x: (point.x + point.y) / 2, y: point.y - point.x }));
  const levels = [bias, lowerLimit, upperLimit].filter((level) => level != null);
  const yMax = 1.15 * findMax([2, ...levels, ...differences.map(({ y }) => y)].map(Math.abs));
  const xRange = getScoreRange(differences.map(({ x }) => x));
  const guides = levels.map((level) => [0, level, xRange[1], level]);
  return createScatterPlot({ xRange, yRange: [-yMax, yMax], xLabel: "Mean score (%)", yLabel, guides }, differences);
}
