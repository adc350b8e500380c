// Tissue images with overlays. A `box` is [x, y, width, height], and all coordinates are level-0 pixels.
const MARKER_RADIUS_UM = 1.8;

const createImageLayer = ({ box: [x, y, width, height], image }, className) =>
  createSvg("image", { class: className, x, y, width, height, href: image, preserveAspectRatio: "none" });
const createLayerStack = (box, className, ...layers) =>
  createSvg("svg", { class: `layer-stack ${className}`, viewBox: box.join(" ") }, layers);

const createCellMarker = ([x, y, isPositive], r) => isPositive
  ? createSvg("rect", { class: "positive", x: x - r, y: y - r, width: 2 * r, height: 2 * r })
  : createSvg("circle", { class: "negative", cx: x, cy: y, r: 0.8 * r });
const createCrossMarker = ([x, y], r) =>
  createSvg("path", { class: "left-out", d: `M${x - r},${y - r}l${2 * r},${2 * r}m0,${-2 * r}l${-2 * r},${2 * r}` });
const createRingMarker = ([x, y], r) => createSvg("circle", { class: "unmatched", cx: x, cy: y, r });

// Each of `entries` is a symbol, centred on [0, 0] with a radius of about 4, and its label.
const createLegend = (...entries) => createHtml("span", { class: "key" }, entries.filter(Boolean).map(([symbol, label]) =>
  createHtml("span", {}, createSvg("svg", { viewBox: "-7 -7 14 14" }, symbol), label)));

// Return `stack` above a scale bar of a round length. The aspect ratio lets the style sheet limit the height.
function addScaleBar(stack, [, , width, height], mpp) {
  const maxLengthUm = (width * mpp) / 3;
  const magnitude = 10 ** Math.floor(Math.log10(maxLengthUm));
  const lengthUm = magnitude * [5, 2, 1].find((step) => step * magnitude <= maxLengthUm);
  const bar = createHtml("i", { style: `width: ${(100 * lengthUm) / (width * mpp)}%` });
  const label = lengthUm < 1000 ? `${lengthUm} µm` : `${lengthUm / 1000} mm`;
  return createHtml("div", { class: "scaled", style: `--aspect-ratio: ${width / height}` },
    stack, createHtml("div", { class: "scale" }, bar, label));
}

// Return a figure of `field` under `overlay`. A click expands it to the width of the page.
function createFieldFigure(field, mpp, overlay, ...caption) {
  const stack = createLayerStack(field.box, "field", createImageLayer(field), overlay);
  const figure = createFigure(addScaleBar(stack, field.box, mpp), caption);
  bindActivation(stack, () => figure.classList.toggle("large"));
  return figure;
}
