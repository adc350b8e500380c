"""Agreement between two readers' scores. A statistic that the data leave undefined is NaN."""

import warnings
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from countihc.config.scoring import Marker

MIN_PAIRS = 3  # Any two points lie on a line.
RESAMPLE_COUNT = 1000


def compute_confusion_matrix(first: Iterable[int], second: Iterable[int], marker: Marker) -> np.ndarray:
    """Return the confusion matrix of `first` (rows) and `second`, which are indices of the categories of `marker`."""
    category_count = len(marker.categories)
    flat_indices = np.fromiter(first, int) * category_count + np.fromiter(second, int)
    return np.bincount(flat_indices, minlength=category_count**2).reshape(category_count, category_count)


def compute_bootstrap_interval(statistic: Callable[[np.ndarray], ArrayLike], sample_size: int) -> np.ndarray:
    """Return the 95% percentile interval (2, ...) of `statistic`, which takes `sample_size` resampled indices."""
    if sample_size < MIN_PAIRS:
        return np.full(2, np.nan)
    rng = np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore"):  # Some resamples leave the statistic undefined.
        values = np.array([statistic(rng.integers(sample_size, size=sample_size)) for _ in range(RESAMPLE_COUNT)])
        return np.nanquantile(values, [0.025, 0.975], axis=0)


def compute_kappa(matrix: np.ndarray) -> float:
    """Return Cohen's kappa with quadratic weights of the confusion `matrix`."""
    indices = np.arange(len(matrix))
    weights = np.subtract.outer(indices, indices) ** 2
    expected = (weights * np.outer(matrix.sum(axis=1), matrix.sum(axis=0))).sum()
    return float(1 - (weights * matrix).sum() * matrix.sum() / expected) if expected else np.nan


def compute_icc(scores: np.ndarray) -> float:
    """Return ICC(2,1) of `scores` (subjects, readers): two-way random effects, absolute agreement, one reader."""
    n, k = scores.shape
    if n < MIN_PAIRS:
        return np.nan
    # The mean squares of a two-way analysis of variance.
    subject_ms = k * scores.mean(axis=1).var(ddof=1)
    reader_ms = n * scores.mean(axis=0).var(ddof=1)
    error_ms = (scores.var() * n * k - subject_ms * (n - 1) - reader_ms * (k - 1)) / ((n - 1) * (k - 1))
    denominator = subject_ms + (k - 1) * error_ms + k * (reader_ms - error_ms) / n
    return float((subject_ms - error_ms) / denominator) if denominator > 1e-12 else np.nan


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    is_defined = len(first) >= MIN_PAIRS and first.std() and second.std()
    return float(np.corrcoef(first, second)[0, 1]) if is_defined else np.nan


def _compute_category_kappa(first: np.ndarray, second: np.ndarray, marker: Marker | None) -> float:
    if not (marker and marker.categories):
        return np.nan
    return compute_kappa(compute_confusion_matrix(map(marker.get_grade, first), map(marker.get_grade, second), marker))


def compute_agreement(first: np.ndarray, second: np.ndarray, marker: Marker | None) -> dict[str, float]:
    """Return ICC, correlation, Bland-Altman bias and limits of `first` - `second`, and the kappa for `marker`."""
    differences = first - second
    bias = differences.mean()
    half_width = 1.96 * differences.std(ddof=1) if len(first) > 1 else np.nan
    return {
        "icc": compute_icc(np.stack([first, second], axis=1)),
        "correlation": _compute_correlation(first, second),
        "bias": float(bias),
        "lower_limit": float(bias - half_width),
        "upper_limit": float(bias + half_width),
        "kappa": _compute_category_kappa(first, second, marker),
    }
