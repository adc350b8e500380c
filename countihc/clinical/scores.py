"""From counts to a score, its interval and its category."""

import math
from dataclasses import dataclass, field

from countihc.clinical.validation import Validation
from countihc.config.scoring import Marker
from countihc.records.slide_record import Counts, Hotspot

HER2_CUT_OFF_FRACTION = 0.1
# Intense complete rings are artefacts unless they reach all three minimums. In real 1+ fields, up to 1.7% of the
# positive cells have one by chance.
MIN_INTENSE_RING_COUNT = 5
MIN_INTENSE_FRACTION_OF_CELLS = 0.001
MIN_INTENSE_FRACTION_OF_POSITIVE = 0.02


def arcsine_transform(fraction: float) -> float:
    """Return the arcsine of the square root of `fraction`. On that scale, sampling error is independent of it."""
    return math.asin(math.sqrt(fraction))


def compute_confidence_interval(positive_count: float, cell_count: int, model_error: float) -> tuple[float, float]:
    """Return the 95% interval, in percent, of `positive_count` in `cell_count`.

    It combines the sampling error with `model_error`, a standard deviation on the scale of `arcsine_transform`.
    """
    centre = arcsine_transform(min(1, positive_count / cell_count))
    half_width = 1.96 * math.sqrt(1 / (4 * cell_count) + model_error**2)
    bounds = (centre - half_width, centre + half_width)
    low, high = (100 * math.sin(min(max(bound, 0), math.pi / 2)) ** 2 for bound in bounds)
    score = 100 * positive_count / cell_count
    return min(low, score), max(high, score)


def compute_h_score(counts: Counts) -> float | None:
    """Return the H-score of `counts`: the percentages of weak, moderate and strong cells, weighted 1, 2 and 3."""
    return None if counts.intensity_sum is None else 100 * counts.intensity_sum / counts.cells


def compute_allred_score(counts: Counts) -> int | None:
    """Return the Allred score of `counts`: the proportion score, 0 to 5, plus the intensity score, 0 to 3."""
    positive, cells = counts.positive, counts.cells
    if counts.intensity_sum is None or not positive:
        return None if counts.intensity_sum is None else 0
    proportion = (
        1 + (100 * positive >= cells) + (10 * positive > cells) + (3 * positive > cells) + (3 * positive > 2 * cells)
    )
    intensity = 1 + (3 * counts.intensity_sum > 5 * positive) + (3 * counts.intensity_sum > 7 * positive)
    return proportion + intensity


def has_intense_rings(counts: Counts) -> bool:
    """Return whether `counts` has more intense complete rings than artefacts explain."""
    return (counts.intense_rings or 0) >= max(
        MIN_INTENSE_RING_COUNT,
        MIN_INTENSE_FRACTION_OF_CELLS * counts.cells,
        MIN_INTENSE_FRACTION_OF_POSITIVE * counts.positive,
    )


def compute_her2_grade(counts: Counts) -> int:
    """Return the ASCO/CAP grade of `counts`, 0 to 3. Without `moderate_membranes`, apply release 0.7.0's rule."""
    cut_off_count = HER2_CUT_OFF_FRACTION * counts.cells
    if (counts.intense_rings or 0) > cut_off_count:
        return 3
    if (counts.complete_rings or 0) > cut_off_count:
        return 2
    moderate_count = counts.moderate_membranes
    if moderate_count is not None and (moderate_count > cut_off_count or has_intense_rings(counts)):
        return 2
    return int(counts.positive > cut_off_count)


def is_ultralow(counts: Counts) -> bool:
    """Return whether `counts` has HER2 grade 0 and a stained membrane that is not an artefact's intense ring."""
    if counts.moderate_membranes is None:
        return False
    return compute_her2_grade(counts) == 0 and counts.positive > (counts.intense_rings or 0)


@dataclass(frozen=True)
class Score:
    """Percentages of positive cells and of positive nuclei, and what follows from them."""

    score: float | None = None
    score_all: float | None = None
    score_low: float | None = None
    score_high: float | None = None
    hotspot_score: float | None = None
    h_score: float | None = None
    allred: int | None = None
    category: str | None = None
    flags: list[str] = field(default_factory=list)


def get_category_value(counts: Counts, hotspot_score: float | None, marker: Marker) -> float | None:
    """Return the value that determines the category of `marker`: `counts.score`, `hotspot_score` or a HER2 grade."""
    if marker.category_from == "rings":
        return compute_her2_grade(counts)
    return counts.score if marker.category_from == "global" else hotspot_score


def compute_clinical_score(counts: Counts, hotspot: Hotspot | None, marker: Marker, validation: Validation) -> Score:
    """Return the score of `counts` and `hotspot`, which have passed QC, for `marker`.

    An interval or a category needs a model with `validation`. A HER2 grade does not.
    """
    hotspot_score = hotspot.score if hotspot else None
    value, is_her2 = get_category_value(counts, hotspot_score, marker), marker.category_from == "rings"
    flags = ["few_cells"] if counts.cells < marker.advised_cells else []
    if is_her2 and is_ultralow(counts):
        flags.append("ultralow")
    low = high = category = None
    if validation.marker and validation.index_error is not None and not is_her2:
        low, high = compute_confidence_interval(counts.positive, counts.cells, validation.index_error)
    if (validation.stain or is_her2) and value is not None and marker.categories:
        category = marker.categories[marker.get_grade(value)].name
        cell_count = hotspot.cells if hotspot and marker.category_from == "hotspot" else counts.cells
        bounds = compute_confidence_interval(value * cell_count / 100, cell_count, validation.index_error or 0)
        if not is_her2 and marker.get_grade(bounds[0]) != marker.get_grade(bounds[1]):
            flags.append("near_cut_off")
    return Score(
        score=counts.score,
        score_all=counts.score_all,
        score_low=low,
        score_high=high,
        hotspot_score=hotspot_score,
        h_score=compute_h_score(counts),
        allred=compute_allred_score(counts),
        category=category,
        flags=flags,
    )
