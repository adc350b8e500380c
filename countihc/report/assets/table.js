// A sorted, paginated table, so that a cohort of any size opens at once.
// A column has a `title`, a `renderCell` function of a row, and the row's `key` to sort by.
const compareNaturally = new Intl.Collator(undefined, { numeric: true }).compare;
const makeTextColumn = (title, key, renderCell = (row) => row[key]) => ({ title, key, renderCell });
const makeNumberColumn = (title, key, renderCell = (row) => formatFixed(row[key])) =>
  ({ title, key, renderCell, className: "number" });
const statusColumn = makeTextColumn("Status", "status", (row) => createHtml("div", { class: "tags" },
  createStatusBadge(row), row.flags?.map(createFlagTag), isUnvalidated(row) && createUnvalidatedTag()));
const cellsColumn = makeNumberColumn("Cells", "cells", (row) => formatInteger(row.cells));
const scoreColumn = makeNumberColumn("Score %", "score", (row) =>
  [createBold(formatFixed(row.score)), createMuted(formatInterval(row)), createModelScoreNote(row)]);
const hotspotColumn = makeNumberColumn("Hotspot %", "hotspot_score");

const dropEmptyColumns = (rows, columns) => columns.filter((column) => column && rows.some((row) => row[column.key] != null));

// `sort` is a key, with the prefix "-" for descending order. Rows without a value come last in either order.
function sortRows(rows, sort) {
  if (!sort) return rows;
  const [sign, key] = sort.startsWith("-") ? [-1, sort.slice(1)] : [1, sort];
  return [...rows].sort(({ [key]: a }, { [key]: b }) => {
    if (a == null || b == null) return (a == null) - (b == null);
    return sign * (typeof a === "number" ? a - b : compareNaturally(a, b));
  });
}

// Render one page of the sorted `rows` into `container`. `onChange` takes a new `sort` or `page`. `decorateRow` takes
// each <tr> and its row. `getNotes` returns a row's messages, which span the table under it.
function renderTable(container, columns, rows, options) {
  const { sort, page, pageSize, noun, onChange, decorateRow = (element) => element, getNotes = () => [] } = options;
  const pageCount = Math.max(1, Math.ceil(rows.length / pageSize));
  const currentPage = Math.min(pageCount, Math.max(1, Math.floor(page) || 1));
  const startIndex = (currentPage - 1) * pageSize;
  const createHeader = ({ title, key, className }) => {
    const order = { [key]: "ascending", [`-${key}`]: "descending" }[sort];
    const header = createHtml("th", { class: className, "aria-sort": order }, title);
    return bindActivation(header, () => onChange({ sort: sort === key ? `-${key}` : key, page: null }));
  };
  const createRow = (row) => {
    const note = getNotes(row).filter(Boolean).join(" ");
    const cells = columns.map(({ className, renderCell }) => createHtml("td", { class: className }, renderCell(row)));
    return [
      decorateRow(createHtml("tr", { class: note ? "noted" : null }, cells), row),
      note && createHtml("tr", {}, createHtml("td", { class: "note", colspan: columns.length }, renderMessage(note))),
    ];
  };
  const createPageButton = (title, targetPage) => Object.assign(createHtml("button", {}, title), {
    disabled: targetPage < 1 || targetPage > pageCount,
    onclick: () => onChange({ page: targetPage }),
  });
  const pageRows = rows.slice(startIndex, startIndex + pageSize);
  const rangeText = pageCount > 1 ? `${formatInteger(startIndex + 1)} to ${formatInteger(startIndex + pageRows.length)} of ` : "";
  const focusedIndex = [...container.querySelectorAll("th, button")].indexOf(document.activeElement);
  replaceContent(container,
    createHtml("div", { class: "scroll" }, createHtml("table", {},
      createHtml("thead", {}, createHtml("tr", {}, columns.map(createHeader))),
      createHtml("tbody", {}, pageRows.map(createRow)))),
    createHtml("div", { class: "pager" },
      createHtml("span", { class: "soft" }, rangeText, formatCount(rows.length, noun)),
      pageCount > 1 && [createPageButton("Previous", currentPage - 1), createPageButton("Next", currentPage + 1)]));
  container.querySelectorAll("th, button")[focusedIndex]?.focus();
}
