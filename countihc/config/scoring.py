"""Settings of the scoring rules. `config/config.yaml` explains each."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, FiniteFloat, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from countihc.config.base import ConfigSection

StainPattern = Literal["nuclear", "membrane", "he"]
Population = Literal["tumour", "all"]
OpticalDensity = Annotated[float, Field(gt=0, le=3)]  # Base-10 optical density.
Probability = Annotated[float, Field(gt=0, lt=1)]


def _validate_increasing(bounds: tuple[float, float, float]) -> tuple[float, float, float]:
    if not bounds[0] < bounds[1] < bounds[2]:
        raise ValueError("the three bounds must rise")
    return bounds


# The minimum DAB density of a weak, a moderate and a strong cell.
IntensityBounds = Annotated[tuple[OpticalDensity, OpticalDensity, OpticalDensity], AfterValidator(_validate_increasing)]
QUPATH_BOUNDS = (0.2, 0.4, 0.6)


def _validate_range(limits: tuple[float, float]) -> tuple[float, float]:
    if limits[0] > limits[1]:
        raise ValueError(f"the minimum {limits[0]:g} must not exceed the maximum {limits[1]:g}")
    return limits


# The minimum and maximum of each stain metric, by its key in a slide's record.
StainProfile = dict[str, Annotated[tuple[FiniteFloat, FiniteFloat], AfterValidator(_validate_range)]]


class Calibration(ConfigSection):
    """The output of `countihc calibrate`. It is valid only for the model, settings and stain that it names."""

    id: str
    model: str
    population: Population
    threshold: OpticalDensity | None
    tumour_threshold: Probability | None
    cases: PositiveInt
    validated: bool
    index_error: float
    # Release 0.7.0 stored neither of these.
    worst_error: NonNegativeFloat | None = None  # In points, or in grades for a marker that is graded by its rings.
    stain_profile: StainProfile | None = None


class Category(ConfigSection):
    """Scores under `below`, or up to and including `up_to`. The last category has neither."""

    name: str
    below: float | None = None
    up_to: float | None = None

    @property
    def limit(self) -> float | None:
        """The cut-off above this category."""
        return self.up_to if self.below is None else self.below


class Marker(ConfigSection):
    """A stain: its pattern, the model that counts it, and its scoring rule."""

    pattern: StainPattern
    model: str | None = None
    starter: str | None = (
        None  # The fallback model: it counts if no model is chosen, but its score is withheld by default.
    )
    stain: str | None = None
    needs_own_validation: bool = False
    categories: list[Category] = []
    category_from: Literal["global", "hotspot", "rings"] = "global"
    advised_cells: PositiveInt = 100
    threshold: OpticalDensity | None = None
    intensity_bounds: IntensityBounds | None = None
    tumour_threshold: Probability | None = None
    calibration: Calibration | None = None

    @model_validator(mode="after")
    def _validate_categories(self) -> Self:
        limits = [category.limit for category in self.categories]
        if limits and (limits[-1] is not None or None in limits[:-1] or self.cut_offs != sorted(self.cut_offs)):
            raise ValueError("categories must rise, each with `below` or `up_to`, and the last with neither")
        if self.category_from == "rings" and self.pattern != "membrane":
            raise ValueError("only a membrane marker has rings")
        return self

    @property
    def cut_offs(self) -> list[float]:
        """The scores at which the category changes."""
        return [category.limit for category in self.categories if category.limit is not None]

    def get_grade(self, score: float) -> int:
        """Return the index of the category of the unrounded `score`."""
        return sum(
            score >= category.below
            if category.below is not None
            else category.up_to is not None and score > category.up_to
            for category in self.categories
        )


_NEGATIVE, _POSITIVE = {"name": "negative", "below": 1}, {"name": "positive"}
MARKERS: dict[str, dict[str, object]] = {
    "ki67": {
        "pattern": "nuclear",
        "model": "nuclear",
        "advised_cells": 500,
        "categories": [{"name": "low", "up_to": 5}, {"name": "intermediate", "below": 30}, {"name": "high"}],
    },
    "ki67_net": {
        "pattern": "nuclear",
        "model": "nuclear",
        "stain": "ki67",
        "needs_own_validation": True,
        "advised_cells": 500,
        "category_from": "hotspot",
        "categories": [{"name": "G1", "below": 3}, {"name": "G2", "up_to": 20}, {"name": "G3"}],
    },
    "pdl1": {
        "pattern": "membrane",
        "starter": "membrane",
        "categories": [{"name": "<1%", "below": 1}, {"name": "1-49%", "below": 50}, {"name": ">=50%"}],
    },
    "her2": {
        "pattern": "membrane",
        "starter": "membrane",
        "category_from": "rings",  # Its cut-offs apply to the grade, 0 to 3, and not to the score.
        "categories": [
            {"name": "0", "below": 1},
            {"name": "1+", "below": 2},
            {"name": "2+", "below": 3},
            {"name": "3+"},
        ],
    },
    "er": {
        "pattern": "nuclear",
        "starter": "nuclear",
        "categories": [_NEGATIVE, {"name": "low positive", "up_to": 10}, _POSITIVE],
    },
    "pr": {"pattern": "nuclear", "starter": "nuclear", "categories": [_NEGATIVE, _POSITIVE]},
    "he": {"pattern": "he", "model": "he"},
}


class Inference(ConfigSection):
    """Settings of the network's execution."""

    tile_px: int = Field(1536, ge=256, le=4096, multiple_of=64)
    device: Literal["auto", "cpu", "cuda", "torch-cpu"] = "auto"


class RegionRules(ConfigSection):
    """The region kinds of an annotation file's classes, and the origin of its coordinates."""

    origin: Literal["bounds", "canvas"] = "bounds"
    tumour: list[str] = ["Tumor", "Tumour"]
    exclude: list[str] = ["Necrosis"]
    control: list[str] = ["Control"]


class Scoring(ConfigSection):
    """Settings of the computation of scores from cells."""

    tumour_threshold: Probability | None = None
    min_cells: PositiveInt = 100
    hotspot_cells: int = Field(500, ge=10, le=10_000)
    hotspot_mm2: PositiveFloat | None = Field(None, le=10)
    max_lost_fraction: float = Field(0.3, gt=0, le=1)
