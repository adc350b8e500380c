"""The key metrics, formatted for the evaluation and calibration pages."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from countihc.evaluation.intervals import Estimate


class MetricFormat(NamedTuple):
    """A metric's title, unit, number of decimal places and description."""

    title: str
    unit: str
    digits: int
    description: str


KEY_METRICS = {
    "index_mae": MetricFormat("Score error", " points", 1, "The mean distance from the reference score"),
    "worst_error": MetricFormat("Worst error", " points", 1, "The largest distance from a reference score"),
    "bias": MetricFormat("Bias", " points", 1, "Over 0, the model scores higher than the reference"),
    "icc": MetricFormat("ICC", "", 2, "Agreement of the scores: 1 is perfect"),
    "count_error": MetricFormat("Count error", "%", 1, "Of the marked cells, class by class"),
    "f1": MetricFormat("F1", "", 2, "Cell-by-cell agreement: 1 is perfect"),
    "nuclei_f1": MetricFormat("F1 of all nuclei", "", 2, "The same, whatever the class"),
}


def _format_interval(estimate: Estimate, digits: int) -> str:
    return "" if math.isnan(estimate.low) else f"95%: {estimate.low:.{digits}f} to {estimate.high:.{digits}f}"


def _format_baseline(estimate: Estimate | None, digits: int) -> str:
    if estimate is None or math.isnan(estimate.value):
        return ""
    interval = _format_interval(estimate, digits)
    return f"Before: {estimate.value:.{digits}f}" + (f" ({interval})" if interval else "")


def format_metric_tiles(
    estimates: Mapping[str, Estimate], before: Mapping[str, Estimate], *, is_graded: bool = False
) -> list[dict[str, str]]:
    """Return the texts of a tile for each key metric in `estimates`, with its value `before` training or calibration.

    If `is_graded`, errors are in grades and not in points.
    """
    tiles = []
    for name, (title, unit, digits, description) in KEY_METRICS.items():
        if name not in estimates or math.isnan(estimates[name].value):
            continue
        if is_graded and unit == " points":
            unit, digits = " grades", 2
        tiles.append(
            {
                "title": title,
                "value": f"{estimates[name].value:.{digits}f}",
                "unit": unit,
                "interval": _format_interval(estimates[name], digits),
                "before": _format_baseline(before.get(name), digits),
                "description": description,
            }
        )
    return tiles
