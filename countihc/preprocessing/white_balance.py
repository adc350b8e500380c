"""White balance: a slide's white point, and the gains that correct a strong colour cast or low brightness."""

from dataclasses import dataclass

import cv2
import numpy as np

from countihc.preprocessing.morphology import dilate_mask, open_mask
from countihc.preprocessing.patches import read_patches
from countihc.preprocessing.tissue import Mask
from countihc.slides.backends.base import Patch
from countihc.slides.reader import Slide, View

type Gains = tuple[float, ...]

# The network is trained on white points within these limits, so such slides are not corrected.
MAX_CAST = 0.085
MIN_WHITE_LEVEL = 0.67 * 255
TARGET_WHITE_LEVEL = 245.0
SAMPLING_MPP = 2.0


@dataclass(frozen=True)
class WhitePoint:
    """The background colour after white balance, and each channel's gain, or None if no correction is needed."""

    background_rgb: tuple[float, ...]
    gains: Gains | None = None


def _compute_cast(colour: np.ndarray) -> float:
    return float(1 - colour.min() / colour.max())


def _is_within_limits(colour: np.ndarray) -> bool:
    return _compute_cast(colour) <= MAX_CAST and colour.max() >= MIN_WHITE_LEVEL


def _compute_correction(colour: np.ndarray) -> WhitePoint:
    if _is_within_limits(colour):
        return WhitePoint(tuple(colour.tolist()))
    level = float(colour.max()) if colour.max() >= MIN_WHITE_LEVEL else TARGET_WHITE_LEVEL
    return WhitePoint((level,) * 3, tuple((level / colour).tolist()))


def _estimate_gap_colour(slide: Slide, mask: Mask) -> np.ndarray:
    """Return the colour of the gaps between cells in `slide`, within `mask`, or grey if a stain may tint them."""
    patches = read_patches(slide.view(SAMPLING_MPP), mask)
    pixels = patches.rgb[patches.tissue].clip(1)
    brightness = pixels.sum(axis=1)
    brightest, bright = (
        pixels[brightness >= minimum].mean(axis=0) for minimum in np.quantile(brightness, [0.998, 0.97])
    )
    # The illumination has one hue, whereas a stain's tint increases from the brightest pixels to the next.
    tint_increase = float(np.ptp(bright / brightest))
    is_tinted = MAX_CAST < _compute_cast(brightest) < MAX_CAST + 3 * tint_increase
    return np.full(3, brightest.max()) if is_tinted else brightest


def estimate_white_point(
    slide: Slide, overview: np.ndarray, *, downsample: float, background_rgb: tuple[float, ...] | None
) -> WhitePoint:
    """Return the white point of `slide`, whose `overview` has the given `downsample`.

    `background_rgb` is the colour of the overview's flat background, or None if it has none.
    """
    if background_rgb and _is_within_limits(np.array(background_rgb)):
        return WhitePoint(background_rgb)
    padding = dilate_mask(open_mask(cv2.inRange(overview, (255,) * 3, (255,) * 3) > 0, 3), 5)
    brightest = _estimate_gap_colour(slide, Mask((~padding).view(np.uint8), downsample))
    # A flat area that contains brighter gaps is faint tissue.
    is_background = background_rgb is not None and (np.array(background_rgb) > 0.95 * brightest).all()
    return _compute_correction(np.array(background_rgb) if is_background else brightest)


def apply_white_balance(rgb: np.ndarray, gains: Gains) -> np.ndarray:
    """Return the 8-bit `rgb` with each channel multiplied by its factor in `gains`."""
    lookup_table = np.rint(np.arange(256)[:, None] * np.array(gains)).clip(0, 255).astype(np.uint8)
    return cv2.LUT(rgb, lookup_table[None])


class _BalancedView(View):
    def __init__(self, slide: Slide, mpp: float, gains: Gains) -> None:
        super().__init__(slide, mpp)
        self.gains = gains

    def read_patch(self, x: int, y: int, width: int, height: int) -> Patch:
        rgb, unscanned = super().read_patch(x, y, width, height)
        return apply_white_balance(rgb, self.gains), unscanned


def make_balanced_view(slide: Slide, mpp: float, gains: Gains | None) -> View:
    """Return a view of `slide` at `mpp` that is white-balanced by `gains`, or uncorrected if `gains` is None."""
    return _BalancedView(slide, mpp, gains) if gains else slide.view(mpp)
