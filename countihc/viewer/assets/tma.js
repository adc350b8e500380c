// The panel sections for a TMA's core map and the selected core.
import { createButton, createHeading, createLabelledRow, createSelect, createNotice, createRow } from "./components.js";
import { getSlideUrl } from "./server.js";

function renderSelectedCore(screen) {
  const { cores, regions, tma } = screen.state;
  const core = screen.selected?.kind === "core" && cores.find(({ name }) => name === screen.selected.name);
  if (!core) return createMuted("Click a core to move, rename or leave it out.");
  const { name } = core;
  const region = regions.find((row) => row.region_id === name);
  const details = [
    core.case_id,
    formatPercent(region?.score),
    region?.cells != null && formatCount(region.cells, "cell"),
  ];
  const renameCore = (newName) =>
    screen
      .submitEdit({ kind: "rename_core", name, new_name: newName })
      .then((isStored) => isStored && screen.setSelection({ kind: "core", name: newName }));
  return createHtml(
    "div",
    { class: "chosen" },
    createHtml(
      "div",
      {},
      createBold(name),
      details.filter(Boolean).map((text) => ` · ${text}`),
    ),
    region?.reason && createMuted(renderMessage(region.reason)),
    createLabelledRow(
      "Name",
      createSelect(
        "Core's name",
        tma.names.map((coreName) => [coreName, coreName]),
        name,
        renameCore,
      ),
    ),
    createRow(
      createButton(core.missing ? "Place core" : "Move core", () => screen.tools.activate("core")),
      !core.missing && createButton("Leave out", () => screen.submitEdit({ kind: "drop_core", name })),
    ),
  );
}

function renderOrientationControls(screen) {
  const { orientations, orientation, first_core: firstCore, is_set_in_sheet: isInSheet, names } = screen.state.tma;
  if (!orientations.length) return null;
  const makeSetter = (field) => (value) => screen.submitEdit({ kind: "turn_map", [field]: value || null });
  const orientationOptions = [["", "not stated"], ...orientations.map((name) => [name, formatIdentifier(name)])];
  const firstCoreOptions = [["", "found from the map"], ...names.map((name) => [name, name])];
  return [
    createLabelledRow(
      "Orientation",
      createSelect("Orientation", orientationOptions, orientation, makeSetter("orientation")),
    ),
    createLabelledRow("First core", createSelect("First core", firstCoreOptions, firstCore, makeSetter("first_core"))),
    isInSheet && createMuted("With neither stated here, the slide sheet's apply."),
  ];
}

function renderUncertainCores(screen) {
  const { regions, row: slide } = screen.state;
  if (slide.status === "needs_review") return null; // Every core then has the slide's reason.
  const names = regions.filter((region) => region.status === "needs_review").map((region) => region.region_id);
  const links = names.map((name) => [
    " ",
    createButton(name, () => screen.setSelection({ kind: "core", name }), { class: "link" }),
  ]);
  return (
    names.length > 0 &&
    createNotice("", "These cores need review. Leave out any that is wrong, then press Accept:", links)
  );
}

// One button for each alignment of the core map that fits, if the alignment is ambiguous.
export function renderAlignmentsSection(screen) {
  const alignments = screen.state.tma?.alignments ?? [];
  if (!alignments.length) return null;
  const buttons = alignments.map(({ orientation, first_core: firstCore, is_displayed: isDisplayed }) => {
    const label = formatIdentifier(orientation) + (firstCore ? `, first core ${firstCore}` : "");
    const applyAlignment = () => screen.submitEdit({ kind: "turn_map", orientation, first_core: firstCore });
    return createButton(isDisplayed ? `Confirm as shown: ${label}` : label, applyAlignment, {
      class: isDisplayed ? "main" : null,
    });
  });
  return [
    createHeading("Which way does the map lie?"),
    createMuted("Check the cases on the cores. Confirm them, or choose another reading that fits."),
    createHtml("div", { class: "choices" }, buttons),
  ];
}

export function renderTmaSection(screen) {
  const { tma, cores } = screen.state;
  if (!tma) return null;
  const templateLink = createHtml("a", { href: getSlideUrl(screen.slug, "core_map.csv"), download: "" }, "Empty map");
  const notTmaButton = createButton("It is one patient's", () =>
    screen.submitEdit({ kind: "choose", setting: "is_tma", value: false }),
  );
  const detectedCount = cores.filter((core) => !core.missing).length;
  return [
    createHeading(`Tissue microarray: ${formatInteger(detectedCount)} of ${formatCount(cores.length, "core")}`),
    tma.lacks_map && createRow(tma.has_template && templateLink, notTmaButton),
    renderOrientationControls(screen),
    renderUncertainCores(screen),
    renderSelectedCore(screen),
  ];
}
