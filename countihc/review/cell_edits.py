"""Applying cell edits to a slide's nuclei, and building those edits from clicks."""

from dataclasses import replace

import numpy as np
import shapely

from countihc.annotations.features import make_valid_area
from countihc.config.scoring import IntensityBounds
from countihc.detection.intensity import get_marker_dab, grade_nuclei
from countihc.detection.nuclei import Nuclei
from countihc.detection.region_mask import find_cell_indices
from countihc.errors import InputError
from countihc.review.edits import AnyCellEdit, CellClass, FreezeArea, RelabelCells, ReplaceCells

CELL_CLASSES: tuple[CellClass, ...] = ("positive", "negative", "other")
POSITIVE, NEGATIVE, OTHER, REMOVED, UNEDITED = range(5)
LABEL_COLUMN = "mark"
POINT_BUFFER_UM = 3  # The maximum distance between two models' detections of one nucleus.
CLICK_RADIUS_UM = 7  # The maximum distance from a click to the centre of the nucleus that it selects.
MAX_CHECKED_NUCLEI = 100_000


def get_edit_area(edit: AnyCellEdit | FreezeArea) -> shapely.Geometry:
    """Return the valid geometry of the shape of `edit`."""
    return make_valid_area(shapely.from_wkt(edit.shape))


def get_class_indices(nuclei: Nuclei) -> np.ndarray:
    """Return the index in `CELL_CLASSES` of each of `nuclei`."""
    return np.where(nuclei.counted, np.where(nuclei.positive, POSITIVE, NEGATIVE), OTHER)


def _has_tumour_calls(nuclei: Nuclei) -> bool:
    return not np.isnan(nuclei.tumour[:1]).any()


def _get_stored_measures(edit: ReplaceCells | FreezeArea, template: Nuclei) -> dict[str, np.ndarray]:
    """Return each measure of `template` as `edit` stores it, or as zeros if it does not."""
    return {
        name: np.array(edit.measures.get(name, np.zeros(len(edit.x))), values.dtype)
        for name, values in template.measures.items()
    }


def _get_replacement_nuclei(edit: ReplaceCells, template: Nuclei) -> Nuclei:
    """Return the nuclei stored in `edit`, with the columns of `template` and with `LABEL_COLUMN`."""
    labels = np.array([CELL_CLASSES.index(name) for name in edit.classes], np.int8)
    measures = _get_stored_measures(edit, template)
    tumour = np.ones(len(labels)) if _has_tumour_calls(template) else None
    was_positive = measures["intensity"] > 0 if "intensity" in measures else labels == POSITIVE
    return replace(
        Nuclei.from_positions(np.array(edit.x), np.array(edit.y), was_positive, tumour),
        measures=measures | {LABEL_COLUMN: labels},
    )


def _apply_labels(nuclei: Nuclei, labels: np.ndarray, *, bounds: IntensityBounds, include_non_tumour: bool) -> Nuclei:
    """Return `nuclei` reclassified by `labels`. A nucleus labelled `OTHER` keeps its positivity."""
    edited_indices = np.flatnonzero(labels < REMOVED)
    edited, is_tumour = nuclei[edited_indices], labels[edited_indices] != OTHER
    positive, counted, tumour = nuclei.positive.copy(), nuclei.counted.copy(), nuclei.tumour.copy()
    is_positive = np.where(is_tumour, labels[edited_indices] == POSITIVE, edited.positive)
    positive[edited_indices] = is_positive
    counted[edited_indices] = is_tumour | include_non_tumour
    tumour[edited_indices] = np.where(np.isnan(edited.tumour), np.nan, is_tumour)
    measures = {name: values for name, values in nuclei.measures.items() if name != LABEL_COLUMN}
    if measures:
        dab_nuclei = replace(edited, positive=positive[edited_indices], measures={"dab": get_marker_dab(edited)})
        measures["intensity"] = measures["intensity"].copy()
        regraded = grade_nuclei(dab_nuclei, threshold=None, bounds=bounds)
        measures["intensity"][edited_indices] = regraded.measures["intensity"]
    else:  # H&E has no positive nuclei.
        positive[:] = False
    corrected = Nuclei(nuclei.x, nuclei.y, positive, tumour, counted, measures)
    return corrected[labels != REMOVED] if (labels == REMOVED).any() else corrected


def apply_cell_edits(
    nuclei: Nuclei, cell_edits: list[AnyCellEdit], *, bounds: IntensityBounds, include_non_tumour: bool
) -> Nuclei:
    """Return the graded `nuclei` after `cell_edits`, of which a later one overrides an earlier one.

    Edited nuclei are regraded by `bounds`. With `include_non_tumour`, those labelled `other` are counted too.
    """
    if not cell_edits:
        return nuclei
    labels = np.full(len(nuclei), UNEDITED, np.int8)
    replacements = Nuclei.join([_get_replacement_nuclei(ReplaceCells.model_construct(shape=""), nuclei)])
    for edit in cell_edits:
        area = get_edit_area(edit)
        label = CELL_CLASSES.index(edit.to) if isinstance(edit, RelabelCells) and edit.to != "removed" else REMOVED
        for group, group_labels in ((nuclei, labels), (replacements, replacements.measures[LABEL_COLUMN])):
            inside_indices = find_cell_indices(group, area)
            is_present = group_labels[inside_indices] != REMOVED
            group_labels[inside_indices[is_present]] = label
        if isinstance(edit, ReplaceCells):
            replacements = Nuclei.join([replacements, _get_replacement_nuclei(edit, nuclei)])
    corrected = _apply_labels(nuclei, labels, bounds=bounds, include_non_tumour=include_non_tumour)
    added = _apply_labels(
        replacements, replacements.measures[LABEL_COLUMN], bounds=bounds, include_non_tumour=include_non_tumour
    )
    return Nuclei.join([corrected, added]) if len(added) else corrected


def _get_frozen_nuclei(
    area: FreezeArea, template: Nuclei, *, bounds: IntensityBounds, include_non_tumour: bool
) -> Nuclei:
    """Return the nuclei stored in `area`, graded by `bounds`, with the columns that `template` has."""
    probabilities = np.array(area.tumour_probabilities) if _has_tumour_calls(template) else None
    is_positive = np.array(area.is_positive, bool) & bool(template.measures)  # H&E has no measures.
    measures = _get_stored_measures(area, template)
    nuclei = replace(
        Nuclei.from_positions(np.array(area.x), np.array(area.y), is_positive, probabilities),
        counted=np.array(area.is_tumour, bool) | include_non_tumour,
        measures=measures,
    )
    return grade_nuclei(nuclei, threshold=None, bounds=bounds) if measures else nuclei


def _have_same_classes(first: Nuclei, second: Nuclei) -> bool:
    columns = ("x", "y", "positive", "counted")
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in columns)


def apply_frozen_areas(
    nuclei: Nuclei, areas: list[FreezeArea], *, bounds: IntensityBounds, include_non_tumour: bool
) -> Nuclei:
    """Return the graded `nuclei` with those stored in `areas`, or the same object if no area differs.

    Stored nuclei are regraded by `bounds`. With `include_non_tumour`, all of them are counted.
    """
    for area in areas:
        inside = find_cell_indices(nuclei, get_edit_area(area))
        frozen = _get_frozen_nuclei(area, nuclei, bounds=bounds, include_non_tumour=include_non_tumour)
        if not _have_same_classes(nuclei[inside], frozen):
            nuclei = Nuclei.join([nuclei[np.delete(np.arange(len(nuclei)), inside)], frozen])
    return nuclei


def _make_replace_edit(nuclei: Nuclei, area: shapely.Geometry, classes: list[CellClass]) -> ReplaceCells:
    measures = {column: values.tolist() for column, values in nuclei.measures.items()}
    return ReplaceCells(shape=area.wkt, x=nuclei.x.tolist(), y=nuclei.y.tolist(), classes=classes, measures=measures)


def _find_nearest(nuclei: Nuclei, x: float, y: float, *, mpp: float) -> tuple[Nuclei, np.ndarray]:
    """Return the `nuclei` within `CLICK_RADIUS_UM` of (`x`, `y`), nearest first, and their distances in pixels."""
    radius_px = CLICK_RADIUS_UM / mpp
    neighbours = nuclei.select_within(x - radius_px, y - radius_px, x + radius_px, y + radius_px)
    distances = np.hypot(neighbours.x - x, neighbours.y - y)
    order = np.argsort(distances)[: np.count_nonzero(distances <= radius_px)]
    return neighbours[order], distances[order]


def _make_point_buffer(x: float, y: float, *, neighbour_distances_px: np.ndarray, mpp: float) -> shapely.Geometry:
    """Return a disc around (`x`, `y`) that excludes the nuclei at `neighbour_distances_px`."""
    radius = min([POINT_BUFFER_UM / mpp, *(neighbour_distances_px / 2).tolist()])
    return shapely.Point(x, y).buffer(max(radius, 0.01), quad_segs=2)


def make_relabel_edit(nuclei: Nuclei, x: float, y: float, cell_class: CellClass | None, *, mpp: float) -> ReplaceCells:
    """Return the edit that sets `cell_class` on the one of `nuclei` nearest (`x`, `y`), or with None removes it."""
    candidates, _ = _find_nearest(nuclei, x, y, mpp=mpp)
    clicked = candidates[:1]
    if not len(clicked):
        raise InputError("There is no nucleus here: click on its dot, or add one.")
    x, y = float(clicked.x[0]), float(clicked.y[0])
    _, distances = _find_nearest(nuclei, x, y, mpp=mpp)
    area = _make_point_buffer(x, y, neighbour_distances_px=distances[1:], mpp=mpp)
    return _make_replace_edit(clicked, area, [cell_class]) if cell_class else _make_replace_edit(clicked[:0], area, [])


def make_add_cell_edit(nuclei: Nuclei, new_nucleus: Nuclei, cell_class: CellClass, *, mpp: float) -> ReplaceCells:
    """Return the edit that adds the measured `new_nucleus` to `nuclei` as `cell_class`."""
    x, y = float(new_nucleus.x[0]), float(new_nucleus.y[0])
    _, distances = _find_nearest(nuclei, x, y, mpp=mpp)
    if (distances * mpp < 1).any():
        raise InputError("There is a nucleus here already: change its class instead.")
    area = _make_point_buffer(x, y, neighbour_distances_px=distances, mpp=mpp)
    return _make_replace_edit(new_nucleus, area, [cell_class]).model_copy(update={"is_added": True})


def freeze_area(nuclei: Nuclei, area: shapely.Geometry, *, name: str) -> FreezeArea:
    """Return the edit that marks `area` as fully checked under `name`. `nuclei` have no cell edits applied."""
    inside = nuclei[find_cell_indices(nuclei, area)]
    if len(inside) > MAX_CHECKED_NUCLEI:
        raise InputError(
            f"The area holds {len(inside):,} nuclei, past the limit of {MAX_CHECKED_NUCLEI:,}: draw a smaller one."
        )
    return FreezeArea(
        name=name,
        shape=area.wkt,
        x=inside.x.tolist(),
        y=inside.y.tolist(),
        is_positive=inside.positive.tolist(),
        is_tumour=inside.counted.tolist(),
        tumour_probabilities=np.nan_to_num(inside.tumour, nan=1).tolist(),
        measures={column: values.tolist() for column, values in inside.measures.items()},
    )
