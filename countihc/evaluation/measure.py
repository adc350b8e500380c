"""A model against point annotations: image by image, and summarised with intervals."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from countihc.config.scoring import Marker
from countihc.config.training import LabelSet
from countihc.datasets.field import PointKind
from countihc.datasets.fields import read_annotated_points
from countihc.datasets.points import Points
from countihc.datasets.sheet import LabelSheetRow, get_label_set_name, read_labels
from countihc.detection.detector import Detector
from countihc.detection.nuclei import Nuclei
from countihc.errors import SlideError
from countihc.evaluation.accuracy import MATCH_RADIUS_UM, compute_count_metrics, compute_labelling_index, count_matches
from countihc.evaluation.agreement import compute_agreement
from countihc.evaluation.intervals import Estimate, estimate_agreement, estimate_kappa, estimate_statistics
from countihc.scoring.regions import select_cells_in
from countihc.slides.reader import open_slide

CLASSES = ("positive", "negative")
COUNT_COLUMNS = (
    *(prefix + name for name in (*CLASSES, "cells", "nuclei") for prefix in ("", "true_")),
    "matched",
    "matched_nuclei",
)


@dataclass(frozen=True)
class Comparison:
    """An image's result row, and its predicted and true points (n, 2): one array, or one for each class."""

    sheet_row: LabelSheetRow
    row: dict[str, Any]
    predicted: tuple[np.ndarray, ...] = ()
    true: tuple[np.ndarray, ...] = ()
    annotated_area: shapely.Geometry | None = None


def _compare_points(
    sheet_row: LabelSheetRow, nuclei: Nuclei, points: Points, *, mpp: float, all_nuclei: bool
) -> Comparison:
    """Compare what `points` determine: `all_nuclei`, tumour cells, or tumour cells by stain class."""
    xy = np.stack([nuclei.x, nuclei.y], axis=1)
    kinds, radius_px = points.kinds, MATCH_RADIUS_UM / mpp
    if all_nuclei:
        predicted, true = [xy], [points.xy]
    elif PointKind.TUMOUR in kinds:
        predicted, true = [xy[nuclei.counted]], [points.xy[kinds <= PointKind.TUMOUR]]
    else:
        predicted = [xy[nuclei.counted & nuclei.positive], xy[nuclei.counted & ~nuclei.positive]]
        true = [points.xy[kinds == PointKind.POSITIVE], points.xy[kinds == PointKind.NEGATIVE]]
    row: dict[str, Any] = {"status": "ok", "cells": sum(map(len, predicted)), "true_cells": sum(map(len, true))}
    row["matched"] = sum(
        count_matches(predicted_xy, true_xy, radius=radius_px)
        for predicted_xy, true_xy in zip(predicted, true, strict=True)
    )
    if len(true) == 2:
        for prefix, points_by_class in (("", predicted), ("true_", true)):
            counts = [len(class_points) for class_points in points_by_class]
            row |= {prefix + name: count for name, count in zip(CLASSES, counts, strict=True)}
            row[f"{prefix}score"] = float(compute_labelling_index(np.array(counts)))
    if all_nuclei or (PointKind.OTHER in kinds and not np.isnan(nuclei.tumour).any()):
        match_count = count_matches(xy, points.xy, radius=radius_px)
        row |= {"nuclei": len(xy), "true_nuclei": len(points.xy), "matched_nuclei": match_count}
    return Comparison(sheet_row, row, tuple(predicted), tuple(true), points.annotated_area)


def _compare_image(model: Detector, sheet_row: LabelSheetRow, *, detection_only: bool, threads: int) -> Comparison:
    """Return the predicted and true counts in an image's annotated area, or the status that prevented them."""
    try:
        with open_slide(sheet_row.image, mpp=sheet_row.mpp) as slide:
            points = read_annotated_points(sheet_row, slide)
            all_nuclei = model.pattern == "he" or detection_only or PointKind.NUCLEUS in points.kinds
            if all_nuclei and model.card.density_only and model.pattern != "he":
                reason = "All nuclei are marked, and the model finds only tumour."
                return Comparison(sheet_row, {"status": "unsupported", "reason": reason})
            # Annotations with no stain class may belong to an H&E image.
            allow_he = model.card.counts_he and not (points.kinds <= PointKind.NEGATIVE).any()
            nuclei = model.detect(slide, region=points.annotated_area, allow_he=allow_he, threads=threads)
    except SlideError as error:
        return Comparison(sheet_row, {"status": error.status, "reason": error.reason})
    nuclei = select_cells_in(nuclei, points.annotated_area or shapely.Polygon())
    return _compare_points(sheet_row, nuclei, points, mpp=slide.mpp, all_nuclei=all_nuclei)


def compare_images(
    model: Detector,
    label_sets: list[LabelSet],
    *,
    split: str | None,
    fold: tuple[int, int] | None = None,
    threads: int = 1,
) -> list[Comparison]:
    """Compare `model` with each image of `label_sets` in `split`, or in all splits if None, on `threads` threads.

    `fold` is as in `read_labels`. Each result row starts with the columns of its label sheet.
    """
    comparisons = []
    for label_set in label_sets:
        sheet_path, detection_only = Path(label_set.path), label_set.marks == "detection"
        for sheet_row in read_labels(sheet_path, fold=fold):
            if split in (None, sheet_row.split):
                comparison = _compare_image(model, sheet_row, detection_only=detection_only, threads=threads)
                metadata = {
                    "set": get_label_set_name(sheet_path),
                    "case": sheet_row.case,
                    "simulated": sheet_row.simulated,
                }
                comparisons.append(replace(comparison, row=sheet_row.columns | metadata | comparison.row))
    return comparisons


def measure_images(
    model: Detector,
    label_sets: list[LabelSet],
    *,
    split: str | None,
    fold: tuple[int, int] | None = None,
    threads: int = 1,
) -> pd.DataFrame:
    """Return the result rows of `compare_images` for `model`, `label_sets`, `split`, `fold` and `threads`."""
    comparisons = compare_images(model, label_sets, split=split, fold=fold, threads=threads)
    return pd.DataFrame(comparison.row for comparison in comparisons)


def _get_counts(images: pd.DataFrame) -> np.ndarray:
    """Return the counts (images, `COUNT_COLUMNS`), with NaN where an image's annotations do not determine one."""
    return images.reindex(columns=COUNT_COLUMNS).to_numpy(float)


def _get_class_counts(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the predicted and the true counts (images, `CLASSES`) among the counts in `rows`."""
    predicted, true = (rows[:, [COUNT_COLUMNS.index(prefix + name) for name in CLASSES]] for prefix in ("", "true_"))
    return predicted, true


def _compute_row_metrics(rows: np.ndarray) -> dict[str, float]:
    """Compute the metrics of stain classes from the `rows` that have them, and the count error and F1 from all."""
    counts = dict(zip(COUNT_COLUMNS, rows.T, strict=True))
    predicted, true = _get_class_counts(rows)
    has_classes = ~np.isnan(true[:, 0])
    predicted_totals, true_totals = counts["cells"][:, None], counts["true_cells"][:, None]
    values = dict(compute_count_metrics(predicted_totals, true_totals, counts["matched"]))
    if has_classes.any():
        total_errors = np.abs(predicted_totals - true_totals)[:, 0]
        errors = np.where(has_classes, np.abs(predicted - true).sum(axis=1), total_errors)
        overall = {"f1": values["f1"], "count_error": 100 * errors.sum() / (true_totals.sum() or np.nan)}
        values = dict(compute_count_metrics(predicted[has_classes], true[has_classes], counts["matched"][has_classes]))
        values |= overall
    if nucleus_count := np.nansum(counts["nuclei"] + counts["true_nuclei"]):
        values["nuclei_f1"] = 2 * np.nansum(counts["matched_nuclei"]) / nucleus_count
    return values


def _compute_scores(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices of the `rows` that have a true score, and their predicted and true scores."""
    predicted, true = _get_class_counts(rows)
    indices = np.flatnonzero(true.sum(axis=1) > 0)
    return indices, np.nan_to_num(compute_labelling_index(predicted[indices])), compute_labelling_index(true[indices])


def compute_metrics(images: pd.DataFrame, marker: Marker | None = None) -> dict[str, float]:
    """Return every metric of the `images` whose status is `ok`. Kappa is on the categories of `marker`."""
    rows = _get_counts(images[images.status == "ok"])
    values = _compute_row_metrics(rows)
    _, scores, references = _compute_scores(rows)
    if len(scores):
        values |= compute_agreement(scores, references, marker) | {
            "worst_error": float(np.abs(scores - references).max())
        }
    return values


def _estimate_metrics(images: pd.DataFrame, marker: Marker | None) -> dict[str, Estimate]:
    """Return every metric of the counted `images`, with its interval."""
    rows, case_ids = _get_counts(images), list(zip(images["set"], images.case, strict=True))
    estimates = estimate_statistics(_compute_row_metrics, rows, case_ids)
    indices, scores, references = _compute_scores(rows)
    if not len(indices):
        return estimates
    # Only the images with a true score are resampled, as in a calibration.
    scored_case_ids = [case_ids[row_index] for row_index in indices]
    estimates |= estimate_agreement(scores, references, scored_case_ids)
    if not (marker and marker.categories):
        return estimates | {"kappa": Estimate(np.nan)}
    grades = np.array([[marker.get_grade(score) for score in pair] for pair in zip(scores, references, strict=True)])
    return estimates | {"kappa": estimate_kappa(grades, scored_case_ids, marker)}


def summarise_metrics(images: pd.DataFrame, marker: Marker | None, *, by: list[str]) -> pd.DataFrame:
    """Return a row for each metric and group of `images`, by label set and by the columns `by`.

    A group of three or more cases has a 95% bootstrap interval. Kappa is on the categories of `marker`.
    """
    rows = []
    for column in dict.fromkeys(["set", *by]):
        for group, members in images[images.status == "ok"].fillna({column: ""}).groupby(column, sort=False):
            sizes = {"images": len(members), "cases": members.groupby(["set", "case"]).ngroups}
            for name, estimate in _estimate_metrics(members, marker).items():
                rows.append({"by": column, "group": str(group), "metric": name} | sizes | estimate._asdict())
    return pd.DataFrame(rows, columns=["by", "group", "images", "cases", "metric", "value", "low", "high"])
