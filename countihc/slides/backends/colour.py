"""Conversion of stored samples to 8-bit RGB: bit depths, colour spaces and channel order."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import cv2
import numpy as np

from countihc.errors import SlideError
from countihc.slides.backends.base import Patch, fill_unscanned

REC_601_LUMA = (0.299, 0.587, 0.114)
# The codes for black and white in luma, then for zero and the top in each chroma: TIFF's ReferenceBlackWhite.
FULL_RANGE = (0.0, 255.0, 128.0, 255.0, 128.0, 255.0)
COLOUR_NAME_PATTERNS = (r"\b(r|red)\b", r"\b(g|green)\b", r"\b(b|blue)\b")
UNNAMED_CHANNEL_PATTERN = r"((channel|ch|c)?[\W\d_]*|(tl )?bright ?field.*|bf\b.*)"


def estimate_white_level(samples: Sequence[np.ndarray]) -> float:
    """Return the value of full brightness in `samples` that are deeper than 8 bits.

    Metadata often gives the container's depth instead of the camera's. A brightfield image is exposed to over half of
    its range, so its brightest samples give the depth.
    """
    values = np.nan_to_num(np.concatenate([sample.ravel() for sample in samples]).astype(np.float32))
    darkest, brightest = np.quantile(values, [0.1, 0.999])
    if darkest < 0:
        raise SlideError("unsupported", "The image has negative values, so it is not brightfield: export it as RGB.")
    if samples[0].dtype.kind == "f":
        brightest /= 1.25  # Flat-field correction takes the background slightly past 1.
        if brightest <= 1:
            return 1.0
    return 2 ** max(8, math.ceil(math.log2(brightest + 1))) - 1


def convert_to_8_bit(samples: np.ndarray, white_level: float) -> np.ndarray:
    """Return `samples` scaled so that `white_level` is 255."""
    if samples.dtype == np.uint8 and white_level == 255:
        return samples
    scaled = np.nan_to_num(samples.astype(np.float32)) * np.float32(255 / white_level)
    return scaled.round().clip(0, 255).astype(np.uint8)


def convert_ycbcr_to_rgb(
    samples: np.ndarray, *, luma: Sequence[float] = REC_601_LUMA, reference: Sequence[float] = FULL_RANGE
) -> np.ndarray:
    """Return RGB from 8-bit YCbCr `samples`. The `luma` coefficients and `reference` range default to JPEG's."""
    red, green, blue = luma
    red_row, blue_row = np.array([1, 0, 2 - 2 * red]), np.array([1, 2 - 2 * blue, 0])
    green_row = (np.array([1, 0, 0]) - red * red_row - blue * blue_row) / green
    zero, top = np.array(reference[::2]), np.array(reference[1::2])
    matrix = np.stack([red_row, green_row, blue_row]) * np.array([255, 127, 127]) / (top - zero)
    return cv2.transform(samples, np.column_stack([matrix, -matrix @ zero]))


@cache
def _build_lab_transform() -> Any:
    from PIL import ImageCms

    return ImageCms.buildTransform(ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB"), "LAB", "RGB")


def convert_lab_to_rgb(samples: np.ndarray, *, is_signed: bool) -> np.ndarray:
    """Return sRGB from 8-bit CIE Lab `samples` under D50. Unless `is_signed`, a and b are offset by 128."""
    from PIL import Image

    if not is_signed:
        samples = samples ^ np.array([0, 128, 128], np.uint8)
    lab = Image.frombytes("LAB", (samples.shape[1], samples.shape[0]), samples.tobytes())
    return np.asarray(_build_lab_transform().apply(lab))


def convert_cmyk_to_rgb(samples: np.ndarray) -> np.ndarray:
    """Return RGB from 8-bit CMYK `samples`, as the product of the inks' transmittances."""
    black = cv2.cvtColor(255 - samples[..., 3], cv2.COLOR_GRAY2RGB)
    return cv2.multiply(255 - samples[..., :3], black, scale=1 / 255)


def apply_alpha(rgb: np.ndarray, alpha: np.ndarray) -> Patch:
    """Return a patch of `rgb` that is unscanned where `alpha` is under 128."""
    return fill_unscanned(rgb, alpha < 128)


def find_rgb_channels(names: Sequence[str]) -> list[int]:
    """Return the indices of red, green and blue in the channel `names`. Three unnamed channels are RGB."""
    names = [name.strip().lower().replace("_", " ") for name in names]
    indices_by_colour = [
        [index for index, name in enumerate(names) if re.search(pattern, name)] for pattern in COLOUR_NAME_PATTERNS
    ]
    if all(len(indices) == 1 for indices in indices_by_colour):
        return [indices[0] for indices in indices_by_colour]
    if len(names) == 3 and all(re.fullmatch(UNNAMED_CHANNEL_PATTERN, name) for name in names):
        return [0, 1, 2]
    if len(names) == 1:
        raise SlideError(
            "unsupported",
            "The image is greyscale, or does not mark its pages as colours: give the colour scan, as RGB.",
        )
    formatted_names = ", ".join(name or "unnamed" for name in names[:8])
    raise SlideError(
        "unsupported",
        f"The image has {len(names)} channels ({formatted_names}), as in fluorescence, and not the red, green and "
        "blue of brightfield: give a brightfield scan.",
    )


def is_ycbcr(windows: Sequence[np.ndarray]) -> bool:
    """Return whether `windows` (n, 3) that were decoded as RGB hold YCbCr.

    Chroma stays near 128 and varies far less than luma. Brightfield RGB does not, since the background is bright in
    green and blue, and the stains absorb both.
    """
    textured_windows = [window for window in windows if window[:, 0].std() > 5]
    samples = np.concatenate(textured_windows or windows)
    chroma = np.median(samples[:, 1:], axis=0)
    channel_std = samples.std(axis=0)
    is_centred = np.abs(chroma - 128).max() < 40
    is_bright = np.quantile(samples[:, 0], 0.95) > chroma.max() + 10
    return bool(is_centred and is_bright and channel_std[1:].max() <= 0.6 * channel_std[0] + 2)


def is_converted_twice(windows: Sequence[np.ndarray]) -> bool:
    """Return whether `windows` (n, 3) hold RGB that was decoded as YCbCr, which clips pale pixels to magenta."""
    red, green, blue = np.concatenate(windows).T
    return bool(np.mean((red >= 250) & (blue >= 250) & (green > 80) & (green < 150)) > 0.5)
