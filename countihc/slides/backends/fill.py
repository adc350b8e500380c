"""Removal of the uniform fill colour, usually black or grey, that some writers store in unscanned regions."""

import math
from collections import Counter
from functools import cached_property

import cv2
import numpy as np

from countihc.slides.backends.base import Box, Level, Patch, SlideBackend, fill_unscanned
from countihc.slides.backends.sampling import get_scanned_pixels, sample_windows

MIN_EDGE_FRACTION = 0.05  # No scanned colour but the background's recurs exactly so often.
MAX_FILL_BRIGHTNESS = 215  # A brighter fill is equivalent to background.
MIN_FILL_WIDTH_UM = 24  # No nucleus is uniform over this width.
FLAT_TOLERANCE = 4  # Grey levels.
# JPEG adds ringing to the fill in blocks that also contain scanned pixels.
RINGING_PX, RINGING_TOLERANCE = 8, 24


class FillRemover:
    """Reads a backend with its fill marked as unscanned. A slide without fill is read unchanged."""

    def __init__(self, source: SlideBackend, *, mpp: float) -> None:
        self.source = source
        self.mpp = mpp

    @cached_property
    def fill_colours(self) -> list[np.ndarray]:
        """The colours that are uniform along the image's edge and darker than the brightest tissue."""
        level, windows = sample_windows(self.source, only_edges=True)
        edges = [get_scanned_pixels(line) for box, patch in windows for line in _get_edge_lines(level, box, patch)]
        edges = [line for line in edges if len(line)]
        flat_edges = Counter(tuple(line[0]) for line in edges if (line == line[0]).all())
        recurring = [colour for colour, count in flat_edges.items() if count >= MIN_EDGE_FRACTION * len(edges)]
        candidates = [np.array(colour) for colour in recurring if min(colour) < MAX_FILL_BRIGHTNESS]
        if not candidates:
            return []
        pixels = np.concatenate([get_scanned_pixels(patch) for _, patch in sample_windows(self.source)[1]])[None]
        # White padding beside a grey background would make the background look like fill.
        flat = [_match_colour(pixels, colour, RINGING_TOLERANCE) for colour in (*candidates, np.full(3, 255))]
        tissue = pixels[~np.any(flat, axis=0)]
        if not len(tissue):
            return []
        bright_quantile = np.quantile(tissue, 0.95, axis=0)
        is_brightfield = bright_quantile.min() > 100
        return [colour for colour in candidates if is_brightfield and colour.mean() < 0.9 * bright_quantile.mean()]

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Patch:
        """Return the patch of `width` by `height` at `x`, `y`, in the pixels of `level` and within its bounds."""
        if not self.fill_colours:
            return self.source.read(level, x, y, width, height)
        size = self.source.levels[level]
        radius_px = math.ceil(MIN_FILL_WIDTH_UM / 2 / (self.mpp * size.downsample))
        # With this halo, a pixel is classified identically in every block that contains it.
        outer = Box(x, y, width, height).expand(2 * radius_px + RINGING_PX + 3).clip(size.width, size.height)
        assert outer is not None
        rgb, unscanned = self.source.read(level, *outer)
        masks = [_compute_fill_mask(rgb, colour, radius_px) for colour in self.fill_colours]
        masks += [] if unscanned is None else [unscanned]
        inner = np.s_[y - outer.y : y - outer.y + height, x - outer.x : x - outer.x + width]
        return fill_unscanned(rgb[inner], np.any(masks, axis=0)[inner])


def _get_edge_lines(level: Level, box: Box, patch: Patch) -> list[Patch]:
    """Return the rows and columns of `patch`, read at `box`, that lie on the edge of `level`."""
    rgb, unscanned = patch
    sides = (
        (box.y == 0, np.s_[:1, :]),
        (box.x == 0, np.s_[:, :1]),
        (box.y + box.height == level.height, np.s_[-1:, :]),
        (box.x + box.width == level.width, np.s_[:, -1:]),
    )
    return [(rgb[line], None if unscanned is None else unscanned[line]) for is_on_edge, line in sides if is_on_edge]


def _match_colour(rgb: np.ndarray, colour: np.ndarray, tolerance: int) -> np.ndarray:
    """Return a mask, of 0 and 255, of the pixels of `rgb` that are within `tolerance` of `colour`."""
    centre = colour.astype(float)
    return cv2.inRange(rgb, tuple(centre - tolerance), tuple(centre + tolerance))


def _make_square_kernel(radius_px: int) -> np.ndarray:
    return np.ones((2 * radius_px + 1, 2 * radius_px + 1), np.uint8)


def _compute_fill_mask(rgb: np.ndarray, colour: np.ndarray, radius_px: int) -> np.ndarray:
    """Return a mask of the regions of `rgb` that are uniformly `colour` over at least `radius_px`."""
    flat = cv2.morphologyEx(_match_colour(rgb, colour, FLAT_TOLERANCE), cv2.MORPH_OPEN, _make_square_kernel(radius_px))
    ringing = cv2.dilate(flat, _make_square_kernel(RINGING_PX)) & _match_colour(rgb, colour, RINGING_TOLERANCE)
    fill = cv2.morphologyEx(flat | ringing, cv2.MORPH_OPEN, _make_square_kernel(1))
    # The adjacent pixel mixes fill and scan, and would form a dark line around the tissue.
    return cv2.dilate(fill, _make_square_kernel(1)) > 0
