"""Check how far a score depends on which nuclei were classified as tumour."""

from dataclasses import dataclass, replace

import numpy as np

from countihc.config.scoring import Marker
from countihc.detection.counting import count_cells, select_tumour_cells
from countihc.detection.nuclei import Nuclei
from countihc.qc.base import OR_ACCEPT, QcFinding
from countihc.qc.relevance import has_different_result
from countihc.records.slide_record import Counts, DenseRegionCounts, TumourCalls

THRESHOLD_ODDS_FACTOR = 2.5  # The odds of the lenient and strict thresholds differ by this from those in use.
MAX_SCORE_RANGE_POINTS = 15
MIN_STRICT_FRACTION = 0.25  # With fewer confident cells, the tissue may hold no tumour at all.
DENSITY_GRID_UM = 64
MIN_DENSE_NUCLEI_PER_MM2 = 4000
MIN_NUCLEUS_COUNT = 50  # Fewer nuclei raise no finding.


def _format_score(score: float | None) -> str:
    return "no score" if score is None else f"{score:.1f}%"


def _format_both_scores(counts: Counts) -> str:
    return (
        f"The {counts.cells:,} tumour cells give {_format_score(counts.score)}, and all {counts.nuclei or 0:,} nuclei "
        f"give {_format_score(counts.score_all)}: outline the tumour and set `population` to all, {OR_ACCEPT}"
    )


@dataclass(frozen=True)
class UncertainTumourCalls(QcFinding):
    """The reported `counts` differ from those under a `lenient` and a `strict` tumour threshold."""

    key = "DoubtfulTumour"

    counts: Counts
    lenient: Counts
    strict: Counts

    def format_message(self) -> str:
        return (
            f"The score rests on doubtful tumour calls: a stricter cut-off leaves {self.strict.cells:,} cells at "
            f"{_format_score(self.strict.score)}, and a more lenient one {self.lenient.cells:,} at "
            f"{_format_score(self.lenient.score)}. {_format_both_scores(self.counts)}"
        )

    def can_change_result(self, counts: Counts, marker: Marker) -> bool:
        is_unconfirmed = self.strict.cells < MIN_STRICT_FRACTION * counts.cells
        return is_unconfirmed or has_different_result(counts, [self.lenient, self.strict], marker)


@dataclass(frozen=True)
class ExcludedDenseRegions(QcFinding):
    """Most nuclei of the `dense_regions` were not classified as tumour, so `counts` excludes them."""

    key = "SheetsLeftOut"

    counts: Counts
    dense_regions: DenseRegionCounts

    def format_message(self) -> str:
        return (
            f"{_count_excluded_nuclei(self.dense_regions):,} nuclei in dense sheets were left out as not tumour, "
            f"which is right for lymphocytes and wrong for a small-celled tumour. {_format_both_scores(self.counts)}"
        )

    def can_change_result(self, counts: Counts, marker: Marker) -> bool:
        # The tumour may be both populations, or the dense regions alone.
        excluded = _get_excluded_counts(self.dense_regions)
        return has_different_result(counts, [Counts.from_parts([counts, excluded]), excluded], marker)


def _count_excluded_nuclei(dense_regions: DenseRegionCounts) -> int:
    return (dense_regions.nuclei or 0) - dense_regions.cells


def _get_excluded_counts(dense_regions: DenseRegionCounts) -> Counts:
    """Return the counts that the non-tumour nuclei of `dense_regions` would give as cells."""
    return dense_regions.uncounted or Counts(
        cells=_count_excluded_nuclei(dense_regions),
        positive=(dense_regions.positive_nuclei or 0) - dense_regions.positive,
    )


def _is_in_dense_region(nuclei: Nuclei, *, mpp: float) -> np.ndarray:
    """Return, for each of `nuclei`, whether its grid square has at least `MIN_DENSE_NUCLEI_PER_MM2`."""
    if not len(nuclei):
        return np.zeros(0, bool)
    columns, rows = ((values * np.float32(mpp / DENSITY_GRID_UM)).astype(np.int64) for values in (nuclei.x, nuclei.y))
    square_indices = rows * (columns.max() + 1) + columns
    return np.bincount(square_indices)[square_indices] >= MIN_DENSE_NUCLEI_PER_MM2 * (DENSITY_GRID_UM / 1000) ** 2


def measure_tumour_calls(nuclei: Nuclei, *, threshold: float, mpp: float) -> TumourCalls:
    """Count `nuclei` at either side of the tumour `threshold`, and in dense regions. `mpp` is their pixel size."""
    lenient, strict = (
        count_cells(select_tumour_cells(nuclei, threshold=threshold * factor / (threshold * factor + 1 - threshold)))
        for factor in (1 / THRESHOLD_ODDS_FACTOR, THRESHOLD_ODDS_FACTOR)
    )
    is_dense = _is_in_dense_region(nuclei, mpp=mpp)
    uncounted = count_cells(replace(nuclei, counted=~nuclei.counted), is_dense)
    dense_regions = DenseRegionCounts(**vars(count_cells(nuclei, is_dense)), uncounted=uncounted)
    return TumourCalls(lenient=lenient, strict=strict, sheets=dense_regions)


def _check_dense_regions(counts: Counts, calls: TumourCalls) -> ExcludedDenseRegions | None:
    excluded_count = _count_excluded_nuclei(calls.sheets)
    # Many sections have a lymphoid aggregate, which is relevant only if it could be most of the tumour.
    is_dominant = excluded_count > 4 * counts.cells or excluded_count > 2 / 3 * (counts.nuclei or 0)
    return ExcludedDenseRegions(counts, calls.sheets) if excluded_count > MIN_NUCLEUS_COUNT and is_dominant else None


def _check_threshold_sensitivity(counts: Counts, calls: TumourCalls) -> UncertainTumourCalls | None:
    lenient, strict = calls.lenient, calls.strict
    if lenient.cells - strict.cells < MIN_NUCLEUS_COUNT:
        return None
    is_mostly_uncertain = 2 * strict.cells < counts.cells
    if is_mostly_uncertain or abs((lenient.score or 0) - (strict.score or 0)) > MAX_SCORE_RANGE_POINTS:
        return UncertainTumourCalls(counts, lenient, strict)
    return None


def check_tumour_calls(
    counts: Counts, calls: TumourCalls, marker: Marker
) -> UncertainTumourCalls | ExcludedDenseRegions | None:
    """Return a finding if `calls` shows that `counts` may lack tumour or include other cells, judged for `marker`."""
    dense_finding = _check_dense_regions(counts, calls)
    threshold_finding = _check_threshold_sensitivity(counts, calls)
    # The caller drops a finding that cannot change the result, so such a finding must not mask the other one.
    if dense_finding and threshold_finding and calls.sheets.uncounted is not None:
        return dense_finding if dense_finding.can_change_result(counts, marker) else threshold_finding
    return dense_finding or threshold_finding
