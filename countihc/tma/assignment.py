"""Selection of the best alignment of a detected grid with its core map, and the findings that make it uncertain."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from countihc.errors import InputError
from countihc.tma.alignment import (
    ISOLATED_CORE_COST,
    MAX_MARKERS,
    MISSING_LINE_COST,
    UNMAPPED,
    UNMAPPED_LINE_COST,
    DetectedGrid,
    DetectedLines,
    LineMatching,
    rank_line_matchings,
)
from countihc.tma.core_map import CoreMap, GridPosition
from countihc.tma.findings import (
    Contradicted,
    FewCores,
    FilledBlanks,
    GridFinding,
    OtherOrientation,
    UnclearLines,
    UnclearOffset,
    UnmappedCores,
)
from countihc.tma.names import compute_core_key
from countihc.tma.orientation import ORIENTATIONS, Orientation, apply_orientation

# Margins between costs. Another offset or orientation is ruled out if it is about a hundred times less likely.
ALTERNATIVE_MARGIN = 4.5
MAX_UNREFUTED_COST = MISSING_LINE_COST + UNMAPPED_LINE_COST + MAX_MARKERS * ISOLATED_CORE_COST
TIE_MARGIN = 0.4
MARKER_MARGIN = 2.0
CONTRADICTION_MARGIN = 6.0
MAX_MISSING_EDGE_LINES = 2
MIN_DETECTED_FRACTION = 1 / 3
MAX_UNMAPPED_FRACTION = 0.2
MAX_UNASSIGNED_CORES, MAX_UNASSIGNED_FRACTION = 2, 0.1
MIN_CORE_WEIGHT = 0.7  # The minimum weight of a core, as opposed to debris.


@dataclass(frozen=True)
class GridAlignment:
    """One line matching in one orientation. `oriented_indices` holds map position indices, and -1 for a spacer."""

    core_map: CoreMap
    orientation: Orientation
    oriented_indices: np.ndarray
    matching: LineMatching

    @property
    def cost(self) -> float:
        """The cost of the line matching."""
        return self.matching.cost

    @cached_property
    def position_indices(self) -> np.ndarray:
        """The index of the map position at each crossing (rows, columns) of the detected lines, or -1."""
        rows, columns = self.matching.rows, self.matching.columns
        is_mapped = (rows != UNMAPPED)[:, None] & (columns != UNMAPPED)
        return np.where(is_mapped, self.oriented_indices[np.ix_(rows, columns)], -1)

    @property
    def first_position(self) -> GridPosition:
        """The map position at which the top row and the left column of the detected grid meet."""
        row, column = (lines[lines != UNMAPPED][0] for lines in (self.matching.rows, self.matching.columns))
        return self.core_map.positions[self.oriented_indices[row, column]]


@dataclass(frozen=True)
class CoreAssignment:
    """The best alignment and its findings. `is_unassigned` masks the possible markers, which belong to no case."""

    alignment: GridAlignment
    findings: list[GridFinding]
    is_unassigned: np.ndarray
    is_orientation_assumed: bool = False


def _get_core_mask(core_map: CoreMap, oriented_indices: np.ndarray) -> np.ndarray:
    return np.array([*(position.kind != "blank" for position in core_map.positions), False])[oriented_indices]


def _list_alignments(detected: DetectedGrid, core_map: CoreMap) -> dict[Orientation, list[GridAlignment]]:
    """Return the alignments of `detected` with `core_map` in each orientation, lowest cost first."""
    position_indices = np.full((core_map.rows, core_map.columns), -1)
    for index, position in enumerate(core_map.positions):
        position_indices[position.row, position.column] = index
    alignments = {}
    for orientation in ORIENTATIONS:
        oriented_indices = apply_orientation(position_indices, orientation)
        matchings = rank_line_matchings(detected, _get_core_mask(core_map, oriented_indices))
        alignments[orientation] = [
            GridAlignment(core_map, orientation, oriented_indices, candidate) for candidate in matchings
        ]
    return alignments


def _find_position(core_map: CoreMap, name: str) -> GridPosition:
    """Return the position of `core_map` that is called `name`. `B3` also matches 3-B, but 2-3 does not match 3-2."""
    key = compute_core_key(name)
    for spelling in (key, key[::-1]) if any(part.isalpha() for part in key) else (key,):
        for position in core_map.positions:
            if compute_core_key(position.name) == spelling:
                return position
    raise InputError(
        f"first_core is {name!r}, which is no place in {core_map.file_name}: its places run from "
        f"{core_map.positions[0].name} to {core_map.positions[-1].name}."
    )


def _get_case_ids(alignment: GridAlignment) -> np.ndarray:
    """Return the case ID, or an empty string, that `alignment` gives each crossing (rows, columns)."""
    return np.array([*(position.case_id or "" for position in alignment.core_map.positions), ""])[
        alignment.position_indices
    ]


def _list_fitting_orientations(best_by_orientation: dict[Orientation, GridAlignment]) -> list[Orientation]:
    """Return the orientations that fit about as well as the best, which comes first. `as_mapped` wins a tie."""
    ranked = sorted(
        best_by_orientation.values(),
        key=lambda best: round(best.cost - TIE_MARGIN * (best.orientation == "as_mapped"), 2),
    )
    return [best.orientation for best in ranked if best.cost < ranked[0].cost + ALTERNATIVE_MARGIN]


def _has_differing_cases(detected: DetectedGrid, alignments: list[GridAlignment]) -> bool:
    """Return whether any core of `detected` has different cases in two of `alignments`."""
    case_ids = np.array([_get_case_ids(alignment)[detected.occupancy > 0] for alignment in alignments])
    return bool((case_ids != case_ids[0]).any())


def _count_missing_edge_lines(alignment: GridAlignment) -> int:
    has_core = _get_core_mask(alignment.core_map, alignment.oriented_indices)
    missing_count = 0
    for lines, axis in ((alignment.matching.rows, 1), (alignment.matching.columns, 0)):
        matches, filled_lines = lines[lines != UNMAPPED], np.flatnonzero(has_core.sum(axis=axis) > 1)
        missing_count += int(((filled_lines < matches[0]) | (filled_lines > matches[-1])).sum())
    return missing_count


def _find_marker_lines(lines: DetectedLines, matches: np.ndarray) -> np.ndarray:
    """Return a mask of the `lines` that are outer, sparse, and isolated by a gap that `matches` does not explain."""
    mapped = np.flatnonzero(matches != UNMAPPED)
    is_unexplained = np.zeros(len(matches), bool)
    if len(mapped) > 2:
        outer, inner = mapped[[0, -1]], mapped[[1, -2]]
        is_unexplained[outer] = np.abs(matches[outer] - matches[inner]) == 1
    is_sparse = lines.core_counts <= min(MAX_MARKERS, lines.core_counts.max() - MIN_CORE_WEIGHT)
    return is_unexplained & is_sparse & lines.is_isolated


def _count_mismatches(detected: DetectedGrid, alignment: GridAlignment) -> tuple[int, int]:
    """Return how many blanks have a core in `alignment`, and how many cores are missing from its matched lines."""
    is_expected = _get_core_mask(alignment.core_map, alignment.position_indices)
    is_filled_blank = (detected.occupancy >= MIN_CORE_WEIGHT) & (alignment.position_indices >= 0) & ~is_expected
    return int(is_filled_blank.sum()), int((is_expected & (detected.occupancy == 0)).sum())


def _find_isolated_crossings(detected: DetectedGrid, alignment: GridAlignment) -> np.ndarray:
    """Return a mask of the crossings on isolated lines that `alignment` leaves unmapped."""
    rows = detected.rows.is_isolated & (alignment.matching.rows == UNMAPPED)
    columns = detected.columns.is_isolated & (alignment.matching.columns == UNMAPPED)
    return rows[:, None] | columns


def _has_overhang(detected: DetectedGrid, alternative: GridAlignment, best: GridAlignment) -> bool:
    """Return whether a line that only `alternative` leaves out of the map has a core beyond the map in `best`."""
    rows = (alternative.matching.rows == UNMAPPED) & (best.matching.rows != UNMAPPED)
    columns = (alternative.matching.columns == UNMAPPED) & (best.matching.columns != UNMAPPED)
    return bool(((rows[:, None] | columns) & (detected.occupancy > 0) & (best.position_indices < 0)).any())


def _is_marker_group(crossings: np.ndarray, is_mapped: np.ndarray) -> bool:
    """Return whether `crossings` (n, 2) are few, adjacent, and outside the part of the grid that `is_mapped`."""
    mapped = np.argwhere(is_mapped)
    is_outside = ((crossings < mapped.min(axis=0)) | (crossings > mapped.max(axis=0))).any(axis=1).all()
    are_adjacent = len(crossings) == (np.ptp(crossings, axis=0) + 1).prod()
    return bool(is_outside and are_adjacent and len(crossings) <= MAX_MARKERS)


def _has_no_spacers(alignment: GridAlignment) -> bool:
    """Return whether the map of `alignment` has no spacer. A map that has any is assumed to show every gap."""
    has_core = _get_core_mask(alignment.core_map, alignment.oriented_indices)
    return all(np.trim_zeros(has_core.any(axis=axis)).all() for axis in (0, 1))


def _count_missing_lines(alignment: GridAlignment) -> int:
    """Return how many of the map's rows and columns with cores `alignment` matches to no detected line."""
    has_core = _get_core_mask(alignment.core_map, alignment.oriented_indices)
    missing_rows = np.setdiff1d(np.flatnonzero(has_core.any(axis=1)), alignment.matching.rows)
    missing_columns = np.setdiff1d(np.flatnonzero(has_core.any(axis=0)), alignment.matching.columns)
    return len(missing_rows) + len(missing_columns)


def _is_unrefuted(
    detected: DetectedGrid, alternative: GridAlignment, best: GridAlignment, *, has_first_core: bool
) -> bool:
    """Return whether `alternative` lacks a line that `best` has, and no blank is evidence against it.

    It interprets an inner line that is missing in `best` as a gap between blocks, or the adjacent cores of an outer
    line as markers. Both are rare, so its cost is high, but only that prior would choose between the two alignments.
    """
    is_mapped = alternative.position_indices >= 0
    markers = np.argwhere((detected.occupancy > 0) & (best.position_indices >= 0) & ~is_mapped)
    if not (_is_marker_group(markers, is_mapped) if len(markers) else _has_no_spacers(best)):
        return False
    filled_count, missing_count = _count_mismatches(detected, alternative)
    best_filled_count, best_missing_count = _count_mismatches(detected, best)
    if filled_count > best_filled_count:
        return False
    if not len(markers):
        return _count_missing_edge_lines(alternative) == _count_missing_edge_lines(best) + 1
    if _count_missing_lines(alternative) != _count_missing_lines(best) + 1:
        return False
    # Any outer line of a small array could be markers, so they must explain a gap, or a missing or unmapped core.
    if _find_isolated_crossings(detected, alternative)[*markers.T].all():
        return True
    is_shifted = (alternative.position_indices != best.position_indices)[is_mapped].any()
    # A provided `first_core` implies that the top row and the left column of the image are in the map.
    is_contradicted = has_first_core and (markers < np.argwhere(is_mapped).min(axis=0)).any()
    return bool(
        is_shifted
        and not is_contradicted
        and (missing_count < best_missing_count or _has_overhang(detected, alternative, best))
    )


def _check_offsets(detected: DetectedGrid, alignments: list[GridAlignment], *, has_first_core: bool) -> CoreAssignment:
    """Return the assignment by the first of `alignments`, with findings from the others of a similar cost."""
    best = alignments[0]
    best_case_ids = _get_case_ids(best)
    is_unassigned = np.zeros(detected.occupancy.shape, bool)
    first_cores, unclear_count = [best.first_position.name], 0
    for alternative in alignments[1:]:
        if alternative.cost > best.cost + MAX_UNREFUTED_COST:
            break
        if alternative.cost >= best.cost + ALTERNATIVE_MARGIN and not _is_unrefuted(
            detected, alternative, best, has_first_core=has_first_core
        ):
            continue
        is_different = (detected.occupancy > 0) & (best_case_ids != "") & (_get_case_ids(alternative) != best_case_ids)
        if not is_different.any():
            continue
        if (alternative.position_indices[is_different] < 0).all() and is_different.sum() <= 2:
            is_unassigned |= is_different & (
                _find_isolated_crossings(detected, alternative) | (alternative.cost < best.cost + MARKER_MARGIN)
            )
        elif (is_unassigned | is_different).sum() <= min(
            MAX_UNASSIGNED_CORES, MAX_UNASSIGNED_FRACTION * detected.occupancy.sum()
        ):
            is_unassigned |= is_different
        elif alternative.first_position != best.first_position:
            first_cores.append(alternative.first_position.name)
        else:
            unclear_count = max(unclear_count, int(is_different.sum()))
    findings: list[GridFinding] = []
    if len(first_cores) > 1 or (not has_first_core and _count_missing_edge_lines(best) > MAX_MISSING_EDGE_LINES):
        findings.append(UnclearOffset(tuple(dict.fromkeys(first_cores))))
    elif unclear_count:
        findings.append(UnclearLines(unclear_count))
    rows = _find_marker_lines(detected.rows, best.matching.rows)
    columns = _find_marker_lines(detected.columns, best.matching.columns)
    is_unassigned |= (rows[:, None] | columns) & (detected.occupancy > 0) & (best_case_ids != "")
    return CoreAssignment(best, findings, is_unassigned)


def _check_without_markers(detected: DetectedGrid, best: GridAlignment, *, has_first_core: bool) -> list[GridFinding]:
    """Return the findings of `best` once its markers are removed. A marker in line with a gap hides the gap."""
    has_mapped_core = (detected.occupancy > 0) & (best.position_indices >= 0)
    rows, columns = has_mapped_core.any(axis=1), has_mapped_core.any(axis=0)
    paired_lines = np.concatenate([best.matching.rows, best.matching.columns]) != UNMAPPED
    if not rows.any() or np.concatenate([rows, columns])[paired_lines].all():
        return []
    selected = detected.select_lines(rows, columns)
    matching = LineMatching(best.matching.rows[rows], best.matching.columns[columns], best.cost)
    selected_best = replace(best, matching=matching)
    alignments = [
        replace(best, matching=candidate)
        for candidate in rank_line_matchings(selected, _get_core_mask(best.core_map, best.oriented_indices))
    ]
    if has_first_core:
        alignments = [alignment for alignment in alignments if alignment.first_position == selected_best.first_position]
    if not alignments:
        return []
    assignment = _check_offsets(selected, alignments, has_first_core=has_first_core)
    is_different = (selected.occupancy > 0) & (_get_case_ids(assignment.alignment) != _get_case_ids(selected_best))
    unclear_count = int((is_different | assignment.is_unassigned).sum())
    return assignment.findings or ([UnclearLines(unclear_count)] if unclear_count else [])


def _check_fit(
    detected: DetectedGrid, alignment: GridAlignment, *, off_grid_count: int, is_user_aligned: bool
) -> list[GridFinding]:
    """Return the findings for what `alignment` fails to explain in `detected`."""
    positions, is_core = alignment.core_map.positions, detected.occupancy >= MIN_CORE_WEIGHT
    is_mapped, is_expected = (
        alignment.position_indices >= 0,
        _get_core_mask(alignment.core_map, alignment.position_indices),
    )
    fit_findings: list[GridFinding] = []

    # One filled blank is an error in the map, if several empty blanks confirm the alignment.
    is_blank = is_mapped & ~is_expected
    filled_indices = sorted(alignment.position_indices[is_blank & is_core])
    if len(filled_indices) > (is_user_aligned or (is_blank & ~is_core).sum() >= 3):
        fit_findings.append(FilledBlanks(tuple(positions[index].name for index in filled_indices)))

    unmapped_count, total_count = (
        int((is_core & ~is_mapped).sum()) + off_grid_count,
        int(is_core.sum()) + off_grid_count,
    )
    has_extra_line = any(
        (
            (matches == UNMAPPED)
            & ~lines.is_isolated
            & (lines.core_counts > max(MAX_MARKERS, lines.core_counts.max() / 2))
        ).any()
        for lines, matches in ((detected.rows, alignment.matching.rows), (detected.columns, alignment.matching.columns))
    )
    # Control tissue can be detected as several cores, but few of those lie on the grid.
    max_unmapped_count = max(MAX_MARKERS, MAX_UNMAPPED_FRACTION * total_count)
    if (
        has_extra_line
        or unmapped_count - off_grid_count > max_unmapped_count
        or unmapped_count > 2 * max_unmapped_count
    ):
        fit_findings.append(UnmappedCores(unmapped_count, total_count))

    detected_count, mapped_count = (
        int((is_expected & (detected.occupancy > 0)).sum()),
        sum(position.kind != "blank" for position in positions),
    )
    if detected_count < MIN_DETECTED_FRACTION * mapped_count and not is_user_aligned:
        fit_findings.append(FewCores(detected_count, mapped_count))
    return fit_findings


def assign_cores(
    detected: DetectedGrid,
    core_map: CoreMap,
    *,
    off_grid_count: int,
    orientation: Orientation | None,
    first_core: str | None,
) -> CoreAssignment:
    """Return the best assignment of `detected` to `core_map` that agrees with `orientation` and `first_core`.

    `off_grid_count` is the number of cores that lie on no crossing.
    """
    alignments_by_orientation = _list_alignments(detected, core_map)
    best_by_orientation = {name: alignments[0] for name, alignments in alignments_by_orientation.items()}
    findings: list[GridFinding] = []
    selected_orientation, is_assumed = orientation, False
    if selected_orientation is None:
        fitting = _list_fitting_orientations(best_by_orientation)
        selected_orientation, is_assumed = fitting[0], len(fitting) > 1
        if selected_orientation != "as_mapped" or _has_differing_cases(
            detected, [best_by_orientation[name] for name in fitting]
        ):
            findings.append(OtherOrientation(tuple(fitting)))

    alignments, is_satisfiable = alignments_by_orientation[selected_orientation], True
    if first_core:
        first_position = _find_position(core_map, first_core)
        agreeing = [alignment for alignment in alignments if alignment.first_position == first_position]
        alignments, is_satisfiable = agreeing or alignments, bool(agreeing)
    best = min(
        best_by_orientation[selected_orientation],
        *best_by_orientation.values(),
        key=lambda alignment: round(alignment.cost, 2),
    )
    if not is_satisfiable or alignments[0].cost > best.cost + CONTRADICTION_MARGIN:
        findings.append(Contradicted(best.orientation, best.first_position.name))
        return CoreAssignment(alignments[0], findings, np.zeros(detected.occupancy.shape, bool))

    assignment = _check_offsets(detected, alignments, has_first_core=bool(first_core))
    fit_findings = _check_fit(
        detected, assignment.alignment, off_grid_count=off_grid_count, is_user_aligned=bool(orientation and first_core)
    )
    offset_findings = assignment.findings or _check_without_markers(
        detected, assignment.alignment, has_first_core=bool(first_core)
    )
    return CoreAssignment(
        assignment.alignment, [*fit_findings, *findings, *offset_findings], assignment.is_unassigned, is_assumed
    )
