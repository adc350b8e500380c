"""Matching of the detected rows and columns to those of a core map.

A cost is the negative logarithm of an approximate probability: a cost of 4.6 is a probability of 1%.
"""

import heapq
from dataclasses import dataclass
from functools import cache

import numpy as np

from countihc.tma.lattice import Lattice, LatticeLines

FILLED_BLANK_COST = 5.0
MISSING_CORE_COST_RANGE = (1.0, 2.5)
MISSING_LINE_COST = 4.0
ISOLATED_CORE_COST = 1.5  # Per core that remains of a missing line, or that lies on an unmapped line.
UNMAPPED_LINE_COST = 2.5  # Only at the array's pitch, since isolated markers are common.
# A gap that the map does not show is likely only if the array is known to have blocks, or if it halves the array.
LIKELY_GAP_COST, UNLIKELY_GAP_COST = 3.0, 5.5
IRREGULAR_GAP_COST = 4.5  # A gap whose width differs from that of all the others.
ZERO_WIDTH_SPACER_COST = 2.5
INNER_LINE_COST = 8.0
NO_SPACE_COST = 12.0
MIN_GAP, GAP_TOLERANCE = 0.25, 0.3  # In pitches.
BEAM_WIDTH, MAX_MATCHINGS_PER_AXIS = 80, 24
MIN_LINES_FOR_BLOCKS, MAX_MARKERS = 5, 4
UNMAPPED = -1


@dataclass(frozen=True)
class DetectedLines:
    """The detected lines of one axis: their positions in pitches, and the number of cores on each."""

    positions: np.ndarray
    core_counts: np.ndarray

    @classmethod
    def from_lines(cls, lines: LatticeLines, pitch_px: float, core_counts: np.ndarray) -> DetectedLines:
        """Return the `lines` of a lattice axis, with their `core_counts` and their positions divided by `pitch_px`."""
        return cls(lines.positions / pitch_px, core_counts)

    @property
    def is_isolated(self) -> np.ndarray:
        """A mask of the lines that have no neighbour at about one pitch."""
        is_at_pitch = np.abs(np.diff(self.positions, prepend=-np.inf, append=np.inf) - 1) < 0.25
        return ~(is_at_pitch[:-1] | is_at_pitch[1:])

    @property
    def gaps(self) -> np.ndarray:
        """The excess width in pitches of each gap between two lines that have too many cores to be markers."""
        is_full = self.core_counts > self.core_counts.max() / 2
        excess_pitches = np.diff(self.positions)[is_full[:-1] & is_full[1:]] - 1
        return excess_pitches[excess_pitches > MIN_GAP]

    @property
    def unmapped_costs(self) -> np.ndarray:
        """The cost of leaving each line unmapped, excluding the cost of its cores."""
        return np.where(self.is_isolated, 0, UNMAPPED_LINE_COST * self.core_counts.clip(max=1))


@dataclass(frozen=True)
class DetectedGrid:
    """The weight of the core at each crossing (rows, columns) of the detected lines."""

    occupancy: np.ndarray
    rows: DetectedLines
    columns: DetectedLines

    @classmethod
    def from_lattice(cls, lattice: Lattice, weights: np.ndarray) -> DetectedGrid:
        """Return the grid of `lattice`, whose cores have `weights`."""
        occupancy = np.zeros((len(lattice.rows.positions), len(lattice.columns.positions)))
        is_on_grid = lattice.is_on_grid
        np.maximum.at(
            occupancy,
            (lattice.rows.line_indices[is_on_grid], lattice.columns.line_indices[is_on_grid]),
            weights[is_on_grid],
        )
        rows = DetectedLines.from_lines(lattice.rows, lattice.row_pitch_px, occupancy.sum(axis=1))
        return cls(
            occupancy, rows, DetectedLines.from_lines(lattice.columns, lattice.column_pitch_px, occupancy.sum(axis=0))
        )

    def select_lines(self, rows: np.ndarray, columns: np.ndarray) -> DetectedGrid:
        """Return the part of the grid that the boolean masks `rows` and `columns` select."""
        occupancy = self.occupancy[np.ix_(rows, columns)]
        selected_rows = DetectedLines(self.rows.positions[rows], occupancy.sum(axis=1))
        return DetectedGrid(
            occupancy, selected_rows, DetectedLines(self.columns.positions[columns], occupancy.sum(axis=0))
        )


@dataclass(frozen=True)
class LineMatching:
    """For each detected row and column, the index of its line in the oriented map, or `UNMAPPED`."""

    rows: np.ndarray
    columns: np.ndarray
    cost: float


@dataclass(frozen=True)
class BlockGaps:
    """Evidence of gaps between blocks: whether the image has them, whether the map has, and their typical width."""

    are_certain: bool
    are_mapped: bool  # A map that shows some gaps is likely to show all.
    gap_pitches: float | None

    @classmethod
    def from_grid(cls, detected: DetectedGrid, has_core: np.ndarray) -> BlockGaps:
        """Return the evidence in `detected`. A gap can be a missing line only if `has_core` has a surplus line."""
        are_certain = are_mapped = False
        for lines, has_mapped_core in ((detected.rows, has_core.any(axis=1)), (detected.columns, has_core.any(axis=0))):
            are_mapped |= not np.trim_zeros(has_mapped_core).all()
            surplus_line_count = max(
                0, has_mapped_core.sum() - (lines.core_counts > min(MAX_MARKERS, lines.core_counts.max() / 2)).sum()
            )
            is_fraction = np.abs(lines.gaps - np.rint(lines.gaps)) > MIN_GAP
            are_certain |= len(lines.gaps) > surplus_line_count or is_fraction.any()
        gaps = np.concatenate([detected.rows.gaps, detected.columns.gaps])
        similar_gaps = gaps[np.abs(gaps - np.median(gaps)) < GAP_TOLERANCE / 2] if len(gaps) else gaps
        return cls(
            bool(are_certain),
            are_mapped,
            float(similar_gaps.mean()) if len(similar_gaps) >= max(3, 0.7 * len(gaps)) else None,
        )


def _compute_gap_cost(
    pitches: float, missing_count: int, *, has_spacer: bool, unmapped_gap_cost: float, typical_gap_pitches: float | None
) -> float:
    """Return the cost of two lines that are `pitches` apart, with `missing_count` of the map's lines between them."""
    excess_pitches = pitches - (missing_count + 1)
    no_gap_cost = 0.5 * (excess_pitches / (0.09 + 0.03 * (missing_count + 1))) ** 2
    irregular_cost = IRREGULAR_GAP_COST * bool(
        typical_gap_pitches and abs(excess_pitches - typical_gap_pitches) > GAP_TOLERANCE
    )
    if excess_pitches < 0 and missing_count:
        return min(no_gap_cost, NO_SPACE_COST) + has_spacer * max(ZERO_WIDTH_SPACER_COST, irregular_cost)
    if has_spacer:
        return max(ZERO_WIDTH_SPACER_COST * (excess_pitches < 0.15), irregular_cost)
    return min(no_gap_cost, unmapped_gap_cost + irregular_cost)


def _match_axis(
    detected: DetectedLines, map_core_counts: np.ndarray, missing_core_cost: float, blocks: BlockGaps
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best matchings (n, detected lines) to map lines with `map_core_counts`, by beam search.

    Their costs are those of the gaps and the unmapped lines. The cores' costs are only estimated, to guide the search.
    """
    filled_lines = np.flatnonzero(map_core_counts).tolist()

    @cache
    def compute_pair_cost(line: int, match: int, last_detected: int, last_mapped: int) -> float:
        if last_detected < 0:
            return 0
        missing_count = match - last_mapped - 1
        is_central = (
            len(filled_lines) >= MIN_LINES_FOR_BLOCKS
            and last_mapped < len(filled_lines) / 2
            and match >= len(filled_lines) // 2
        )
        is_likely = (blocks.are_certain or is_central) and not blocks.are_mapped
        # Markers lie outside an array. An inner line is unmapped only if the lattice fit has failed.
        return INNER_LINE_COST * (line - last_detected > 1) + _compute_gap_cost(
            positions[line] - positions[last_detected],
            missing_count,
            has_spacer=filled_lines[match] - filled_lines[last_mapped] > missing_count + 1,
            unmapped_gap_cost=LIKELY_GAP_COST if is_likely else UNLIKELY_GAP_COST,
            typical_gap_pitches=blocks.gap_pitches,
        )

    cumulative_missing_costs = np.cumsum(
        [0, *np.minimum(missing_core_cost * map_core_counts[filled_lines], MISSING_LINE_COST)]
    ).tolist()
    positions, core_counts, unmapped_costs = (
        detected.positions.tolist(),
        detected.core_counts.tolist(),
        detected.unmapped_costs.tolist(),
    )
    surplus_costs = (
        ISOLATED_CORE_COST * (detected.core_counts[:, None] - map_core_counts[filled_lines]).clip(0)
    ).tolist()
    drop_costs = detected.unmapped_costs + ISOLATED_CORE_COST * detected.core_counts

    # A path is its estimate, its cost, its last matched pair of lines, and its matches so far.
    paths: list[tuple[float, float, int, int, tuple[int, ...]]] = [(0, 0, -1, -1, ())]
    for line, position in enumerate(positions):
        extended_paths = []
        for estimate, cost, last_detected, last_mapped, pairs in paths:
            unmapped_cost = unmapped_costs[line]
            drop_estimate = estimate + unmapped_cost + ISOLATED_CORE_COST * core_counts[line]
            extended_paths.append((drop_estimate, cost + unmapped_cost, last_detected, last_mapped, (*pairs, UNMAPPED)))
            pitches = position - positions[last_detected]
            stop = (
                len(filled_lines) if last_detected < 0 else min(len(filled_lines), last_mapped + int(pitches + 0.6) + 1)
            )
            for match in range(last_mapped + 1, stop):
                gap_cost = compute_pair_cost(line, match, last_detected, last_mapped)
                heuristic_cost = (
                    cumulative_missing_costs[match]
                    - cumulative_missing_costs[last_mapped + 1]
                    + surplus_costs[line][match]
                )
                extended_paths.append(
                    (estimate + gap_cost + heuristic_cost, cost + gap_cost, line, match, (*pairs, filled_lines[match]))
                )
        lower_bounds = _compute_lower_bounds(drop_costs[line + 1 :], np.diff(cumulative_missing_costs))
        paths = heapq.nsmallest(BEAM_WIDTH, extended_paths, key=lambda path: path[0] + lower_bounds[path[3] + 1])
    paths = [path for path in paths if path[2] >= 0][:MAX_MATCHINGS_PER_AXIS]
    return np.array([path[4] for path in paths]), np.array([path[1] for path in paths])


def _compute_lower_bounds(drop_costs: np.ndarray, missing_costs: np.ndarray) -> list[float]:
    """Return, for each number of map lines already used, a lower bound on the cost of the unmatchable lines."""
    lower_bounds = []
    for used_count in range(len(missing_costs) + 1):
        excess = len(drop_costs) - (len(missing_costs) - used_count)
        lower_bounds.append(
            float(np.sort(drop_costs if excess > 0 else missing_costs[used_count:])[: abs(excess)].sum())
        )
    return lower_bounds


def _compute_missing_costs(present: np.ndarray, missing: np.ndarray, missing_core_cost: float) -> np.ndarray:
    """Return the cost of the `missing` cores (..., rows, columns). A mostly missing line counts as one event."""
    total_costs = np.zeros(missing.shape[:-2])
    for axis in (-1, -2):
        line_cost = MISSING_LINE_COST + ISOLATED_CORE_COST * present.sum(axis=axis, keepdims=True)
        is_missing_line = line_cost < missing_core_cost * missing.sum(axis=axis, keepdims=True)
        total_costs += (line_cost * is_missing_line).sum(axis=(-2, -1))
        missing = missing * ~is_missing_line
    return total_costs + missing_core_cost * missing.sum(axis=(-2, -1))


def rank_line_matchings(detected: DetectedGrid, has_core: np.ndarray) -> list[LineMatching]:
    """Return the matchings of `detected` to the oriented map `has_core` (rows, columns), lowest cost first."""
    missing_fraction = np.clip(1 - detected.occupancy.sum() / has_core.sum(), 0.01, 0.5)
    missing_core_cost = float(np.clip(np.log((1 - missing_fraction) / missing_fraction), *MISSING_CORE_COST_RANGE))
    blocks = BlockGaps.from_grid(detected, has_core)
    row_choices, row_costs = _match_axis(detected.rows, has_core.sum(axis=1), missing_core_cost, blocks)
    column_choices, column_costs = _match_axis(detected.columns, has_core.sum(axis=0), missing_core_cost, blocks)
    row_projections = (row_choices[:, None, :] == np.arange(has_core.shape[0])[:, None]).astype(np.float32)
    column_projections = (column_choices[:, :, None] == np.arange(has_core.shape[1])).astype(np.float32)
    mapped_occupancy = (row_projections @ detected.occupancy.astype(np.float32))[:, None] @ column_projections
    present = mapped_occupancy * has_core
    costs = row_costs[:, None] + column_costs + _compute_missing_costs(present, has_core - present, missing_core_cost)
    costs += FILLED_BLANK_COST * (mapped_occupancy - present).sum(axis=(2, 3))
    costs += ISOLATED_CORE_COST * (detected.occupancy.sum() - mapped_occupancy.sum(axis=(2, 3)))
    order = zip(*np.unravel_index(np.argsort(costs, axis=None, kind="stable"), costs.shape), strict=True)
    return [LineMatching(row_choices[row], column_choices[column], float(costs[row, column])) for row, column in order]
