"""Whether a finding about which cells belong to the tumour can change the score or the grade.

Each such finding implies alternative counts. It is irrelevant if all of them give nearly the reported result.
"""

from countihc.clinical.scores import compute_h_score, compute_her2_grade
from countihc.config.scoring import Marker
from countihc.records.slide_record import Counts

MAX_SHIFT_POINTS = 5  # Between the reported score and an alternative one.
MAX_HER2_RANGE_POINTS = 15  # HER2's result is its grade, so its scores may vary as much as those of confident calls.
MIN_CELL_COUNT = 100  # An alternative with fewer cells has no reliable score.


def has_different_result(
    counts: Counts, alternatives: list[Counts], marker: Marker, *, max_shift_points: float = MAX_SHIFT_POINTS
) -> bool:
    """Return whether any of `alternatives` differs from `counts` for `marker`, or has too few cells.

    It differs if it has another grade, or if its score is at least `max_shift_points` away.
    """
    candidates = [counts, *alternatives]
    if any(candidate.cells < MIN_CELL_COUNT for candidate in candidates):
        return True
    scores = [candidate.score or 0 for candidate in candidates]
    if marker.category_from == "rings":
        if any(candidate.moderate_membranes is None for candidate in candidates):
            return True
        her2_grades = {compute_her2_grade(candidate) for candidate in candidates}
        return len(her2_grades) > 1 or max(scores) - min(scores) > MAX_HER2_RANGE_POINTS
    grades = {marker.get_grade(score) for score in scores}
    # A global score is a lower bound of the hotspot's, so it fixes only the highest grade.
    if marker.category_from == "hotspot" and grades != {len(marker.cut_offs)}:
        return True
    # An H-score has three times the range of a score.
    h_scores = [value / 3 for candidate in candidates if (value := compute_h_score(candidate)) is not None]
    shifts = [abs(value - values[0]) for values in (scores, h_scores) for value in values]
    return len(grades) > 1 or max(shifts) >= max_shift_points
