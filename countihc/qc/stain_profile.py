"""Check a slide's stain against the range of its calibration's slides.

Measured in `preprocessing.nuclear_stains`, `preprocessing.stain_hues` and `preprocessing.stain_metrics`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from countihc.config.scoring import Calibration, StainProfile
from countihc.qc.base import OR_ACCEPT, QcFinding
from countihc.qc.stain_metrics import StainMetrics

OUTLIER_FRACTION = 0.02  # Of the slides, at each end of a range. Up to 50 slides, none is an outlier.


@dataclass(frozen=True)
class ProfileMetric:
    """What a metric describes, the factor by which it may exceed its range, and the labels of low and high values."""

    subject: str
    tolerance: float
    low_label: str
    high_label: str


# Each depends on the stain and the scanner, and little on how many cells are positive. A name is both a stored key and
# a field of `StainMetrics`.
PROFILE_METRICS = {
    "dab_density": ProfileMetric("the DAB", 1.3, "paler", "darker"),
    "chromogen_hue": ProfileMetric("the DAB's hue", 1.15, "yellower", "redder"),
    "haematoxylin_contrast": ProfileMetric("the counterstain", 1.75, "paler", "darker"),
    "haematoxylin_hue": ProfileMetric("the counterstain's hue", 1.1, "more cyan", "more purple"),
    "counterstain_hue": ProfileMetric("the counterstain's hue", 1.15, "more cyan", "more purple"),
    "light_blue_to_red": ProfileMetric("the scanner's light", 1.03, "yellower", "bluer"),
}


@dataclass(frozen=True)
class CalibrationMismatch(QcFinding):
    """The slide's stain is outside the range of the calibration's slides. Each of `differences` says how."""

    key = "UnlikeCalibration"

    differences: list[str]

    def format_message(self) -> str:
        return (
            f"The stain is unlike that of the calibration's slides ({'; '.join(self.differences)}), so the calibrated "
            f"thresholds may not hold: calibrate on slides stained like this one, {OR_ACCEPT}"
        )


def compute_stain_profile(stains: Sequence[Mapping[str, float]]) -> StainProfile:
    """Return the range of each of `PROFILE_METRICS` over those of the records' `stains` that have it."""
    profile = {}
    for name in PROFILE_METRICS:
        if values := [stain[name] for stain in stains if name in stain]:
            low = np.quantile(values, OUTLIER_FRACTION, method="lower")
            high = np.quantile(values, 1 - OUTLIER_FRACTION, method="higher")
            profile[name] = (round(float(low), 3), round(float(high), 3))
    return profile


def find_stain_differences(metrics: StainMetrics, profile: StainProfile) -> list[str]:
    """Return a phrase for each of `metrics` that is outside its range in `profile` by more than its tolerance."""
    names = [name for name in PROFILE_METRICS if name in profile and getattr(metrics, name) is not None]
    # `counterstain_hue` rises with positivity. It serves the records of release 0.7.0, which lack the other.
    if "haematoxylin_hue" in names and "counterstain_hue" in names:
        names.remove("counterstain_hue")
    differences = []
    for name in names:
        metric, value, (low, high) = PROFILE_METRICS[name], getattr(metrics, name), profile[name]
        if low <= value <= high or low / metric.tolerance <= value <= high * metric.tolerance:
            continue
        direction = metric.low_label if value < low else metric.high_label
        differences.append(f"{metric.subject} is {direction}: {value:.2f}, against {low:.2f} to {high:.2f}")
    return differences


def check_stain_profile(metrics: StainMetrics, calibration: Calibration | None) -> CalibrationMismatch | None:
    """Return a finding if `metrics` is outside the profile of `calibration`. One of release 0.7.0 has no profile."""
    if not (calibration and calibration.stain_profile):
        return None
    differences = find_stain_differences(metrics, calibration.stain_profile)
    return CalibrationMismatch(differences) if differences else None
