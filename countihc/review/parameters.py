"""The parameters that determine a slide's counts from its detected nuclei."""

from typing import Self

from countihc.cohort.sample_sheet import Entry
from countihc.config.scoring import Bounds, Population, RegionRules, Scoring
from countihc.config.settings import Settings
from countihc.io.manifest import Stored
from countihc.review.edits import SettingOverrides
from countihc.tma.orientation import Orientation


class Method(Stored):
    """A sample sheet row's values merged with the run's settings. `is_tma` is False if a user ruled out a TMA."""

    population: Population
    tumour_threshold: float | None
    threshold: float | None
    intensity_bounds: Bounds
    is_tma: bool | None = None
    orientation: Orientation | None = None
    first_core: str | None = None
    rules: RegionRules
    scoring: Scoring

    @classmethod
    def of(cls, row: Entry, settings: Settings) -> Self:
        """Return the parameters for the sample sheet `row` under `settings`."""
        return cls(
            population=row.population,
            tumour_threshold=settings.scoring.tumour_threshold or settings.markers[row.marker].tumour_threshold,
            threshold=row.threshold,
            intensity_bounds=row.intensity_bounds,
            is_tma=row.is_tma,
            orientation=row.orientation,
            first_core=row.first_core,
            rules=settings.regions,
            scoring=settings.scoring,
        )

    def overruled(self, overrides: SettingOverrides) -> Self:
        """Return a copy with the values of `overrides` that are not None."""
        return self.model_copy(update=overrides.model_dump(exclude_none=True))
