// The cohort's rows, and the formatting of a row's status and flags.
const UNVALIDATED_MESSAGE = "The model has no results on real labels for this marker, so its error is not known.";

function convertColumnsToRows(columns) {
  const names = Object.keys(columns);
  return (columns[names[0]] ?? []).map((_, index) => {
    const row = {};
    for (const name of names) row[name] = columns[name][index];
    return row;
  });
}

function groupRows(rows, getKey) {
  const groups = new Map();
  for (const row of rows) {
    const key = getKey(row);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(row);
  }
  return groups;
}

const [slides, regions, cases] = [data.slides, data.regions, data.cases].map(convertColumnsToRows);
const slideById = new Map(slides.map((slide) => [slide.slide_id, slide]));
const regionsBySlide = groupRows(regions, (region) => region.slide_id);
const getCaseKey = (row) => JSON.stringify([row.case_id, row.marker]);
const caseByKey = new Map(cases.map((row) => [getCaseKey(row), row]));
const getRegions = (slide) => regionsBySlide.get(slide.slide_id) ?? [];
const isTma = (slide) => slide.flags?.includes("pooled_cores") || getRegions(slide).some(({ kind }) => kind === "core");
// A TMA belongs to the cases of its cores.
const getCaseIds = (slide) => (isTma(slide) ? getRegions(slide) : [slide]).map((row) => row.case_id).filter(Boolean);
const firstSlideIdByCase = new Map([...slides].reverse().flatMap((slide) =>
  getCaseIds(slide).map((caseId) => [getCaseKey({ case_id: caseId, marker: slide.marker }), slide.slide_id])));
// A case's `slides` and `slides_pooled` count its TMA cores too.
const countWholeSlides = (row) => ({ pooled: row.slides_pooled - (row.cores_used ?? 0), total: row.slides - (row.cores ?? 0) });

function describeCaseParts(row) {
  const { pooled, total } = countWholeSlides(row);
  const parts = [
    total > 0 && `${pooled} of its ${formatCount(total, "slide")}`,
    row.cores && `${row.cores_used} of its ${formatCount(row.cores, "core")}`,
  ];
  return parts.filter(Boolean).join(" and ");
}

const hasIntensityScore = (row, column) => data.markers[row.marker].intensity_scores.includes(column) && row[column] != null;
const isUnvalidated = (row) => row.score != null && row.validated === false;

const createStatusBadge = ({ status }) =>
  createHtml("span", { class: `status ${status}`, title: data.statuses[status] }, formatIdentifier(status));
const createFlagTag = (flag) => createHtml("span", { class: "flag", title: data.flags[flag] }, formatIdentifier(flag));
const createUnvalidatedTag = () => createHtml("span", { class: "flag", title: UNVALIDATED_MESSAGE }, "unvalidated model");
// Only a corrected row has a model score that differs from its score.
const createModelScoreNote = (row) => row.corrections?.length && row.model_score != null &&
  createHtml("div", { class: "soft model-score", title: "The model's own score, before a person's changes" },
    `model ${formatFixed(row.model_score)}`);
const formatInterval = (row) => (row.score_low == null ? "" : `${formatFixed(row.score_low)}–${formatFixed(row.score_high)}`);
const formatList = (names) => new Intl.ListFormat("en").format(names.map(formatIdentifier));
const formatArtefactAreas = (row) => ["pen", "pigment", "fold", "blur"]
  .filter((artefact) => row[`${artefact}_mm2`] >= 0.0005)
  .map((artefact) => `${artefact} ${formatFixed(row[`${artefact}_mm2`], 3)} mm²`)
  .join(", ");

// Return the `rows` that contain every token of `query`. `getExtraFields` returns more of a row's text to search.
function filterRows(rows, query = "", getExtraFields = () => []) {
  const tokens = formatIdentifier(query).toLowerCase().split(/\s+/).filter(Boolean);
  if (!tokens.length) return rows;
  return rows.filter((row) => {
    const fields = [row.slide_id, row.case_id, row.marker, row.status, row.category, row.reason, row.reviewer, row.review_note];
    const validation = isUnvalidated(row) ? "unvalidated" : "";
    row.searchText ??= formatIdentifier([fields, row.flags, validation, getExtraFields(row)].flat().join(" ")).toLowerCase();
    return tokens.every((token) => row.searchText.includes(token));
  });
}
