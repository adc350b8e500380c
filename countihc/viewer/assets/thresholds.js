// The DAB threshold and the tumour cut-off, each on a histogram, and the population.
import { createButton, createHeading, createLabelledRow, createSelect, createRow } from "./components.js";
import { showToast } from "./server.js";

const SETTINGS = {
  threshold: {
    label: "DAB threshold",
    axis: "DAB of the cells",
    unset: "The model decides",
    sides: ["negative", "positive"],
  },
  tumour_threshold: { label: "Tumour cut-off", axis: "Tumour probability", sides: ["other", "tumour"] },
};
const STEP = 0.01;

function renderHistogram(setting, { max_value: maxValue, counts }, { value, isOverridden, setValue }) {
  const { label, axis, unset, sides } = SETTINGS[setting];
  // Heights are square roots, and a single spike is clipped, so that a small class is visible beside a large one.
  const [largest, secondLargest] = counts.toSorted((a, b) => b - a);
  const maxHeight = Math.sqrt(Math.min(largest, 4 * secondLargest || largest)) || 1;
  const bars = counts.map((count, index) => {
    const height = Math.min(1, Math.sqrt(count) / maxHeight);
    return createSvg("rect", { x: index, width: 0.9, y: 1 - height, height });
  });
  const line = createSvg("line", { y1: 0, y2: 1 });
  const numberInput = createHtml("input", {
    type: "number",
    min: STEP,
    step: "any",
    placeholder: "Model",
    "aria-label": label,
  });
  const slider = createHtml("input", {
    type: "range",
    min: 0,
    max: maxValue,
    step: STEP,
    tabindex: -1,
    "aria-label": `${label} slider`,
  });
  const previewValue = (candidate) => {
    const x = (candidate / maxValue) * counts.length;
    bars.forEach((bar, index) => bar.setAttribute("class", candidate == null ? "" : sides[+(index + 0.5 >= x)]));
    populateElement(line, { x1: x, x2: x, visibility: candidate == null ? "hidden" : "visible" }, []);
    slider.classList.toggle("unset", candidate == null);
    [numberInput.value, slider.value] = [candidate ?? "", candidate ?? 0];
  };
  const getSliderValue = () => Math.min(Math.max(STEP, +slider.value), maxValue - STEP);
  slider.oninput = () => previewValue(getSliderValue());
  slider.onchange = () => setValue(getSliderValue());
  slider.onpointerup = () => getElement("map").focus();
  numberInput.defaultValue = value ?? "";
  numberInput.onchange = () => {
    if (numberInput.value === numberInput.defaultValue && !numberInput.validity.badInput) return;
    if (!numberInput.validity.badInput) return setValue(numberInput.value === "" ? null : +numberInput.value);
    previewValue(value);
    showToast(`${label}: type a number, such as 0.3.`);
  };
  previewValue(value);
  const resetButton = Object.assign(
    createButton("Reset", () => setValue(null), { "aria-label": `Reset ${label}` }),
    { disabled: !isOverridden },
  );
  const plot = createSvg("svg", { viewBox: `0 0 ${counts.length} 1`, preserveAspectRatio: "none" }, bars, line);
  const axisLabels = ["0", value == null ? `${axis}. ${unset}` : axis, String(maxValue)].map((text) =>
    createHtml("span", {}, text),
  );
  return createHtml(
    "div",
    { class: "histogram" },
    createRow(createHtml("span", {}, label), numberInput, resetButton),
    createHtml("div", { class: "plot" }, plot, slider),
    createHtml("div", { class: "axis soft" }, axisLabels),
  );
}

const hasThresholds = ({ has_counts: hasCounts, has_classes: hasClasses }) => hasCounts && hasClasses;

// This is a separate section, so that submitting a number does not close the menu that was just clicked.
export function renderScopeSection(screen) {
  if (!hasThresholds(screen.state)) return null;
  const scopes = [
    ["slide", "This slide"],
    ["cohort", `All ${screen.state.row.marker} slides`],
  ];
  const setScope = (scope) => {
    screen.panel.scope = scope;
    screen.panel.render();
  };
  return [
    createHeading("Thresholds"),
    createLabelledRow("Apply to", createSelect("Apply to", scopes, screen.panel.scope, setScope)),
  ];
}

// Show the scope of the override of `setting`, with a button to extend a slide's override to its marker.
function renderOverrideSource(screen, setting) {
  const {
    overrides,
    slide_settings: slideSettings,
    row: { marker },
  } = screen.state;
  if (overrides[setting] == null) return null;
  if (!slideSettings.includes(setting)) return createMuted(`Set for all ${marker} slides.`);
  const applyToMarker = () => screen.submitEdit({ kind: "choose", setting, value: overrides[setting], marker });
  const style = { class: screen.panel.scope === "cohort" ? "main small" : "small" };
  return createRow(
    createMuted("Set for this slide only."),
    createButton(`Apply to all ${marker} slides`, applyToMarker, style),
  );
}

export function renderThresholdsSection(screen) {
  const { histograms, overrides, row: slide } = screen.state;
  if (!hasThresholds(screen.state)) return null;
  const makeSetter = (setting) => (value) => {
    const isForMarker = screen.panel.scope === "cohort";
    if (value != null || isForMarker || screen.state.slide_settings.includes(setting)) {
      return screen.submitEdit({ kind: "choose", setting, value, marker: isForMarker ? slide.marker : null });
    }
    screen.panel.invalidate();
    screen.panel.render();
    const isMarkerOverride = overrides[setting] != null;
    showToast(
      isMarkerOverride
        ? `That was set for all ${slide.marker} slides: choose those in “Apply to”.`
        : "That value is the run's own: type another to replace it.",
    );
  };
  const populations = [
    ["tumour", "Tumour cells"],
    ["all", "All nuclei"],
  ];
  const plots = Object.entries(histograms).map(([setting, bins]) => {
    const options = { value: slide[setting], isOverridden: overrides[setting] != null, setValue: makeSetter(setting) };
    return bins && [renderHistogram(setting, bins, options), renderOverrideSource(screen, setting)];
  });
  return [
    createLabelledRow(
      "Population",
      createSelect("Population", populations, slide.population, makeSetter("population")),
    ),
    renderOverrideSource(screen, "population"),
    plots,
  ];
}
