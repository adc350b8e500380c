"""Check that the stain lies where the marker's pattern expects it.

Measured in `preprocessing.stain_metrics`.
"""

from dataclasses import dataclass

from countihc.config.scoring import StainPattern
from countihc.qc.base import OR_ACCEPT, QcFinding
from countihc.qc.stain_metrics import StainMetrics

MAX_BACKGROUND_DAB = 0.06
POSITIVE_NUCLEAR_DAB = 0.45
DARK_NUCLEAR_DAB = 0.95
MIN_PURPLE_FRACTION = 0.3
MESSAGE_BY_PATTERN = {
    "nuclear": "The brown lies mostly outside the nuclei, as with a membrane or cytoplasmic marker",
    "membrane": "The brown lies within the nuclei, as with Ki67 or another nuclear marker",
    "he": "The tissue is not pink, as H&E is",
}


@dataclass(frozen=True)
class MisplacedStain(QcFinding):
    """The stain does not have the marker's `pattern`."""

    key = "MisplacedStain"

    pattern: StainPattern

    def format_message(self) -> str:
        return f"{MESSAGE_BY_PATTERN[self.pattern]}: check the slide's marker, {OR_ACCEPT}"


def has_heavy_background(metrics: StainMetrics, pattern: StainPattern) -> bool:
    """Return whether `metrics` raises the flag `heavy_background` for a marker of `pattern`."""
    return pattern != "he" and metrics.background_dab > MAX_BACKGROUND_DAB


def _has_nuclear_dab(metrics: StainMetrics) -> bool:
    """Return whether the mean nucleus has strong DAB, close to the tissue's peak."""
    # Spots of a membrane stain resemble positive nuclei, but then the true nuclei show haematoxylin.
    lacks_haematoxylin = metrics.haematoxylin_fraction is not None and metrics.haematoxylin_fraction < 0.1
    min_dab = POSITIVE_NUCLEAR_DAB if lacks_haematoxylin else DARK_NUCLEAR_DAB
    return (metrics.nuclear_dab or 0) > max(min_dab, 0.7 * (metrics.peak_dab or 0))


def is_dab_outside_nuclei(metrics: StainMetrics) -> bool:
    """Return whether the DAB in `metrics` has the wrong shape or size for nuclei."""
    area = metrics.dab_area
    # Crowded positive nuclei merge and enclose local minima, so the limit rises with the area.
    has_minima = area > 0.005 and metrics.dab_minima_fraction > 0.1 + 0.25 * area
    has_wrong_size = area > 0.05 and metrics.nucleus_sized_fraction < 0.53
    return (has_minima or has_wrong_size) and not _has_nuclear_dab(metrics)


def check_stain_pattern(metrics: StainMetrics, pattern: StainPattern) -> MisplacedStain | None:
    """Return a finding if `metrics` contradicts the marker's `pattern`."""
    match pattern:
        case "nuclear":
            is_misplaced = is_dab_outside_nuclei(metrics)
        case "membrane":
            is_misplaced = metrics.dab_area > 0.01 and metrics.dab_minima_fraction < 0.08
        case "he":
            is_misplaced = metrics.purple_fraction is not None and metrics.purple_fraction < MIN_PURPLE_FRACTION
    return MisplacedStain(pattern) if is_misplaced else None
