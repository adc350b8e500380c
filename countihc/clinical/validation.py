"""How far a slide's model and thresholds are validated for its marker."""

from dataclasses import dataclass

from countihc.config.scoring import Calibration, Marker
from countihc.records.slide_record import SlideRecord


@dataclass(frozen=True)
class Validation:
    """Whether a model has results on real labels of a marker's stain, and of the marker itself; and its error."""

    stain: bool = False
    marker: bool = False
    index_error: float | None = None


def get_applicable_calibration(record: SlideRecord, marker: Marker) -> Calibration | None:
    """Return the calibration of `marker`, if `record` was scored with the model and the settings that it names."""
    calibration, scored = marker.calibration, record.scored
    if not (calibration and scored and record.model):
        return None
    actual = (record.model.name, scored.population, scored.threshold, scored.tumour_threshold)
    expected = (calibration.model, calibration.population, calibration.threshold, calibration.tumour_threshold)
    return calibration if actual == expected else None


def has_uncalibrated_threshold(record: SlideRecord, marker: Marker) -> bool:
    """Return whether `record` has a threshold that is neither its model's default nor calibrated for `marker`."""
    scored, inference = record.scored, record.inference
    if not (scored and inference) or get_applicable_calibration(record, marker):
        return False
    return scored.threshold is not None or scored.tumour_threshold not in (None, inference.tumour_threshold)


def get_model_validation(record: SlideRecord, marker_name: str, marker: Marker) -> Validation:
    """Return how far the model of `record` is validated for `marker`, named `marker_name`, by card or calibration."""
    model, calibration = record.model, get_applicable_calibration(record, marker)
    if calibration and calibration.validated:
        return Validation(True, True, calibration.index_error)
    if not model or model.validated_for is None:
        return Validation()
    is_same_stain = model.validated_for in (marker_name, marker.stain)
    is_same_marker = model.validated_for == marker_name or (is_same_stain and not marker.needs_own_validation)
    return Validation(is_same_stain, is_same_marker, calibration.index_error if calibration else model.index_error)
