// Creating elements and formatting values. The pages and the viewer share these globals.
const getElement = (id) => document.getElementById(id);

// Strings become text nodes, so user input is never parsed as HTML. Falsy `children` are skipped.
function populateElement(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) if (value != null) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}
const createHtml = (tag, attributes = {}, ...children) => populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
function replaceContent(node, ...children) {
  node.replaceChildren();
  return populateElement(node, {}, children);
}

const createFigure = (content, ...caption) => createHtml("figure", {}, content, createHtml("figcaption", {}, caption));
const createBold = (text) => createHtml("b", {}, text);
const createMuted = (...children) => createHtml("div", { class: "soft" }, children);
const createGrid = (className, ...children) => createHtml("div", { class: `grid ${className}` }, children);

// Make `node` focusable, and call `handler` on a click or on Enter.
function bindActivation(node, handler) {
  node.tabIndex = 0;
  node.onclick = handler;
  node.onkeydown = (event) => {
    if (event.key === "Enter") handler();
  };
  return node;
}

const formatFixed = (value, digits = 1) => (value == null ? "" : value.toFixed(digits).replace(/^-(?=[0.]+$)/, ""));
const formatPercent = (value) => (value == null ? "" : `${formatFixed(value)}%`);
const formatInteger = (value) => (value == null ? "" : Math.round(value).toLocaleString("en"));
const formatCount = (count, noun, plural = `${noun}s`) => `${formatInteger(count)} ${count === 1 ? noun : plural}`;
const formatIdentifier = (identifier) => identifier.replaceAll("_", " ");
const findMax = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
// Return the child nodes of `message`, in which backticks delimit code.
const renderMessage = (message) =>
  message.split(/`([^`]+)`/).map((part, index) => (index % 2 ? createHtml("code", {}, part) : part));
