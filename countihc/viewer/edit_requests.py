"""The edit requests that the page sends, and their conversion to stored edits."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import shapely
from pydantic import Field, StringConstraints, ValidationError

from countihc.annotations.features import valid_area
from countihc.detection.nuclei import Nuclei
from countihc.detection.stain_measurement import measure_stain
from countihc.errors import InputError
from countihc.preprocessing.stains import WHITE
from countihc.preprocessing.white_balance import balanced_view
from countihc.review import cell_edits, edits
from countihc.review.corrections import find_legacy_orientation, get_active_events
from countihc.review.decisions import Result
from countihc.review.edits import AnyEdit, CellClass, Coordinate, Edit, Name, Shape
from countihc.scoring.layout import Layout, match_sites
from countihc.scoring.regions import clip_to_scored_area
from countihc.scoring.scorer import Tally
from countihc.viewer.conflicts import ConflictError
from countihc.viewer.session import SlideSession, Snapshot
from countihc.viewer.timeline import Timeline

VALIDATION_ADVICE = {
    "threshold": "The DAB threshold must be above 0 and at most 3: type another.",
    "tumour_threshold": "The tumour cut-off must be between 0 and 1: type another.",
    "shape": "The outline encloses nothing, or is too large: draw it again.",
    "x": "That place is outside the image.",
    "y": "That place is outside the image.",
    "note": "The note is too long: shorten it to 10,000 characters.",
    "reviewer": "Your name is too long: shorten it to 200 characters.",
}
MEASUREMENT_MPP, MEASUREMENT_PATCH_PX = 1.0, 64


class ClickCell(Edit):
    """Set the class of the nucleus nearest (`x`, `y`) to `to`, or remove it."""

    kind: Literal["click_cell"]
    x: Coordinate
    y: Coordinate
    to: CellClass | Literal["removed"]


class AddCell(Edit):
    """Add a nucleus of class `to` at (`x`, `y`)."""

    kind: Literal["add_cell"]
    x: Coordinate
    y: Coordinate
    to: CellClass


class CheckArea(Edit):
    """Mark `shape` as fully checked."""

    kind: Literal["check_area"]
    name: Name
    shape: Shape


class OrientationRequest(edits.MapOrientation):
    """Override a core map's orientation, its first core, or both. An omitted field keeps its value."""

    kind: Literal["turn_map"]


class UndoLast(Edit):
    """Undo the reviewer's last event on the slide."""

    kind: Literal["undo_last"]


type DirectEdit = (
    edits.SetAnnotation | edits.DeleteAnnotation | edits.CoreChange | edits.RelabelCells | edits.KeepCorrections
)
type CellRequest = ClickCell | AddCell | CheckArea
type PartialEdit = edits.Choose | edits.Decide | edits.Undo


class EditRequest(Edit):
    """The body of a POST to a slide's `edits` route. A decision requires `reviewer`.

    `seen_event_ids` are the events that the page displayed. `confirmation` repeats that of a `ConflictError`.
    """

    reviewer: Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)] = ""
    edit: Annotated[DirectEdit | PartialEdit | CellRequest | OrientationRequest | UndoLast, Field(discriminator="kind")]
    seen_event_ids: list[str] | None = None
    confirmation: str | None = None


def parse_edit_request(body: bytes) -> EditRequest:
    """Parse the JSON `body`. Raises `InputError` with advice for the reviewer."""
    try:
        return EditRequest.model_validate_json(body)
    except ValidationError as error:
        field = next((str(part) for part in reversed(error.errors()[0]["loc"])), "body")
        advice = VALIDATION_ADVICE.get(field, f"The request has no valid `{field}`: reload the page, and try again.")
        raise InputError(advice) from None


def _measure_nucleus(session: SlideSession, x: float, y: float) -> Nuclei:
    """Return a nucleus at (`x`, `y`), with the same stain measurements as detected nuclei."""
    file, tissue = session.get_file(), session.record.tissue
    if not (file and tissue):
        raise InputError("A cell cannot be added while the slide's file is away.")
    if x >= file.width or y >= file.height:
        raise InputError("That place is outside the image.")
    view = balanced_view(file, MEASUREMENT_MPP, tissue.gains)
    centre = np.array([x, y]) / view.downsample
    origin = centre.astype(int) - MEASUREMENT_PATCH_PX // 2
    pixels = view.read_patch(int(origin[0]), int(origin[1]), MEASUREMENT_PATCH_PX, MEASUREMENT_PATCH_PX)[0]
    pattern = session.settings.markers[session.job.entry.marker].pattern
    measures = measure_stain(
        pixels, *(centre - origin)[:, None], pattern=pattern, mpp=view.mpp, glass=tissue.glass or WHITE
    )
    return replace(Nuclei.found(np.array([x]), np.array([y]), np.zeros(1, bool)), measures=measures)


def _validate_target(edit: AnyEdit, session: SlideSession, snapshot: Snapshot) -> None:
    """Raise `InputError` if `edit` names an annotation or core that `snapshot` lacks, as after a deletion."""
    counts, checked_areas = snapshot.outcome.counts, snapshot.review.corrections.checked_areas
    layout = counts.layout if counts else Layout([])
    annotation_names = {annotation.region_id for annotation in layout.outlines} | {area.name for area in checked_areas}
    match edit:
        case edits.DeleteAnnotation(name=name) if name not in annotation_names:
            raise InputError(f"The slide has no outline named {name!r}.")
        case edits.CoreEdit(name=name) if name not in layout.cores:
            raise InputError(f"The slide has no core named {name!r}." if layout.cores else "The slide has no cores.")
        case edits.RenameCore(new_name=name) if name not in session.list_core_names(layout):
            raise InputError(f"The array has no place named {name!r}.")


def _complete_decision(decision: edits.Decide, session: SlideSession, snapshot: Snapshot) -> edits.Decide:
    """Return `decision` with the final result's finding keys. Raises `ConflictError` if the result changed."""
    result = session.build_result(snapshot, finish=True)
    current = Result.of(result.record)
    has_other_findings = decision.doubts is not None and sorted(decision.doubts) != result.doubt_keys
    if not current or current.code != decision.code or has_other_findings:
        raise ConflictError("The result has changed since you saw it: look at it again, then decide.")
    return decision.model_copy(update={"doubts": result.doubt_keys})


def _complete_override(override: edits.Choose, session: SlideSession, snapshot: Snapshot) -> edits.Choose:
    """Return `override`. One for a marker replaces the slide's overrides, which would take precedence."""
    completed = edits.Choose(setting=override.setting, value=override.value, marker=override.marker)
    if not override.marker:
        return completed
    if override.marker != session.job.entry.marker:
        raise InputError(f"The slide's marker is not {override.marker}: set that on one of its slides.")
    replaced_ids = [
        event.id
        for event in get_active_events(snapshot.events)
        if isinstance(event.change, edits.Choose) and event.change.setting == override.setting
    ]
    return completed.model_copy(update={"replaces": replaced_ids, "slide_action_count": len(snapshot.events)})


def _make_orientation(request: OrientationRequest, session: SlideSession, snapshot: Snapshot) -> edits.SetOrientation:
    counts, corrections = snapshot.outcome.counts, snapshot.review.corrections
    if not session.job.entry.core_map or (counts and not counts.layout.is_fitted):
        raise InputError("The slide's cores were not named from a map, so there is none to turn.")
    fields = set(edits.MapOrientation.model_fields)
    values = (corrections.stated_orientation or session.parameters).model_dump(include=fields)
    values |= request.model_dump(include=fields, exclude_unset=True)
    if values == session.parameters.model_dump(include=fields):
        values = {}
    override = edits.MapOrientation(**values) if any(values.values()) else None
    without_core_edits = corrections.model_copy(update={"cores": [], "turn": None, "map_orientation": override})
    layout = session.scorer.layouts(without_core_edits)
    try:
        legacy_orientation = find_legacy_orientation(snapshot.events, input_hash=session.job.basis)
        reference = session.scorer.layouts(
            without_core_edits.model_copy(update={"turn": legacy_orientation, "map_orientation": None})
        )
    except InputError:  # The sheet's `first_core` is not in the map, so the reference has no core names.
        reference = layout
    return edits.SetOrientation(**values, sites=match_sites(layout, reference=reference))


def _make_cell_edit(request: CellRequest, session: SlideSession, snapshot: Snapshot, counts: Tally) -> AnyEdit:
    mpp = session.scorer.image.mpp
    match request:
        case ClickCell():
            cell_class = None if request.to == "removed" else request.to
            return cell_edits.make_relabel_edit(counts.nuclei, request.x, request.y, cell_class, mpp=mpp)
        case AddCell():
            new_nucleus = _measure_nucleus(session, request.x, request.y)
            return cell_edits.make_add_cell_edit(counts.nuclei, new_nucleus, request.to, mpp=mpp)
        case CheckArea():
            # Nuclei outside the scored area show no class, so nobody can have checked them.
            area = clip_to_scored_area(valid_area(shapely.from_wkt(request.shape)), counts.layout.regions())
            if area.is_empty:
                raise InputError("That area is not scored, so its nuclei show no classes: draw where the dots are.")
            nuclei = session.scorer.get_unmarked_nuclei(snapshot.review.corrections)
            return cell_edits.freeze_area(nuclei, area, name=request.name)


def make_edit(edit_request: EditRequest, session: SlideSession, timeline: Timeline, *, reviewer: str) -> AnyEdit:
    """Return the edit for `edit_request` by `reviewer`, on `session` after `timeline`. Raises `InputError`."""
    request, snapshot = edit_request.edit, timeline.snapshot
    match request:
        case UndoLast():
            return timeline.make_undo(timeline.find_last_event(reviewer).id)
        case edits.Undo():
            return timeline.make_undo(request.target)
        case edits.Decide():
            if not edit_request.reviewer:
                raise InputError("Type your name first: a decision is signed with it.")
            return _complete_decision(request, session, snapshot)
        case _ if not session.record.inference:
            raise InputError("The slide was not counted, so there is nothing to correct.")
        case edits.Choose():
            return _complete_override(request, session, snapshot)
        case OrientationRequest():
            return _make_orientation(request, session, snapshot)
        case ClickCell() | AddCell() | CheckArea():
            if not snapshot.outcome.counts:
                raise InputError("The slide has no counts to correct.")
            return _make_cell_edit(request, session, snapshot, snapshot.outcome.counts)
        case _:
            _validate_target(request, session, snapshot)
            if isinstance(request, edits.CoreEdit) and (counts := snapshot.outcome.counts):
                core = counts.layout.cores[request.name]
                return request.model_copy(update={"centre": (core.x, core.y)})
            return request
