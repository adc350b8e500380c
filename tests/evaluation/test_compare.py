"""The tables of the rules `compare` and `crossvalidate`."""

import pandas as pd
import pyarrow as pa
import pytest

from countihc.evaluation.compare import compare_models
from countihc.io.tables.writer import write_table


def make_image_row(positive, negative, *, matched, label_set="lab"):
    """Return the result row of an image with 20 positive and 80 negative annotated cells."""
    predicted = {"positive": positive, "negative": negative, "cells": positive + negative, "matched": matched}
    true = {"true_positive": 20, "true_negative": 80, "true_cells": 100}
    return {"set": label_set, "status": "ok"} | predicted | true


def run_comparison(directory, rows_by_run, *, pooled=False, sets=()):
    """Return the CSV table, and the lines of the Markdown table."""
    for run_name, rows in rows_by_run.items():
        write_table(directory / run_name / "images", pa.Table.from_pylist(rows), {})
    images = [directory / run_name / "images.parquet" for run_name in rows_by_run]
    csv_path, table_path = directory / "scores.csv", directory / "table.md"
    compare_models(pooled=pooled, sets=list(sets), images=images, scores_csv=csv_path, markdown_path=table_path)
    return pd.read_csv(csv_path), table_path.read_text().splitlines()


def test_compare_averages_seeds(tmp_path):
    rows_by_run = {
        "small.seed0": [make_image_row(22, 78, matched=90)],
        "small.seed1": [make_image_row(26, 74, matched=80)],
        "large.seed0": [make_image_row(21, 79, matched=95)],
    }
    scores, lines = run_comparison(tmp_path, rows_by_run)
    assert scores.variant.tolist() == ["small", "small", "large"]
    assert scores.index_mae.tolist() == pytest.approx([2, 6, 1])
    assert lines[0] == "| Variant | lab: Index MAE | lab: Count error % | lab: F1 |"
    assert lines[2:] == ["| small | 4.0 ± 2.0 | 8.0 ± 4.0 | 0.850 ± 0.050 |", "| large | 1.0 | 2.0 | 0.950 |"]


def test_compare_filters_sets_and_statuses(tmp_path):
    rows = [
        make_image_row(23, 77, matched=90),
        make_image_row(0, 0, matched=0) | {"status": "unreadable"},
        make_image_row(90, 10, matched=30, label_set="other"),
    ]
    scores, _ = run_comparison(tmp_path, {"small": rows}, sets=["lab"])
    assert scores[["variant", "set", "images"]].to_numpy().tolist() == [["small", "lab", 1]]
    assert scores.index_mae.tolist() == pytest.approx([3])


def test_crossvalidate_pools_images(tmp_path):
    # With folds of unequal size, the pooled error (4) differs from the mean of the folds' errors (6).
    rows_by_run = {"fold0": [make_image_row(22, 78, matched=90)] * 3, "fold1": [make_image_row(30, 70, matched=70)]}
    scores, lines = run_comparison(tmp_path, rows_by_run, pooled=True)
    assert scores.images.tolist() == [4]
    assert scores.index_mae.tolist() == pytest.approx([4])
    assert lines[2:] == ["| 2 folds | 4.0 | 8.0 | 0.850 |"]
