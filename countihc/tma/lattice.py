"""Clustering of core centres into rows and columns, which may be rotated, sheared, bent and unevenly spaced."""

from dataclasses import dataclass

import numpy as np

from countihc.tma.core_boundaries import compute_distances

ANGLES = np.radians(np.arange(-25, 25.1, 0.5))
MAX_SHEAR = np.radians(10)
# These distances are in spacings: the typical distance from a core to its nearest neighbour.
JITTER = 0.1
MAX_LINE_DISTANCE = 0.36
MIN_LINE_SEPARATION = 0.7
MAX_LINK_LENGTH = 4.2
BEND_SCALE = 3.0
BEND_AMPLITUDE = 0.15
REFIT_COUNT = 2


@dataclass(frozen=True)
class BendField:
    """A smooth displacement field over the slide: the deviation of the lines of one axis from straight."""

    knots: np.ndarray
    width_px: float

    def compute_basis(self, along: np.ndarray, across: np.ndarray) -> np.ndarray:
        """Return the basis (n, terms) of the field at `along`, `across`: a slope, a divergence, and Gaussians."""
        centre = self.knots.mean(axis=0)
        squared_distances = (along[:, None] - self.knots[:, 0]) ** 2 + (across[:, None] - self.knots[:, 1]) ** 2
        slope = (along - centre[0]) / self.width_px
        divergence = slope * (across - centre[1]) / self.width_px
        return np.column_stack([3 * slope, divergence / 3, np.exp(-squared_distances / (2 * self.width_px**2))])


@dataclass(frozen=True)
class LatticeLines:
    """The rows, or the columns. `line_indices` gives each core's line, or -1 if it lies between two."""

    positions: np.ndarray
    line_indices: np.ndarray
    slope: float
    bend: BendField
    coefficients: np.ndarray

    def compute_offset(self, along: np.ndarray, across: np.ndarray) -> np.ndarray:
        """Return the transverse offset of the points `along`, `across` from the positions of their lines."""
        return self.slope * along + self.bend.compute_basis(along, across) @ self.coefficients


@dataclass(frozen=True)
class Lattice:
    """The rows and columns of the cores, with the typical distance between two rows and between two columns."""

    rows: LatticeLines
    columns: LatticeLines
    row_pitch_px: float
    column_pitch_px: float

    @property
    def is_on_grid(self) -> np.ndarray:
        """A mask of the cores that have both a row and a column."""
        return (self.rows.line_indices >= 0) & (self.columns.line_indices >= 0)

    def compute_crossings(self, row_positions: np.ndarray, column_positions: np.ndarray) -> np.ndarray:
        """Return the points (n, 2) where each of `row_positions` meets its one of `column_positions`."""
        x, y = column_positions, row_positions
        for _ in range(12):
            x, y = column_positions + self.columns.compute_offset(y, x), row_positions + self.rows.compute_offset(x, y)
        return np.stack([x, y], axis=1)


def _find_neighbours(centres: np.ndarray, radius_px: float) -> tuple[np.ndarray, float]:
    """Return the index pairs (n, 2) of the `centres` that are near each other, and the spacing."""
    distances = compute_distances(centres, centres)
    np.fill_diagonal(distances, np.inf)
    # In a sparse array many cores have no direct neighbour, so the median would be too large.
    spacing = float(np.quantile(distances.min(axis=1), 0.4)) if len(centres) > 1 else 3 * radius_px
    spacing = max(1.1 * spacing, 2 * radius_px)
    return np.argwhere(np.triu(distances < MAX_LINK_LENGTH * spacing)), spacing


def _estimate_slopes(steps: np.ndarray, spacing: float) -> tuple[float, float]:
    """Return the slopes of the rows and of the columns: those with which the most `steps` align."""
    lengths = np.hypot(*steps.T)

    def compute_support(along: np.ndarray, across: np.ndarray) -> np.ndarray:
        deviations = across * np.cos(ANGLES)[:, None] - along * np.sin(ANGLES)[:, None]
        return (np.exp(-0.5 * (deviations / (1.3 * JITTER * spacing)) ** 2) * spacing / lengths).sum(axis=1)

    shear = np.abs(ANGLES[:, None] + ANGLES)
    scores = compute_support(*steps.T)[:, None] + compute_support(*steps.T[::-1]) - 10 * shear**2 - ANGLES[:, None] ** 2
    row, column = np.unravel_index(np.where(shear <= MAX_SHEAR, scores, -np.inf).argmax(), scores.shape)
    return float(np.tan(ANGLES[row])), float(np.tan(ANGLES[column]))


def _fit_robust_coefficients(terms: np.ndarray, offsets: np.ndarray, weights: np.ndarray, spacing: float) -> np.ndarray:
    """Return the coefficients of `terms` for `offsets`, by iteratively reweighted ridge regression."""
    coefficients = np.zeros(terms.shape[1])
    ridge_penalty = (JITTER / BEND_AMPLITUDE) ** 2 * np.eye(terms.shape[1])
    for _ in range(4):
        residuals = (offsets - terms @ coefficients) / (2 * JITTER * spacing)
        weighted = terms.T * (weights / (1 + residuals**2) ** 2)
        coefficients = np.linalg.solve(weighted @ terms + ridge_penalty, weighted @ offsets)
    return coefficients


def _cluster_values(values: np.ndarray, weights: np.ndarray, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted modes of `values`, and the index of each value's mode or -1."""
    kernel = np.exp(-0.5 * ((values[:, None] - values) / (1.5 * JITTER * spacing)) ** 2) * weights
    density = kernel.sum(axis=1)
    modes = kernel @ values / density
    peaks: list[float] = []
    for mode in modes[np.argsort(-density, kind="stable")]:
        if all(abs(mode - other) > MIN_LINE_SEPARATION * spacing for other in peaks):
            peaks.append(mode)
    positions = np.sort(peaks)
    distances = np.abs(values[:, None] - positions)
    return positions, np.where(distances.min(axis=1) <= MAX_LINE_DISTANCE * spacing, distances.argmin(axis=1), -1)


def _fit_lines(
    centres: np.ndarray, weights: np.ndarray, pairs: np.ndarray, slope: float, spacing: float
) -> LatticeLines:
    """Return the lines that run along the first coordinate of `centres`."""
    along, across = centres.T
    width_px = max(BEND_SCALE * spacing, np.ptp(centres, axis=0).max() / 12)
    knots = np.meshgrid(
        *(np.arange(low - width_px / 2, high + width_px, width_px) for low, high in _get_ranges(centres))
    )
    bend = BendField(np.stack(knots, axis=-1).reshape(-1, 2), width_px)
    terms, offsets = bend.compute_basis(along, across), across - slope * along

    # Neighbours give a line's direction however far it bends. Near pairs are unambiguous, so they are fitted first.
    coefficients = np.zeros(terms.shape[1])
    for max_length in (1.6, MAX_LINK_LENGTH):
        residuals = offsets - terms @ coefficients
        step_along, step_across = (np.abs(np.diff(values[pairs])[:, 0]) for values in (along, residuals))
        first, second = pairs[(step_across < MAX_LINE_DISTANCE * spacing) & (step_along < max_length * spacing)].T
        link_weights = weights[first] * weights[second] / 2
        coefficients = _fit_robust_coefficients(
            terms[first] - terms[second], offsets[first] - offsets[second], link_weights, spacing
        )
    for _ in range(REFIT_COUNT):
        positions, line_indices = _cluster_values(offsets - terms @ coefficients, weights, spacing)
        members = (line_indices[:, None] == np.arange(len(positions))) * weights[:, None]
        means = (members / members.sum(axis=0).clip(1e-9)).T
        centred_terms, centred_offsets = (
            terms - (means @ terms)[line_indices],
            offsets - (means @ offsets)[line_indices],
        )
        coefficients = _fit_robust_coefficients(centred_terms, centred_offsets, weights * (line_indices >= 0), spacing)
    return LatticeLines(*_cluster_values(offsets - terms @ coefficients, weights, spacing), slope, bend, coefficients)


def _get_ranges(centres: np.ndarray) -> np.ndarray:
    return np.stack([centres.min(axis=0), centres.max(axis=0)], axis=1)


def _remove_empty_lines(lines: LatticeLines, is_on_grid: np.ndarray) -> LatticeLines:
    used_lines, renumbered = np.unique(lines.line_indices[is_on_grid], return_inverse=True)
    line_indices = np.full(len(is_on_grid), -1)
    line_indices[is_on_grid] = renumbered
    return LatticeLines(lines.positions[used_lines], line_indices, lines.slope, lines.bend, lines.coefficients)


def _estimate_pitch_px(lines: LatticeLines, spacing: float) -> float:
    """Return the typical distance between two adjacent `lines` with no gap between them."""
    gaps = np.diff(lines.positions)
    if not len(gaps):
        return spacing / 1.05
    counts = np.bincount(lines.line_indices[lines.line_indices >= 0])
    gap_weights = np.minimum(counts[:-1], counts[1:]) ** 2
    lower_quartile = np.quantile(gaps, 0.25, weights=gap_weights, method="inverted_cdf")
    is_typical = (
        np.abs(gaps / np.median(gaps[(gaps < 1.45 * lower_quartile) & (gaps > 0.7 * lower_quartile)]) - 1) < 0.25
    )
    pitch = float(np.average(gaps[is_typical], weights=gap_weights[is_typical]))
    # One or two wide gaps are as likely to be missing lines as to be the pitch.
    return spacing / 1.05 if pitch > 1.5 * spacing and is_typical.sum() < 3 else pitch


def fit_lattice(centres: np.ndarray, weights: np.ndarray, *, radius_px: float) -> Lattice:
    """Return the rows and columns of one or more `centres` (n, 2) of cores with `weights` and `radius_px`."""
    pairs, spacing = _find_neighbours(centres, radius_px)
    row_slope, column_slope = _estimate_slopes(centres[pairs[:, 1]] - centres[pairs[:, 0]], spacing)
    rows = _fit_lines(centres, weights, pairs, row_slope, spacing)
    columns = _fit_lines(centres[:, ::-1], weights, pairs, column_slope, spacing)
    is_on_grid = (rows.line_indices >= 0) & (columns.line_indices >= 0)
    rows, columns = _remove_empty_lines(rows, is_on_grid), _remove_empty_lines(columns, is_on_grid)
    return Lattice(rows, columns, _estimate_pitch_px(rows, spacing), _estimate_pitch_px(columns, spacing))
