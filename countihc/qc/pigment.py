"""Check for pigment granules that could be counted as positive nuclei.

Measured in `preprocessing.stain_hues`.
"""

from dataclasses import dataclass

from countihc.qc.base import OR_ACCEPT, QcFinding
from countihc.qc.stain_metrics import StainMetrics

MAX_GRANULE_AREA = 0.001
MAX_GRANULES_TO_NUCLEI = 0.05
DIFFUSE_DAB_AREA = 0.25  # From this area up, granules are small nuclei and the stain's texture.


@dataclass(frozen=True)
class Pigment(QcFinding):
    """Granules cover `area_fraction` of the tissue."""

    key = "Pigment"

    area_fraction: float

    def format_message(self) -> str:
        return (
            f"Brown or black granules, such as melanin, carbon or haemosiderin, cover {self.area_fraction:.1%} of the "
            "tissue and may be counted as positive nuclei: check `mpp` and the crops, and score a part without them, "
            f"{OR_ACCEPT}"
        )


def check_pigment(metrics: StainMetrics) -> Pigment | None:
    """Return a finding if `metrics` shows enough granules, relative to the positive nuclei, to raise the score."""
    area = metrics.granule_area or 0
    max_area = max(MAX_GRANULE_AREA, MAX_GRANULES_TO_NUCLEI * (metrics.dab_nucleus_area or 0))
    return Pigment(area) if area > max_area and metrics.dab_area < DIFFUSE_DAB_AREA else None
