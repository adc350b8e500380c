"""Map tiles. At level n, a tile's pixel is 2**n level-0 pixels wide."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from countihc.preprocessing.tissue import ARTEFACTS, Label, Mask
from countihc.review.cell_edits import get_class_indices
from countihc.scoring.scorer import SlideCounts
from countihc.slides.reader import Slide

TILE_PX, MAX_LEVEL = 512, 14
MAX_DOWNSCALE_FACTOR = 8  # The maximum ratio of pyramid pixels to tile pixels, along one side.
MAX_CELL_LAYER_MPP = 2.5
MARGIN_PX = 12  # A dot near a tile's edge shows on the next tile too.
UNSCORED_CLASS_OFFSET = 3  # Added to the class index outside the scored area and the controls.
TISSUE_BGRA, ARTEFACT_BGRA = (115, 158, 0, 255), (167, 121, 204, 150)


@dataclass(frozen=True)
class Tile:
    """The coordinates of a tile."""

    level: int
    column: int
    row: int

    @property
    def downsample(self) -> int:
        """The width of a tile pixel, in level-0 pixels."""
        return int(2**self.level)

    @property
    def origin(self) -> np.ndarray:
        """The top-left corner, in pixels of the tile's level."""
        return np.array([self.column, self.row]) * TILE_PX


def get_coarsest_level(slide: Slide) -> int:
    """Return the highest level at which tiles of `slide` are rendered. Above it, the page shows the overview."""
    return int(math.log2(slide.source.levels[-1].downsample * MAX_DOWNSCALE_FACTOR * 1.05))


def render_image_tile(slide: Slide, tile: Tile) -> bytes:
    """Return `tile` of `slide` as a JPEG."""
    view = slide.view(slide.mpp * tile.downsample)
    scale = tile.downsample / view.downsample
    start = tile.origin * scale
    origin, side_px = np.floor(start).astype(int), math.ceil(TILE_PX * scale) + (scale != 1)
    pixels = view.read(int(origin[0]), int(origin[1]), side_px, side_px)
    if scale != 1:  # A view's downsample only approximates the requested one.
        matrix = np.column_stack([np.eye(2) * scale, start - origin + (scale - 1) / 2])
        options = {"flags": cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, "borderMode": cv2.BORDER_REPLICATE}
        pixels = cv2.warpAffine(pixels, matrix, (TILE_PX, TILE_PX), **options)
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 88])[1].tobytes()


def render_mask_tile(mask: Mask, tile: Tile, *, artefacts: bool) -> bytes:
    """Return `tile` of `mask` as a PNG: the tissue's border, or with `artefacts` the excluded artefacts."""
    left, top = (tile.origin - 1).tolist()
    labels = mask.sample_grid(left, top, TILE_PX + 2, TILE_PX + 2, tile.downsample)
    if artefacts:
        is_visible, colour = labels >= min(ARTEFACTS), ARTEFACT_BGRA
    else:
        tissue = (labels == Label.TISSUE.value).view(np.uint8)
        is_visible, colour = cv2.morphologyEx(tissue, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)) > 0, TISSUE_BGRA
    # `sample_grid` repeats the mask's edge beyond the image.
    row_count, column_count = np.ceil(np.array(mask.labels.shape) * mask.downsample / tile.downsample).astype(int)
    is_visible[max(0, row_count - top) :] = is_visible[:, max(0, column_count - left) :] = False
    image = np.zeros((TILE_PX, TILE_PX, 4), np.uint8)
    image[is_visible[1:-1, 1:-1]] = colour
    return cv2.imencode(".png", image)[1].tobytes()


def build_cell_tile(counts: SlideCounts, tile: Tile) -> dict[str, list[int]]:
    """Return the nuclei of `counts` in `tile`: coordinates in tenths of a tile pixel, and class indices."""
    left, top = (tile.origin - MARGIN_PX) * tile.downsample
    right, bottom = (tile.origin + TILE_PX + MARGIN_PX) * tile.downsample
    indices = counts.nuclei.find_indices_within(left, top, right, bottom)
    tile_nuclei = counts.nuclei[indices]
    classes = get_class_indices(tile_nuclei)
    if counts.partition.is_scored is not None:
        classes[~counts.partition.is_scored[indices]] += UNSCORED_CLASS_OFFSET
    x, y = np.rint(10 * (np.stack([tile_nuclei.x, tile_nuclei.y]) / tile.downsample - tile.origin[:, None])).astype(int)
    return {"x": x.tolist(), "y": y.tolist(), "classes": classes.tolist()}
