"""The 95% interval of every statistic of agreement or accuracy. The same data give the same interval on every page."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from countihc.config.scoring import Marker
from countihc.evaluation.agreement import (
    compute_agreement,
    compute_bootstrap_interval,
    compute_confusion_matrix,
    compute_kappa,
)


class Estimate(NamedTuple):
    """A statistic and the bounds of its 95% interval. Each is NaN where the data leave it undefined."""

    value: float
    low: float = np.nan
    high: float = np.nan


def _index_cases(rows: np.ndarray, case_ids: Sequence[Hashable]) -> np.ndarray:
    """Return the index of each row's case. Cases are sorted by their values, so names and row order have no effect."""
    values_by_case: dict[Hashable, list[list[float]]] = {}
    for case_id, values in zip(case_ids, np.nan_to_num(rows, nan=-1).round(6).tolist(), strict=True):
        values_by_case.setdefault(case_id, []).append(values)
    sorted_ids = sorted(values_by_case, key=lambda case_id: sorted(values_by_case[case_id]))
    indices = {case_id: index for index, case_id in enumerate(sorted_ids)}
    return np.array([indices[case_id] for case_id in case_ids], int)


def estimate_statistics(
    compute_statistics: Callable[[np.ndarray], Mapping[str, float]], rows: np.ndarray, case_ids: Sequence[Hashable]
) -> dict[str, Estimate]:
    """Return each value of `compute_statistics` on `rows`, with an interval from resampling `case_ids`."""
    statistics = compute_statistics(rows)
    case_indices = _index_cases(rows, case_ids)
    case_count = len(set(case_ids))

    def compute_on_cases(resampled_cases: np.ndarray) -> ArrayLike:
        repeats = np.bincount(resampled_cases, minlength=case_count)[case_indices]
        resampled = compute_statistics(rows.repeat(repeats, axis=0))
        return [resampled.get(name, np.nan) for name in statistics]

    bounds = compute_bootstrap_interval(compute_on_cases, case_count).reshape(2, -1)
    lows, highs = np.broadcast_to(bounds, (2, len(statistics))).tolist()
    return {
        name: Estimate(float(value), low, high)
        for (name, value), low, high in zip(statistics.items(), lows, highs, strict=True)
    }


def _compute_score_statistics(pairs: np.ndarray) -> dict[str, float]:
    scores, references = pairs.T
    return {"index_mae": float(np.abs(scores - references).mean()), **compute_agreement(scores, references, None)}


def estimate_agreement(scores: np.ndarray, references: np.ndarray, case_ids: Sequence[Hashable]) -> dict[str, Estimate]:
    """Return the agreement of `scores` with `references`, without kappa, with intervals from resampling `case_ids`."""
    estimates = estimate_statistics(_compute_score_statistics, np.stack([scores, references], axis=1), case_ids)
    del estimates["kappa"]
    # No resample has a larger maximum than the sample, so the bootstrap gives a maximum no interval.
    return estimates | {"worst_error": Estimate(float(np.abs(scores - references).max()))}


def estimate_kappa(grades: np.ndarray, case_ids: Sequence[Hashable], marker: Marker) -> Estimate:
    """Return the quadratic kappa of `grades` (slides, 2), category indices of `marker`, resampling `case_ids`."""

    def compute_kappa_statistic(pairs: np.ndarray) -> dict[str, float]:
        return {"kappa": compute_kappa(compute_confusion_matrix(pairs[:, 0], pairs[:, 1], marker))}

    return estimate_statistics(compute_kappa_statistic, grades, case_ids)["kappa"]
