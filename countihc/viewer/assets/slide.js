// One slide's screen: it holds the latest state from the server, and sends the reviewer's edits in order.
import { buildNavigationUrl } from "./url.js";
import { SlideMap } from "./map.js";
import { NoteBox } from "./note.js";
import { Panel } from "./panel.js";
import { fetchJson, showError, requestConfirmation, getSlideUrl, showToast } from "./server.js";
import { Shapes } from "./shapes.js";
import { Tools } from "./tools.js";

const MENU_KEYS = ["Tab", "Shift", "Enter", " "];
const PAN_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ZOOM_STEPS = { "+": 1, "=": 1, "-": -1, _: -1 };
const CONFIRMATION_LABELS = { accept: "Accept anyway", reject: "Reject anyway" };

export class SlideScreen {
  state = null;
  selected = null; // The kind and name of an annotation or core.
  requestCount = 0;
  pendingEditCount = 0;
  #pendingRequestCount = 0;
  #queue = Promise.resolve();
  #isClosed = false;
  #storedIds = new Set(); // The IDs of the events that this screen has stored.

  constructor(slug, worklist, { onEditStored }) {
    Object.assign(this, { slug, worklist, onEditStored, panel: new Panel(this) });
    this.note = new NoteBox(this);
    getElement("tools").replaceChildren();
    getElement("layers").hidden = getElement("hint").hidden = getElement("no-image").hidden = true;
    getElement("slide").dataset.ready = false;
    this.renderNavigation();
    this.#enqueueTask(async () => {
      const resultPromise = this.#fetchSlideJson("result");
      resultPromise.catch(() => {}); // It is awaited after the map has opened.
      await this.#openMap();
      this.#applyState(await resultPromise);
    }).then(() => this.state || this.#isClosed || this.panel.renderFailure());
  }

  #fetchSlideJson = (path, body) => fetchJson(getSlideUrl(this.slug, path), body);

  get isBusy() {
    return this.#pendingRequestCount > 0;
  }

  #enqueueTask(task) {
    this.requestCount += 1;
    this.#pendingRequestCount += 1;
    this.panel.renderBusyState();
    const onSettled = () => {
      this.#pendingRequestCount -= 1;
      if (!this.#isClosed) this.panel.renderBusyState();
    };
    this.#queue = this.#queue.then(task).catch(showError).finally(onSettled);
    return this.#queue;
  }

  async #openMap() {
    const metadata = await this.#fetchSlideJson("metadata");
    if (this.#isClosed) return;
    this.#removeMap();
    this.metadata = metadata;
    document.title = `${metadata.slide_id} · CountIHC`;
    const isFileUnavailable = metadata.coarsest_level == null;
    getElement("no-image").hidden = !isFileUnavailable;
    getElement("no-image").textContent = metadata.image
      ? "The slide's file is away, or has changed. This is its stored overview, with its stored cells."
      : "This slide has no image to show.";
    if (!metadata.image) return;
    this.map = new SlideMap(this.slug, metadata);
    this.shapes = new Shapes(this.map, this);
    this.tools = new Tools(this.map, this);
    if (!document.activeElement.matches("#reviewer, #note")) getElement("map").focus();
  }

  #removeMap() {
    this.tools?.remove();
    this.map?.remove();
    this.map = this.tools = this.shapes = null;
  }

  // Report what other reviewers, or a run, have changed between the displayed state and `state`.
  #announceChanges(state) {
    const knownIds = this.#storedIds.union(new Set(this.state.events.map(({ id }) => id)));
    const newEvents = state.events.filter(({ id }) => !knownIds.has(id));
    const isRescored = state.code !== this.state.code && state.events.length === this.state.events.length;
    if (!(newEvents.length || isRescored)) return;
    // Stale handles would restore the annotation's previous shape.
    if (state.code !== this.state.code) this.shapes?.stopEditing();
    const lines = newEvents.slice(-3).map(({ reviewer, text }) => `${reviewer}: ${text}`);
    showToast(
      isRescored ? "A run has changed this result." : ["Another reviewer has changed this slide.", ...lines].join("\n"),
    );
  }

  // Return whether `state` still has the selected annotation, or the selected core's name on the same tissue.
  #isSelectionValid(state) {
    const isSelected = ({ name }) => name === this.selected?.name;
    if (this.selected?.kind !== "core") return state.annotations.some(isSelected);
    const [before, after] = [this.state.cores.find(isSelected), state.cores.find(isSelected)];
    return Boolean(before && after) && Math.hypot(after.x - before.x, after.y - before.y) < after.radius;
  }

  #applyState(state) {
    if (this.#isClosed) return;
    if (this.state) this.#announceChanges(state);
    if (!this.#isSelectionValid(state)) this.selected = null;
    this.state = state;
    if (!this.selected && this.tools?.name === "core") this.tools.activate("move");
    this.map?.render(state);
    this.shapes?.render(state);
    this.tools?.render();
    this.panel.render();
    this.note.render();
    getElement("slide").dataset.ready = true;
    if (!state.is_finished) this.#loadFinalResult(state.revision).catch(showError);
  }

  // A large slide's hotspot is fetched outside the queue, so that it does not delay the next edit.
  async #loadFinalResult(revision) {
    const requestCountBefore = this.requestCount;
    const state = await this.#fetchSlideJson("result?finish");
    if (this.state.revision === revision && state.revision === revision && requestCountBefore === this.requestCount)
      this.#applyState(state);
  }

  // Reload the state if it is not at the server's `revision`.
  reloadIfStale(revision) {
    if (this.#isClosed || !this.state || revision === this.state.revision) return;
    this.#enqueueTask(() => this.#reloadState());
  }

  async #reloadState() {
    const state = await this.#fetchSlideJson("result");
    if (this.#isClosed) return;
    if (state.identity !== this.metadata.identity) await this.#openMap();
    this.#applyState(state);
  }

  // Post `editRequest`. After a warning, post it again if the reviewer confirms; otherwise return null.
  async #postEdit(editRequest) {
    try {
      return await this.#fetchSlideJson("edits", editRequest);
    } catch (error) {
      if (!error.confirmation) throw error;
      await this.#reloadState();
      const label = CONFIRMATION_LABELS[editRequest.edit.verdict] ?? "Continue";
      const isConfirmed = await requestConfirmation({
        title: `Slide ${this.metadata.slide_id}`,
        warning: error.message,
        label,
      });
      return isConfirmed ? this.#postEdit({ ...editRequest, confirmation: error.confirmation }) : null;
    }
  }

  // Submit `edit`, and return whether it was stored.
  async submitEdit(edit) {
    const displayedIds = new Set(this.state?.events.map(({ id }) => id));
    let state = null;
    this.pendingEditCount += 1;
    await this.#enqueueTask(async () => {
      try {
        const seenIds = [...displayedIds.union(this.#storedIds)];
        state = await this.#postEdit({ reviewer: getElement("reviewer").value, edit, seen_event_ids: seenIds });
      } finally {
        this.pendingEditCount -= 1;
        if (!state) await this.#restoreControls();
      }
      if (!state) return;
      this.#storedIds.add(state.event_id);
      this.#applyState(state);
      if (state.message) showToast(state.message);
      this.onEditStored();
    });
    return Boolean(state);
  }

  // Reset the handles and the controls to the stored state, after a rejected edit.
  async #restoreControls() {
    this.shapes?.stopEditing();
    this.panel.invalidate();
    await this.#reloadState().catch(() => {});
  }

  undoEvent(target) {
    this.shapes?.stopEditing();
    return this.submitEdit({ kind: "undo", target });
  }

  // The server picks the target, so that consecutive undos each revert a different event.
  undoLast() {
    this.shapes?.stopEditing();
    return this.submitEdit({ kind: "undo_last" });
  }

  async signDecision(verdict) {
    if (getElement(verdict).disabled) return;
    if (!getElement("reviewer").value.trim()) {
      getElement("reviewer").focus();
      return showToast("Type your name first: a decision is signed with it.");
    }
    const [note, { code, finding_keys: findingKeys }] = [this.note.value, this.state];
    if (await this.submitEdit({ kind: "decide", verdict, note, code, doubts: findingKeys }))
      this.note.discardDraft(note);
  }

  setSelection(selected) {
    if (!this.state || !(selected || this.selected)) return;
    this.selected = selected;
    if (this.tools.name === "core") this.tools.activate("move");
    this.shapes.render(this.state);
    this.panel.render();
    getElement("panel").querySelector(".chosen")?.scrollIntoView({ block: "nearest" });
  }

  syncFromUrl() {
    this.map?.syncFromUrl();
  }

  renderNavigation() {
    const [{ filteredRows }, index] = [this.worklist, this.worklist.findRowIndex(this.slug)];
    getElement("back").href = buildNavigationUrl({ at: this.slug });
    getElement("position").textContent =
      index < 0 ? "" : `${formatInteger(index + 1)} of ${formatInteger(filteredRows.length)}`;
    for (const [name, row] of [
      ["previous", filteredRows[index - 1]],
      ["next", filteredRows[index + 1]],
    ]) {
      getElement(name).disabled = !row;
      getElement(name).onclick = () => (location.hash = buildNavigationUrl({ slide: row.slug }));
    }
  }

  // Return the handler for the key of `event`, if there is one.
  getKeyHandler(event) {
    const focusMap = () => getElement("map").focus();
    if (event.target.matches("input[type=number]")) {
      const discardInput = () => {
        event.target.value = event.target.defaultValue;
        focusMap();
      };
      // The vertical arrows would step the number, and store each step.
      const panMap = () => this.#getShortcutHandler(event)();
      return { Enter: focusMap, Escape: discardInput, ArrowUp: panMap, ArrowDown: panMap }[event.key];
    }
    if (event.target.matches("textarea, input:not([type=checkbox], [type=range])"))
      return event.key === "Escape" && focusMap;
    if (!event.target.matches("select")) return this.#getShortcutHandler(event);
    // A closed menu would take a letter or an arrow as a choice, and change the result.
    return !MENU_KEYS.includes(event.key) && (this.#getShortcutHandler(event) || focusMap);
  }

  #getShortcutHandler(event) {
    if (event.ctrlKey || event.metaKey) return this.state && (() => this.undoLast());
    if (event.key in PAN_DIRECTIONS) return () => this.map?.pan(PAN_DIRECTIONS[event.key], { isFast: event.shiftKey });
    if (event.key in ZOOM_STEPS) return () => this.map?.zoom(ZOOM_STEPS[event.key]);
    const isDeletable = this.selected?.kind === "outline" && this.tools?.name === "move";
    const deleteSelected = isDeletable && (() => this.submitEdit({ kind: "erase", name: this.selected.name }));
    const handlers = {
      n: () => getElement("next").click(),
      p: () => getElement("previous").click(),
      // Caps Lock must not turn the key for adding a cell into a signature.
      A: event.shiftKey && (() => this.signDecision("accept")),
      R: event.shiftKey && (() => this.signDecision("reject")),
      h: () => this.map?.toggleLayers("cells", "left_out", "heat"),
      w: () => this.map?.fitToBounds(this.map.tissueBounds),
      Delete: deleteSelected,
      Backspace: deleteSelected,
      Escape: () => (this.selected ? this.setSelection(null) : (location.hash = buildNavigationUrl({ at: this.slug }))),
    };
    return this.tools?.getKeyHandler(event) || handlers[event.key];
  }

  close() {
    this.#isClosed = true;
    this.#removeMap();
  }
}
