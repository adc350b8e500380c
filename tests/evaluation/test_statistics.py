import numpy as np
import pandas as pd
import pytest

from countihc.config.settings import load_settings
from countihc.evaluation.accuracy import compute_count_metrics, compute_weighted_mse, count_matches
from countihc.evaluation.agreement import compute_agreement, compute_icc, compute_kappa
from countihc.evaluation.diagnostics import compute_selection_quality
from countihc.evaluation.measure import compute_metrics

MARKERS = load_settings({}).markers


def test_icc_shrout_fleiss_example():
    ratings = [[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]]
    assert compute_icc(np.array(ratings, float)) == pytest.approx(0.29, abs=0.005)


def test_kappa():
    assert compute_kappa(np.array([[20, 5], [10, 15]])) == pytest.approx(0.4)
    assert compute_kappa(np.array([[1, 0, 1], [0, 1, 0], [0, 0, 1]])) == pytest.approx(1 - 4 * 4 / 26)
    assert np.isnan(compute_kappa(np.array([[3, 0], [0, 0]])))


def test_bland_altman():
    result = compute_agreement(np.array([3.0, 12, 43]), np.array([2.0, 10, 40]), MARKERS["ki67"])
    assert [result[name] for name in ("bias", "lower_limit", "upper_limit", "kappa")] == pytest.approx(
        [2, 0.04, 3.96, 1]
    )


def test_matching_is_optimal():
    assert count_matches(np.array([[0.0, 0], [5, 0]]), np.array([[4.0, 0], [10, 0]]), radius=6) == 2
    assert count_matches(np.zeros((2, 2)), np.zeros((1, 2)), radius=6) == 1


def test_count_metrics():
    result = compute_count_metrics(np.array([[30.0, 70], [0, 0]]), np.array([[20.0, 80], [10, 90]]), np.array([90, 0]))
    assert [result[name] for name in ("index_mae", "count_error", "f1", "positive_mae")] == pytest.approx(
        [10, 60, 0.6, 10]
    )


def test_weighted_mse():
    rare, common = (np.exp(1 / np.log((count + 1.02) / 51.02 + 1.02)) for count in (20, 80))
    assert compute_weighted_mse(np.array([22.0, 80]), np.array([20.0, 80])) == pytest.approx(4 * rare / (rare + common))


def test_teacher_selection_quality():
    result = compute_selection_quality(np.array([[1.0, 4, 7], [5, 2, 2]]), np.array([1, 2]))
    assert list(result.values()) == pytest.approx([50, 50, 1.5, 2])


def test_metrics_with_unclassified_image():
    class_counts = {"positive": 30, "negative": 70, "true_positive": 20, "true_negative": 80}
    rows = [
        {"cells": 100, "true_cells": 100, "matched": 90} | class_counts,
        {"cells": 60, "true_cells": 100, "matched": 54},
    ]
    result = compute_metrics(pd.DataFrame(rows).assign(status="ok"))
    assert [result[name] for name in ("index_mae", "count_error", "f1")] == pytest.approx([10, 30, 0.8])
