"""The backend for Zeiss CZI, through czifile, with every scene at its stage position."""

import logging
import math
import struct
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import czifile
import numpy as np

from countihc.errors import SlideError
from countihc.slides.backends.base import (
    Box,
    Level,
    Mosaic,
    Patch,
    SlideBackend,
    get_bounds,
    make_corruption_error,
    resize_patch,
)
from countihc.slides.backends.colour import convert_to_8_bit, estimate_white_level, find_rgb_channels
from countihc.slides.backends.sampling import select_sharpest_plane
from countihc.slides.backends.scenes import SceneCanvas
from countihc.slides.backends.validated_pyramid import ValidatedPyramid

CZI_ERRORS = (ValueError, RuntimeError, IndexError, KeyError, SyntaxError, EOFError, OSError, struct.error)
BIT_DEPTH_SAMPLE_COUNT = 6  # Subblocks that are read to estimate the bit depth.
MAX_CACHED_SUBBLOCKS = 24  # A scanner's subblocks are about 12 MB each.

logging.getLogger("czifile").setLevel(logging.CRITICAL)  # Its errors are reported as a slide's `reason`.

# A tile: the directory entry of a colour subblock, or one each for red, green and blue.
Tile = tuple[Any, ...]


def open_czi(path: Path) -> SlideBackend:
    """Return a backend for all scenes of the CZI `path`, each in its sharpest focal plane, without the label."""
    with ExitStack() as cleanup:
        try:
            czi = cleanup.enter_context(czifile.CziFile(path))
            czi.set_lock(True)
            _validate_directory(czi)
            scenes = [select_sharpest_plane(_list_focal_planes(czi, image)) for image in czi.scenes.values()]
            canvas = get_bounds([scene.bounds for scene in scenes])
            boxes = [_convert_to_level(scene.bounds, canvas, 1) for scene in scenes]
            source = SceneCanvas([ValidatedPyramid(scene) for scene in scenes], boxes)
        except (*CZI_ERRORS, MemoryError) as error:  # A corrupt header may request any allocation size.
            raise make_corruption_error("The CZI", error) from None
        cleanup.pop_all()
    return source


def _validate_directory(czi: czifile.CziFile) -> None:
    """Raise if the subblock directory of `czi` is incomplete, since czifile would silently omit subblocks."""
    directory = czifile.CziSegment(czi, czi.header.directory_position).data()
    if not isinstance(directory, czifile.CziSubBlockDirectorySegmentData) or not directory.entries:
        raise ValueError("it has no directory of tiles")
    if czi.header.file_part or len(directory.entries) != len(czi.subblock_directory):
        raise SlideError("unsupported", "The CZI is one of a set of files: save the set as a single CZI.")
    if max(entry.file_position for entry in directory.entries) >= czi.filesize:
        raise ValueError("its tiles run past the end of the file")


def _get_start(entry: Any, axis: str) -> int:
    return entry.start[entry.dims.index(axis)] if axis in entry.dims else 0


def _get_stage_box(entry: Any) -> Box:
    """Return the box of the subblock `entry` on the stage, in level-0 pixels."""
    size = dict(zip(entry.dims, entry.shape, strict=True))
    return Box(_get_start(entry, "X"), _get_start(entry, "Y"), size["X"], size["Y"])


def _find_colour_channels(image: Any) -> list[int]:
    """Return the index of the colour channel of `image`, or the indices of its red, green and blue channels."""
    channel_indices = sorted({_get_start(entry, "C") for entry in image.directory_entries})
    if image.pixeltype.samples >= 3 and len(channel_indices) == 1:
        return channel_indices
    names = list(image.channels) if len(image.channels) == len(channel_indices) else [""] * len(channel_indices)
    return [channel_indices[index] for index in find_rgb_channels(names)]


def _list_tiles(entries: Sequence[Any], channels: Sequence[int], z: int) -> list[Tile]:
    """Return the tiles of the focal plane `z` in drawing order."""
    entries_by_box: dict[Box, dict[int, Any]] = defaultdict(dict)
    for entry in sorted(entries, key=lambda entry: entry.mosaic_index):
        if _get_start(entry, "Z") == z:
            entries_by_box[_get_stage_box(entry)][_get_start(entry, "C")] = entry
    if any(channel not in by_channel for by_channel in entries_by_box.values() for channel in channels):
        raise ValueError("a tile lacks one of its colours")
    return [tuple(by_channel[channel] for channel in channels) for by_channel in entries_by_box.values()]


def _list_focal_planes(czi: czifile.CziFile, image: Any) -> list[CziScene]:
    if extra_axes := [axis for axis, size in image.sizes.items() if size > 1 and axis not in "CZYXS"]:
        raise SlideError(
            "unsupported",
            f"The CZI holds a series of images of the same place (along {', '.join(extra_axes)}): export one of them.",
        )
    channels = _find_colour_channels(image)
    planes = []
    for z in sorted({_get_start(entry, "Z") for entry in image.directory_entries}):
        levels = [_list_tiles(level.directory_entries, channels, z) for level in image.levels]
        planes.append(CziScene(czi, [tiles for tiles in levels if tiles], mpp=image.mpp))
    return planes


def _compute_downsample(tiles: Sequence[Tile]) -> int:
    """Return the downsample of the largest of `tiles`, since the sizes of those at the edge are rounded."""
    entry = max((tile[0] for tile in tiles), key=lambda entry: entry.stored_size)
    return round(max(entry.shape) / max(entry.stored_shape))


class CziScene(SlideBackend):
    """One focal plane of one scene, with the origin at the scene's corner."""

    name = "czifile"

    def __init__(self, czi: czifile.CziFile, tiles: list[list[Tile]], *, mpp: tuple[float, float] | None) -> None:
        self.czi = czi
        self.tiles = tiles
        self.mpp = mpp
        self.bounds = get_bounds([_get_stage_box(tile[0]) for tile in tiles[0]])
        downsamples = [1, *(_compute_downsample(level) for level in tiles[1:])]
        self.levels = [
            Level.from_downsample(self.bounds.width, self.bounds.height, downsample) for downsample in downsamples
        ]
        self.boxes = [
            np.array([_convert_to_level(_get_stage_box(tile[0]), self.bounds, downsample) for tile in level])
            for level, downsample in zip(tiles, downsamples, strict=True)
        ]

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Patch:
        left, top, tile_width, tile_height = self.boxes[level].T
        is_overlapping = (left < x + width) & (left + tile_width > x) & (top < y + height) & (top + tile_height > y)
        mosaic = Mosaic(Box(x, y, width, height))
        for index in np.flatnonzero(is_overlapping).tolist():
            box = Box(*self.boxes[level][index].tolist())
            tile = _decode_tile(self, level, index)
            # At a reduced level the stored size is exact, and the computed one may be off by a pixel.
            mosaic.paste(tile if level else resize_patch(tile, box.width, box.height), box.x, box.y)
        return mosaic.get_patch()

    def close(self) -> None:
        _decode_tile.cache_clear()
        self.czi.close()

    def read_samples(self, tile: Tile) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the RGB samples (height, width, 3) of `tile`, and its mask of valid pixels if it has one."""
        try:
            subblocks = [entry.read_segment_data(self.czi) for entry in tile]
            if not all(isinstance(subblock, czifile.CziSubBlockSegmentData) for subblock in subblocks):
                raise ValueError("it was deleted")
            parts = [subblock.data() for subblock in subblocks]
            samples = np.concatenate([part.reshape(part.shape[-3:]) for part in parts], axis=2)
            return samples[..., :3], subblocks[0].mask()
        except CZI_ERRORS as error:
            raise make_corruption_error("A tile", error) from None

    @cached_property
    def white_level(self) -> float:
        """The value of full brightness."""
        tiles = self.tiles[0]
        if tiles[0][0].dtype == np.uint8:
            return 255
        sampled_tiles = tiles[:: math.ceil(len(tiles) / BIT_DEPTH_SAMPLE_COUNT)]
        return estimate_white_level([self.read_samples(tile)[0][::4, ::4] for tile in sampled_tiles])


# One cache for all scenes and planes, so that memory does not grow with their number.
@lru_cache(maxsize=MAX_CACHED_SUBBLOCKS)
def _decode_tile(scene: CziScene, level: int, index: int) -> Patch:
    samples, is_valid = scene.read_samples(scene.tiles[level][index])
    rgb = convert_to_8_bit(samples, scene.white_level)
    if is_valid is None:
        return rgb, None
    height, width = np.minimum(is_valid.shape, rgb.shape[:2])
    return rgb[:height, :width], ~is_valid[:height, :width]


def _convert_to_level(box: Box, bounds: Box, downsample: float) -> Box:
    """Return the stage `box` in the pixels of a level at `downsample` whose origin is the corner of `bounds`."""
    return box._replace(x=box.x - bounds.x, y=box.y - bounds.y).scale(1 / downsample)
