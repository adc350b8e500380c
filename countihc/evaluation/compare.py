"""Rules `compare` and `crossvalidate`: one table from the evaluations of many models."""

from pathlib import Path

import pandas as pd

from countihc.evaluation.measure import compute_metrics
from countihc.io.files import read_parquet, write_text
from countihc.models.readme import METRIC_LABELS, format_markdown_table


def _format_mean_and_range(values: pd.Series, metric: str) -> str:
    digits = 3 if metric.endswith("f1") else 1
    half_range = f" ± {(values.max() - values.min()) / 2:.{digits}f}" if len(values) > 1 else ""
    return f"{values.mean():.{digits}f}{half_range}"


def _format_comparison(scores: pd.DataFrame) -> str:
    """Return a Markdown table of `scores`, with a row for each variant and a column for each label set and metric."""
    columns = [
        (label_set, metric)
        for label_set, set_scores in scores.groupby("set", sort=False)
        for metric in METRIC_LABELS
        if metric in set_scores and set_scores[metric].notna().any()
    ]
    header = ["Variant", *(f"{label_set}: {METRIC_LABELS[metric]}" for label_set, metric in columns)]
    rows = [
        [variant, *(_format_mean_and_range(runs[runs.set == name][metric], metric) for name, metric in columns)]
        for variant, runs in scores.groupby("variant", sort=False)
    ]
    return format_markdown_table(header, rows) + "\n"


def compare_models(*, pooled: bool, sets: list[str], images: list[Path], scores_csv: Path, markdown_path: Path) -> None:
    """Write each run's metrics to `scores_csv`, and each variant's mean and range over its seeds to `markdown_path`.

    `images` holds each run's table of images. If `pooled`, the runs are folds, and are evaluated as one run. A
    non-empty `sets` restricts the label sets.
    """
    runs = {path.parent.name: read_parquet(path).to_pandas() for path in images}
    if pooled:
        runs = {f"{len(runs)} folds": pd.concat(runs.values())}
    scores = pd.DataFrame(
        {"variant": run_name.rpartition(".seed")[0] or run_name, "set": label_set, "images": len(set_images)}
        | compute_metrics(set_images)
        for run_name, run in runs.items()
        for label_set, set_images in run[run.status == "ok"].groupby("set", sort=False)
        if not sets or label_set in sets
    )
    markdown = _format_comparison(scores)
    write_text(scores_csv, scores.to_csv(index=False))
    write_text(markdown_path, markdown)
