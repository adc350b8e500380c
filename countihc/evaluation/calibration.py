"""Fitting the DAB threshold and the tumour cut-off to a lab's reference scores, cross-validated by case."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from countihc.cohort.references import Reference
from countihc.detection.intensity import get_marker_dab
from countihc.detection.nuclei import Nuclei
from countihc.evaluation.agreement import compute_icc

CANDIDATE_THRESHOLDS = np.arange(2, 151) / 100
CANDIDATE_CUT_OFFS = np.arange(20, 85, 5) / 100
CUT_OFF_SIGMA, THRESHOLD_SIGMA = 0.5, 2  # In steps between candidates.
MIN_CASES = 5
MIN_JOINT_FIT_CASES = 10  # To fit a cut-off and a threshold to percentages alone.
MIN_GAIN_POINTS, MIN_GAIN_FRACTION = 0.3, 0.1
MIN_COUNT_ERROR_GAIN = 0.02
# The limits of agreement that validate a marker at a site.
MIN_VALIDATION_CASES = 10
MAX_VALIDATION_MAE, MAX_VALIDATION_BIAS = 6, 3
MIN_VALIDATION_ICC, MIN_VALIDATION_KAPPA = 0.85, 0.8
# A single error over these limits does not revoke a validation, but qualifies it.
LARGE_ERROR_POINTS, LARGE_ERROR_GRADES = 10, 1
type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.intp]


@dataclass(frozen=True)
class CalibrationSample:
    """A slide's reference, and its counts under each candidate. Row 0 is for the current cut-off."""

    slide_id: str
    case_id: str
    reference: Reference
    annotated_count: int | None  # None without point annotations.
    cell_counts: FloatArray  # By cut-off.
    scores: FloatArray  # By cut-off and by threshold. Column 0 is for the current classes.


@dataclass(frozen=True)
class CalibrationFit:
    """The fitted values, None where unchanged, and each slide's score before and, cross-validated, after."""

    threshold: float | None
    tumour_threshold: float | None
    before: FloatArray
    after: FloatArray
    cut_off_row: int = 0  # The row of `CalibrationSample.scores` for the selected cut-off.


def make_sample(
    slide_id: str, case_id: str, nuclei: Nuclei, reference: Reference, annotated_count: int | None
) -> CalibrationSample:
    """Count `nuclei` under every candidate cut-off and threshold. The other arguments are stored unchanged."""
    dab = get_marker_dab(nuclei)
    cell_counts, scores = [], []
    for is_counted in (nuclei.counted, *(nuclei.tumour >= cut_off for cut_off in CANDIDATE_CUT_OFFS)):
        cell_count = np.count_nonzero(is_counted)
        positive_counts = cell_count - np.sort(dab[is_counted]).searchsorted(CANDIDATE_THRESHOLDS.astype(np.float32))
        current_positive_count = np.count_nonzero(nuclei.positive & is_counted)
        cell_counts.append(cell_count)
        scores.append(100 * np.append(current_positive_count, positive_counts) / max(1, cell_count))
    return CalibrationSample(
        slide_id, case_id, reference, annotated_count, np.array(cell_counts, float), np.array(scores)
    )


def clip_to_references(scores: FloatArray, samples: list[CalibrationSample]) -> FloatArray:
    """Return the value in the reference range of each of `samples` that is nearest to `scores` (..., slides)."""
    low, high = np.array([[sample.reference.low, sample.reference.high] for sample in samples]).T
    return np.clip(scores, low, high)


def count_cases(samples: list[CalibrationSample]) -> int:
    """Return the number of distinct cases among `samples`."""
    return len({sample.case_id for sample in samples})


def _is_improvement(error_before: float, error_after: float, *, min_gain: float) -> bool:
    return error_before - error_after > max(min_gain, MIN_GAIN_FRACTION * error_before)


def _select_candidates(
    errors: FloatArray, case_indices: IndexArray, *, sigmas: tuple[float, ...]
) -> tuple[int, IndexArray]:
    """Return the flat index of the best candidate in `errors` (slides, ...), and each slide's best without its case."""
    case_errors = np.array([errors[case_indices == index].mean(axis=0) for index in range(case_indices.max() + 1)])
    case_errors = gaussian_filter(case_errors, (0, *sigmas), mode="nearest").reshape(len(case_errors), -1)
    total_errors = case_errors.sum(axis=0)
    return int(total_errors.argmin()), (total_errors - case_errors).argmin(axis=1)[case_indices]


def _compute_absolute_errors(scores: FloatArray, samples: list[CalibrationSample]) -> FloatArray:
    return np.abs(scores - clip_to_references(scores, samples))


def _compute_mae(scores: FloatArray, samples: list[CalibrationSample]) -> float:
    return _compute_absolute_errors(scores, samples).mean()


def _fit_cut_off(samples: list[CalibrationSample], case_indices: IndexArray) -> tuple[int, IndexArray]:
    """Return the row of the cut-off that best fits the annotated counts, and each slide's row without its case."""
    errors = np.array([np.abs(sample.cell_counts / (sample.annotated_count or 1) - 1) for sample in samples])
    best_index, held_out_indices = _select_candidates(errors[:, 1:], case_indices, sigmas=(CUT_OFF_SIGMA,))
    held_out_error = errors[np.arange(len(samples)), held_out_indices + 1].mean()
    if _is_improvement(errors[:, 0].mean(), held_out_error, min_gain=MIN_COUNT_ERROR_GAIN):
        return best_index + 1, held_out_indices + 1
    return 0, np.zeros(len(samples), int)


def _fit_sequentially(
    samples: list[CalibrationSample], case_indices: IndexArray, *, fit_cut_off: bool
) -> CalibrationFit:
    """Fit the tumour cut-off to the annotated counts, if `fit_cut_off`, and then the threshold to the scores.

    Each value is retained only if it lowers the cross-validated error.
    """
    scores = np.array([sample.scores for sample in samples])
    slide_indices = np.arange(len(samples))
    best_row, held_out_rows = _fit_cut_off(samples, case_indices) if fit_cut_off else (0, np.zeros(len(samples), int))

    # A held-out case's threshold is fitted at the cut-off that was selected without that case, to avoid leakage.
    held_out_columns = np.zeros(len(samples), int)
    best_threshold_indices = {}
    for row in {best_row, *held_out_rows}:
        errors = _compute_absolute_errors(scores[:, row, 1:].T, samples).T
        best_threshold_indices[row], held_out = _select_candidates(errors, case_indices, sigmas=(THRESHOLD_SIGMA,))
        held_out_columns[held_out_rows == row] = held_out[held_out_rows == row] + 1
    before = scores[:, 0, 0]
    without_threshold = scores[slide_indices, held_out_rows, 0]
    with_threshold = scores[slide_indices, held_out_rows, held_out_columns]
    cut_off = float(CANDIDATE_CUT_OFFS[best_row - 1]) if best_row else None
    error_before, error_after = _compute_mae(without_threshold, samples), _compute_mae(with_threshold, samples)
    if _is_improvement(error_before, error_after, min_gain=MIN_GAIN_POINTS):
        threshold = float(CANDIDATE_THRESHOLDS[best_threshold_indices[best_row]])
        return CalibrationFit(threshold, cut_off, before, with_threshold, best_row)
    return CalibrationFit(None, cut_off, before, without_threshold, best_row)


def _fit_jointly(samples: list[CalibrationSample], case_indices: IndexArray) -> CalibrationFit:
    """Fit the tumour cut-off and the threshold to the scores together."""
    scores = np.array([sample.scores for sample in samples])
    candidate_scores = scores[:, 1:, 1:]
    errors = _compute_absolute_errors(candidate_scores.T, samples).T
    best_index, held_out_indices = _select_candidates(errors, case_indices, sigmas=(CUT_OFF_SIGMA, THRESHOLD_SIGMA))
    after = candidate_scores.reshape(len(samples), -1)[np.arange(len(samples)), held_out_indices]
    row, column = divmod(best_index, len(CANDIDATE_THRESHOLDS))
    threshold, cut_off = float(CANDIDATE_THRESHOLDS[column]), float(CANDIDATE_CUT_OFFS[row])
    return CalibrationFit(threshold, cut_off, scores[:, 0, 0], after, row + 1)


def fit_calibration(samples: list[CalibrationSample], *, allow_cut_off: bool) -> CalibrationFit:
    """Return the fewest changes that lower the cross-validated error of `samples`; a cut-off if `allow_cut_off`."""
    case_ids, case_indices = np.unique([sample.case_id for sample in samples], return_inverse=True)
    if len(case_ids) < MIN_CASES:
        before = np.array([sample.scores[0, 0] for sample in samples])
        return CalibrationFit(None, None, before, before)
    has_annotations = all(sample.annotated_count for sample in samples)
    sequential_fit = _fit_sequentially(samples, case_indices, fit_cut_off=allow_cut_off and has_annotations)
    if has_annotations or not allow_cut_off or len(case_ids) < MIN_JOINT_FIT_CASES:
        return sequential_fit
    joint_fit = _fit_jointly(samples, case_indices)
    sequential_error, joint_error = _compute_mae(sequential_fit.after, samples), _compute_mae(joint_fit.after, samples)
    return joint_fit if _is_improvement(sequential_error, joint_error, min_gain=MIN_GAIN_POINTS) else sequential_fit


def list_unmet_limits(*, case_count: int, mae: float, bias: float, icc_value: float) -> list[str]:
    """Return the limits of agreement that `case_count`, `mae`, `bias` and `icc_value` fail. NaN fails."""
    is_met_by_name = {
        "cases": case_count >= MIN_VALIDATION_CASES,
        "mae": mae <= MAX_VALIDATION_MAE,
        "bias": abs(bias) <= MAX_VALIDATION_BIAS,
        "icc": icc_value >= MIN_VALIDATION_ICC,
    }
    return [name for name, is_met in is_met_by_name.items() if not is_met]


def is_within_limits(scores: FloatArray, samples: list[CalibrationSample]) -> bool:
    """Return whether the cross-validated `scores` agree with the references of `samples` enough for a validation."""
    references = clip_to_references(scores, samples)
    return not list_unmet_limits(
        case_count=count_cases(samples),
        mae=np.abs(scores - references).mean(),
        bias=(scores - references).mean(),
        icc_value=compute_icc(np.stack([scores, references], axis=1)),
    )
