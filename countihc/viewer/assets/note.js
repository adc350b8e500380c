// The note field: the reviewer's draft for the slide, or else the note of their last decision.

export class NoteBox {
  constructor(screen) {
    Object.assign(this, { screen, storageKey: `note:${location.pathname}:${screen.slug}` });
    getElement("note").oninput = ({ target }) => {
      sessionStorage.setItem(this.storageKey, target.value);
      this.render();
    };
    this.render();
  }

  get value() {
    return sessionStorage.getItem(this.storageKey) ?? this.#signedNote;
  }

  get #signedNote() {
    const [notes, reviewer] = [this.screen.state?.notes ?? {}, getElement("reviewer").value.trim()];
    return Object.hasOwn(notes, reviewer) ? notes[reviewer] : "";
  }

  render() {
    if (getElement("note").value !== this.value) getElement("note").value = this.value;
    getElement("draft").hidden = this.value === this.#signedNote;
  }

  // Call this once `note` is stored. A draft that was edited meanwhile is kept.
  discardDraft(note) {
    if (this.value === note) sessionStorage.removeItem(this.storageKey);
  }
}
