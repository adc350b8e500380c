"""Segmentation of tissue, and of pen, pigment and fold artefacts."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import cv2
import numpy as np

from countihc.io.files import write_bytes
from countihc.preprocessing.morphology import dilate_mask, make_disc_kernel, open_mask
from countihc.preprocessing.pen_marks import find_ink_over_tissue, find_pen_strokes
from countihc.preprocessing.stains import WHITE, compute_channel_range, compute_optical_density

MASK_MPP = 8.0
BAND_PX, BAND_HALO_PX = 256, 36
MAX_FLAT_RANGE = 4  # Grey levels within 40 µm. Even faint nuclei exceed this range.
MIN_STAINED_DENSITY = 0.018
MIN_BACKGROUND_LEVEL = 60
MIN_COMPONENT_PX = 12  # About eight cells: smaller components are dust, and thinner ones are edges.


class Label(IntEnum):
    """The values of a mask. Only cells in `TISSUE` are counted."""

    BACKGROUND = 0
    TISSUE = 1
    PEN = 2
    PIGMENT = 3
    FOLD = 4
    BLUR = 5


ARTEFACTS = (Label.PEN, Label.PIGMENT, Label.FOLD, Label.BLUR)


@dataclass(frozen=True)
class Mask:
    """Labels on a grid whose pixels are `downsample` level-0 pixels wide."""

    labels: np.ndarray
    downsample: float

    def sample_grid(self, x: int, y: int, width: int, height: int, downsample: float) -> np.ndarray:
        """Return the labels at the pixel centres of a rectangle on a grid with the given `downsample`.

        `x`, `y`, `width` and `height` are in that grid's pixels.
        """
        rows, columns = (
            ((np.arange(start, start + size) + 0.5) * downsample / self.downsample).astype(int).clip(0, limit - 1)
            for start, size, limit in ((y, height, self.labels.shape[0]), (x, width, self.labels.shape[1]))
        )
        window = self.labels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return window[rows - rows[0]][:, columns - columns[0]]

    def save(self, path: Path) -> None:
        """Write the labels to `path` as a PNG."""
        write_bytes(path, cv2.imencode(".png", self.labels)[1].tobytes())

    @classmethod
    def load(cls, path: Path, downsample: float) -> Mask:
        """Read the labels that `save` wrote to `path`, on a grid with the given `downsample`."""
        return cls(cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), cv2.IMREAD_UNCHANGED), downsample)


def compute_sampling_step(pixel_count: int) -> int:
    """Return the stride on both axes that reduces `pixel_count` to about 250,000."""
    return max(1, round((pixel_count / 250_000) ** 0.5))


def _compute_local_range(rgb: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    return cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))


def _find_coloured_background(sample: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """Return the `flat` pixels of `sample`, of any colour, if they are a large area and the brightest scanned."""
    scanned = compute_channel_range(sample)[0] < 255
    if not (flat & scanned).any():
        return sample[:0, 0]
    brightest = np.quantile(sample[scanned], 0.95, axis=0).clip(MIN_BACKGROUND_LEVEL)
    pixels = sample[flat & scanned & (sample >= 0.95 * brightest).all(axis=2)]
    return pixels if len(pixels) > max(12, 0.05 * scanned.sum()) else pixels[:0]


def estimate_background_rgb(overview: np.ndarray) -> tuple[float, ...] | None:
    """Return the colour of the flat, bright pixels of `overview`, or None if it has no background."""
    step = compute_sampling_step(overview.shape[0] * overview.shape[1])
    sample = overview[::step, ::step]
    flat = _compute_local_range(overview)[::step, ::step] <= MAX_FLAT_RANGE
    min_channel, max_channel = compute_channel_range(sample)
    bright = min_channel >= max(110, 0.8 * np.quantile(min_channel, 0.99))
    neutral = sample[flat & bright & (max_channel - min_channel < 45)]
    # Scanners pad with pure white, which must not be mistaken for the scanned background.
    pixels = neutral[compute_channel_range(neutral)[0] < 255]
    if len(pixels) <= 0.02 * len(neutral):
        coloured = _find_coloured_background(sample, flat)
        pixels = neutral = coloured if len(coloured) else neutral
    if len(neutral) < max(12, 0.002 * flat.size):
        return None
    brightness = pixels.sum(axis=1)
    return tuple(np.median(pixels[brightness >= np.median(brightness)], axis=0).tolist())


def _label_band(
    rgb: np.ndarray, strokes: np.ndarray, background_rgb: tuple[float, ...], median_red_density: float
) -> np.ndarray:
    red, green, blue = cv2.split(compute_optical_density(rgb, background_rgb))
    max_channel, min_channel = cv2.max(cv2.max(red, green), blue), cv2.min(cv2.min(red, green), blue)
    contrast = _compute_local_range(rgb)
    textured = contrast > MAX_FLAT_RANGE
    # Some exporters fill unscanned areas with pure black.
    padding = dilate_mask(open_mask(cv2.inRange(rgb, (0, 0, 0), (3, 3, 3)) > 0, 5), 5)
    stained = ((max_channel > MIN_STAINED_DENSITY) & textured | (max_channel - min_channel > 0.08)) & ~padding
    # Close gaps of up to 30 µm within tissue, without joining separate components.
    narrow_closing, wide_closing = (
        cv2.morphologyEx(stained.view(np.uint8), cv2.MORPH_CLOSE, make_disc_kernel(size)) for size in (3, 5)
    )
    tissue = narrow_closing | open_mask(wide_closing, 9)
    labels = np.where(padding, np.uint8(0), tissue)

    neutral = (min_channel > 0.55) & (blue < 1.1 * red) & (min_channel > 0.8 * max_channel)
    # No stain mixture has the hue of red or green ink. Blue ink has haematoxylin's, but is dark and uniform.
    green_ink = (cv2.min(red, blue) > 1.15 * green + 0.03) & (blue > 0.5 * red)
    red_ink = (cv2.min(green, blue) > 0.45) & (red < 0.25 * green)
    bluish = (red > 0.35) & (red > 1.25 * blue)
    blue_ink = open_mask(bluish & (red > 0.5) & (contrast < 20), 7)
    fold = (red > max(0.3, 2.2 * median_red_density)) & (red > blue)
    pen = open_mask(green_ink | red_ink, 4) | open_mask(neutral, 9) | (dilate_mask(blue_ink, 41) & open_mask(bluish, 5))
    pen = dilate_mask(pen, 5) | strokes
    artefacts = (
        (Label.FOLD, open_mask(fold, 3)),
        (Label.PIGMENT, dilate_mask(open_mask(neutral, 4), 3)),
        (Label.PEN, pen),
    )
    for label, artefact_mask in artefacts:
        labels[artefact_mask & ~padding & ((labels > 0) | (min_channel > 0.3))] = label
    return labels


def _remove_short_folds(labels: np.ndarray) -> None:
    """Relabel as tissue each fold in `labels` that is not a long band, since it is a cluster of dense nuclei."""
    contours, _ = cv2.findContours(
        (labels == Label.FOLD.value).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE
    )
    for contour in contours:
        width, length = sorted(cv2.minAreaRect(contour)[1])
        if length * MASK_MPP < 300 or length < 5 * (width + 1):
            x, y, w, h = cv2.boundingRect(contour)
            inside = cv2.drawContours(np.zeros((h, w), np.uint8), [contour], -1, 1, cv2.FILLED, offset=(-x, -y))
            window = labels[y : y + h, x : x + w]
            window[(inside > 0) & (window == Label.FOLD.value)] = Label.TISSUE


def _remove_dust(labels: np.ndarray) -> None:
    contours, _ = cv2.findContours((labels > 0).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    sizes = (cv2.boundingRect(contour)[2:] for contour in contours)
    dust = [
        contour for contour, (w, h) in zip(contours, sizes, strict=True) if w * h < MIN_COMPONENT_PX or min(w, h) < 3
    ]
    cv2.drawContours(labels, dust, -1, 0, cv2.FILLED)


def _remove_background_ink(labels: np.ndarray) -> None:
    """Relabel as background the ink in `labels` that covers no tissue, and the ink's faint fringe."""
    ink = labels == Label.PEN.value
    if not ink.any():
        return
    tissue = (labels > 0) & ~ink
    fringe = tissue & dilate_mask(ink, 9) & ~open_mask(tissue, 5)
    labels[ink | fringe] = Label.BACKGROUND
    labels[find_ink_over_tissue(ink | fringe, tissue & ~fringe)] = Label.PEN


def sample_tissue_pixels(overview: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    """Return up to about 250,000 evenly spaced pixels (1, n, 3) of `overview` within the mask `tissue`."""
    step = compute_sampling_step(int(np.count_nonzero(tissue)))
    return overview[::step, ::step][tissue[::step, ::step]][None]


def segment_tissue(
    overview: np.ndarray, *, background_rgb: tuple[float, ...] | None = None, threads: int = 1
) -> np.ndarray:
    """Return the labels of `overview`, which is at `MASK_MPP`.

    `background_rgb` is estimated if it is None. Bands of rows are labelled on `threads` threads.
    """
    background = background_rgb or estimate_background_rgb(overview) or WHITE
    strokes = find_pen_strokes(overview, background)
    red_levels, is_ink = overview[::4, ::4, 0], strokes[::4, ::4]
    is_stained = (red_levels < background[0] * 0.94) & ~is_ink
    stained_levels = red_levels[is_stained]
    median_red_density = (
        float(np.log10(background[0] / max(1, np.median(stained_levels)))) if stained_levels.size else 0
    )
    labels = np.zeros(overview.shape[:2], np.uint8)

    def label_rows(top: int) -> None:
        first_row = max(0, top - BAND_HALO_PX)
        rows = slice(first_row, top + BAND_PX + BAND_HALO_PX)
        band = _label_band(overview[rows], strokes[rows], background, median_red_density)
        labels[top : top + BAND_PX] = band[top - first_row : top - first_row + BAND_PX]

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(label_rows, range(0, len(overview), BAND_PX)))
    _remove_short_folds(labels)
    _remove_background_ink(labels)
    _remove_dust(labels)
    return labels
