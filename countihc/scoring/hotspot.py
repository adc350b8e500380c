"""The hotspot: a plain count of the cells in one circle, which is centred on a cell.

A search on a grid selects candidate bins, and every cell in and around those is then tried exactly. The highest score
of thousands of circles is high by chance too, so a circle is widened unless a scan test finds its score significant.
"""

import math

import cv2
import numpy as np

from countihc.detection.nuclei import Nuclei
from countihc.records.slide_record import Hotspot

BIN_UM = 40
CANDIDATE_BIN_COUNT = 48
MAX_RADIUS_UM = 2000
MAX_CELL_COUNT = 2000  # WHO counts 500 to 2,000 cells.
# The significance level of each circle size, by its multiple of the configured cell count.
SIGNIFICANCE_LEVELS = {1: 0.03, 2: 0.003, 4: 0.003}
# Overlapping circles act as `SCAN_FACTOR * (1 - ln p)` tests per disjoint circle. Fitted to simulated uniform sections.
SCAN_FACTOR = 6
RIM_MARGIN_UM = 0.002  # No cell is this near the rim, so float32 rounding cannot change a recount.
_OUTWARDS = np.array([-1, -1, 1, 1])


def _bin_cells(cells: Nuclei, bin_px: float) -> tuple[np.ndarray, np.ndarray]:
    columns, rows = ((values / np.float32(bin_px)).astype(np.int32) for values in (cells.x, cells.y))
    shape = (int(rows.max()) + 1, int(columns.max()) + 1)
    flat = rows * shape[1] + columns
    by_class = np.bincount(2 * flat + cells.positive, minlength=2 * shape[0] * shape[1])
    negative, positive = (by_class[start::2].astype(np.float32).reshape(shape) for start in (0, 1))
    return positive, positive + negative


def _sum_windows(grid: np.ndarray, half_side: int) -> np.ndarray:
    return cv2.boxFilter(grid, -1, (2 * half_side + 1,) * 2, normalize=False, borderType=cv2.BORDER_CONSTANT)


def _estimate_positive_counts(positive: np.ndarray, total: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each bin's positive count among the `count` cells of a square around it, and that square's half side."""
    estimate, half_sides = np.full(total.shape, -1, np.float32), np.zeros(total.shape, np.int16)
    inner, is_pending, half_side = (np.zeros_like(total), np.zeros_like(total)), total > 0, 0
    while is_pending.any() and half_side <= MAX_RADIUS_UM / BIN_UM:
        outer = (_sum_windows(positive, half_side), _sum_windows(total, half_side))
        completed = np.nonzero(is_pending & (outer[1] >= count))
        (p0, n0), (p1, n1) = ((p[completed], n[completed]) for p, n in (inner, outer))
        estimate[completed], half_sides[completed], is_pending[completed] = (
            p0 + (p1 - p0) * (count - n0) / (n1 - n0),
            half_side,
            False,
        )
        inner, half_side = outer, max(half_side + 1, round(half_side * 1.25))
    return estimate, half_sides


def find_hotspot(cells: Nuclei, *, mpp: float, count: int, area_mm2: float | None = None) -> Hotspot | None:
    """Return the highest-scoring circle of `count` `cells`, or of `area_mm2` with at least `count`.

    Coordinates are pixels of `mpp` microns. Return None if no circle has enough cells.
    """
    if len(cells) < count:
        return None
    return _search_circles(cells, _bin_cells(cells, BIN_UM / mpp), mpp=mpp, count=count, area_mm2=area_mm2)


def _search_circles(
    cells: Nuclei,
    histograms: tuple[np.ndarray, np.ndarray],
    *,
    mpp: float,
    count: int,
    area_mm2: float | None = None,
    candidate_count: int = CANDIDATE_BIN_COUNT,
) -> Hotspot | None:
    """Return `find_hotspot`'s circle from the `candidate_count` best bins of the positive and total `histograms`."""
    bin_px = BIN_UM / mpp
    positive, total = histograms
    radius = area_mm2 and 1000 * math.sqrt(area_mm2 / math.pi) / mpp
    if radius:
        half_side = round(radius / bin_px)
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * half_side + 1,) * 2).astype(np.float32)
        positive_counts, cell_counts = (
            cv2.filter2D(grid, -1, disc, borderType=cv2.BORDER_CONSTANT) for grid in (positive, total)
        )
        estimate = np.where(
            (total > 0) & (cell_counts >= 0.8 * count), positive_counts / np.maximum(cell_counts, count), -1
        )
        half_sides = np.full(total.shape, half_side)
    else:
        estimate, half_sides = _estimate_positive_counts(positive, total, count)
    candidate_indices = np.argpartition(-estimate, min(candidate_count, estimate.size) - 1, axis=None)[:candidate_count]
    is_candidate = np.zeros(total.shape, np.uint8)
    is_candidate.flat[candidate_indices] = 1
    best = None
    for row, column in np.argwhere((cv2.dilate(is_candidate, np.ones((3, 3))) > 0) & (estimate >= 0)):
        box = np.array([column, row, column + 1, row + 1]) * bin_px
        # A square's corner is as far as the last of its cells can be.
        margin = radius or (half_sides[row, column] + 1) * math.sqrt(2) * bin_px
        centres, neighbours = cells.find_indices_within(*box), cells.find_indices_within(*(box + _OUTWARDS * margin))
        circle = _find_best_circle(cells, centres, neighbours, count=count, radius=radius)
        if circle and (best is None or circle.positive * best.cells > best.positive * circle.cells):
            best = circle
    if best is None:
        return None
    profile = _RadialProfile(cells, best.x, best.y, max_radius=best.radius + bin_px, mpp=mpp)
    return profile.count_radius(radius, min_count=count) if radius else profile.count_at_least(count)


class _RadialProfile:
    """The circles around `x`, `y`, up to `max_radius` pixels, that have no cell within `RIM_MARGIN_UM` of their rim."""

    def __init__(self, cells: Nuclei, x: float, y: float, *, max_radius: float, mpp: float) -> None:
        self.x, self.y, self.mpp = x, y, mpp
        self.margin_px = RIM_MARGIN_UM / mpp
        indices = cells.find_indices_within(x - max_radius, y - max_radius, x + max_radius, y + max_radius)
        distances = np.hypot(cells.x[indices].astype(float) - x, cells.y[indices].astype(float) - y)
        order = np.argsort(distances)[: np.count_nonzero(distances < max_radius)]
        self.distances = np.append(distances[order], max_radius)
        self.cumulative_positive = np.cumsum(cells.positive[indices[order]])
        # Cells at nearly equal distances are inside or outside together, so not every cell count has a circle.
        self.valid_counts = 1 + np.flatnonzero(np.diff(self.distances) >= 2 * self.margin_px)

    def _make_circle(self, cell_count: int, radius: float | None = None) -> Hotspot:
        """Return the circle of `cell_count` cells whose radius is nearest to `radius`, by default mid-gap."""
        inner, outer = self.distances[cell_count - 1 : cell_count + 1]
        if radius is None:
            radius = inner + min((outer - inner) / 2, 1 / self.mpp)
        radius = min(max(radius, inner + self.margin_px), outer - self.margin_px)
        positive = self.cumulative_positive[cell_count - 1]
        return Hotspot(x=self.x, y=self.y, radius=radius, positive=positive, cells=cell_count)

    def _round_up(self, cell_count: int) -> int:
        return int(self.valid_counts[self.valid_counts >= cell_count][0])

    def count_at_least(self, min_count: int) -> Hotspot:
        """Return the smallest circle with `min_count` cells or more."""
        return self._make_circle(self._round_up(min_count))

    def count_at_most(self, max_count: int) -> Hotspot:
        """Return the largest circle with `max_count` cells or fewer, or the smallest circle if there is none."""
        index = max(0, int(self.valid_counts.searchsorted(max_count, "right")) - 1)
        return self._make_circle(int(self.valid_counts[index]))

    def count_radius(self, radius: float, *, min_count: int) -> Hotspot:
        """Return the circle of `radius` pixels, with `min_count` cells or more."""
        cell_count = max(min_count, int(self.distances.searchsorted(radius, "right")))
        return self._make_circle(self._round_up(cell_count), radius)


def _compute_log_binomial(total: int, selected: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(selected + 1) - math.lgamma(total - selected + 1)


def compute_scan_p_value(circle: Hotspot, *, cell_count: int, positive_count: int) -> float:
    """Return the approximate probability that any circle of this size scores as high as `circle` by chance.

    The null hypothesis is that `positive_count` of the slide's `cell_count` cells are positive, at random positions.
    """
    log_combinations = [
        _compute_log_binomial(positive_count, positive)
        + _compute_log_binomial(cell_count - positive_count, circle.cells - positive)
        for positive in range(circle.positive, min(circle.cells, positive_count) + 1)
    ]
    # The hypergeometric upper tail of one circle. `scipy.stats` takes half a second to import.
    log_tail = np.logaddexp.reduce(log_combinations) - _compute_log_binomial(cell_count, circle.cells)
    test_count = SCAN_FACTOR * (1 - log_tail) * cell_count / circle.cells
    return -math.expm1(-test_count * math.exp(log_tail))


def select_hotspot(cells: Nuclei, *, mpp: float, count: int, area_mm2: float | None = None) -> Hotspot | None:
    """Return the best circle of `count`, twice or four times `count` cells: the smallest that is significant.

    If none is, the best circle of `count` cells is widened around its centre to the largest of those sizes. No circle
    is widened past `MAX_CELL_COUNT` cells, or to a score under that of all `cells`. With `area_mm2`, return the best
    circle of that area with `count` cells or more. Return None if no circle has `count` cells.
    """
    if area_mm2 or count >= min(len(cells), MAX_CELL_COUNT):
        return find_hotspot(cells, mpp=mpp, count=count, area_mm2=area_mm2)
    histograms = _bin_cells(cells, BIN_UM / mpp)
    positive_count = int(np.count_nonzero(cells.positive))
    max_count = min(max(SIGNIFICANCE_LEVELS) * count, MAX_CELL_COUNT)
    circles: list[Hotspot] = []
    for multiple, significance_level in SIGNIFICANCE_LEVELS.items():
        size = min(multiple * count, max_count)
        # Fewer candidates for a larger circle keep the number of distances per search constant.
        circle = _search_circles(
            cells, histograms, mpp=mpp, count=size, candidate_count=CANDIDATE_BIN_COUNT // multiple
        )
        if circle is None:
            break
        if multiple > 1 and circle.cells > max_count:  # Several cells tie at its rim.
            circle = _resize_circle(cells, circle, mpp=mpp, max_count=max_count)
        if compute_scan_p_value(circle, cell_count=len(cells), positive_count=positive_count) <= significance_level:
            return circle
        circles.append(circle)
        if size == max_count:
            break
    if not circles:
        return None
    widened = _resize_circle(cells, circles[0], mpp=mpp, max_count=max(max_count, circles[0].cells))
    # A circle that scores under the whole section would lower its grade.
    global_score = 100 * positive_count / len(cells)
    return next((circle for circle in (widened, *reversed(circles)) if circle.score >= global_score), circles[0])


def _resize_circle(cells: Nuclei, circle: Hotspot, *, mpp: float, max_count: int) -> Hotspot:
    """Return the largest circle around the centre of `circle` with at most `max_count` cells."""
    max_radius = max(circle.radius + BIN_UM / mpp, MAX_RADIUS_UM / mpp)
    return _RadialProfile(cells, circle.x, circle.y, max_radius=max_radius, mpp=mpp).count_at_most(max_count)


def _find_best_circle(
    cells: Nuclei, centres: np.ndarray, neighbours: np.ndarray, *, count: int, radius: float | None
) -> Hotspot | None:
    """Return the highest-scoring circle around one of the `centres`, among the `neighbours`. Both are indices."""
    if not len(centres) or len(neighbours) < count:
        return None
    x, y = cells.x[centres], cells.y[centres]
    squared = (x[:, None] - cells.x[neighbours]) ** 2 + (y[:, None] - cells.y[neighbours]) ** 2
    limits = np.full(len(centres), radius**2) if radius else np.partition(squared, count - 1, axis=1)[:, count - 1]
    inside = squared <= limits[:, None]
    positive_counts, cell_counts = (inside & cells.positive[neighbours]).sum(axis=1), inside.sum(axis=1)
    best = np.argmax(np.where(cell_counts >= count, positive_counts / cell_counts, -1))
    if cell_counts[best] < count:
        return None
    return Hotspot(
        x=x[best], y=y[best], radius=math.sqrt(limits[best]), positive=positive_counts[best], cells=cell_counts[best]
    )


def count_grid_cells(cells: Nuclei, *, side_px: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the positive and total counts (rows, columns) of `cells` in a grid of squares of `side_px`."""
    return _bin_cells(cells, side_px) if len(cells) else (np.zeros((1, 1), np.float32),) * 2


def compute_heterogeneity(cells: Nuclei, *, mpp: float) -> float | None:
    """Return the deviation beyond chance, in points, of the scores of `cells` in 500 µm squares at `mpp`.

    Only squares with 100 cells or more are used.
    """
    positive, total = count_grid_cells(cells, side_px=500 / mpp)
    positive, total = positive[total >= 100], total[total >= 100]
    if len(total) < 4:
        return None
    fractions = (positive / total).astype(float)
    return 100 * math.sqrt(max(0, fractions.var(ddof=1) - (fractions * (1 - fractions) / (total - 1)).mean()))
