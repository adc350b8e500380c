// A TMA: its grid on the slide, and its cores by case.
const ENLARGED_CORE_PX = 110; // In screen pixels.
const THUMBNAIL_PX = 200;

function formatCoreResult(core) {
  if (core.missing) return "missing";
  const hasProblem = core.row && core.row.status !== "ok";
  return formatPercent(core.row?.score) || (hasProblem ? formatIdentifier(core.row.status) : `${formatInteger(core.row?.cells)} cells`);
}
const formatCoreCase = (core) => (core.kind === "control" ? "control" : core.case_id || "no case");

function createCoreMarker(core) {
  const isUnscored = !core.missing && core.row && core.row.status !== "ok";
  const createLabel = (text, lineOffset) => {
    const fontSize = Math.min(0.36, 3.2 / text.length) * core.radius;
    return createSvg("text", { x: core.x, y: core.y + (0.13 + 0.45 * lineOffset) * core.radius, "font-size": fontSize }, text);
  };
  return createSvg("g", { class: `core ${core.kind} ${core.missing ? "missing" : ""} ${isUnscored ? "unscored" : ""}` },
    createSvg("title", {}, `${core.name}, ${formatCoreCase(core)}: ${formatCoreResult(core)}`),
    createSvg("circle", { cx: core.x, cy: core.y, r: core.radius }),
    createLabel(core.name, -1), createLabel(formatCoreCase(core), 0), createLabel(formatCoreResult(core), 1));
}

function createCoreGrid(cores, background) {
  const findBound = (axis, sign) => sign * findMax(cores.map((core) => sign * core[axis] + 1.3 * core.radius));
  const [minX, minY] = [findBound("x", -1), findBound("y", -1)];
  const box = [minX, minY, findBound("x", 1) - minX, findBound("y", 1) - minY];
  const medianRadius = cores.map((core) => core.radius).sort((a, b) => a - b)[cores.length >> 1];
  const enlargedWidthPx = (ENLARGED_CORE_PX * box[2]) / (2 * medianRadius);
  const stack = createLayerStack(box, "cores", createImageLayer(background), cores.map(createCoreMarker));
  const viewport = createHtml("div", { class: "array scroll", style: `--enlarged-width: ${enlargedWidthPx}px` }, stack);
  bindActivation(stack, (event) => {
    // Centre the viewport on the clicked point.
    const { left, top, width, height } = stack.getBoundingClientRect();
    const [xFraction, yFraction] = event ? [(event.clientX - left) / width, (event.clientY - top) / height] : [0, 0];
    viewport.classList.toggle("large");
    viewport.scrollTo(
      xFraction * viewport.scrollWidth - viewport.clientWidth / 2,
      yFraction * viewport.scrollHeight - viewport.clientHeight / 2);
  });
  return viewport;
}

function createCoreGallery(slide, cores, { box: [left, top, width, height], image }) {
  const source = Object.assign(new Image(), { src: image });
  const createThumbnail = (core) => {
    const canvas = createHtml("canvas");
    source.addEventListener("load", () => {
      const [radius, xScale, yScale] = [1.1 * core.radius, source.width / width, source.height / height];
      const sourceBox = [(core.x - radius - left) * xScale, (core.y - radius - top) * yScale, 2 * radius * xScale, 2 * radius * yScale];
      const sidePx = Math.min(THUMBNAIL_PX, Math.ceil(sourceBox[2]));
      canvas.width = canvas.height = sidePx;
      canvas.getContext("2d").drawImage(source, ...sourceBox, 0, 0, sidePx, sidePx);
    });
    return createFigure(canvas, createBold(core.name), ` ${formatCoreResult(core)}`);
  };
  const formatCaseResult = ({ score, status, category }) =>
    (score == null ? formatIdentifier(status) : [formatPercent(score), category].filter(Boolean).join(", "));
  const createCaseSection = ([title, caseCores]) => {
    const [{ kind, case_id: caseId }] = caseCores;
    const caseRow = kind === "core" && caseByKey.get(getCaseKey({ case_id: caseId, marker: slide.marker }));
    return createHtml("section", {},
      createHtml("h4", {}, title, caseRow && createHtml("span", { class: "soft" }, ` · ${formatCaseResult(caseRow)}`)),
      createHtml("div", {}, caseCores.map(createThumbnail)));
  };
  // Controls and cores with no case come last, and are omitted if they are missing.
  const hasCase = (core) => core.kind === "core" && Boolean(core.case_id);
  const caseGroups = [...groupRows(cores.filter(hasCase), formatCoreCase)].sort(([a], [b]) => compareNaturally(a, b));
  const otherGroups = groupRows(cores.filter((core) => !hasCase(core) && !core.missing), formatCoreCase);
  return createHtml("div", { class: "gallery" }, [...caseGroups, ...otherGroups].map(createCaseSection));
}

function createTmaSections(slide, { cores, array, overview, is_grid_in_doubt: isGridUncertain }) {
  const regionById = new Map(getRegions(slide).map((region) => [region.region_id, region]));
  const coresWithRows = cores.map((core) => {
    const row = regionById.get(core.name);
    return { ...core, row, case_id: row?.case_id };
  });
  const createGridWarning = () => isGridUncertain && slide.review !== "accept" &&
    createHtml("p", { class: "notice" }, "The grid is in doubt, so these names and cases are only the best guess.");
  return [
    createHtml("h3", { class: "part" }, "The grid"),
    createGridWarning(),
    createCoreGrid(coresWithRows, array ?? overview),
    createHtml("p", { class: "soft" }, "Each core's name, case and score. Dashed: a control. Dotted: missing. Orange: no score.",
      createHtml("span", { class: "on-screen" }, " Click a large grid to enlarge it.")),
    createHtml("h3", { class: "part" }, "Cores by case"),
    createGridWarning(),
    createHtml("p", { class: "soft" }, "A case's score pools the cells of all its cores and slides."),
    createCoreGallery(slide, coresWithRows, array ?? overview),
  ];
}
