"""A slide's events merged with its marker's: their descriptions, undo dependencies and overlaps."""

from bisect import bisect_right
from functools import cached_property
from typing import Any

from countihc.errors import InputError
from countihc.review import edits
from countihc.review.cell_edits import area_of
from countihc.review.corrections import get_active_events, get_core_edits, split_corrections
from countihc.review.edits import Action, AnyEdit
from countihc.study.run_plan import SlideRequest
from countihc.viewer.session import Snapshot

ORIENTATION_EDIT_TYPES = (edits.LegacySetOrientation, edits.SetOrientation)
CELL_EDIT_TYPES = (edits.RelabelCells, edits.ReplaceCells)
ANNOTATION_LABELS = {"tumour": "a tumour outline", "excluded": "an exclusion", "control": "a control outline"}
SETTING_LABELS = {"threshold": "DAB threshold", "tumour_threshold": "tumour cut-off", "population": "population"}
CLASS_LABELS = {"positive": "positive", "negative": "negative", "other": "not tumour"}


def describe_edit(edit: AnyEdit) -> str:
    """Return a description of `edit`, in the past tense and with no full stop."""
    match edit:
        case edits.Choose(setting="is_tma", value=value):
            return "Said that the slide is no TMA" if value is False else "Let the slide be a TMA"
        case edits.Choose(setting=setting, value=value, marker=marker):
            label = SETTING_LABELS[setting]
            text = f"Reset the {label}" if value is None else f"Set the {label} to {value}"
            return text + (f" for all {marker} slides" if marker else "")
        case edits.SetAnnotation(name=name, meaning=meaning, is_new=is_new):
            return f"{'Drew' if is_new else 'Edited'} {ANNOTATION_LABELS[meaning]}, {name}"
        case edits.DeleteAnnotation(name=name):
            return f"Deleted {name}"
        case edits.MoveCore(name=name):
            return f"Moved the core {name}"
        case edits.DropCore(name=name):
            return f"Left out the core {name}"
        case edits.RenameCore(name=name, new_name=new_name):
            return f"Renamed the core {name} to {new_name}"
        case edits.LegacySetOrientation() | edits.SetOrientation():
            orientation = edit.orientation and f"the orientation to {edit.orientation.replace('_', ' ')}"
            first_core = edit.first_core and f"the first core to {edit.first_core}"
            description = " and ".join(filter(None, (orientation, first_core)))
            return f"Set {description}" if description else "Reset the orientation and the first core"
        case edits.RelabelCells(to=to):
            return "Removed the nuclei in a lasso" if to == "removed" else f"Marked a lasso's nuclei {CLASS_LABELS[to]}"
        case edits.ReplaceCells(name=name) | edits.FreezeArea(name=name) if name:
            return f"Marked an area as fully checked, {name}"
        case edits.ReplaceCells(classes=[cell_class, *_], is_added=is_added):
            label = CLASS_LABELS[cell_class]
            return f"Added a cell as {label}" if is_added else f"Marked a cell {label}"
        case edits.ReplaceCells():
            return "Removed a cell"
        case edits.KeepCorrections():
            return "Kept the earlier corrections"
        case edits.Decide(verdict=verdict, note=note):
            return f"{verdict.capitalize()}ed the result" + (f": {note}" if note else "")
    return "Undid an action"


def _get_annotation_name(edit: AnyEdit) -> str | None:
    is_named = isinstance(edit, edits.SetAnnotation | edits.DeleteAnnotation | edits.FreezeArea | edits.ReplaceCells)
    return getattr(edit, "name", None) if is_named else None


def _get_core_names(edit: AnyEdit) -> set[str]:
    if isinstance(edit, edits.RenameCore):
        return {edit.name, edit.new_name}
    return {edit.name} if isinstance(edit, edits.CoreEdit) else set()


def do_edits_overlap(first: AnyEdit, second: AnyEdit) -> bool:
    """Return whether `first` and `second` affect the same decision, setting, annotation, core or cells.

    Neither may be an undo.
    """
    if (name := _get_annotation_name(first)) and name == _get_annotation_name(second):
        return True
    match first, second:
        case edits.Decide(), edits.Decide():
            return True
        case edits.Choose(setting=setting), edits.Choose(setting=other_setting):
            return setting == other_setting
    if isinstance(first, ORIENTATION_EDIT_TYPES) and isinstance(second, ORIENTATION_EDIT_TYPES):
        return True
    if isinstance(first, CELL_EDIT_TYPES) and isinstance(second, CELL_EDIT_TYPES):
        return bool((area_of(first) & area_of(second)).area > 0)
    return bool(_get_core_names(first) & _get_core_names(second))


def _is_dependent(later: AnyEdit, earlier: AnyEdit) -> bool:
    """Return whether `later` repeats or refers to `earlier`, so that both must be undone together."""
    if (name := _get_annotation_name(earlier)) and name == _get_annotation_name(later):
        return True
    if isinstance(earlier, edits.RenameCore | edits.MoveCore):
        return do_edits_overlap(later, earlier)
    if not (isinstance(later, edits.ReplaceCells) and isinstance(earlier, CELL_EDIT_TYPES)):
        return False
    if later.name:  # A checked area of release 0.7.0 holds a copy of the corrections under it.
        return do_edits_overlap(later, earlier)
    is_one_cell = isinstance(earlier, edits.ReplaceCells) and not earlier.name
    return is_one_cell and bool(area_of(later).contains(area_of(earlier).centroid))


class Timeline:
    """The events of `snapshot` that apply to the slide of `job`."""

    def __init__(self, snapshot: Snapshot, job: SlideRequest) -> None:
        self.snapshot, self.input_hash = snapshot, job.basis
        self.events_by_id = {event.id: event for event in (*snapshot.events, *snapshot.cohort_events)}
        self.marker_events = [
            event
            for event in snapshot.cohort_events
            if isinstance(root_edit := self.get_root_edit(event.change), edits.Choose)
            and root_edit.marker == job.entry.marker
        ]
        active_events = [*get_active_events(snapshot.events), *get_active_events(self.marker_events)]
        self.active_ids = {event.id for event in active_events}

    def _follow_undos(self, edit: AnyEdit) -> list[AnyEdit]:
        """Return `edit`, the edit that it undoes, and so on. A target whose file is missing ends the list."""
        chain = [edit]
        while isinstance(last := chain[-1], edits.Undo) and last.target in self.events_by_id:
            chain.append(self.events_by_id[last.target].change)
        return chain

    def get_root_edit(self, edit: AnyEdit) -> AnyEdit:
        """Return `edit`, or the edit that it undoes or redoes."""
        return self._follow_undos(edit)[-1]

    def get_origin_input_hash(self, edit: AnyEdit) -> str:
        """Return the input hash of the slide on which the root of `edit` was made."""
        undos = [undo for undo in self._follow_undos(edit)[:-1] if isinstance(undo, edits.Undo)]
        return self.events_by_id[undos[-1].target].basis if undos else self.input_hash

    def describe_edit(self, edit: AnyEdit) -> str:
        """Return a description of `edit`. An undo or a redo quotes its target, and counts its dependents."""
        *undos, root_edit = self._follow_undos(edit)
        if not undos:
            return describe_edit(root_edit)
        text = f"{'Undid' if len(undos) % 2 else 'Redid'} “{describe_edit(root_edit)}”"
        dependent_count = len(first.dependents) if isinstance(first := undos[-1], edits.Undo) else 0
        noun = "action" if dependent_count == 1 else "actions"
        return f"{text}, with {dependent_count} later {noun} on top of it" if dependent_count else text

    @cached_property
    def events(self) -> list[Action]:
        """The slide's events and its marker's, oldest first."""
        times = [event.time for event in self.snapshot.events]
        keyed_events = [((index, 1), event) for index, event in enumerate(self.snapshot.events)]
        for event in self.marker_events:
            # Times are whole seconds, and may be from different clocks.
            is_from_slide = isinstance(event.change, edits.Choose) and event.basis == self.input_hash
            index = getattr(event.change, "slide_action_count", None) if is_from_slide else None
            keyed_events.append(((bisect_right(times, event.time) if index is None else index, 0), event))
        return [event for _, event in sorted(keyed_events, key=lambda pair: pair[0])]

    def find_last_event(self, reviewer: str) -> Action:
        """Return the last active event that `reviewer` made on this slide. Raises `InputError`."""
        marker_ids = {event.id for event in self.marker_events}
        for event in reversed(self.events):
            is_from_slide = event.id not in marker_ids or event.basis == self.input_hash
            is_undoable = event.id in self.active_ids and not isinstance(event.change, edits.Undo)
            if event.reviewer == reviewer and is_from_slide and is_undoable:
                return event
        raise InputError("You have nothing to undo on this slide.")

    def make_undo(self, target: str) -> edits.Undo:
        """Return the undo of the event with the ID `target`, with its dependents. Raises `InputError`."""
        event_ids = [event.id for event in self.events]
        if target not in event_ids:
            raise InputError("There is no such action to undo.")
        if target not in self.active_ids:
            raise InputError("That has been done already: History now shows it.")
        undone = [self.events_by_id[target]]
        for event in self.events[event_ids.index(target) + 1 :]:
            if event.id in self.active_ids and any(_is_dependent(event.change, other.change) for other in undone):
                undone.append(event)
        return edits.Undo(target=target, dependents=[event.id for event in undone[1:]])

    def _get_remarks(self) -> dict[str, str]:
        """Return, by event ID, why an active event is not applied as its description says."""
        current, stale = split_corrections(self.snapshot.events, input_hash=self.input_hash)
        remarks = {event.id: "Not applied: made on another file, outlines or map" for event in stale}
        core_edits = get_core_edits(self.snapshot.events, input_hash=self.input_hash)
        for event in current:
            if not (names := _get_core_names(event.change)):
                continue
            if event.id not in core_edits:
                remarks[event.id] = "Not applied in this orientation"
            elif core_edits[event.id].name not in names:
                remarks[event.id] = f"That core is now {core_edits[event.id].name}"
        return remarks

    def format_history(self) -> list[dict[str, Any]]:
        """Return the entries of the page's History, newest first. An undo is attached to the events it reverts."""
        undos = {
            event_id: {"id": event.id, "reviewer": event.reviewer}
            for event in self.events
            if isinstance(event.change, edits.Undo) and event.id in self.active_ids
            for event_id in (event.change.target, *event.change.dependents)
        }
        remarks = self._get_remarks()
        return [
            {"id": event.id, "reviewer": event.reviewer, "time": event.time, "text": describe_edit(event.change)}
            | {"undo": undos.get(event.id), "remark": remarks.get(event.id)}
            for event in reversed(self.events)
            if not isinstance(event.change, edits.Undo)
        ]
