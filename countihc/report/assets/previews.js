// A slide's preview images: those inlined in this file, and any others from the slide's directory.
let receivedParts = [];

// Each line of a stored preview.js calls this function, so its name is part of that format.
function showPreview(part) {
  receivedParts.push(part);
}

const mergePreviewParts = (parts) => Object.assign({}, ...parts, { fields: parts.flatMap((part) => part.fields ?? []) });

function parseInlinePreview(slide) {
  const lines = getElement(slide.folder)?.textContent.split("\n").filter(Boolean) ?? [];
  return mergePreviewParts(lines.map((line) => JSON.parse(line.slice(line.indexOf("(") + 1, -1))));
}

// The slide may have been scored again since this report was written.
function hasDifferentCounts(slide, { counts = [], cores = [] }) {
  const isDifferent = (a, b) => a != null && b != null && a !== b;
  const cellCountByRegion = new Map(getRegions(slide).map((region) => [region.region_id, region.cells]));
  return isDifferent(slide.cells, counts[0]) || isDifferent(slide.positive, counts[1]) ||
    cores.some((core) => isDifferent(cellCountByRegion.get(core.name), core.cells));
}

// Call `onLoad` with the complete preview of `slide`, or with null if its directory is unavailable or has other counts.
function loadPreview(slide, onLoad) {
  const script = createHtml("script", { src: `${slide.folder}/preview.js` });
  script.onload = script.onerror = () => {
    const preview = mergePreviewParts(receivedParts.filter((part) => part.folder === slide.folder));
    receivedParts = [];
    script.remove();
    onLoad(preview.overview && !hasDifferentCounts(slide, preview) ? preview : null);
  };
  document.head.append(script);
}

const createHotspotCircle = (hotspot) =>
  hotspot && createSvg("circle", { class: "outline hotspot", cx: hotspot.x, cy: hotspot.y, r: hotspot.radius });

function createHotspotCaption(slide, hotspot) {
  const countText = `The circle holds ${formatCount(hotspot.cells, "cell")}, of which ${formatInteger(hotspot.positive)} are positive`;
  const rawScore = formatPercent((100 * hotspot.positive) / hotspot.cells);
  if (slide.hotspot_score == null) return [createBold("Hotspot, not scored."), ` ${countText}.`];
  const biasNote = rawScore === formatPercent(slide.hotspot_score)
    ? ""
    : ` (${rawScore}). The hottest of many circles is high by chance too, and the score leaves that out`;
  return [createBold(`Hotspot: ${formatPercent(slide.hotspot_score)}.`), ` ${countText}${biasNote}.`];
}

function createPreviewField(slide, field, hotspot) {
  const { title, box: [x, y, width, height], cells, left_out: excludedNuclei = [] } = field;
  const radiusPx = MARKER_RADIUS_UM / slide.mpp;
  const markers = createSvg("g", { class: "cells" },
    excludedNuclei.map((point) => createCrossMarker(point, radiusPx)),
    cells.map((point) => createCellMarker(point, radiusPx)));
  if (title !== "Hotspot") {
    const positiveCount = cells.filter(([, , isPositive]) => isPositive).length;
    const positiveText = slide.positive == null ? "" : `, ${formatInteger(positiveCount)} positive`;
    return createFieldFigure(field, slide.mpp, markers, createBold(`${title}.`), ` ${formatCount(cells.length, "cell")}${positiveText}.`);
  }
  const { radius } = hotspot;
  const formatSemicircle = (dx) => `a${radius},${radius} 0 1 0 ${dx},0`;
  const circlePath = `M${hotspot.x - radius},${hotspot.y}${formatSemicircle(2 * radius)}${formatSemicircle(-2 * radius)}Z`;
  const outsideMask = createSvg("path", { class: "outside cells", d: `M${x},${y}h${width}v${height}h${-width}Z${circlePath}` });
  const overlay = [markers, outsideMask, createHotspotCircle(hotspot)];
  return Object.assign(createFieldFigure(field, slide.mpp, overlay, createHotspotCaption(slide, hotspot)), { id: "hotspot" });
}

function createMapFigures(slide, { overview, mask, heat, outlines = [], hotspot }) {
  const createAnnotations = () => [
    outlines.map(({ kind, path, name }) => createSvg("path", { class: `outline ${kind}`, d: path }, createSvg("title", {}, name))),
    createHotspotCircle(hotspot),
  ];
  const createSwatch = (attributes) => createSvg("rect", { x: -5, y: -5, width: 10, height: 10, ...attributes });
  const annotationKinds = ["tumour", "core", "control", "excluded"].filter((kind) => outlines.some((outline) => outline.kind === kind));
  const legend = createLegend(
    mask && [createSwatch({ fill: "none", stroke: "#009e73", "stroke-width": 1.5 }), "tissue"],
    mask && formatArtefactAreas(slide) && [createSwatch({ fill: "#cc79a7" }), "artefact"],
    ...annotationKinds.map((kind) => [createSwatch({ class: `outline ${kind}` }), kind]),
    hotspot && [createHotspotCircle({ x: 0, y: 0, radius: 5 }), "hotspot"]);
  const maxPercent = heat?.top ?? 100;
  const colourBar = createHtml("div", { class: "legend" }, createHtml("span", { class: "ramp" }),
    createHtml("div", {}, [0, 0.25, 0.5, 0.75, 1].map((fraction) => createHtml("span", {}, `${fraction * maxPercent}%`))));
  const createMap = (...layers) =>
    addScaleBar(createLayerStack(overview.box, "whole", layers, createAnnotations()), overview.box, slide.mpp);
  return createGrid("maps",
    createFigure(createMap(createImageLayer(overview), mask && createImageLayer(mask, "mask")),
      createHtml("div", {}, createBold("Overview")), legend),
    heat && createFigure(createMap(createImageLayer(overview, "faded"), createImageLayer(heat, "heat")),
      colourBar, createBold("Positive cells"), ", as a local average. Grey tissue has few counted cells."));
}

function createLayerToggle(layerName, label) {
  const checkbox = createHtml("input", { id: `show-${layerName}`, type: "checkbox" });
  checkbox.checked = !document.body.classList.contains(`no-${layerName}`);
  checkbox.onchange = () => document.body.classList.toggle(`no-${layerName}`, !checkbox.checked);
  return createHtml("label", { class: "end" }, checkbox, ` ${label}`);
}

function createPreviewSections(slide, preview) {
  const { overview, mask, cores, fields, hotspot } = preview;
  const hasClasses = slide.positive != null;
  const legend = createLegend(
    hasClasses && [createCellMarker([0, 0, true], 4), "positive"],
    [createCellMarker([0, 0, false], 5), hasClasses ? "negative" : "nucleus"],
    fields.some((field) => field.left_out?.length) && [createCrossMarker([0, 0], 4), "not tumour, left out"]);
  const createHeading = (title, ...controls) => createHtml("div", { class: "heading part" }, createHtml("h3", {}, title), controls);
  return [
    cores?.length && createTmaSections(slide, preview),
    overview && [
      createHeading("The whole slide", mask && createLayerToggle("mask", "Tissue and artefacts")),
      createMapFigures(slide, preview),
    ],
    fields.length && [
      createHeading("What was counted", legend, createLayerToggle("cells", "Marks")),
      createGrid("fields", fields.map((field) => createPreviewField(slide, field, hotspot))),
    ],
  ];
}

function createSlidePreview(slide) {
  const inlinePreview = parseInlinePreview(slide);
  const container = createHtml("div", { id: "preview" }, createPreviewSections(slide, inlinePreview));
  const inlineScript = getElement(slide.folder);
  if (!inlineScript || inlineScript.hasAttribute("data-complete")) return container;
  const message = `This file had no room for ${inlinePreview.overview ? "this slide's other pictures" : "this slide's pictures"}. `;
  loadPreview(slide, (preview) => preview
    ? replaceContent(container, createPreviewSections(slide, preview))
    : container.append(createHtml("p", { class: "notice plain" },
      message, "They show if the folder ", createHtml("code", {}, slide.folder), " of the same run is beside it.")));
  return container;
}
