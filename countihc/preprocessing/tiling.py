"""Non-overlapping tiles of a view that cover all its tissue."""

import cv2
import numpy as np

from countihc.preprocessing.tissue import Label, Mask
from countihc.slides.reader import View

MASK_STRIDE_PX = 4


def plan_tiles(view: View, mask: Mask, *, tile_px: int, step_px: int) -> np.ndarray:
    """Return the tiles (n, 4) of `view` as x, y, width and height, in row-major order.

    Each square of `tile_px` is cropped to the tissue in `mask`, at multiples of `step_px`.
    """
    tiles = []
    for top in range(0, view.height, tile_px):
        size = (-(-view.width // MASK_STRIDE_PX), -(-min(tile_px, view.height - top) // MASK_STRIDE_PX))
        band = mask.sample_grid(0, top // MASK_STRIDE_PX, *size, view.downsample * MASK_STRIDE_PX) == Label.TISSUE.value
        for left in range(0, view.width, tile_px):
            x, y, width, height = cv2.boundingRect(
                band[:, left // MASK_STRIDE_PX : (left + tile_px) // MASK_STRIDE_PX].view(np.uint8)
            )
            if width:
                start = np.array([x, y]) * MASK_STRIDE_PX // step_px * step_px
                end = -(-np.array([x + width, y + height]) * MASK_STRIDE_PX // step_px) * step_px
                tiles.append([*(start + (left, top)), *(end - start)])
    return np.array(tiles, np.int32).reshape(-1, 4)
