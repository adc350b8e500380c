"""A typed view of the `stain` dictionary of a slide's record."""

from collections.abc import Mapping
from typing import Self

from pydantic import Field

from countihc.io.manifest import FrozenModel


class StainMetrics(FrozenModel):
    """The stain's metrics. Densities are optical densities, and areas are fractions of the tissue.

    An alias is the stored key. A metric is None if too few pixels showed it, or if an earlier release lacked it.
    """

    # From `preprocessing.stain_metrics`.
    counterstain_density: float = Field(alias="counterstain")
    background_dab: float = Field(alias="background")
    dab_area: float = Field(alias="brown_area")
    dab_minima_fraction: float = Field(alias="pits")  # Of the DAB's blob response, the part at local minima.
    nucleus_sized_fraction: float = Field(alias="nucleus_sized")  # Of the DAB, the part in blobs of a nucleus's size.
    nuclear_dab: float | None = Field(default=None, alias="nuclear_brown")
    peak_dab: float | None = Field(default=None, alias="strongest_brown")
    purple_fraction: float | None = Field(default=None, alias="purple")
    sampled_mm2: float | None = None
    light_blue_to_red: float | None = None

    # From `preprocessing.stain_hues`.
    counterstain_hue: float | None = None  # Green over red density.
    chromogen_hue: float | None = None  # Green over blue density.
    peak_haematoxylin: float | None = Field(default=None, alias="strongest_blue")
    haematoxylin_to_dab: float | None = Field(default=None, alias="blue_to_brown")
    haematoxylin_fraction: float | None = Field(default=None, alias="blue_share")  # Of the stained pixels.
    blue_red_od_difference: float | None = Field(default=None, alias="pale_warmth")  # Of the weakly stained pixels.
    granule_area: float | None = None
    dab_nucleus_area: float | None = Field(default=None, alias="solid_area")

    # From `preprocessing.nuclear_stains`.
    haematoxylin_area: float | None = None
    haematoxylin_contrast: float | None = None
    haematoxylin_hue: float | None = None
    dab_density: float | None = None

    # From `preprocessing.nucleus_size`.
    nucleus_um: float | None = None

    @classmethod
    def from_dict(cls, stain: Mapping[str, float]) -> Self:
        """Return the metrics in `stain`, which is keyed as in a record."""
        return cls.model_validate(stain)
