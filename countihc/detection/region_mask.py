"""Which cells, and which pixels of the tissue mask, lie within annotations."""

from dataclasses import dataclass

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from countihc.detection.nuclei import Nuclei
from countihc.preprocessing.tissue import Mask

# Points are offset by this before they are tested, so one on a shared border belongs to a single region.
BOUNDARY_EPSILON = np.array([1.1e-4, 1.3e-4])
MIN_CELLS_FOR_GRID = 20_000
GRID_SIZE = 1024
INSIDE, NEAR_BORDER = 1, 2


def find_cell_indices(cells: Nuclei, shape: shapely.Geometry) -> NDArray[np.intp]:
    """Return the sorted indices of the `cells` in `shape`."""
    if shape.is_empty:
        return np.zeros(0, np.intp)
    candidates = cells.find_indices_within(*shape.bounds)
    x, y = cells.x[candidates], cells.y[candidates]
    if len(candidates) < MIN_CELLS_FOR_GRID:
        return candidates[_contains_points(shape, x, y)]
    # Testing a point takes a hundred times as long as looking it up, so only those at the border are tested.
    side_px = np.float32(max(x.max(), y.max(), GRID_SIZE) / (GRID_SIZE - 1))
    grid = _rasterize_shape(shape, side_px=float(side_px))
    labels = grid.take((y / side_px).astype(np.int32) * GRID_SIZE + (x / side_px).astype(np.int32))
    inside, border_indices = labels == INSIDE, np.flatnonzero(labels == NEAR_BORDER)
    inside[border_indices] = _contains_points(shape, x[border_indices], y[border_indices])
    return candidates[inside]


def _contains_points(shape: shapely.Geometry, x: np.ndarray, y: np.ndarray) -> NDArray[np.bool_]:
    shapely.prepare(shape)
    inside = shapely.contains_xy(shape, x + BOUNDARY_EPSILON[0], y + BOUNDARY_EPSILON[1])
    shapely.destroy_prepared(shape)
    return inside


def _rasterize_shape(shape: shapely.Geometry, *, side_px: float) -> NDArray[np.uint8]:
    """Return a grid from the origin, with squares of `side_px`, labelled `INSIDE` `shape` or `NEAR_BORDER`."""
    grid = Mask(np.zeros((GRID_SIZE, GRID_SIZE), np.uint8), side_px)
    shape = shape & shapely.box(0, 0, GRID_SIZE * side_px, GRID_SIZE * side_px)  # OpenCV draws only small coordinates.
    if not shape.area:
        return grid.labels
    window, inside = find_covered_pixels(grid, shape)
    grid.labels[window] = inside
    points, ring_indices = _get_ring_vertices(shape)
    rings = np.split(np.floor(points / side_px).astype(np.int32), np.flatnonzero(np.diff(ring_indices)) + 1)
    return cv2.polylines(grid.labels, rings, isClosed=True, color=NEAR_BORDER, thickness=7)


def find_covered_pixels(mask: Mask, shape: shapely.Geometry) -> tuple[tuple[slice, slice], NDArray[np.bool_]]:
    """Return the window of `mask` around the valid `shape`, and which of its pixels have their centres in `shape`."""
    points, ring_indices = _get_ring_vertices(shape)
    if not len(points):
        return (slice(0, 0), slice(0, 0)), np.zeros((0, 0), bool)
    points = points / mask.downsample
    size = mask.labels.shape[::-1]
    left, top = np.floor(points.min(axis=0)).clip(0, size).astype(int)
    right, bottom = np.ceil(points.max(axis=0)).clip(0, size).astype(int)
    relative_points = points - (left, top) - 0.5 - BOUNDARY_EPSILON
    is_edge = ring_indices[:-1] == ring_indices[1:]
    starts, ends = relative_points[:-1][is_edge], relative_points[1:][is_edge]
    inside = _fill_even_odd(starts, ends, height=bottom - top, width=right - left)
    return (slice(top, bottom), slice(left, right)), inside


def _get_ring_vertices(shape: shapely.Geometry) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return the vertices of the shells and holes of `shape`, and each one's ring index."""
    # Twice, since a collection may hold multipolygons.
    polygons = shape if isinstance(shape, shapely.Polygon) else shapely.get_parts(shapely.get_parts(shape))
    return shapely.get_coordinates(shapely.get_rings(polygons), return_index=True)


def _fill_even_odd(
    starts: NDArray[np.float64], ends: NDArray[np.float64], *, height: int, width: int
) -> NDArray[np.bool_]:
    """Return which integer points have an odd number of edges to their left.

    OpenCV's `fillPoly` also fills every pixel that an edge touches, which inflates small annotations.
    """
    first_row = np.ceil(np.minimum(starts[:, 1], ends[:, 1])).clip(0, height).astype(int)
    stop_row = np.ceil(np.maximum(starts[:, 1], ends[:, 1])).clip(0, height).astype(int)
    crossings = stop_row - first_row
    edge = np.repeat(np.arange(len(starts)), crossings)
    first_crossing = np.cumsum(crossings) - crossings
    rows = first_row[edge] + np.arange(len(edge)) - first_crossing[edge]
    start, step = starts[edge], (ends - starts)[edge]
    crossing_x = start[:, 0] + (rows - start[:, 1]) * step[:, 0] / step[:, 1]
    columns = np.ceil(crossing_x).clip(0, width).astype(int)
    toggles = np.zeros((height, width + 1), bool)
    np.logical_xor.at(toggles, (rows, columns), True)
    return np.logical_xor.accumulate(toggles[:, :width], axis=1)


@dataclass(frozen=True)
class RegionMask:
    """An area of a slide, as a flag for each cell and for each pixel of the mask."""

    cells: NDArray[np.bool_]
    pixels: NDArray[np.bool_]

    @classmethod
    def from_shapes(cls, cells: Nuclei, mask: Mask, shapes: list[shapely.Geometry]) -> RegionMask:
        """Return the `cells`, and the pixels of `mask`, that lie in any of `shapes`."""
        region_mask = cls(np.zeros(len(cells), bool), np.zeros(mask.labels.shape, bool))
        for shape in shapes:
            region_mask.cells[find_cell_indices(cells, shape)] = True
            window, inside = find_covered_pixels(mask, shape)
            region_mask.pixels[window] |= inside
        return region_mask

    def __and__(self, other: RegionMask) -> RegionMask:
        return RegionMask(self.cells & other.cells, self.pixels & other.pixels)

    def __invert__(self) -> RegionMask:
        return RegionMask(~self.cells, ~self.pixels)
