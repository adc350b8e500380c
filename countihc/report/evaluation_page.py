"""`evaluation.html`: a model's validation summary, its key metrics, and its worst images."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from countihc.config.scoring import Marker
from countihc.evaluation.intervals import Estimate
from countihc.report.images import encode_image
from countihc.report.metric_tiles import format_metric_tiles
from countihc.report.page import render_template
from countihc.report.validation_summary import assess_validation, describe_metrics

PLOTTED_COLUMNS = ["image", "cells", "true_cells", "score", "true_score"]


@dataclass(frozen=True)
class TrainingDiagnostics:
    """What the page of a new model adds: each stage's loss history, tables on the teachers, and crops by teacher."""

    loss_history_paths: list[Path]
    tables: dict[str, pd.DataFrame]
    crops: dict[str, list[np.ndarray]]


def _format_estimate(value: float, low: float, high: float) -> str:
    if np.isnan(value):
        return ""
    return f"{value:.2f}" + ("" if np.isnan(low) else f" ({low:.2f} to {high:.2f})")


def _pivot_summary(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the formatted estimates of `summary`, with a row for each metric and a column for each group and model."""
    texts = [_format_estimate(row.value, row.low, row.high) for row in summary.itertuples()]
    return summary.assign(text=texts).pivot_table(
        index="metric", columns=["by", "group", "model"], values="text", aggfunc="first", sort=False
    )


def _get_estimates(rows: pd.DataFrame) -> dict[str, Estimate]:
    """Return the estimates in one model's `rows` of the summary, which are indexed by metric."""
    return {str(name): Estimate(*values) for name, *values in rows[["value", "low", "high"]].itertuples()}


def _build_groups(summary: pd.DataFrame) -> list[dict[str, Any]]:
    """Return each group of `summary` with the metrics of its last model, which is the evaluated one."""
    groups = []
    for (column, name), rows in summary.groupby(["by", "group"], sort=False):
        is_evaluated = rows.model == summary.model.iloc[-1]
        after, before = rows[is_evaluated].set_index("metric"), rows[~is_evaluated].set_index("metric")
        if len(after):
            sizes = {"images": after.images.iloc[0], "cases": after.cases.iloc[0]}
            tiles = format_metric_tiles(_get_estimates(after), _get_estimates(before))
            groups.append({"by": column, "name": name, "values": after.value.to_dict(), "metrics": tiles} | sizes)
    return groups


def _build_set_section(
    group: dict[str, Any], images: pd.DataFrame, marker: Marker | None, *, is_held_out: bool
) -> dict[str, Any]:
    set_images = images[(images.status == "ok") & (images["set"] == group["name"])]
    has_train_rows = "split" in set_images and bool((set_images.split.str.lower() == "train").any())
    may_be_trained_on = has_train_rows and not is_held_out
    return group | {
        "validation": assess_validation(set_images, group["values"], may_be_trained_on=may_be_trained_on),
        "findings": describe_metrics(set_images, group["values"], marker),
        "plots": {
            "name": group["name"],
            "images": json.loads(set_images.reindex(columns=PLOTTED_COLUMNS).to_json(orient="records")),
            "agreement": json.loads(pd.Series(group["values"]).to_json()),
        },
    }


def _read_loss_history(path: Path) -> dict[str, Any]:
    """Return the stage of `path`, and its losses that can be plotted on a logarithmic axis."""
    losses = pd.read_csv(path, index_col="step")
    series = {
        name: [[int(step), loss] for step, loss in losses[name].items() if 0 < loss < math.inf] for name in losses
    }
    return {"stage": path.parent.parent.name, "losses": {name: points for name, points in series.items() if points}}


def write_evaluation_page(
    path: Path,
    *,
    model_id: str,
    images: pd.DataFrame,
    summary: pd.DataFrame,
    notes: list[str],
    worst_images: list[dict[str, Any]],
    marker: Marker | None,
    training: TrainingDiagnostics,
) -> None:
    """Write the page of the model `model_id` to `path`.

    It shows `notes`, the metrics in `summary` and the rows of `images` for `marker`, `worst_images` and `training`.
    """
    groups = _build_groups(summary)
    tables = {}
    if len(summary):
        tables["Every metric, with 95% intervals from resampling the cases"] = _pivot_summary(summary)
    tables |= {"Every image": images} | training.tables
    is_new_model = bool(training.loss_history_paths)
    set_groups = [group for group in groups if group["by"] == "set"]
    render_template(
        path,
        "evaluation.html",
        model=model_id,
        notes=notes,
        sets=[_build_set_section(group, images, marker, is_held_out=is_new_model) for group in set_groups],
        groups=[group for group in groups if group["by"] != "set"],
        worst=worst_images,
        curves=[_read_loss_history(history_path) for history_path in training.loss_history_paths],
        crops={
            name: [encode_image(crop[..., ::-1], "png") for crop in crops] for name, crops in training.crops.items()
        },
        # The template does not escape these, since `to_html` escapes their text.
        tables={name: table.round(3).to_html(border=0, na_rep="") for name, table in tables.items()},
    )
