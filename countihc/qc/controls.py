"""Check whether an on-slide control may have been counted with the case.

`scoring.regions` counts each tissue component, and each cluster of components that lies apart.
"""

from dataclasses import dataclass
from math import sqrt

from countihc.clinical.scores import compute_her2_grade, has_intense_rings, is_ultralow
from countihc.config.scoring import Marker
from countihc.qc.base import OR_ACCEPT, QcFinding
from countihc.qc.relevance import has_different_result
from countihc.records.slide_record import Counts

MIN_CONTRAST_POINTS = 15
MIN_CONTROL_CELL_COUNT = 50
MAX_SHIFT_POINTS = 3  # A control is a bias, not an uncertainty, so a smaller shift is relevant than for other findings.
# The fragments of one biopsy lie close together and differ, so an adjacent component needs a higher contrast.
MIN_ADJACENT_SCORE_RATIO = 2
MIN_ADJACENT_STANDARD_ERRORS = 3
MIN_COMPONENT_CELL_COUNT = 20
MIN_CASE_FRACTION = 0.2


@dataclass(frozen=True)
class PossibleControl(QcFinding):
    """One or more tissue components, with `control_counts`, score differently from the remainder."""

    key = "PossibleControl"

    control_counts: Counts
    remainder_score: float

    def format_message(self) -> str:
        return (
            f"A separate part of the tissue, with {self.control_counts.cells:,} cells, scores "
            f"{self.control_counts.score:.0f}% against {self.remainder_score:.0f}% for the rest, so it may be a "
            f"control: outline it as `Control`, or outline the tumour alone, {OR_ACCEPT}"
        )

    def can_change_result(self, counts: Counts, marker: Marker) -> bool:
        if marker.category_from == "hotspot":  # The hotspot may lie in the control.
            return True
        control = self.control_counts
        remainder = _subtract_counts(counts, control)
        # If the remainder scores higher, it may be the control, and `control` the case.
        alternatives = [remainder, control] if _get_score(remainder) > _get_score(control) else [remainder]
        if marker.category_from == "rings" and is_ultralow(remainder) != is_ultralow(counts):
            return True
        return has_different_result(counts, alternatives, marker, max_shift_points=MAX_SHIFT_POINTS)


def _get_score(counts: Counts) -> float:
    return counts.score or 0


def _subtract_counts(total: Counts, part: Counts) -> Counts:
    """Return `total` minus `part`. A field that is None in either is None."""
    operands = {name: (getattr(total, name), getattr(part, name)) for name in Counts.model_fields}
    return Counts.model_validate({name: None if None in pair else pair[0] - pair[1] for name, pair in operands.items()})


def _is_graded_by_rings(counts: Counts, marker: Marker) -> bool:
    """Return whether `counts` has a HER2 grade under all the 2+ patterns. Release 0.7.0's records do not."""
    return marker.category_from == "rings" and counts.moderate_membranes is not None


def _is_her2_positive(counts: Counts, marker: Marker) -> bool:
    return _is_graded_by_rings(counts, marker) and compute_her2_grade(counts) == 3


def _has_ring_contrast(part: Counts, remainder: Counts, marker: Marker) -> bool:
    """Return whether `part` is HER2 3+ and `remainder` has no intense rings. Their scores can be equal even so."""
    return _is_her2_positive(part, marker) and not has_intense_rings(remainder)


def _has_score_contrast(component: Counts, remainder_score: float) -> bool:
    """Return whether `component` exceeds `remainder_score` by more than sampling and heterogeneity explain."""
    standard_error = sqrt(remainder_score * (100 - remainder_score) / component.cells)
    min_contrast = max(MIN_CONTRAST_POINTS, MIN_ADJACENT_STANDARD_ERRORS * standard_error)
    return _get_score(component) >= max(MIN_ADJACENT_SCORE_RATIO * remainder_score, remainder_score + min_contrast)


def _is_influential(part: Counts, total: Counts, marker: Marker) -> bool:
    """Return whether excluding `part` would shift the score of `total`, or its category."""
    remainder = _subtract_counts(total, part)
    if min(part.cells, remainder.cells) < MIN_CONTROL_CELL_COUNT:
        return False
    total_score, remainder_score = _get_score(total), _get_score(remainder)
    shifts_score = abs(total_score - remainder_score) >= MAX_SHIFT_POINTS
    if not _is_graded_by_rings(total, marker):
        return shifts_score or marker.get_grade(total_score) != marker.get_grade(remainder_score)
    shifts_grade = compute_her2_grade(total) != compute_her2_grade(remainder) or is_ultralow(total) != is_ultralow(
        remainder
    )
    # Only one finding is returned, so one that cannot change the result must not mask another that can.
    return (shifts_score or shifts_grade) and PossibleControl(part, remainder_score).can_change_result(total, marker)


def check_distant_controls(clusters: list[Counts], marker: Marker) -> PossibleControl | None:
    """Return a finding if one of `clusters` scores differently from the others, and shifts the result for `marker`."""
    total = Counts.from_parts(clusters)
    for cluster in sorted(clusters, key=lambda cluster: cluster.cells):
        remainder = _subtract_counts(total, cluster)
        difference = _get_score(cluster) - _get_score(remainder)
        # The larger part is assumed to be the case, unless it scores higher, as a tonsil beside a biopsy does.
        contrast = abs(difference) if 2 * cluster.cells <= total.cells else difference
        is_distinct = contrast >= MIN_CONTRAST_POINTS or _has_ring_contrast(cluster, remainder, marker)
        if is_distinct and _is_influential(cluster, total, marker):
            return PossibleControl(cluster, _get_score(remainder))
    return None


def check_adjacent_controls(components: list[Counts], marker: Marker) -> PossibleControl | None:
    """Return a finding if the top-scoring `components` are outliers, and together shift the result for `marker`."""
    total = Counts.from_parts(components)
    control = Counts.from_parts([])
    candidates = [component for component in components if component.cells >= MIN_COMPONENT_CELL_COUNT]
    candidates.sort(key=lambda component: (_is_her2_positive(component, marker), _get_score(component)), reverse=True)
    finding = None
    for component in candidates:
        control = Counts.from_parts([control, component])
        remainder = _subtract_counts(total, control)
        if remainder.cells < MIN_CASE_FRACTION * total.cells:
            break
        score = _get_score(remainder)
        is_distinct = _has_score_contrast(component, score) or _has_ring_contrast(component, remainder, marker)
        if is_distinct and _is_influential(control, total, marker):
            finding = PossibleControl(control, score)
    return finding
