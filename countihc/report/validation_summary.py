"""Assessing an evaluation against the limits of agreement, and describing it for a page."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from countihc.config.scoring import Marker
from countihc.evaluation.calibration import (
    LARGE_ERROR_GRADES,
    LARGE_ERROR_POINTS,
    MAX_VALIDATION_BIAS,
    MAX_VALIDATION_MAE,
    MIN_VALIDATION_CASES,
    MIN_VALIDATION_ICC,
    list_unmet_limits,
)
from countihc.text import format_error, format_worst_error

UNMET_LIMIT_MESSAGES = {
    "mae": f"the error is over {MAX_VALIDATION_MAE} points",
    "bias": f"the bias is over {MAX_VALIDATION_BIAS} points",
    "icc": f"the ICC is not {MIN_VALIDATION_ICC} or more",
}
REMEDY = "`countihc calibrate` fits the threshold to a lab's own scores, and `countihc train --from` teaches its stain."


@dataclass(frozen=True)
class ValidationSummary:
    """A headline, the reason for it, and its tone: `good`, `doubt` or `bad`."""

    tone: str
    headline: str
    reason: str


def qualify_summary(summary: ValidationSummary, worst_error: float, *, is_graded: bool = False) -> ValidationSummary:
    """Return a favourable `summary`, as a warning if `worst_error` is large, in grades if `is_graded`."""
    if worst_error > (LARGE_ERROR_GRADES if is_graded else LARGE_ERROR_POINTS):
        headline = f"{summary.headline}, but with errors of up to {format_error(worst_error, is_graded=is_graded)}"
        return ValidationSummary("doubt", headline, summary.reason)
    return summary


def assess_validation(
    images: pd.DataFrame, metrics: Mapping[str, float], *, may_be_trained_on: bool
) -> ValidationSummary:
    """Assess one label set's counted `images` and `metrics` by the limits of agreement of `countihc calibrate`.

    If `may_be_trained_on`, the summary is never favourable.
    """
    if images.simulated.any():
        reason = "Simulated images show that the model runs, and nothing about its accuracy on real tissue."
        return ValidationSummary("doubt", "No evidence about real tissue", reason)
    if math.isnan(metrics.get("index_mae", math.nan)):
        reason = "No cell is marked as positive or negative, so these images say nothing about a score."
        return ValidationSummary("doubt", "Only the counts were checked", reason)
    case_count = images[images.true_score.notna()].case.nunique()
    unmet_limits = list_unmet_limits(
        case_count=case_count, mae=metrics["index_mae"], bias=metrics["bias"], icc_value=metrics["icc"]
    )
    has_too_few_cases = "cases" in unmet_limits
    # With too few cases the ICC is unreliable or undefined, so it does not count against the model.
    ignored_limits = ("cases", "icc") if has_too_few_cases else ()
    failures = [UNMET_LIMIT_MESSAGES[name] for name in unmet_limits if name not in ignored_limits]
    case_ratio = f"{case_count} of the {MIN_VALIDATION_CASES} cases that a validation needs"
    if failures:
        reason = f"It misses the limits of agreement: {', and '.join(failures)}. {REMEDY}"
        caveat = f" This rests on {case_ratio}." if has_too_few_cases else ""
        return ValidationSummary("bad", "Do not rely on its scores for images like these", reason + caveat)
    if may_be_trained_on:
        reason = "Some rows are `train`, and the model may have learned from them. Judge it with `--split val`."
        return ValidationSummary("doubt", "These results may flatter the model", reason)
    if unmet_limits:
        reason = f"Its error and bias are within the limits of agreement, but on only {case_ratio}. Mark more cases."
        return ValidationSummary("doubt", "Too few cases to rely on it", reason)
    worst_error = metrics.get("worst_error", math.nan)
    reason = (
        f"On {case_count} cases it meets the limits of agreement: an error of at most {MAX_VALIDATION_MAE} points, "
        f"a bias of at most {MAX_VALIDATION_BIAS} and an ICC of at least {MIN_VALIDATION_ICC}. "
        f"{format_worst_error(worst_error)} "
        "That holds for this stain and scanner, and for areas like those that were marked."
    )
    return qualify_summary(ValidationSummary("good", "Its scores agree with the marked cells", reason), worst_error)


def _describe_scores(images: pd.DataFrame, metrics: Mapping[str, float], marker: Marker | None) -> list[str]:
    scored_images = images[images.true_score.notna()]
    scores, true_scores = scored_images.score.fillna(0), scored_images.true_score
    max_error = (scores - true_scores).abs().max()
    direction = "high" if metrics["bias"] > 0 else "low"
    sentences = [
        f"Its score is off by {metrics['index_mae']:.1f} points on average, and by {max_error:.1f} at "
        f"worst. On balance it is {abs(metrics['bias']):.1f} points too {direction}."
    ]
    if marker and marker.categories and marker.category_from != "rings":
        score_pairs = zip(scores, true_scores, strict=True)
        agreeing_count = sum(
            marker.get_grade(score) == marker.get_grade(true_score) for score, true_score in score_pairs
        )
        sentences.append(
            f"It puts {agreeing_count} of {len(scored_images)} images in the same category as the marks do."
        )
    return sentences


def describe_metrics(images: pd.DataFrame, metrics: Mapping[str, float], marker: Marker | None) -> list[str]:
    """Return sentences that explain the `metrics` of one label set's `images` of `marker`."""
    has_scores = not math.isnan(metrics.get("index_mae", math.nan))
    sentences = _describe_scores(images, metrics, marker) if has_scores else []
    match_count, predicted_count, true_count = (int(images[name].sum()) for name in ("matched", "cells", "true_cells"))
    if true_count:
        class_clause = " with the right class" if has_scores else ""
        sentences.append(f"It finds {match_count / true_count:.0%} of the {true_count:,} marked cells{class_clause}.")
    if predicted_count:
        unmatched_fraction = 1 - match_count / predicted_count
        sentences.append(f"Of the {predicted_count:,} cells that it counts, {unmatched_fraction:.0%} match no mark.")
    return sentences
