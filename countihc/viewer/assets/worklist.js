// The cohort's slide list, with the slides that need review first.
import { FILTERS, updateHashParams, getHashParams, buildNavigationUrl } from "./url.js";
import { fetchJson } from "./server.js";

const ROW_BATCH_SIZE = 100;
const DECISION_LABELS = { open: "Not decided", accept: "Accepted", reject: "Rejected" };
const REVIEWABLE_STATUSES = ["ok", "needs_review", "too_few_cells", "rejected"];

const UNCERTAIN_CORES_LABEL = "cores need review";

// A TMA's own status can be `ok` while some of its cores need review.
const hasUncertainCores = ({ status, flags }) =>
  flags.includes("doubtful_cores") && !["needs_review", "rejected"].includes(status);

export function createStatusBadges(row, descriptions) {
  const badge = createHtml(
    "span",
    { class: `status ${row.status}`, title: descriptions[row.status] },
    formatIdentifier(row.status),
  );
  return [badge, hasUncertainCores(row) && createHtml("span", { class: "status needs_review" }, UNCERTAIN_CORES_LABEL)];
}

// The statuses under which the filter and the search find `row`.
const listStatuses = (row) => (row.needs_review ? [row.status, "needs_review"] : [row.status]);

function matchesFilters(row, filters) {
  const terms = formatIdentifier(filters.search ?? "")
    .toLowerCase()
    .split(/\s+/)
    .filter(Boolean);
  const fields = [
    row.slide_id,
    row.case_id,
    row.marker,
    row.category,
    row.reason,
    row.reviewer,
    DECISION_LABELS[row.review],
  ];
  const labels = [...listStatuses(row), ...row.flags, hasUncertainCores(row) ? UNCERTAIN_CORES_LABEL : ""];
  const text = terms.length ? formatIdentifier([...fields, ...labels].join(" ")).toLowerCase() : "";
  return (
    terms.every((term) => text.includes(term)) &&
    (!filters.status || listStatuses(row).includes(filters.status)) &&
    (!filters.marker || row.marker === filters.marker) &&
    (!filters.decided || (row.review ?? "open") === filters.decided)
  );
}

function renderFilterOptions(name, anyLabel, values) {
  const options = values.map(([value, label]) => createHtml("option", { value }, label));
  replaceContent(getElement(name), createHtml("option", { value: "" }, anyLabel), options).value =
    getHashParams()[name] ?? "";
}

export class Worklist {
  cohort = null;
  filteredRows = []; // The rows that pass the filters. Their order is fixed while a slide is open.
  #body = getElement("rows").querySelector("tbody");
  #scrollTop = 0; // The element's `scrollTop` is reset while it is hidden.

  constructor() {
    for (const name of FILTERS) {
      getElement(name).oninput = () => {
        updateHashParams({ [name]: getElement(name).value, at: null });
        this.render();
      };
    }
    getElement("rows").onscroll = ({ target }) => {
      if (getElement("worklist").hidden) return;
      this.#scrollTop = target.scrollTop;
      const isNearEnd = target.scrollTop + 2 * target.clientHeight > target.scrollHeight;
      if (isNearEnd) this.#renderRowsUpTo(this.#body.rows.length + ROW_BATCH_SIZE);
    };
    getElement("export-labels").onclick = () => this.#exportLabels();
  }

  async load() {
    const isFirst = !this.cohort;
    this.cohort = await fetchJson("worklist");
    getElement("cohort-name").textContent = this.cohort.name;
    const reviewableRows = this.cohort.slides.filter((row) => REVIEWABLE_STATUSES.includes(row.status));
    const decidedCount = reviewableRows.filter((row) => row.review).length;
    const needsReviewCount = reviewableRows.filter((row) => row.needs_review).length;
    const [bar, label] = getElement("progress").children;
    Object.assign(bar, { max: reviewableRows.length || 1, value: decidedCount });
    label.textContent = `${formatInteger(decidedCount)} of ${formatInteger(reviewableRows.length)} decided · ${formatInteger(needsReviewCount)} in doubt`;
    if (!getElement("worklist").hidden) this.render();
    else if (isFirst) this.#applyFilters();
  }

  #applyFilters() {
    const filters = getHashParams();
    this.filteredRows = this.cohort.slides.filter((row) => matchesFilters(row, filters));
  }

  render({ isReturning = false } = {}) {
    if (!this.cohort) return;
    const { slides, name } = this.cohort;
    // A filter's current value remains an option even if no row has it.
    const listValues = (filter, getValues) => [
      ...new Set([...slides.flatMap(getValues), getHashParams()[filter]].filter(Boolean)),
    ];
    document.title = `${name} · CountIHC`;
    getElement("search").value = getHashParams().search ?? "";
    renderFilterOptions(
      "status",
      "Any status",
      listValues("status", listStatuses).map((status) => [status, formatIdentifier(status)]),
    );
    renderFilterOptions(
      "marker",
      "Any marker",
      listValues("marker", (row) => row.marker).map((marker) => [marker, marker]),
    );
    renderFilterOptions("decided", "Any decision", Object.entries(DECISION_LABELS));
    const previousRows = this.filteredRows;
    this.#applyFilters();
    getElement("row-count").textContent =
      `${formatInteger(this.filteredRows.length)} of ${formatCount(slides.length, "slide")}`;
    getElement("no-rows").hidden = this.filteredRows.length > 0;
    getElement("no-rows").textContent = slides.length ? "No slide matches." : "The run has not written its tables yet.";
    const scrollTop = this.#scrollTop;
    const renderedCount = scrollTop ? this.#body.rows.length : 0;
    this.#body.replaceChildren();
    this.#renderRowsUpTo(Math.max(ROW_BATCH_SIZE, renderedCount));
    getElement("rows").scrollTop = scrollTop;
    this.#selectRow(this.#findPosition(getHashParams().at, previousRows), {
      scrollIntoView: isReturning || !scrollTop,
    });
  }

  // Return the index of `slug`. If the filters no longer pass it, return that of its nearest neighbour in `previousRows`.
  #findPosition(slug, previousRows) {
    const indices = new Map(this.filteredRows.map((row, index) => [row.slug, index]));
    const previousIndex = previousRows.findIndex((row) => row.slug === slug);
    if (indices.has(slug) || previousIndex < 0) return indices.get(slug) ?? -1;
    const neighbours = [...previousRows.slice(previousIndex), ...previousRows.slice(0, previousIndex).reverse()];
    return indices.get(neighbours.find((row) => indices.has(row.slug))?.slug) ?? -1;
  }

  findRowIndex = (slug) => this.filteredRows.findIndex((row) => row.slug === slug);

  #createTableRow(row) {
    const url = buildNavigationUrl({ slide: row.slug });
    const flags = row.flags.map((flag) =>
      createHtml("span", { class: "flag", title: this.cohort.flags[flag] }, formatIdentifier(flag)),
    );
    const cells = [
      createHtml("td", {}, createHtml("a", { href: url }, row.slide_id)),
      createHtml("td", {}, row.case_id),
      createHtml("td", {}, row.marker),
      createHtml("td", {}, createStatusBadges(row, this.cohort.statuses)),
      createHtml("td", { class: "number" }, formatPercent(row.score), row.category && createMuted(row.category)),
      createHtml("td", { class: "number" }, formatInteger(row.cells)),
      createHtml("td", {}, DECISION_LABELS[row.review], row.reviewer && createMuted(row.reviewer)),
      createHtml("td", {}, row.reason && createHtml("div", { class: "reason" }, renderMessage(row.reason)), flags),
    ];
    const node = createHtml("tr", { tabindex: -1 }, cells);
    node.onclick = (event) => {
      updateHashParams({ at: row.slug });
      if (!event.target.closest("a")) location.hash = url;
    };
    return node;
  }

  #renderRowsUpTo(count) {
    this.#body.append(
      ...this.filteredRows.slice(this.#body.rows.length, count).map((row) => this.#createTableRow(row)),
    );
  }

  #selectRow(index, { scrollIntoView }) {
    if (!this.filteredRows[index]) return;
    this.#renderRowsUpTo(index + ROW_BATCH_SIZE / 2);
    this.#body.querySelector(".chosen")?.classList.remove("chosen");
    this.#body.rows[index].classList.add("chosen");
    if (scrollIntoView) this.#body.rows[index].scrollIntoView({ block: "nearest" });
    updateHashParams({ at: this.filteredRows[index].slug });
  }

  // Return the handler for the key of `event`, if any. The arrows and Enter also work from the search box.
  getKeyHandler(event) {
    const index = this.findRowIndex(getHashParams().at);
    const makeStepHandler = (offset) => () => this.#selectRow(index + offset, { scrollIntoView: true });
    const row = this.filteredRows[Math.max(index, 0)];
    const handlers = {
      ArrowDown: makeStepHandler(1),
      ArrowUp: makeStepHandler(-1),
      Enter: row && (() => (location.hash = buildNavigationUrl({ slide: row.slug }))),
    };
    if (event.target === getElement("search")) return handlers[event.key];
    if (event.target.matches("input, select") || (event.key === "Enter" && event.target.matches("a, button")))
      return null;
    return { ...handlers, j: makeStepHandler(1), k: makeStepHandler(-1), "/": () => getElement("search").select() }[
      event.key
    ];
  }

  async #exportLabels() {
    getElement("exported").hidden = getElement("omissions").hidden = true;
    const { sheets, omissions } = await fetchJson("labels", {}).catch((error) => ({
      sheets: [],
      omissions: [error.message],
    }));
    replaceContent(
      getElement("omissions"),
      omissions.map((text) => createHtml("div", {}, renderMessage(text))),
    ).hidden = !omissions.length;
    const paths = sheets.map((path) => createHtml("div", {}, createHtml("code", {}, path)));
    replaceContent(
      getElement("exported"),
      renderMessage("Label sheets for `countihc train` and `countihc evaluate`:"),
      paths,
    ).hidden = !paths.length;
  }
}
