"""A marker's calibration: its fit, whether that validates the marker, and the settings that store it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from countihc.clinical.scores import compute_her2_grade
from countihc.config.scoring import Calibration
from countihc.config.settings import Settings, load_settings
from countihc.errors import InputError
from countihc.evaluation.agreement import compute_confusion_matrix, compute_kappa
from countihc.evaluation.calibration import (
    MIN_VALIDATION_CASES,
    MIN_VALIDATION_KAPPA,
    CalibrationFit,
    CalibrationSample,
    clip_to_references,
    count_cases,
    fit_calibration,
    is_within_limits,
)
from countihc.evaluation.validation import compute_arcsine_rmse
from countihc.io.files import compute_digest
from countihc.qc.stain_profile import compute_stain_profile
from countihc.scoring.results import SlideResult

SETTINGS_HEADER = "# Written by `countihc calibrate`. Give it to `countihc score` with --settings.\n"


@dataclass(frozen=True)
class MarkerCalibration:
    """A marker's slides and samples, the fit to them, and whether that validates the marker."""

    marker_name: str
    slides: list[SlideResult]
    samples: list[CalibrationSample]
    fit: CalibrationFit
    is_valid: bool

    @property
    def case_count(self) -> int:
        """The number of cases."""
        return count_cases(self.samples)

    @property
    def is_graded(self) -> bool:
        """Whether the scores are grades instead of percentages."""
        return self.slides[0].marker.category_from == "rings"

    @property
    def worst_error(self) -> float:
        """The maximum absolute error of a cross-validated score."""
        return float(np.abs(self.compute_errors(self.fit.after)).max())

    def compute_errors(self, scores: np.ndarray) -> np.ndarray:
        """Return the signed errors of `scores` (..., slides) against the references."""
        return scores - clip_to_references(scores, self.samples)


def calibrate_marker(
    marker_name: str, slides: list[SlideResult], samples: list[CalibrationSample]
) -> MarkerCalibration:
    """Fit the marker `marker_name` to `samples`, one for each of `slides`. Grades are only compared."""
    scorings = [slide.record.scored for slide in slides if slide.record.scored]
    if len({(slide.record.model, scored.population) for slide, scored in zip(slides, scorings, strict=True)}) > 1:
        raise InputError(f"The {marker_name} slides have different models or populations: calibrate each on its own.")
    marker = slides[0].marker
    if marker.category_from != "rings":
        fit = fit_calibration(samples, allow_cut_off=scorings[0].tumour_threshold is not None)
        return MarkerCalibration(marker_name, slides, samples, fit, is_within_limits(fit.after, samples))
    grades = np.array([compute_her2_grade(scored.counts) for scored in scorings])
    reference_grades = [marker.get_grade(sample.reference.low) for sample in samples]
    grade_kappa = compute_kappa(compute_confusion_matrix(grades, reference_grades, marker))
    is_valid = count_cases(samples) >= MIN_VALIDATION_CASES and grade_kappa >= MIN_VALIDATION_KAPPA
    fit = CalibrationFit(None, None, grades.astype(float), grades.astype(float))
    return MarkerCalibration(marker_name, slides, samples, fit, is_valid)


def _build_marker_overrides(calibration: MarkerCalibration) -> dict[str, Any]:
    """Return the changes to a marker's settings, which are empty if `calibration` neither fits nor validates."""
    first_slide, fit = calibration.slides[0], calibration.fit
    scored, model, request = first_slide.record.scored, first_slide.record.model, first_slide.request
    assert scored
    assert model
    is_newly_valid = calibration.is_valid and not all(slide.validation.marker for slide in calibration.slides)
    if fit.threshold is None and fit.tumour_threshold is None and not is_newly_valid:
        return {}
    thresholds = {
        "threshold": fit.threshold or scored.threshold,
        "tumour_threshold": fit.tumour_threshold or scored.tumour_threshold,
    }
    slide_references = [[sample.slide_id, str(sample.reference)] for sample in calibration.samples]
    stains = [slide.record.inference.stain for slide in calibration.slides if slide.record.inference]
    section = Calibration(
        id=compute_digest([calibration.marker_name, model.name, thresholds, slide_references]),
        model=model.name,
        population=scored.population,
        cases=calibration.case_count,
        validated=calibration.is_valid,
        index_error=compute_arcsine_rmse(fit.after, clip_to_references(fit.after, calibration.samples)),
        worst_error=round(calibration.worst_error, 1),
        stain_profile=compute_stain_profile(stains),
        **thresholds,
    )
    overrides: dict[str, Any] = {name: value for name, value in thresholds.items() if value}
    overrides["calibration"] = section.model_dump(mode="json")
    if not request.entry.has_starter and request.entry.model != first_slide.marker.model:
        is_bare_name = request.model and request.model.name == request.entry.model
        overrides["model"] = request.entry.model if is_bare_name else str(request.model)
    return overrides


def format_settings_file(settings: Settings, calibrations: list[MarkerCalibration], *, previous_path: Path) -> str:
    """Return YAML of the scoring `settings` with `calibrations`, and the other markers of any `previous_path`."""
    content = settings.model_dump(
        mode="json", include={"population", "inference", "regions", "scoring"}, exclude_defaults=True
    )
    built_in_markers = load_settings({}).markers
    markers = {
        name: marker.model_dump(mode="json", exclude_defaults=True)
        for name, marker in settings.markers.items()
        if marker != built_in_markers.get(name)
    }
    if previous_path.exists():
        previous_markers = yaml.safe_load(previous_path.read_bytes())["markers"]
        retained_names = previous_markers.keys() - {calibration.marker_name for calibration in calibrations}
        markers = {name: previous_markers[name] for name in retained_names} | markers
    for calibration in calibrations:
        if overrides := _build_marker_overrides(calibration):
            markers[calibration.marker_name] = markers.get(calibration.marker_name, {}) | overrides
            content.get("scoring", {}).pop("tumour_threshold", None)
    return SETTINGS_HEADER + yaml.safe_dump(content | {"markers": markers}, sort_keys=False)
