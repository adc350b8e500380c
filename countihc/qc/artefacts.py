"""Check how much of the tissue is masked as pen, pigment, fold or blur.

Measured in `preprocessing.tissue`, and for blur in `detection.inference`. The limit is a setting.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from countihc.config.scoring import Scoring
from countihc.qc.base import OR_ACCEPT, QcFinding


@dataclass(frozen=True)
class ExcessiveArtefacts(QcFinding):
    """Artefacts cover `area_fraction` of the tissue."""

    key = "TissueLost"

    area_fraction: float

    def format_message(self) -> str:
        return (
            f"Pen, pigment, folds or blur cover {self.area_fraction:.0%} of the tissue, so the rest may not stand for "
            f"it: scan the slide again, {OR_ACCEPT}"
        )


def check_artefacts(
    artefact_areas_mm2: Mapping[str, float], tissue_mm2: float, scoring: Scoring
) -> ExcessiveArtefacts | None:
    """Return a finding if `artefact_areas_mm2`, beside the usable `tissue_mm2`, exceed `scoring.max_lost_fraction`."""
    artefact_mm2 = sum(artefact_areas_mm2.values())
    area_fraction = artefact_mm2 / (artefact_mm2 + tissue_mm2 or 1)
    return ExcessiveArtefacts(area_fraction) if area_fraction > scoring.max_lost_fraction else None
