// UI components that the side panel's sections share.

export const createButton = (label, onclick, attributes = {}) =>
  Object.assign(createHtml("button", attributes, label), { onclick });
export const createNotice = (kind, ...children) => createHtml("div", { class: `notice ${kind}` }, children);
export const createHeading = (text) => createHtml("h3", {}, text);
export const createRow = (...children) => createHtml("div", { class: "row" }, children);
export const formatTime = (time) => new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });

// `options` are pairs of a value and its label.
export function createSelect(label, options, selectedValue, onSelect) {
  const node = createHtml(
    "select",
    { "aria-label": label },
    options.map(([value, text]) => createHtml("option", { value }, text)),
  );
  node.value = selectedValue ?? "";
  node.onchange = () => {
    getElement("map").focus();
    onSelect(node.value);
  };
  return node;
}

export const createLabelledRow = (label, ...controls) =>
  createHtml("label", { class: "row" }, createHtml("span", {}, label), controls);
