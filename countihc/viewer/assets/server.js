// Requests to the server, and the display of its errors and warnings.

const CONNECTION_ERROR_MESSAGE =
  "The viewer does not answer. What you did before is stored: start `countihc view` again.";
const TOAST_DURATION_MS = 7000;
let toastTimer;

export async function fetchJson(path, body) {
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, options).catch(() => {
    throw new Error(CONNECTION_ERROR_MESSAGE);
  });
  if (response.ok) return response.json();
  const isJson = response.headers.get("content-type") === "application/json";
  const { error: message, confirmation } = isJson ? await response.json() : { error: await response.text() };
  throw Object.assign(new Error(message), { confirmation });
}

export const getSlideUrl = (slug, path) => `slides/${encodeURIComponent(slug)}/${path}`;

export function showToast(text) {
  const node = replaceContent(getElement("toast"), renderMessage(text));
  node.hidden = false;
  node.onclick = () => (node.hidden = true);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(node.onclick, TOAST_DURATION_MS);
}

// Show the server's `warning` in a modal dialog, and resolve to whether the reviewer confirms.
export function requestConfirmation({ title, warning, label }) {
  const dialog = getElement("confirmation");
  getElement("toast").hidden = true;
  dialog.querySelector("h2").textContent = title;
  replaceContent(dialog.querySelector("p"), renderMessage(warning));
  dialog.querySelector(".main").textContent = label;
  dialog.returnValue = "cancel";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "confirm"), { once: true });
  });
}

export const showError = (error) => showToast(error.message);
