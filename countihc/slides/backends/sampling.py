"""Measurements on small windows of a slide, which avoid reading all of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product

import cv2
import numpy as np

from countihc.errors import SlideError
from countihc.slides.backends.base import Box, Level, Patch, SlideBackend

WINDOW_PX = 32
SAMPLING_SIDE_PX = 512
WINDOWS_PER_SIDE = 10
ALIGNMENT_TOLERANCE_PX = 3  # Writers round a level's size, which shifts its far corner.
MAX_BACKGROUND_STD = 3  # Grey levels.
# A point, in level-0 pixels.
Point = tuple[float, float]


def make_window_grid(level: Level, count: int) -> list[Box]:
    """Return up to `count` by `count` windows that span `level` from edge to edge."""
    width, height = min(WINDOW_PX, level.width), min(WINDOW_PX, level.height)
    rows, columns = (
        _compute_window_starts(level.height - height, count),
        _compute_window_starts(level.width - width, count),
    )
    return [Box(x, y, width, height) for y, x in product(rows, columns)]


def _compute_window_starts(last_start: int, count: int) -> list[int]:
    # A window that starts at a multiple of its size lies in one tile.
    aligned = {last_start * step // (count - 1) // WINDOW_PX * WINDOW_PX for step in range(count - 1)}
    return sorted(aligned | {last_start})


def get_window(point: Point, downsample: float, side_px: int = WINDOW_PX) -> Box:
    """Return the window of `side_px` centred on `point`, in the pixels of a level at `downsample`."""
    return Box(
        round(point[0] / downsample) - side_px // 2, round(point[1] / downsample) - side_px // 2, side_px, side_px
    )


def read_windows(source: SlideBackend, level: int, boxes: Sequence[Box]) -> Iterator[tuple[Box, Patch]]:
    """Yield the readable `boxes` of `level` in `source`. A corrupt tile is reported only if scoring reads it."""
    size = source.levels[level]
    for box in boxes:
        if clipped_box := box.clip(size.width, size.height):
            with suppress(SlideError):
                yield clipped_box, source.read(level, *clipped_box)


def get_scanned_pixels(patch: Patch) -> np.ndarray:
    """Return the scanned pixels (n, 3) of `patch`."""
    rgb, unscanned = patch
    return rgb.reshape(-1, 3) if unscanned is None else rgb[~unscanned]


def sample_windows(source: SlideBackend, *, only_edges: bool = False) -> tuple[Level, list[tuple[Box, Patch]]]:
    """Return a coarse level of `source` and a grid of its windows, or with `only_edges` the outermost ones."""
    full_level = source.levels[0]
    level = source.select_level(max(full_level.width, full_level.height) / SAMPLING_SIDE_PX)
    boxes = make_window_grid(source.levels[level], WINDOWS_PER_SIDE)
    if only_edges:
        boxes = [box for box in boxes if box.x in (0, boxes[-1].x) or box.y in (0, boxes[-1].y)]
    return source.levels[level], list(read_windows(source, level, boxes))


def _convert_to_grey(rgb: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32)


def find_tissue_points(source: SlideBackend, count: int = 3) -> list[Point]:
    """Return the `count` most textured points of `source`. Ties go to the point nearest the centre."""
    level, windows = sample_windows(source)

    def get_sort_key(window: tuple[Box, Patch]) -> tuple[float, float]:
        box, (rgb, _) = window
        # A quantile, so that one sharp edge on the background does not count as texture.
        texture = np.quantile(np.abs(cv2.Laplacian(_convert_to_grey(rgb), cv2.CV_32F)), 0.7)
        return -float(texture), abs(box.x - level.width / 2) + abs(box.y - level.height / 2)

    boxes = [box for box, _ in sorted(windows, key=get_sort_key)[:count]]
    return [((x + width / 2) * level.downsample, (y + height / 2) * level.downsample) for x, y, width, height in boxes]


def compute_correlation(
    reference: SlideBackend, read: Callable[[Box], Patch], *, downsample: float, points: Sequence[Point]
) -> float | None:
    """Return the median correlation at `points` between `read` and level 0 of `reference` at `downsample`.

    The result is None if all of `points` show only background.
    """
    side_px = int(np.clip(512 / downsample, 12, WINDOW_PX))
    size = Level.from_downsample(reference.levels[0].width, reference.levels[0].height, downsample)
    correlations = []
    for point in points:
        # Out-of-bounds pixels would correlate between any two images.
        window = get_window(point, downsample, side_px).clip(size.width, size.height)
        if window is None:
            continue
        expected = convert_to_smooth_grey(reference.read_reduced(window, downsample, level=0)[0])
        if expected.std() > MAX_BACKGROUND_STD:
            search_box = window.expand(ALIGNMENT_TOLERANCE_PX).clip(size.width, size.height)
            assert search_box is not None
            actual = convert_to_smooth_grey(read(search_box)[0])
            correlations.append(cv2.matchTemplate(actual, expected, cv2.TM_CCOEFF_NORMED).max())
    return float(np.median(correlations)) if correlations else None


def convert_to_smooth_grey(rgb: np.ndarray) -> np.ndarray:
    """Return `rgb` in greyscale without the finest detail, in which writers' resampling differs."""
    return cv2.GaussianBlur(_convert_to_grey(rgb), (0, 0), 1)


def select_sharpest_plane[S: SlideBackend](planes: Sequence[S]) -> S:
    """Return the one of the focal `planes` with the most fine detail in its tissue."""
    if len(planes) == 1:
        return planes[0]
    boxes = [get_window(point, 1, 4 * WINDOW_PX) for point in find_tissue_points(planes[len(planes) // 2], count=12)]

    def measure_sharpness(plane: SlideBackend) -> float:
        windows = read_windows(plane, 0, boxes)
        return sum(float(cv2.Laplacian(convert_to_smooth_grey(rgb), cv2.CV_32F).var()) for _, (rgb, _) in windows)

    return max(planes, key=measure_sharpness)
