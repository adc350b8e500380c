"""Replaying a slide's events into its active corrections and signature."""

import operator

from pydantic import Field

from countihc.io.files import compute_digest
from countihc.io.manifest import FrozenModel
from countihc.review import edits
from countihc.review.core_sites import Sites, get_excluding_reviewers, translate_core_edits
from countihc.review.edits import ReviewEvent, SettingOverrides


class Corrections(FrozenModel):
    """The reviewers' edits to how a slide is scored. A value of None in `outlines` is a deleted annotation.

    Signatures depend on a digest of these fields, so a field that release 0.7.0 lacked is omitted while it is empty.
    """

    choices: SettingOverrides = SettingOverrides()
    outlines: dict[str, edits.SetAnnotation | None] = {}
    turn: edits.LegacySetOrientation | None = None
    cores: list[edits.AnyCoreEdit] = []
    cells: list[edits.AnyCellEdit] = []
    map_orientation: edits.MapOrientation | None = Field(None, exclude_if=operator.not_)
    frozen_areas: list[edits.FreezeArea] = Field([], exclude_if=operator.not_)

    @property
    def kinds(self) -> list[str]:
        """The values of the tables' `corrections` column. A frozen area alone adds none."""
        parts = {"outlines": self.outlines, "cores": self.cores or self.orientation_override, "cells": self.cells}
        return [*self.choices.model_dump(exclude_none=True), *(name for name, part in parts.items() if part)]

    @property
    def key(self) -> str | None:
        """A digest of the fields that the `score` job reads, or None if all are empty."""
        return compute_digest(self.model_dump(mode="json")) if self.kinds or self.frozen_areas else None

    @property
    def signed_key(self) -> str | None:
        """The digest that signatures depend on. A frozen area affects them only through the counts."""
        return compute_digest(self.model_dump(mode="json", exclude={"frozen_areas"})) if self.kinds else None

    @property
    def orientation_override(self) -> edits.MapOrientation | edits.LegacySetOrientation | None:
        """The orientation and first core that replace the sheet's."""
        return self.map_orientation or self.turn

    @property
    def checked_areas(self) -> list[edits.ReplaceCells | edits.FreezeArea]:
        """The areas that are marked as fully checked."""
        legacy_areas = [edit for edit in self.cells if isinstance(edit, edits.ReplaceCells) and edit.name]
        return [*legacy_areas, *self.frozen_areas]


class Signature(FrozenModel):
    """A decision signed in the viewer, for the result with this `code`."""

    verdict: str
    code: str
    reviewer: str
    time: str
    note: str
    doubts: list[str] | None = None  # The keys of the QC findings that the signer saw.


class Review(FrozenModel):
    """The state of a slide's review. `corrections` omits the stale ones, which were made on other inputs."""

    corrections: Corrections = Corrections()
    lapsed: int = 0  # The number of stale corrections.
    signature: Signature | None = None
    damage: str | None = None  # The error message, if the event log is corrupt.
    missing_actions: list[str] = []  # The IDs, or numbers, of the events whose files are missing.
    dropped_by: dict[str, str] = {}  # The reviewer who excluded each TMA core, by the core's name.
    slide_settings: list[str] = []  # Those of `corrections.choices` that were set for this slide, not its marker.
    stale_areas: list[str] = []  # The names of the checked areas among the stale corrections.

    @property
    def key(self) -> str | None:
        """A digest of all fields, or None for an unreviewed slide."""
        return compute_digest(self.model_dump(mode="json")) if self != UNREVIEWED else None


UNREVIEWED = Review()


def _get_undone_ids(events: list[ReviewEvent]) -> set[str]:
    """Return the IDs of the `events` that an active undo targets."""
    reverted_ids: set[str] = set()
    for event in reversed(events):
        if isinstance(event.change, edits.Undo) and event.id not in reverted_ids:
            reverted_ids.add(event.change.target)
    return reverted_ids


def get_active_events(events: list[ReviewEvent]) -> list[ReviewEvent]:
    """Return the `events` that are not undone, either themselves or as the dependents of an undone event."""
    undone_ids = _get_undone_ids(events)
    events = [event for event in events if event.id not in undone_ids]
    undos = [event.change for event in events if isinstance(event.change, edits.Undo)]
    dependent_ids = {event_id for undo in undos for event_id in undo.dependents}
    return [event for event in events if event.id not in dependent_ids]


def split_corrections(events: list[ReviewEvent], *, input_hash: str) -> tuple[list[ReviewEvent], list[ReviewEvent]]:
    """Return the active corrections in `events` that apply to `input_hash`, and the stale ones, each oldest first."""
    current, stale, is_carried_over = list[ReviewEvent](), list[ReviewEvent](), False
    for event in reversed(get_active_events(events)):
        if isinstance(event.change, edits.KeepCorrections):
            is_carried_over = is_carried_over or event.basis == input_hash
        elif not isinstance(event.change, edits.SetOverride | edits.SignDecision | edits.Undo):
            (current if is_carried_over or event.basis == input_hash else stale).append(event)
    return current[::-1], stale[::-1]


def _get_sites(corrections: list[ReviewEvent]) -> Sites:
    """Return the sites of the last `SetOrientation` in `corrections`, unless a `LegacySetOrientation` follows it."""
    for event in reversed(corrections):
        if isinstance(event.change, edits.SetOrientation | edits.LegacySetOrientation):
            return event.change.sites if isinstance(event.change, edits.SetOrientation) else None
    return None


def find_legacy_orientation(events: list[ReviewEvent], *, input_hash: str) -> edits.LegacySetOrientation | None:
    """Return the last `LegacySetOrientation` in `events` that applies to `input_hash`.

    The core names that it assigns are the sites of `SetOrientation`.
    """
    current, _ = split_corrections(events, input_hash=input_hash)
    return next(
        (event.change for event in reversed(current) if isinstance(event.change, edits.LegacySetOrientation)), None
    )


def get_core_edits(events: list[ReviewEvent], *, input_hash: str) -> dict[str, edits.AnyCoreEdit]:
    """Return the core edits in `events` that apply to `input_hash`, by event ID, with the cores' current names."""
    current, _ = split_corrections(events, input_hash=input_hash)
    is_reoriented = any(isinstance(event.change, edits.SetOrientation) for event in events)
    core_edits: dict[str, tuple[edits.AnyCoreEdit, Sites]] = {}
    indices = {event.id: index for index, event in enumerate(events)}
    for event in current:
        if isinstance(event.change, edits.LegacySetOrientation):
            core_edits.clear()
        elif isinstance(event.change, edits.MoveCore | edits.ExcludeCore | edits.RenameCore):
            earlier_events = events[: indices[event.id]] if is_reoriented else []
            earlier_corrections, _ = split_corrections(earlier_events, input_hash=event.basis)
            # An edit carried over to another scan matches by name, since the coordinates may have shifted.
            edit = event.change if event.basis == input_hash else event.change.model_copy(update={"centre": None})
            core_edits[event.id] = edit, _get_sites(earlier_corrections)
    return translate_core_edits(core_edits, sites=_get_sites(current))


def _replay_corrections(corrections: list[ReviewEvent]) -> Corrections:
    """Return the annotations, orientation, cell edits and frozen areas that result from `corrections`."""
    replayed_edits = [event.change for event in corrections]
    outlines: dict[str, edits.SetAnnotation | None] = {}
    cell_edits, frozen_areas = list[edits.AnyCellEdit](), list[edits.FreezeArea]()
    legacy_orientation, map_orientation = None, None
    for edit in replayed_edits:
        match edit:
            case edits.SetAnnotation(name=name):
                outlines[name] = edit
            case edits.DeleteAnnotation(name=name):
                count_before = len(cell_edits) + len(frozen_areas)
                cell_edits = [
                    cell_edit
                    for cell_edit in cell_edits
                    if not (isinstance(cell_edit, edits.ReplaceCells) and cell_edit.name == name)
                ]
                frozen_areas = [area for area in frozen_areas if area.name != name]
                if len(cell_edits) + len(frozen_areas) == count_before:
                    outlines[name] = None
            case edits.LegacySetOrientation():
                legacy_orientation, map_orientation = edit, None
            case edits.SetOrientation(orientation=orientation, first_core=first_core):
                override = edits.MapOrientation(orientation=orientation, first_core=first_core)
                legacy_orientation, map_orientation = None, override if orientation or first_core else None
            case edits.RelabelCells() | edits.ReplaceCells():
                cell_edits.append(edit)
            case edits.FreezeArea():
                frozen_areas.append(edit)
    new_names = {edit.name for edit in replayed_edits if isinstance(edit, edits.SetAnnotation) and edit.is_new}
    outlines = {name: annotation for name, annotation in outlines.items() if annotation or name not in new_names}
    return Corrections(
        outlines=outlines,
        turn=legacy_orientation,
        cells=cell_edits,
        map_orientation=map_orientation,
        frozen_areas=frozen_areas,
    )


def get_overrides(events: list[ReviewEvent], *, marker: str | None) -> dict[str, object]:
    """Return the settings that the active `events` override for `marker`, or with None for their slide."""
    values = {
        edit.setting: edit.value
        for event in get_active_events(events)
        if isinstance(edit := event.change, edits.SetOverride) and edit.marker == marker
    }
    return {setting: value for setting, value in values.items() if value is not None}


def _get_replaced_ids(cohort_events: list[ReviewEvent]) -> set[str]:
    overrides = [
        event.change for event in get_active_events(cohort_events) if isinstance(event.change, edits.SetOverride)
    ]
    return {event_id for override in overrides for event_id in override.replaces}


def _get_signature(events: list[ReviewEvent]) -> Signature | None:
    for event in reversed(get_active_events(events)):
        if isinstance(event.change, edits.SignDecision):
            return Signature(**event.change.model_dump(), reviewer=event.reviewer, time=event.time)
    return None


def _get_stale_areas(events: list[ReviewEvent], stale: list[ReviewEvent]) -> list[str]:
    """Return the names of the checked areas in `stale` that no later one of `events` has deleted."""
    stale_names = {area.name for area in _replay_corrections(stale).checked_areas}
    remaining_areas = _replay_corrections(get_active_events(events)).checked_areas if stale_names else []
    return [area.name for area in remaining_areas if area.name and area.name in stale_names]


def replay_events(
    events: list[ReviewEvent], cohort_events: list[ReviewEvent], *, marker: str, input_hash: str
) -> Review:
    """Return the review that results from a slide's `events` and the `cohort_events` for its `marker`.

    `input_hash` identifies the slide's current file, annotations and core map.
    """
    replaced_ids = _get_replaced_ids(cohort_events)
    slide_overrides = get_overrides([event for event in events if event.id not in replaced_ids], marker=None)
    overrides = SettingOverrides.model_validate(get_overrides(cohort_events, marker=marker) | slide_overrides)
    current, stale = split_corrections(events, input_hash=input_hash)
    core_edits = get_core_edits(events, input_hash=input_hash)
    reviewers = {event.id: event.reviewer for event in current}
    corrections = _replay_corrections(current).model_copy(
        update={"choices": overrides, "cores": [*core_edits.values()]}
    )
    return Review(
        corrections=corrections,
        lapsed=len(stale),
        signature=_get_signature(events),
        dropped_by=get_excluding_reviewers(core_edits, reviewers=reviewers),
        slide_settings=list(slide_overrides),
        stale_areas=_get_stale_areas(events, stale),
    )
