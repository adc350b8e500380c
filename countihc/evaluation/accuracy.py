"""Accuracy of predicted cells against point annotations."""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

MATCH_RADIUS_UM = 6


def match_points(predicted: np.ndarray, true: np.ndarray, *, radius: float) -> np.ndarray:
    """Return the index in `true` of each `predicted` point (n, 2), or -1, in a maximum matching within `radius`."""
    if not (len(predicted) and len(true)):
        return np.full(len(predicted), -1)
    pairs = KDTree(predicted).sparse_distance_matrix(KDTree(true), radius, output_type="ndarray")
    graph = csr_array((np.ones(len(pairs)), (pairs["i"], pairs["j"])), shape=(len(predicted), len(true)))
    return maximum_bipartite_matching(graph, perm_type="column")


def count_matches(predicted: np.ndarray, true: np.ndarray, *, radius: float) -> int:
    """Return the maximum number of one-to-one pairs within `radius` of the points `predicted` and `true` (n, 2)."""
    return int((match_points(predicted, true, radius=radius) >= 0).sum())


def compute_labelling_index(counts: np.ndarray) -> np.ndarray:
    """Return the percent positive of `counts` (..., 2), or NaN where there are no cells."""
    cell_counts = counts.sum(axis=-1)
    return 100 * counts[..., 0] / np.where(cell_counts > 0, cell_counts, np.nan)


def compute_weighted_mse(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Return NWPU-MOC's class-balanced squared error per image of counts `predicted` and `true` (images, classes)."""
    rarity = 1 / np.log((true + 1.02) / (np.median(true, axis=-1, keepdims=True) + 1.02) + 1.02)
    weights = np.exp(rarity - rarity.max(axis=-1, keepdims=True))
    return (weights * (predicted - true) ** 2).sum(axis=-1) / weights.sum(axis=-1)


def _compute_index_errors(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Return the absolute index error of each image that has annotations. With no predicted cell, the index is 0."""
    errors = np.abs(np.nan_to_num(compute_labelling_index(predicted)) - compute_labelling_index(true))
    return errors[true.sum(axis=-1) > 0]


def compute_count_metrics(predicted: np.ndarray, true: np.ndarray, match_counts: np.ndarray) -> Mapping[str, float]:
    """Return the metrics of the counts `predicted` and `true` (images, classes), with `match_counts` per image."""
    errors = np.abs(predicted - true)
    metrics = {
        "count_error": 100 * errors.sum() / true.sum() if true.sum() else np.nan,
        "f1": 2 * match_counts.sum() / (predicted.sum() + true.sum()) if true.sum() else np.nan,
        "weighted_mse": compute_weighted_mse(predicted, true).mean(),
    }
    if true.shape[1] == 1:
        return {"count_mae": errors.mean(), **metrics}
    index_mae = _compute_index_errors(predicted, true).mean() if true.sum() else np.nan
    return {"index_mae": index_mae, "positive_mae": errors[:, 0].mean(), "negative_mae": errors[:, 1].mean(), **metrics}
