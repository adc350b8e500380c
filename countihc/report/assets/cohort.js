// The report's views, each rendered from the route alone, and keyboard navigation.
const VIEWS = ["slides", "cases", "cohort", "methods"];
const ROWS_PER_PAGE = 200;
let listedSlides = [];
const renderKeys = {}; // By component, so that only a component whose inputs change is rendered again.
const lastUrlByView = {}; // Each tab links to the last state of its view.

// Store the `inputs` of `component`, and return whether they differ from the stored ones.
function updateRenderKey(component, ...inputs) {
  const key = JSON.stringify(inputs);
  const hasChanged = renderKeys[component] !== key;
  renderKeys[component] = key;
  return hasChanged;
}

const joinLabels = (labels, separator) => labels.filter(Boolean).join(separator);

const slideColumns = dropEmptyColumns(slides, [
  makeTextColumn("Slide", "slide_id", (slide) => [
    createHtml("div", { class: "name" }, slide.slide_id),
    createMuted(joinLabels([isTma(slide) ? "TMA" : slide.case_id !== slide.slide_id && slide.case_id, slide.marker], " · ")),
  ]),
  makeTextColumn("Status", "status", (slide) => {
    const flags = (slide.flags ?? []).map(formatIdentifier);
    const labels = [slide.review === "accept" && "accepted", isUnvalidated(slide) && "unvalidated", ...flags];
    return [createStatusBadge(slide), createMuted(joinLabels(labels, ", "))];
  }),
  makeNumberColumn("Score %", "score", (slide) =>
    [createBold(formatFixed(slide.score)), createMuted(slide.category), createModelScoreNote(slide)]),
  hotspotColumn,
]);

const getSelectedSlide = ({ slide: slideId }) => (slideId ? slideById.get(slideId) : listedSlides[0]);

function makeRowSelectable(element, row) {
  bindActivation(element, () => updateRoute({ slide: row.slide_id, page: null }));
  return Object.assign(element, { row, tabIndex: -1 });
}

// Return the ID of the selected slide.
function renderSlidesView(route) {
  const { filter, status, sort } = route;
  getElement("filter").value = filter ?? "";
  getElement("status").value = status ?? "";
  if (updateRenderKey("list", filter, status, sort)) {
    listedSlides = sortRows(filterRows(slides, filter, getCaseIds).filter((slide) => !status || slide.status === status), sort);
  }
  const slide = getSelectedSlide(route);
  const page = route.page ?? 1 + Math.floor(listedSlides.indexOf(slide) / ROWS_PER_PAGE);
  const hadFocus = document.activeElement.matches("#slides tbody tr");
  if (updateRenderKey("table", filter, status, sort, page)) {
    const options = { sort, page, pageSize: ROWS_PER_PAGE, noun: "slide", onChange: updateRoute, decorateRow: makeRowSelectable };
    renderTable(getElement("slides"), slideColumns, listedSlides, options);
  }
  for (const element of getElement("slides").querySelectorAll("tbody tr")) {
    element.tabIndex = element.classList.toggle("chosen", element.row === slide) ? 0 : -1;
  }
  scrollToSelectedRow(hadFocus);
  if (updateRenderKey("slide", slide?.slide_id, !slide && route.slide)) {
    const emptyMessage = route.slide ? `This report has no slide called “${route.slide}”.` : "No slide matches the filter.";
    if (slide) renderSlide(slide);
    else replaceContent(getElement("slide"), createHtml("p", { class: "soft" }, emptyMessage));
  }
  return slide?.slide_id;
}

// `scrollIntoView` would scroll the page as well as the list.
function scrollToSelectedRow(shouldFocus) {
  const rowElement = getElement("slides").querySelector(".chosen");
  if (!rowElement) return;
  const list = rowElement.closest(".scroll");
  const [rowRect, listRect] = [rowElement.getBoundingClientRect(), list.getBoundingClientRect()];
  const hiddenAbovePx = listRect.top + list.querySelector("thead").offsetHeight - rowRect.top;
  const hiddenBelowPx = rowRect.bottom - (listRect.top < innerHeight ? Math.min(listRect.bottom, innerHeight) : listRect.bottom);
  list.scrollTop += hiddenAbovePx > 0 ? -hiddenAbovePx : Math.max(0, hiddenBelowPx);
  if (shouldFocus) rowElement.focus({ preventScroll: true });
}

function makeCaseColumns() {
  const formatRatio = (count, total) => (total == null ? "" : `${count} of ${total}`);
  const makeIntensityColumn = (title, key) => cases.some((row) => hasIntensityScore(row, key)) &&
    makeNumberColumn(title, key, (row) => hasIntensityScore(row, key) && formatFixed(row[key], 0));
  return dropEmptyColumns(cases, [
    makeTextColumn("Case", "case_id", (row) => {
      const href = formatRoute({ filter: row.case_id, slide: firstSlideIdByCase.get(getCaseKey(row)) });
      return [createHtml("div", { class: "name" }, createHtml("a", { href }, row.case_id)), createMuted(row.marker)];
    }),
    statusColumn,
    scoreColumn,
    makeTextColumn("Category", "category"),
    hotspotColumn,
    makeIntensityColumn("H-score", "h_score"),
    makeIntensityColumn("Allred", "allred"),
    cellsColumn,
    makeNumberColumn("Slides", "slides", (row) => {
      const { pooled, total } = countWholeSlides(row);
      return total > 0 && formatRatio(pooled, total);
    }),
    cases.some((row) => row.cores) && makeNumberColumn("Cores", "cores", (row) =>
      row.cores && [formatRatio(row.cores_used, row.cores), row.cores_lost && createMuted(`${row.cores_lost} lost`)]),
    makeNumberColumn("Core scores %", "core_score_sd", (row) => row.core_score_sd != null &&
      [`${formatFixed(row.core_score_min)}–${formatFixed(row.core_score_max)}`, createMuted(`SD ${formatFixed(row.core_score_sd)}`)]),
  ]);
}

function renderCasesView({ case: caseId, filter, sort, page }) {
  getElement("case-filter").value = caseId ?? filter ?? "";
  const rows = sortRows(caseId ? cases.filter((row) => row.case_id === caseId) : filterRows(cases, filter), sort);
  const getNotes = (row) => [row.reason, row.corrections?.length && `A person changed the ${formatCorrections(row)}.`];
  const options = { sort, page, pageSize: ROWS_PER_PAGE, noun: "row", onChange: updateRoute, getNotes };
  renderTable(getElement("cases"), makeCaseColumns(), rows, options);
}

function renderRoute() {
  const route = getRoute();
  const view = VIEWS.includes(route.view) ? route.view : "slides";
  lastUrlByView[view] = formatRoute(route);
  for (const name of VIEWS) {
    const tab = document.querySelector(`nav [data-view=${name}]`);
    getElement(`${name}-view`).hidden = name !== view;
    tab.href = lastUrlByView[name] ?? formatRoute({ view: name });
    tab.ariaCurrent = name === view ? "page" : null;
  }
  const slideId = view === "slides" ? renderSlidesView(route) : null;
  if (view === "cases") renderCasesView(route);
  if (view === "cohort" && updateRenderKey("cohort")) renderCohortView();
  if (updateRenderKey("view", view)) scrollTo(0, 0);
  document.title = joinLabels([slideId, "CountIHC report"], " · ");
}

// The arrow keys select a slide, unless the focused element uses them: up and down scroll the slide's panel.
function handleArrowKey(event) {
  const step = { ArrowUp: -1, ArrowLeft: -1, ArrowDown: 1, ArrowRight: 1 }[event.key];
  const isVertical = event.key === "ArrowUp" || event.key === "ArrowDown";
  const isUsedByTarget = event.target.closest(isVertical ? "select, #slide" : "select, input[type=search]");
  const hasModifier = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
  if (!step || isUsedByTarget || hasModifier || getElement("slides-view").hidden) return;
  event.preventDefault();
  const nextSlide = listedSlides[listedSlides.indexOf(getSelectedSlide(getRoute())) + step];
  if (nextSlide) updateRoute({ slide: nextSlide.slide_id, page: null }, { replace: true });
}

for (const input of [getElement("filter"), getElement("case-filter")]) {
  input.oninput = () => updateRoute({ filter: input.value, slide: null, case: null, page: null }, { replace: true });
}
replaceContent(getElement("status"),
  createHtml("option", { value: "" }, "Any status"),
  [...groupRows(slides, (slide) => slide.status)].map(([status, rows]) =>
    createHtml("option", { value: status }, `${formatIdentifier(status)} (${formatInteger(rows.length)})`)));
getElement("status").onchange = ({ target }) => updateRoute({ status: target.value, slide: null, page: null });
addEventListener("keydown", handleArrowKey);
addEventListener("hashchange", renderRoute);
renderRoute();
