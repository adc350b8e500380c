from dataclasses import replace

import numpy as np
import pytest
from helpers import make_point_nuclei

from countihc.cohort.references import Reference
from countihc.detection.counting import select_tumour_cells
from countihc.evaluation.calibration import fit_calibration, is_within_limits, make_sample

CELL_COUNT = 600
MODEL_THRESHOLD = 0.1


def make_nuclei(dab, is_positive, tumour_probabilities):
    nuclei = make_point_nuclei(np.arange(2 * CELL_COUNT).reshape(-1, 2), is_positive, tumour_probabilities)
    return select_tumour_cells(replace(nuclei, measures={"dab": dab}), threshold=0.5)


def simulate_samples(case_count, *, lab_threshold=0.35, cut_off=0.5, noise=0, with_points=False):
    """Return samples whose references use the DAB threshold `lab_threshold` and the tumour cut-off `cut_off`."""
    rng, samples = np.random.default_rng(0), []
    for case_id in map(str, range(case_count)):
        dab = np.float32(rng.exponential(rng.uniform(0.1, 0.7), CELL_COUNT))
        nuclei = make_nuclei(dab, dab > MODEL_THRESHOLD, rng.random(CELL_COUNT))
        is_positive = dab[nuclei.tumour >= cut_off] > lab_threshold
        score = 100 * is_positive.mean() + noise * rng.normal()
        annotated_count = len(is_positive) if with_points else None
        samples.append(make_sample(case_id, case_id, nuclei, Reference(score, score), annotated_count))
    return samples


def test_fit_recovers_threshold():
    fit = fit_calibration(simulate_samples(12), allow_cut_off=True)
    assert fit.threshold == pytest.approx(0.35, abs=0.011)
    assert fit.tumour_threshold is None


def test_validation_needs_agreement_and_ten_cases():
    samples = simulate_samples(12)
    fit = fit_calibration(samples, allow_cut_off=True)
    assert is_within_limits(fit.after, samples)
    assert not is_within_limits(fit.before, samples)
    assert not is_within_limits(fit.after[:9], samples[:9])


def test_cut_off_from_points():
    fit = fit_calibration(simulate_samples(8, cut_off=0.7, with_points=True), allow_cut_off=True)
    assert (fit.threshold, fit.tumour_threshold) == pytest.approx((0.35, 0.7), abs=0.011)


def test_cut_off_from_percentages():
    rng, samples = np.random.default_rng(0), []
    for case_id in map(str, range(12)):
        is_positive = rng.random(CELL_COUNT) < rng.uniform(0.2, 0.7)
        # Some negative tumour cells fall under the default cut-off.
        tumour_probabilities = np.where(is_positive | (rng.random(CELL_COUNT) < rng.uniform(0.2, 1)), 0.9, 0.42)
        nuclei = make_nuclei(np.float32(0.6) * is_positive, is_positive, tumour_probabilities)
        score = 100 * is_positive.mean()
        samples.append(make_sample(case_id, case_id, nuclei, Reference(score, score), None))
    fit = fit_calibration(samples, allow_cut_off=True)
    assert fit.tumour_threshold <= 0.4
    assert fit.after == pytest.approx([sample.reference.low for sample in samples])
    assert fit_calibration(samples[:9], allow_cut_off=True).tumour_threshold is None


@pytest.mark.parametrize(
    "samples",
    [simulate_samples(4), simulate_samples(12, lab_threshold=MODEL_THRESHOLD, noise=3)],
    ids=["too few cases", "no gain"],
)
def test_fit_unchanged_without_evidence(samples):
    fit = fit_calibration(samples, allow_cut_off=True)
    assert fit.threshold is None
    assert np.array_equal(fit.before, fit.after)


def test_cross_validation_has_no_leakage():
    samples = [replace(sample, case_id=str(index // 2)) for index, sample in enumerate(simulate_samples(12, noise=2))]
    perturbed_samples = [replace(sample, reference=Reference(1, 1)) for sample in samples[:2]] + samples[2:]
    fit = fit_calibration(samples, allow_cut_off=False)
    perturbed_fit = fit_calibration(perturbed_samples, allow_cut_off=False)
    assert perturbed_fit.threshold
    assert np.array_equal(fit.after[:2], perturbed_fit.after[:2])
