"""The interface of a slide backend, and the geometry and patch operations that all backends use."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from countihc.errors import SlideError

COLOUR_POLICY = "pixels as stored; ICC profiles are not applied"
SCALE_TOLERANCE = 0.04
MAX_SIDE_MM = 100
CHUNK_PX = 2048
# RGB pixels that are white where unscanned, and the mask of the unscanned pixels if there are any.
Patch = tuple[np.ndarray, np.ndarray | None]


class Box(NamedTuple):
    """A rectangle of pixels."""

    x: int
    y: int
    width: int
    height: int

    def clip(self, width: int, height: int) -> Box | None:
        """Return the intersection with an image of `width` by `height`, or None if it is empty."""
        left, top = max(self.x, 0), max(self.y, 0)
        right, bottom = min(self.x + self.width, width), min(self.y + self.height, height)
        return Box(left, top, right - left, bottom - top) if left < right and top < bottom else None

    def expand(self, margin: int) -> Box:
        """Return the box extended by `margin` on every side."""
        return Box(self.x - margin, self.y - margin, self.width + 2 * margin, self.height + 2 * margin)

    def scale(self, factor: float) -> Box:
        """Return the box with its coordinates multiplied by `factor`, and at least one pixel in size."""
        left, top = round(self.x * factor), round(self.y * factor)
        right, bottom = round((self.x + self.width) * factor), round((self.y + self.height) * factor)
        return Box(left, top, max(1, right - left), max(1, bottom - top))


def get_bounds(boxes: Sequence[Box]) -> Box:
    """Return the smallest rectangle that holds all of `boxes`."""
    left, top = min(box.x for box in boxes), min(box.y for box in boxes)
    right, bottom = max(box.x + box.width for box in boxes), max(box.y + box.height for box in boxes)
    return Box(left, top, right - left, bottom - top)


@dataclass(frozen=True)
class Level:
    """One resolution of a pyramid."""

    downsample: float
    width: int
    height: int

    @classmethod
    def from_downsample(cls, width: int, height: int, downsample: float) -> Level:
        """Return the level of a `width` by `height` image at `downsample`.

        The size is rounded down, since a last, partial pixel would include padding.
        """
        return cls(downsample, max(1, int(width / downsample)), max(1, int(height / downsample)))

    @classmethod
    def from_size(cls, size: tuple[int, int], full_size: tuple[int, int]) -> Level:
        """Return the level of `size` in an image of `full_size`. Writers round `size`, or pad it to whole tiles."""
        ratio = max(full_size) / max(size)
        integer_ratio = max(1, round(ratio))
        if _is_reduction(size, full_size, integer_ratio):
            return cls(integer_ratio, *size)
        if _is_reduction(size, full_size, ratio) and (size[0] % 16 or size[1] % 16):
            return cls(ratio, *size)
        # Padding makes a level's size ratio too small, and padding of level 0 makes it slightly too large.
        min_downsample = 0.9 * max(full_size[0] / size[0], full_size[1] / size[1])
        power = 2 ** max(1, math.ceil(math.log2(min_downsample)))
        return cls(power, min(size[0], math.ceil(full_size[0] / power)), min(size[1], math.ceil(full_size[1] / power)))


def _is_reduction(size: tuple[int, int], full_size: tuple[int, int], downsample: float) -> bool:
    return all(abs(side / downsample - reduced_side) <= 2 for side, reduced_side in zip(full_size, size, strict=True))


class SlideBackend(ABC):
    """Thread-safe access to a file's pixels. The first level is the full resolution."""

    name: str
    levels: list[Level]
    mpp: tuple[float, float] | None = None
    missing_mpp_reason = "The file states no usable pixel size"
    origin = (0, 0)  # Where QuPath's coordinates start, in level-0 pixels.
    bounds_size: tuple[int, int] | None = None  # The scanned bounds' width and height, if in the metadata.
    scenes: tuple[Box, ...] = ()  # In level-0 pixels. Empty unless the file has several.
    has_unpositioned_scenes = False  # True if the scenes are in file order, not at their physical positions.
    stage_position_um: tuple[float, float] | None = None  # Of a single scene, if in the metadata.

    @abstractmethod
    def read(self, level: int, x: int, y: int, width: int, height: int) -> Patch:
        """Return the patch of `width` by `height` at `x`, `y`, in the pixels of `level` and within its bounds."""

    def close(self) -> None:  # noqa: B027
        """Release the file, if there is one."""

    def select_level(self, downsample: float) -> int:
        """Return the index of the coarsest level that is at least as fine as `downsample`."""
        candidates = [index for index, level in enumerate(self.levels) if level.downsample <= downsample]
        return max(candidates, key=lambda index: round(math.log(self.levels[index].downsample), 2), default=0)

    def read_reduced(self, box: Box, downsample: float, *, level: int | None = None) -> Patch:
        """Return `box` at `downsample`, resampled in chunks from a finer `level`. Out of bounds is unscanned."""
        level = self.select_level(downsample) if level is None else level
        finer_level = self.levels[level]
        ratio = downsample / finer_level.downsample
        step = max(1, int(CHUNK_PX / ratio))
        mosaic = Mosaic(box)
        right, bottom = box.x + box.width, box.y + box.height
        for y, x in product(range(box.y, bottom, step), range(box.x, right, step)):
            chunk = Box(x, y, min(step, right - x), min(step, bottom - y))
            if stored_box := chunk.scale(ratio).clip(finer_level.width, finer_level.height):
                target = stored_box.scale(1 / ratio)
                mosaic.paste(
                    resize_patch(self.read(level, *stored_box), target.width, target.height), target.x, target.y
                )
        return mosaic.get_patch()


class Mosaic:
    """A patch assembled from tiles. Pixels that no tile covers are unscanned."""

    def __init__(self, box: Box) -> None:
        self.box = box
        self.rgb = np.empty((box.height, box.width, 3), np.uint8)
        self.unscanned = np.ones((box.height, box.width), bool)

    def paste(self, tile: Patch, x: int, y: int) -> None:
        """Copy the scanned pixels of `tile`, whose corner is at `x`, `y`, into the mosaic."""
        rgb, unscanned = tile
        left, top = x - self.box.x, y - self.box.y
        overlap = Box(left, top, rgb.shape[1], rgb.shape[0]).clip(self.box.width, self.box.height)
        if overlap is None:
            return
        target = np.s_[overlap.y : overlap.y + overlap.height, overlap.x : overlap.x + overlap.width]
        tile_window = np.s_[
            overlap.y - top : overlap.y - top + overlap.height, overlap.x - left : overlap.x - left + overlap.width
        ]
        if unscanned is None:
            self.rgb[target] = rgb[tile_window]
            self.unscanned[target] = False
        else:
            np.copyto(self.rgb[target], rgb[tile_window], where=~unscanned[tile_window][..., None])
            self.unscanned[target] &= unscanned[tile_window]

    def get_patch(self) -> Patch:
        """Return the assembled patch."""
        return fill_unscanned(self.rgb, self.unscanned)


def fill_unscanned(rgb: np.ndarray, unscanned: np.ndarray) -> Patch:
    """Return a patch of `rgb` in which the `unscanned` pixels are white."""
    if not unscanned.any():
        return rgb, None
    white = cv2.cvtColor(unscanned.view(np.uint8) * np.uint8(255), cv2.COLOR_GRAY2RGB)
    return rgb | white, unscanned


def resize_patch(patch: Patch, width: int, height: int) -> Patch:
    """Return `patch` averaged down to `width` by `height`. A pixel is unscanned if over half of its area is."""
    rgb, unscanned = patch
    if rgb.shape[:2] == (height, width):
        return patch
    rgb = cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)
    if unscanned is None:
        return rgb, None
    return rgb, cv2.resize(unscanned.view(np.uint8), (width, height), interpolation=cv2.INTER_AREA) > 0


def make_corruption_error(subject: str, cause: object) -> SlideError:
    """Return the error for `subject`, a file or a part of one, that fails to decode because of `cause`."""
    return SlideError("unreadable", f"{subject} is damaged or cut short ({cause}): copy or scan the slide again.")
