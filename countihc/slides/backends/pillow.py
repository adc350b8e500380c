"""The backend for plain images, such as camera fields, which are decoded in full."""

import re
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from countihc.errors import SlideError
from countihc.slides.backends.base import Level, Patch, SlideBackend, make_corruption_error
from countihc.slides.backends.colour import apply_alpha, convert_to_8_bit, estimate_white_level

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PLAIN_PIXELS = 150_000_000
SIGNATURES = {"Jpeg": rb"\xff\xd8\xff", "Png": rb"\x89PNG", "Bmp": rb"BM", "WebP": rb"RIFF....WEBP"}
PNG_DEPTH_OFFSET = 24


def validate_untiled_size(width: int, height: int) -> None:
    """Raise `SlideError` if an untiled image of `width` by `height` is too large to decode in memory."""
    if width * height > MAX_PLAIN_PIXELS:
        raise SlideError(
            "unsupported",
            f"An image without tiles is limited to {MAX_PLAIN_PIXELS // 10**6} megapixels, and this one is "
            f"{width} x {height}: save it as a tiled TIFF.",
        )


class ArrayBackend(SlideBackend):
    """Pixels in memory. They have no pixel size, since a JPEG's or PNG's dpi is a print resolution."""

    name = "pillow"

    def __init__(self, pixels: np.ndarray, unscanned: np.ndarray | None = None) -> None:
        self.pixels = pixels
        self.unscanned = unscanned
        self.levels = [Level(1, pixels.shape[1], pixels.shape[0])]

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Patch:
        window = np.s_[y : y + height, x : x + width]
        return self.pixels[window], None if self.unscanned is None else self.unscanned[window]


def detect_plain_format(header: bytes) -> str | None:
    """Return Pillow's name for the format of a file that starts with `header`, or None if it is no plain image."""
    return next((name for name, signature in SIGNATURES.items() if re.match(signature, header, re.DOTALL)), None)


def read_plain_image(path: Path, format_name: str, header: bytes) -> ArrayBackend:
    """Decode `path`, of the detected `format_name` and `header`. Transparent pixels are unscanned."""
    # `Image.open` has a size limit that can be set only for the whole process. A format's own class has none.
    image_class = getattr(import_module(f"PIL.{format_name}ImagePlugin"), f"{format_name}ImageFile")
    try:
        with image_class(path) as image:
            validate_untiled_size(*image.size)
            is_16_bit = format_name == "Png" and header[PNG_DEPTH_OFFSET] == 16
            return ArrayBackend(*(_decode_16_bit_png(path) if is_16_bit else _decode_image(image)))
    except (OSError, SyntaxError, ValueError, RuntimeError) as error:
        raise make_corruption_error("The image", error) from None


def _decode_image(image: Image) -> Patch:
    if not image.has_transparency_data:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB")), None
    rgba = np.asarray(image.convert("RGBA"))
    return apply_alpha(rgba[..., :3].copy(), rgba[..., 3])


def _decode_16_bit_png(path: Path) -> Patch:
    """Decode `path` with imagecodecs. Pillow keeps only the high byte, which is nearly empty in 12-bit data."""
    import imagecodecs

    samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    colour = samples[..., :3] if samples.shape[2] >= 3 else samples[..., :1].repeat(3, axis=2)
    rgb = convert_to_8_bit(colour, estimate_white_level([colour[::4, ::4]]))
    has_alpha = samples.shape[2] in (2, 4)
    return apply_alpha(rgb, samples[..., -1] >> 8) if has_alpha else (rgb, None)
