"""Check the pixel size against the diameter of the nuclei.

Measured in `preprocessing.nucleus_size`.
"""

from dataclasses import dataclass

from countihc.qc.base import OR_ACCEPT, QcFinding
from countihc.qc.stain_metrics import StainMetrics

REFERENCE_NUCLEUS_UM = 8.5
MIN_NUCLEUS_UM = 3.8  # Two thirds of the diameter of lymphocytes and stromal cells.
MAX_NUCLEUS_UM = 1.5 * REFERENCE_NUCLEUS_UM


@dataclass(frozen=True)
class WrongScale(QcFinding):
    """At the slide's pixel size, the nuclei have the implausible diameter `nucleus_um`."""

    key = "WrongScale"

    nucleus_um: float

    def format_message(self) -> str:
        direction = "large" if self.nucleus_um > REFERENCE_NUCLEUS_UM else "small"
        return (
            f"The nuclei measure about {self.nucleus_um:.0f} µm, and {REFERENCE_NUCLEUS_UM:.0f} is usual, so the pixel "
            f"size may be too {direction}: give the true one in the sheet's `mpp`, {OR_ACCEPT}"
        )


def check_scale(metrics: StainMetrics) -> WrongScale | None:
    """Return a finding if the nucleus diameter in `metrics` is implausible."""
    if metrics.nucleus_um is None or MIN_NUCLEUS_UM <= metrics.nucleus_um <= MAX_NUCLEUS_UM:
        return None
    return WrongScale(metrics.nucleus_um)
