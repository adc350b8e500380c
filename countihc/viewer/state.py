"""The JSON payloads that the page displays for one slide."""

from typing import Any, get_args

import numpy as np
import shapely

from countihc.detection.intensity import marker_dab
from countihc.qc.messages import adapt_row_to_viewer
from countihc.report.glossary import FLAGS, STATUSES
from countihc.report.page import intensity_scores
from countihc.report.rows import region_rows, slide_row
from countihc.review import edits
from countihc.review.cell_edits import area_of
from countihc.review.decisions import Result
from countihc.scoring.results import SlideResult
from countihc.scoring.scorer import Tally
from countihc.tma import findings
from countihc.tma.grid import CoreGrid
from countihc.tma.orientation import Orientation
from countihc.viewer import tiles
from countihc.viewer.session import CountOutcome, SlideSession, Snapshot
from countihc.viewer.timeline import Timeline

HISTOGRAM_BIN_COUNT = 60
MAX_HISTOGRAM_DAB = 1.5
HISTOGRAM_SAMPLE_SIZE = 200_000


def build_metadata(session: SlideSession) -> dict[str, Any]:
    """Return the metadata of `session` that the map needs before any nuclei are loaded."""
    image, tissue, file = session.record.image, session.record.tissue, session.get_file()
    return {
        "slide_id": session.job.entry.slide_id,
        "image": image and {"width": image.width, "height": image.height, "mpp": image.mpp},
        "tissue_box": tissue and tissue.box,
        "coarsest_level": tiles.get_coarsest_level(file) if file else None,
        "max_cell_layer_mpp": tiles.MAX_CELL_LAYER_MPP,
        "identity": session.identity,
    }


def _get_polygon_rings(shape: shapely.Geometry) -> list[list[list[list[float]]]]:
    """Return the polygons of `shape`, each as rings of [y, x], which is Leaflet's order."""
    parts = shapely.get_parts(shapely.get_parts(shape))
    return [
        [shapely.get_coordinates(ring)[:-1, ::-1].round(2).tolist() for ring in shapely.get_rings(polygon)]
        for polygon in parts
    ]


def _compute_histogram(values: np.ndarray, *, max_value: float) -> dict[str, Any]:
    bin_counts, _ = np.histogram(values.clip(0, max_value), HISTOGRAM_BIN_COUNT, (0, max_value))
    return {"max_value": max_value, "counts": bin_counts.tolist()}


def _compute_histograms(counts: Tally) -> dict[str, Any]:
    nuclei = counts.division.nuclei
    sample = nuclei[:: max(1, len(nuclei) // HISTOGRAM_SAMPLE_SIZE)]
    histograms: dict[str, Any] = {"threshold": None, "tumour_threshold": None}
    if sample.measures:
        histograms["threshold"] = _compute_histogram(marker_dab(sample.cells), max_value=MAX_HISTOGRAM_DAB)
    if counts.scored.tumour_threshold:
        histograms["tumour_threshold"] = _compute_histogram(sample.tumour, max_value=1)
    return histograms


def _build_overlays(outcome: CountOutcome, counts: Tally) -> dict[str, Any]:
    annotations = [(annotation.region_id, annotation.kind, annotation.shape) for annotation in counts.layout.outlines]
    annotations += [(area.name or "", "checked", area_of(area)) for area in outcome.corrections.checked_areas]
    return {
        "annotations": [
            {"name": name, "meaning": kind, "polygons": _get_polygon_rings(shape)} for name, kind, shape in annotations
        ],
        "cores": [
            core.model_dump()
            | {"polygons": _get_polygon_rings(counts.layout.cores[core.name].shape.simplify(core.radius / 100))}
            for core in counts.scored.cores
        ],
    }


def _list_alignments(grid: CoreGrid, *, first_core: str | None) -> list[dict[str, Any]]:
    """Return the orientations and first cores that would resolve the findings of `grid`, the displayed first."""
    orientations, first_cores, alternatives = list[Orientation](), list[str](), list[tuple[Orientation, str | None]]()
    for finding in grid.doubts:
        match finding:
            case findings.OtherOrientation():
                orientations += finding.fitting
            case findings.UnclearOffset():
                first_cores += finding.first_cores
            case findings.Contradicted():
                alternatives.append((finding.orientation, finding.first_core))
    displayed = (grid.orientation, first_cores[0] if first_cores else first_core)
    # A contradicted alignment was set explicitly, so it needs no confirmation.
    alignments = [displayed] if (orientations or first_cores) and not alternatives else []
    alignments += [(grid.orientation, name) for name in first_cores[1:]]
    alignments += [(orientation, first_core) for orientation in orientations if orientation != grid.orientation]
    return [
        {"orientation": alignment[0], "first_core": alignment[1], "is_displayed": alignment == displayed}
        for alignment in (*alignments, *alternatives)
    ]


def _build_tma_state(session: SlideSession, outcome: CountOutcome, counts: Tally) -> dict[str, Any] | None:
    if not counts.scored.cores:
        return None
    orientation_source, grid = outcome.corrections.stated_orientation or session.parameters, counts.layout.grid
    alignments = []
    if grid and counts.layout.is_fitted:
        alignments = _list_alignments(grid, first_core=orientation_source.first_core)
    return {
        "names": session.list_core_names(counts.layout),
        "lacks_map": counts.scored.lacks_map,
        "has_template": bool(counts.scored.map_template),
        "orientations": get_args(Orientation) if counts.layout.is_fitted else [],
        "orientation": orientation_source.orientation,
        "first_core": orientation_source.first_core,
        "is_set_in_sheet": bool(session.parameters.orientation or session.parameters.first_core),
        "alignments": alignments,
    }


def _get_notes(snapshot: Snapshot) -> dict[str, str]:
    """Return the note of each reviewer's last decision."""
    decisions = [(event.reviewer, event.change) for event in snapshot.events]
    return {reviewer: edit.note for reviewer, edit in decisions if isinstance(edit, edits.Decide)}


def build_state(session: SlideSession, snapshot: Snapshot, result: SlideResult, *, revision: str) -> dict[str, Any]:
    """Return the `result`, overlays and history of `snapshot`, which is `session` at `revision`."""
    outcome, review, timeline = snapshot.outcome, snapshot.review, Timeline(snapshot, session.job)
    scored, counts = result.record.scored, outcome.counts
    result_identity = Result.of(result.record)
    code = result_identity.code if result_identity else None
    payload: dict[str, Any] = {
        "revision": revision,
        "identity": session.identity,
        "has_counts": bool(counts),
        "has_classes": result.marker.pattern != "he",
        "intensity_scores": intensity_scores(result.request.entry.marker, result.marker.model_dump()),
        "descriptions": STATUSES | FLAGS,
        "is_finished": not counts or bool(outcome.final_metadata),
        "row": adapt_row_to_viewer(slide_row(result)),
        "regions": [adapt_row_to_viewer(row) for row in region_rows(result)],
        "code": code,
        "finding_keys": result.doubt_keys,
        "counts_key": outcome.corrections.key,
        "percent": scored.counts.score if scored and result.marker.pattern != "he" else None,
        "hotspot": scored.hotspot.model_dump() if scored and scored.hotspot and not scored.cores else None,
        "overrides": outcome.corrections.choices.model_dump(),
        "slide_settings": review.slide_settings,
        "signature": review.signature and review.signature.model_dump(),
        "is_signature_stale": bool(review.signature and code and review.signature.code != code),
        "excluded_by": review.dropped_by,
        "notes": _get_notes(snapshot),
        "stale_correction_count": review.lapsed,
        "history": timeline.format_history(),
        "events": [
            {"id": event.id, "reviewer": event.reviewer, "text": timeline.describe_edit(event.change)}
            for event in timeline.events
        ],
    }
    if not counts:
        return payload | {"annotations": [], "cores": [], "histograms": {}, "tma": None}
    payload |= _build_overlays(outcome, counts)
    return payload | {"histograms": _compute_histograms(counts), "tma": _build_tma_state(session, outcome, counts)}
