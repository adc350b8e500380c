"""Image registration of two scenes: whether they show the same tissue, and at which offset."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product

import cv2
import numpy as np

from countihc.slides.backends.base import Box, Level, SlideBackend
from countihc.slides.backends.sampling import MAX_BACKGROUND_STD, convert_to_smooth_grey

# The corner of the second scene of a pair, in level-0 pixels of the first.
Offset = tuple[int, int]

MATCH_MPP = 1.0  # Nuclei are a few pixels wide, so distinct tissue does not correlate by chance.
DEFAULT_MPP = 0.5
MIN_WINDOW_PX, MAX_WINDOW_PX = 12, 64
WINDOWS_PER_SIDE = 6
MIN_WINDOW_CORRELATION = 0.85
MAX_HUE_DIFFERENCE = 45  # Grey levels of red less blue.
MAX_STITCHING_ERROR_PX = 4
# Every pair is searched, so the thumbnails of many scenes are smaller.
THUMBNAIL_RANGE_PX, SEARCH_BUDGET_PX = (64, 512), 2**24
MIN_THUMBNAIL_CORRELATION = 0.6
MIN_THUMBNAIL_OVERLAP_PX = 100


@dataclass(frozen=True)
class Comparison:
    """Whether the expected overlap of two scenes has tissue, and the `offset` at which that matches, if any."""

    has_tissue: bool
    offset: Offset | None = None


def _intersect(first: SlideBackend, second: SlideBackend, offset: Offset, downsample: int) -> Box | None:
    """Return the part of `second` that lies on `first` at `offset`, in the pixels of `second` at `downsample`."""
    first_size, second_size = first.levels[0], second.levels[0]
    box = Box(-offset[0], -offset[1], first_size.width, first_size.height)
    overlap = box.clip(second_size.width, second_size.height)
    return overlap.scale(1 / downsample) if overlap else None


def _spread_windows(overlap: Box) -> Iterator[Box]:
    """Yield windows over `overlap`. They keep clear of its edges, which are uncertain."""
    width, height = (min(MAX_WINDOW_PX, side // 2) for side in (overlap.width, overlap.height))
    if min(width, height) < MIN_WINDOW_PX / 2 or max(width, height) < MIN_WINDOW_PX:
        return
    starts = []
    for start, side, window_side in ((overlap.x, overlap.width, width), (overlap.y, overlap.height, height)):
        count = min(WINDOWS_PER_SIDE, side // window_side - 1)
        starts.append([start + side * (index + 1) // (count + 1) - window_side // 2 for index in range(count)])
    yield from (Box(x, y, width, height) for x, y in product(*starts))


def _has_different_stains(first_rgb: np.ndarray, second_rgb: np.ndarray) -> bool:
    """Return whether a nucleus has haematoxylin in one window and DAB in the other, which greyscale hides."""
    difference = first_rgb.astype(np.float32) - second_rgb
    hue_difference = cv2.GaussianBlur(difference[..., 0] - difference[..., 2], (0, 0), 1.5)
    return bool(np.abs(hue_difference - np.median(hue_difference)).max() > MAX_HUE_DIFFERENCE)


def _match_window(
    first: SlideBackend, second: SlideBackend, window: Box, offset: Offset, *, downsample: int, tolerance_px: int
) -> Comparison:
    """Search `first` for `window` of `second`, within `tolerance_px` of `offset`. Both are in level-0 pixels."""
    expected = window._replace(x=window.x + round(offset[0] / downsample), y=window.y + round(offset[1] / downsample))
    margin = math.ceil(tolerance_px / downsample)
    area = expected.expand(margin)
    template_rgb, template_unscanned = second.read_reduced(window, downsample)
    area_rgb, area_unscanned = first.read_reduced(area, downsample)
    centre = np.s_[margin : margin + window.height, margin : margin + window.width]
    if template_unscanned is not None or (area_unscanned is not None and area_unscanned[centre].any()):
        return Comparison(has_tissue=False)
    template, area_grey = convert_to_smooth_grey(template_rgb), convert_to_smooth_grey(area_rgb)
    if template.std() <= MAX_BACKGROUND_STD:
        return Comparison(has_tissue=bool(area_grey[centre].std() > 2 * MAX_BACKGROUND_STD))
    _, correlation, _, (x, y) = cv2.minMaxLoc(cv2.matchTemplate(area_grey, template, cv2.TM_CCOEFF_NORMED))
    if correlation < MIN_WINDOW_CORRELATION or _has_different_stains(
        template_rgb, area_rgb[y : y + window.height, x : x + window.width]
    ):
        return Comparison(has_tissue=True)
    return Comparison(True, ((area.x + x - window.x) * downsample, (area.y + y - window.y) * downsample))


def compare_overlap(first: SlideBackend, second: SlideBackend, offset: Offset, *, tolerance_px: int) -> Comparison:
    """Compare `first` and `second` where they overlap at `offset`, which may be off by `tolerance_px` at level 0."""
    downsample = max(1, round(MATCH_MPP / (first.mpp[0] if first.mpp else DEFAULT_MPP)))
    overlap = _intersect(first, second, offset, downsample)
    matches, tissue_count = {}, 0
    for window in _spread_windows(overlap) if overlap else ():
        comparison = _match_window(first, second, window, offset, downsample=downsample, tolerance_px=tolerance_px)
        tissue_count += comparison.has_tissue
        if comparison.offset:
            matches[window] = comparison.offset
    if not matches:
        return Comparison(has_tissue=tissue_count > 0)
    offsets = np.array(list(matches.values()))
    errors_px = np.abs(offsets - np.median(offsets, axis=0)).max(axis=1) / downsample
    if (errors_px <= MAX_STITCHING_ERROR_PX).sum() < tissue_count / 2:
        return Comparison(has_tissue=True)
    window, coarse_offset = list(matches.items())[errors_px.argmin()]
    exact = _match_window(first, second, window.scale(downsample), coarse_offset, downsample=1, tolerance_px=downsample)
    return Comparison(True, exact.offset or coarse_offset)


def _read_texture(scene: SlideBackend, downsample: int) -> np.ndarray:
    """Return a thumbnail's fine detail at unit local contrast, so that edges weigh little. Background is near 0."""
    size = Level.from_downsample(scene.levels[0].width, scene.levels[0].height, downsample)
    grey = convert_to_smooth_grey(scene.read_reduced(Box(0, 0, size.width, size.height), downsample)[0])
    detail = grey - cv2.GaussianBlur(grey, (0, 0), 1.5)
    return detail / np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), 2) + 0.1)


def _correlate_textures(first: np.ndarray, second: np.ndarray, x: int, y: int) -> float:
    """Return the correlation of two textures where they overlap, with the corner of `second` at `x`, `y`."""
    box = Box(x, y, second.shape[1], second.shape[0]).clip(first.shape[1], first.shape[0])
    if box is None:
        return 0
    first_part = first[box.y : box.y + box.height, box.x : box.x + box.width]
    second_part = second[box.y - y : box.y - y + box.height, box.x - x : box.x - x + box.width]
    return float((first_part * second_part).sum() / (np.linalg.norm(first_part) * np.linalg.norm(second_part) + 1e-6))


def find_overlaps(scenes: Sequence[SlideBackend]) -> dict[tuple[int, int], Offset]:
    """Return, by their indices, the offset of each pair of `scenes` that shows the same tissue."""
    pairs = list(combinations(range(len(scenes)), 2))
    side_px = np.clip(math.sqrt(SEARCH_BUDGET_PX / len(pairs)), *THUMBNAIL_RANGE_PX)
    longest_px = max(max(scene.levels[0].width, scene.levels[0].height) for scene in scenes)
    downsample = math.ceil(longest_px / side_px)
    textures = [_read_texture(scene, downsample) for scene in scenes]
    shape = tuple(cv2.getOptimalDFTSize(2 * max(texture.shape[axis] for texture in textures)) for axis in (0, 1))
    spectra = [np.fft.rfft2(texture, shape) for texture in textures]
    # Index i of a circular correlation is the shift i, or in its second half i less its length.
    y_shifts, x_shifts = (np.fft.fftfreq(length, 1 / length).round().astype(int) for length in shape)

    overlaps = {}
    for first, second in pairs:
        heights, widths = (
            (np.minimum(textures[first].shape[axis], shifts + textures[second].shape[axis]) - shifts.clip(0)).clip(0)
            for axis, shifts in enumerate((y_shifts, x_shifts))
        )
        areas_px = np.outer(heights, widths).clip(MIN_THUMBNAIL_OVERLAP_PX)
        significance = np.fft.irfft2(spectra[first] * spectra[second].conj(), shape) / np.sqrt(areas_px)
        row, column = np.unravel_index(significance.argmax(), shape)
        x, y = int(x_shifts[column]), int(y_shifts[row])
        if _correlate_textures(textures[first], textures[second], x, y) < MIN_THUMBNAIL_CORRELATION:
            continue
        estimate = (x * downsample, y * downsample)
        if offset := compare_overlap(scenes[first], scenes[second], estimate, tolerance_px=2 * downsample).offset:
            overlaps[first, second] = offset
    return overlaps
