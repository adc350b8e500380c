// Routes the URL to a screen, and polls for other reviewers' edits and new runs.
import { getHashParams, buildNavigationUrl } from "./url.js";
import { fetchJson, showError } from "./server.js";
import { SlideScreen } from "./slide.js";
import { Worklist } from "./worklist.js";

const POLL_INTERVAL_MS = 1500;
const TABLE_STATE_LABELS = {
  current: "Tables up to date",
  updating: "Stored. Updating the tables…",
  failed: "Tables out of date",
};
const worklist = new Worklist();
let slideScreen = null;

function renderRoute() {
  const slug = getHashParams().slide;
  getElement("home").href = buildNavigationUrl({ at: slug });
  getElement("worklist").hidden = Boolean(slug);
  getElement("slide").hidden = !slug;
  if (slug && slideScreen?.slug === slug) return slideScreen.syncFromUrl();
  slideScreen?.close();
  getElement("toast").hidden = true;
  slideScreen = slug ? new SlideScreen(slug, worklist, { onEditStored: () => renderTableState("updating") }) : null;
  if (!slug) worklist.render({ isReturning: true });
}

function renderTableState(state) {
  getElement("tables").className = state;
  getElement("tables").textContent = TABLE_STATE_LABELS[state];
}

function renderErrorBanner(text) {
  replaceContent(getElement("error-banner"), text && renderMessage(text)).hidden = !text;
}

async function pollStatus() {
  const polledScreen = slideScreen;
  try {
    const requestCountBefore = polledScreen?.requestCount;
    const status = await fetchJson(
      `status?${new URLSearchParams(polledScreen?.state ? { slide: polledScreen.slug } : {})}`,
    );
    renderErrorBanner(status.error && `Your review is stored, but the tables could not be updated. ${status.error}`);
    // A response that overlapped one of this page's edits is stale.
    if (polledScreen?.requestCount === requestCountBefore && !polledScreen?.isBusy) {
      renderTableState(status.tables);
      if (status.revision) polledScreen.reloadIfStale(status.revision);
    }
    if (status.worklist_version !== worklist.cohort?.worklist_version) await worklist.load();
  } catch (error) {
    renderErrorBanner(error.message);
  }
  setTimeout(pollStatus, POLL_INTERVAL_MS);
}

getElement("reviewer").value = localStorage.getItem("reviewer") ?? "";
getElement("reviewer").oninput = ({ target }) => {
  localStorage.setItem("reviewer", target.value);
  slideScreen?.note.render();
};
// An `onkeydown` handler that returns false would cancel the key.
getElement("reviewer").addEventListener("keydown", ({ key, target }) => {
  if (key === "Enter") target.blur();
});
addEventListener("hashchange", renderRoute);
addEventListener("keydown", (event) => {
  if (getElement("confirmation").open) return;
  if (event.altKey || ((event.ctrlKey || event.metaKey) && event.key !== "z")) return;
  const handler = (slideScreen ?? worklist).getKeyHandler(event);
  if (handler) {
    event.preventDefault();
    handler();
  }
});
addEventListener("beforeunload", (event) => slideScreen?.pendingEditCount && event.preventDefault());

renderRoute();
await worklist.load().catch(showError);
slideScreen?.renderNavigation();
pollStatus();
