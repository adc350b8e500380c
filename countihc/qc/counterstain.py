"""Check that the slide has a counterstain.

Measured in `preprocessing.nuclear_stains`, `preprocessing.stain_hues` and `preprocessing.stain_metrics`.
"""

from dataclasses import dataclass

from countihc.qc.base import OR_ACCEPT, QcFinding
from countihc.qc.stain_metrics import StainMetrics

FAINT_COUNTERSTAIN_DENSITY = 0.12
ABSENT_COUNTERSTAIN_DENSITY = 0.06
MIN_HAEMATOXYLIN_FRACTION = 0.02
MIN_HAEMATOXYLIN_AREA = 0.001
MIN_CONCLUSIVE_MM2 = 0.02  # A smaller field has about a hundred nuclei, and all of them may be positive.


@dataclass(frozen=True)
class NoCounterstain(QcFinding):
    """The slide has no counterstain, so its negative nuclei cannot be detected."""

    key = "NoCounterstain"

    def format_message(self) -> str:
        return (
            "The slide has no counterstain, so its negative nuclei cannot be seen and any score would be too "
            f"high: counterstain it with haematoxylin and scan it again, {OR_ACCEPT}"
        )


def has_faint_counterstain(metrics: StainMetrics) -> bool:
    """Return whether `metrics` raises the flag `faint_counterstain`."""
    return metrics.counterstain_density < FAINT_COUNTERSTAIN_DENSITY


def check_counterstain(metrics: StainMetrics) -> NoCounterstain | None:
    """Return a finding if `metrics` shows haematoxylin neither in the tissue nor in nuclei."""
    has_stained_tissue = (metrics.haematoxylin_fraction or 0) >= MIN_HAEMATOXYLIN_FRACTION
    has_stained_nuclei = (metrics.haematoxylin_area or 0) >= MIN_HAEMATOXYLIN_AREA
    if has_stained_tissue or has_stained_nuclei:
        return None
    # Black DAB and grey tissue unmix as haematoxylin, so its density decides only where the sample is too small.
    is_conclusive = (metrics.sampled_mm2 or 0) >= MIN_CONCLUSIVE_MM2
    return NoCounterstain() if is_conclusive or metrics.counterstain_density < ABSENT_COUNTERSTAIN_DENSITY else None
