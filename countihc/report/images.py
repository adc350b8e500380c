"""Images for the pages: a data URL, with the box that it covers in level-0 pixels."""

import base64
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike

from countihc.slides.reader import View

type ImageLayer = dict[str, Any]

QUALITY_OPTIONS = {"jpeg": cv2.IMWRITE_JPEG_QUALITY, "webp": cv2.IMWRITE_WEBP_QUALITY}
BLOCK_PX = 1024  # In the pixels of the level that is read.


def make_data_url(content: bytes, image_format: str) -> str:
    """Return the data URL of `content`, which is a file in `image_format`."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def encode_image(bgr: np.ndarray, image_format: str, *, quality: int = 78) -> str:
    """Return `bgr`, with or without alpha, as a data URL in `image_format`: `png`, or `jpeg` or `webp` of `quality`."""
    options = [QUALITY_OPTIONS[image_format], quality] if image_format in QUALITY_OPTIONS else []
    return make_data_url(cv2.imencode(f".{image_format}", bgr, options)[1].tobytes(), image_format)


def crop_view(view: View, centre: ArrayLike, size_px: ArrayLike) -> ImageLayer:
    """Return the rectangle of `size_px` around `centre`, both in level-0 pixels, moved and shrunk to fit `view`."""
    view_size = np.array([view.width, view.height])
    size = np.rint(np.array(size_px) / view.downsample).astype(int).clip(1, view_size)
    corner = (np.array(centre) / view.downsample - size / 2).clip(0, view_size - size).astype(int)
    (left, top), (width, height) = corner.tolist(), size.tolist()
    # Read in blocks, so that a slide with no pyramid is never in memory at full resolution.
    pixels = np.empty((height, width, 3), np.uint8)
    block_px = max(16, round(BLOCK_PX / view.ratio))
    for y in range(0, height, block_px):
        for x in range(0, width, block_px):
            block = pixels[y : y + block_px, x : x + block_px]
            block[:] = view.read(left + x, top + y, block.shape[1], block.shape[0])
    box = np.concatenate([corner, size]) * view.downsample
    return {"box": box.tolist(), "image": encode_image(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), "jpeg")}
