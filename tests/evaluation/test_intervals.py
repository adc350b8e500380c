"""One statistic on the same data has one interval."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from countihc.config.settings import load_settings
from countihc.evaluation.agreement import compute_bootstrap_interval
from countihc.evaluation.intervals import estimate_agreement
from countihc.evaluation.measure import compute_metrics, summarise_metrics

KI67 = load_settings({}).markers["ki67"]


@pytest.fixture(scope="module")
def images():
    rng = np.random.default_rng(0)
    true_positive = rng.integers(20, 80, 13)
    positive = true_positive + rng.integers(-15, 15, 13)
    counts = {"positive": positive, "negative": 100 - positive, "cells": 100, "matched": 80}
    true_counts = {"true_positive": true_positive, "true_negative": 100 - true_positive, "true_cells": 100}
    return pd.DataFrame(counts | true_counts | {"set": "lab", "split": "val", "case": range(13), "status": "ok"})


@pytest.fixture(scope="module")
def summary(images):
    return summarise_metrics(images, KI67, by=["split"]).set_index(["by", "metric"])[["value", "low", "high"]]


def test_interval_equal_groups(summary):
    assert summary.loc["set"].equals(summary.loc["split"])


def test_summary_matches_metrics(images, summary):
    assert summary.value["set"].to_dict() == pytest.approx(compute_metrics(images, KI67))


def test_worst_error_is_maximum(images, summary):
    assert summary.value["set", "worst_error"] == pytest.approx((images.positive - images.true_positive).abs().max())


def test_interval_ignores_duplicates_within_case():
    scores, references, case_ids = np.array([3.0, 20, 41, 77]), np.array([1.0, 25, 40, 68]), list("abcd")
    single = estimate_agreement(scores, references, case_ids)
    repeated = estimate_agreement(np.tile(scores, 5), np.tile(references, 5), case_ids * 5)
    assert repeated["bias"] == pytest.approx(single["bias"])


def test_interval_undefined_for_two_cases():
    estimate = estimate_agreement(np.array([3.0, 20, 41]), np.array([1.0, 25, 40]), list("aab"))["index_mae"]
    assert estimate == pytest.approx((8 / 3, np.nan, np.nan), nan_ok=True)


@settings(max_examples=4)
@given(st.permutations(range(8)), st.permutations("abcd"))
def test_interval_invariant_to_names_and_order(order, names):
    scores, references = np.random.default_rng(0).uniform(0, 100, (2, 8))
    expected = estimate_agreement(scores, references, [index // 2 for index in range(8)])
    shuffled = estimate_agreement(scores[order], references[order], [names[index // 2] for index in order])
    assert shuffled["index_mae"] == pytest.approx(expected["index_mae"])


def test_bootstrap_interval_of_mean():
    values = np.random.default_rng(0).normal(size=400)
    interval = compute_bootstrap_interval(lambda indices: values[indices].mean(), 400)
    expected = values.mean() + np.array([-1.96, 1.96]) * values.std() / 20
    assert interval == pytest.approx(expected, abs=0.015)
