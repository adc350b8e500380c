"""The images with a model's largest errors, and their unmatched predictions and annotations."""

import math
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from countihc.evaluation.accuracy import MATCH_RADIUS_UM, match_points
from countihc.evaluation.measure import Comparison
from countihc.report.images import ImageLayer, crop_view
from countihc.slides.reader import open_slide

MAX_IMAGES = 6
WINDOW_UM, WINDOW_PX = 360, 900
DISPLAYED_COLUMNS = ("image", "set", "case", "cells", "true_cells", "matched")
SCORE_COLUMNS = ("score", "true_score")


def _compute_score_error(comparison: Comparison) -> float:
    """Return the absolute score error, or 0 with no true score. No predicted cell scores 0, as in the metrics."""
    true_score = comparison.row.get("true_score", math.nan)
    return 0 if math.isnan(true_score) else abs(float(np.nan_to_num(comparison.row["score"])) - true_score)


def _compute_unmatched_fraction(comparison: Comparison) -> float:
    point_count = comparison.row["cells"] + comparison.row["true_cells"]
    return 1 - 2 * comparison.row["matched"] / point_count if point_count else 0


def _label_points(comparison: Comparison, *, mpp: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and the predicted points, as rows of (x, y, is_positive, is_unmatched)."""
    true_rows, predicted_rows = [], []
    for class_index, (predicted, true) in enumerate(zip(comparison.predicted, comparison.true, strict=True)):
        is_positive = len(comparison.true) == 2 and class_index == 0
        match_indices = match_points(predicted, true, radius=MATCH_RADIUS_UM / mpp)
        is_missed = ~np.isin(np.arange(len(true)), match_indices)
        true_rows.append(np.column_stack([true, np.full(len(true), is_positive), is_missed]))
        predicted_rows.append(np.column_stack([predicted, np.full(len(predicted), is_positive), match_indices < 0]))
    return np.concatenate(true_rows), np.concatenate(predicted_rows)


def _find_densest_point(xy: np.ndarray, *, side_px: float) -> np.ndarray:
    """Return the point of `xy` with the most neighbours in a square of `side_px`."""
    candidates = xy[:: max(1, len(xy) // 500)]
    return candidates[KDTree(xy).query_ball_point(candidates, side_px / 2, p=np.inf, return_length=True).argmax()]


def _crop_field(comparison: Comparison) -> ImageLayer:
    """Return the annotated area or, if it exceeds `WINDOW_UM`, the window with the most unmatched points."""
    assert comparison.annotated_area
    min_xy, max_xy = np.reshape(comparison.annotated_area.bounds, (2, 2))
    with open_slide(comparison.sheet_row.image, mpp=comparison.sheet_row.mpp) as slide:
        true, predicted = _label_points(comparison, mpp=slide.mpp)
        size = np.minimum(max_xy - min_xy, WINDOW_UM / slide.mpp)
        unmatched_xy = np.concatenate([points[points[:, 3] > 0, :2] for points in (true, predicted)])
        centre = _find_densest_point(unmatched_xy, side_px=size.max()).clip(min_xy + size / 2, max_xy - size / 2)
        field = crop_view(slide.view(slide.mpp * max(1, size.max() / WINDOW_PX)), centre, size)
    corner, extent = np.reshape(field["box"], (2, 2))
    for key, points in (("true_points", true), ("predicted_points", predicted)):
        is_inside = ((points[:, :2] >= corner) & (points[:, :2] <= corner + extent)).all(axis=1)
        field[key] = points[is_inside].round(1).tolist()
    return field | {"mpp": slide.mpp, "is_cropped": bool((size < max_xy - min_xy).any())}


def _get_displayed_values(comparison: Comparison) -> dict[str, Any]:
    # A label sheet may have a column `score`, so the scores are included only where they were measured.
    names = DISPLAYED_COLUMNS + SCORE_COLUMNS if len(comparison.true) == 2 else DISPLAYED_COLUMNS
    values = {name: comparison.row[name] for name in names}
    return {name: value for name, value in values.items() if not (isinstance(value, float) and math.isnan(value))}


def render_worst_images(comparisons: list[Comparison]) -> list[dict[str, Any]]:
    """Return the imperfect `comparisons` with the largest score errors, and then the largest unmatched fractions."""
    counted = [comparison for comparison in comparisons if comparison.row["status"] == "ok"]
    imperfect = list(filter(_compute_unmatched_fraction, counted))
    by_score = sorted(filter(_compute_score_error, imperfect), key=_compute_score_error, reverse=True)
    by_unmatched = sorted(imperfect, key=_compute_unmatched_fraction, reverse=True)
    distinct = {id(comparison): comparison for comparison in by_score[: MAX_IMAGES // 2] + by_unmatched}
    worst = list(distinct.values())[:MAX_IMAGES]
    return [{"row": _get_displayed_values(comparison), "field": _crop_field(comparison)} for comparison in worst]
