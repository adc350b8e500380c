"""`calibration.html`: each marker's fit and validation, and the slides that were used or excluded."""

from pathlib import Path
from typing import Any

import numpy as np

from countihc.cohort.sample_sheet import SampleSheetRow
from countihc.evaluation.calibration import (
    CANDIDATE_CUT_OFFS,
    CANDIDATE_THRESHOLDS,
    MAX_VALIDATION_BIAS,
    MAX_VALIDATION_MAE,
    MIN_CASES,
    MIN_VALIDATION_CASES,
    MIN_VALIDATION_ICC,
    MIN_VALIDATION_KAPPA,
    CalibrationSample,
    clip_to_references,
)
from countihc.evaluation.intervals import Estimate, estimate_agreement
from countihc.evaluation.marker_calibration import MarkerCalibration
from countihc.report.metric_tiles import format_metric_tiles
from countihc.report.page import render_template
from countihc.report.page_names import get_page_identifier
from countihc.report.privacy import remove_directories
from countihc.report.validation_summary import ValidationSummary, qualify_summary
from countihc.text import format_worst_error

LIMITS_DESCRIPTION = (
    f"A marker is validated by {MIN_VALIDATION_CASES} or more cases whose cross-validated scores are off by at most "
    f"{MAX_VALIDATION_MAE} points on average, with a bias of at most {MAX_VALIDATION_BIAS} and an ICC of at least "
    f"{MIN_VALIDATION_ICC}; HER2 by a quadratic kappa of at least {MIN_VALIDATION_KAPPA}."
)


def _describe_fit(calibration: MarkerCalibration) -> str:
    fit, case_count = calibration.fit, calibration.case_count
    if case_count < MIN_CASES:
        return f"too few cases, {case_count} of the {MIN_CASES} needed, so nothing is changed."
    if calibration.is_graded:
        return f"grades have no threshold to fit, and were compared on {case_count} cases."
    mae_before, mae_after = (np.abs(calibration.compute_errors(scores)).mean() for scores in (fit.before, fit.after))
    changes = [f"the DAB threshold is {fit.threshold:g}"] if fit.threshold else []
    changes += [f"the tumour cut-off is {fit.tumour_threshold:g}"] if fit.tumour_threshold else []
    if not changes:
        return (
            f"no gain from a threshold on {case_count} cases, so nothing is changed. "
            f"The error is {mae_before:.1f} points."
        )
    return (
        f"{' and '.join(changes)}. On {case_count} cases, each left out in turn, the error goes from "
        f"{mae_before:.1f} to {mae_after:.1f} points."
    )


def describe_calibration(calibration: MarkerCalibration) -> str:
    """Return sentences on the fit and the validation of `calibration`. The first starts in lower case."""
    sentences = [_describe_fit(calibration)]
    if calibration.fit.tumour_threshold in (CANDIDATE_CUT_OFFS[0], CANDIDATE_CUT_OFFS[-1]):
        sentences.append("That cut-off is the most extreme that is tried, so it may suit only tissue like this.")
    requirement = f", which need {MIN_VALIDATION_CASES} cases" if calibration.case_count < MIN_VALIDATION_CASES else ""
    sentences.append(f"It {'meets' if calibration.is_valid else 'does not meet'} the limits of agreement{requirement}.")
    sentences.append(format_worst_error(calibration.worst_error, is_graded=calibration.is_graded))
    return " ".join(sentences)


def _summarise_validation(calibration: MarkerCalibration) -> ValidationSummary:
    description = describe_calibration(calibration)
    description = description[0].upper() + description[1:]
    if not calibration.is_valid:
        return ValidationSummary("doubt", "Not validated on this lab's scores", description)
    summary = ValidationSummary("good", "Validated on this lab's scores", description)
    return qualify_summary(summary, calibration.worst_error, is_graded=calibration.is_graded)


def _estimate_sample_agreement(scores: np.ndarray, samples: list[CalibrationSample]) -> dict[str, Estimate]:
    return estimate_agreement(scores, clip_to_references(scores, samples), [sample.case_id for sample in samples])


def _build_plot_data(calibration: MarkerCalibration) -> dict[str, Any]:
    """Return each slide's reference and scores, and the mean absolute error at each candidate threshold."""
    fit, samples = calibration.fit, calibration.samples
    slides = [
        {
            "name": get_page_identifier(slide.request.entry.slide_id, slide.request.entry.path),
            "reference": (sample.reference.low + sample.reference.high) / 2,
            "before": float(before),
            "after": float(after),
        }
        for slide, sample, before, after in zip(calibration.slides, samples, fit.before, fit.after, strict=True)
    ]
    scores_by_threshold = np.array([sample.scores[fit.cut_off_row, 1:] for sample in samples]).T
    mae_by_threshold = np.abs(calibration.compute_errors(scores_by_threshold)).mean(axis=1)
    curve = np.stack([CANDIDATE_THRESHOLDS, mae_by_threshold], axis=1)
    return {"slides": slides, "curve": curve.round(3).tolist(), "threshold": fit.threshold}


def _build_section(calibration: MarkerCalibration) -> dict[str, Any]:
    fit = calibration.fit
    is_changed = not np.array_equal(fit.before, fit.after)
    estimates_before = _estimate_sample_agreement(fit.before, calibration.samples) if is_changed else {}
    estimates_after = _estimate_sample_agreement(fit.after, calibration.samples)
    return {
        "marker": calibration.marker_name,
        "validation": _summarise_validation(calibration),
        "cases": calibration.case_count,
        "fit": fit,
        "metrics": format_metric_tiles(estimates_after, estimates_before, is_graded=calibration.is_graded),
        "plots": None if calibration.is_graded else _build_plot_data(calibration),
    }


def _redact_row(row: dict[str, Any], entry: SampleSheetRow, output_directory: Path) -> dict[str, Any]:
    """Return a slide's `row` without the directories of the files of `entry`, and without `output_directory`."""
    row = row | {name: get_page_identifier(row[name], entry.path) for name in ("slide_id", "case_id")}
    if row.get("not_used"):
        label_files = [Path(entry.extra[name]) for name in ("points", "marked") if entry.extra.get(name)]
        files = [file for file in (entry.path, entry.regions, entry.core_map, output_directory / "slides") if file]
        row["not_used"] = remove_directories(row["not_used"], [*files, *label_files])
    return row


def write_calibration_page(
    output_directory: Path,
    calibrations: list[MarkerCalibration],
    entries: list[SampleSheetRow],
    rows: dict[str, dict[str, Any]],
) -> None:
    """Write the page of `calibrations` into `output_directory`. `rows` has a row for each of `entries`, by slide ID."""
    render_template(
        output_directory / "calibration.html",
        "calibration.html",
        sections=[_build_section(calibration) for calibration in calibrations],
        slides=[_redact_row(rows[entry.slide_id], entry, output_directory) for entry in entries],
        limits=LIMITS_DESCRIPTION,
    )
