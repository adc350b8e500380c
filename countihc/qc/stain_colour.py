"""Check that the colours are those of DAB with haematoxylin.

Measured in `preprocessing.stain_hues`.
"""

from dataclasses import dataclass
from typing import Literal

from countihc.qc.base import OR_ACCEPT, QcFinding
from countihc.qc.stain_metrics import StainMetrics
from countihc.qc.stain_pattern import POSITIVE_NUCLEAR_DAB

MIN_DAB_HUE, MAX_DAB_HUE = 0.35, 0.9
MIN_COUNTERSTAIN_HUE = 0.3
MAX_HAEMATOXYLIN_TO_DAB = 1.7
MAX_HAEMATOXYLIN_DENSITY = 0.8
EXAMPLES_BY_STAIN = {
    "red chromogen": ", such as AEC or Fast Red",
    "yellow chromogen": "",
    "green counterstain": ", such as methyl green",
}


@dataclass(frozen=True)
class SwappedChannels(QcFinding):
    """The counterstain is brown, or the strongest stain blue, as when the red and blue channels are swapped."""

    key = "SwappedChannels"

    def format_message(self) -> str:
        return (
            "The counterstain is brown, or the strongest stain is blue, as when the red and blue channels are "
            f"swapped (BGR for RGB): export the image again as RGB, {OR_ACCEPT}"
        )


@dataclass(frozen=True)
class UnknownStain(QcFinding):
    """The chromogen is not DAB, or the counterstain is not haematoxylin."""

    key = "UnknownStain"

    stain: Literal["red chromogen", "yellow chromogen", "green counterstain"]

    def format_message(self) -> str:
        return (
            f"The slide seems to have a {self.stain}{EXAMPLES_BY_STAIN[self.stain]}, and the model knows only DAB with "
            f"haematoxylin: use a model that is trained on this stain, {OR_ACCEPT}"
        )


def _has_swapped_channels(metrics: StainMetrics) -> bool:
    """Return whether the blue stain is distributed like a chromogen, and the brown one like a counterstain."""
    od_difference = metrics.blue_red_od_difference or 0
    if (metrics.haematoxylin_to_dab or 0) > MAX_HAEMATOXYLIN_TO_DAB:
        return od_difference > 0 or (metrics.peak_haematoxylin or 0) > MAX_HAEMATOXYLIN_DENSITY
    # A negative slide turns pale brown throughout, and would score 100%.
    lacks_haematoxylin = (metrics.haematoxylin_fraction or 0) < 0.02
    return od_difference > 0.1 and lacks_haematoxylin and (metrics.nuclear_dab or 0) < POSITIVE_NUCLEAR_DAB


def check_stain_colour(metrics: StainMetrics) -> SwappedChannels | UnknownStain | None:
    """Return a finding if the hues in `metrics` are not those of DAB with haematoxylin."""
    if _has_swapped_channels(metrics):
        return SwappedChannels()
    if metrics.counterstain_hue is not None and metrics.counterstain_hue < MIN_COUNTERSTAIN_HUE:
        return UnknownStain("green counterstain")
    hue = metrics.chromogen_hue
    if hue is None or MIN_DAB_HUE <= hue <= MAX_DAB_HUE:
        return None
    return UnknownStain("red chromogen" if hue > MAX_DAB_HUE else "yellow chromogen")
