"""One plane of one image of a TIFF, decoded tile by tile.

This distinguishes an absent tile from a black one, makes a corrupt JPEG raise instead of yielding noise, and allows
decoding JPEG at a half, a quarter or an eighth of its size.
"""

import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

import numpy as np
import simplejpeg
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from countihc.errors import SlideError
from countihc.slides.backends import colour
from countihc.slides.backends.base import Box, Level, Mosaic, Patch, SlideBackend, make_corruption_error
from countihc.slides.backends.pillow import MAX_PLAIN_PIXELS, validate_untiled_size

# Aperio stores RGB in JPEG without a marker. This Adobe segment disables the decoder's YCbCr conversion.
RGB_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
CODEC_ERRORS = (ValueError, RuntimeError, IndexError, KeyError, struct.error)
# These decoders convert YCbCr if the stream declares it. `ValidatedPyramid` detects the other cases.
JPEG_CODES, JPEG_2000_CODES = (6, 7, 33007, 34892), (33003, 33004, 33005, 34712)
SELF_CONVERTING_CODES = (*JPEG_CODES, *JPEG_2000_CODES)
COLOUR_SAMPLE_COUNTS = {
    PHOTOMETRIC.MINISBLACK: 3,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.ICCLAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
    PHOTOMETRIC.PALETTE: 1,
}
BIT_DEPTH_SAMPLE_COUNT = 24  # Tiles that are read to estimate the bit depth.


class StoredLevel:
    """The tiles of one resolution: of one page, or of a page each for red, green and blue."""

    def __init__(self, pages: Sequence[Any]) -> None:
        self.page = page = pages[0].keyframe
        self.file = page.parent.filehandle
        self.size = (page.imagewidth, page.imagelength)
        self.tile_width = page.tilewidth or page.imagewidth
        self.tile_height = page.tilelength or page.rowsperstrip
        if page.tilewidth * page.tilelength > MAX_PLAIN_PIXELS:
            raise ValueError("its tiles have an impossible size")
        self.row_count = -(-page.imagelength // self.tile_height)
        self.column_count = -(-page.imagewidth // self.tile_width)
        is_planar = page.planarconfig == PLANARCONFIG.SEPARATE
        # Each part of a tile: its page, and the index of that part of the first tile.
        self.parts = list(
            product(pages, np.arange(page.samplesperpixel if is_planar else 1) * self.row_count * self.column_count)
        )
        for stored_page in pages:
            if len(stored_page.databytecounts) < self.parts[-1][1] + self.row_count * self.column_count:
                raise ValueError("its table of tiles is too short")
            if np.add(stored_page.dataoffsets, stored_page.databytecounts, dtype=float).max() > self.file.size:
                raise ValueError("its tiles run past the end of the file")
        layout = (page.compression, page.is_tiled, len(self.parts), page.samplesperpixel, page.bitspersample)
        is_colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        self.is_plain_jpeg = is_colour and layout == (COMPRESSION.JPEG, True, 1, 3, 8)

    @cached_property
    def is_present(self) -> np.ndarray:
        """A mask (rows, columns) of the tiles that have any bytes."""
        tile_count = self.row_count * self.column_count
        lengths = [page.databytecounts[first_index : first_index + tile_count] for page, first_index in self.parts]
        return np.all(lengths, axis=0).reshape(self.row_count, self.column_count)

    def decode_tile(self, row: int, column: int, reduction: int = 1) -> np.ndarray:
        """Return the samples (height, width, n) of the tile at `row`, `column`. `reduction` applies to plain JPEG."""
        index = row * self.column_count + column
        try:
            parts = [self._decode_part(page, int(first_index) + index, reduction) for page, first_index in self.parts]
        except CODEC_ERRORS as error:
            raise make_corruption_error("A tile", error) from None
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)

    def _decode_part(self, page: Any, index: int, reduction: int) -> np.ndarray:
        data = os.pread(self.file.fileno(), page.databytecounts[index], page.dataoffsets[index])
        if not self.is_plain_jpeg:
            return self.page.decode(data, index, jpegtables=page.jpegtables, jpegheader=self.page.jpegheader)[0][0]
        segment = RGB_SEGMENT if self.page.photometric == PHOTOMETRIC.RGB else b""
        stream = data[:2] + segment + (page.jpegtables or b"")[2:-2] + data[2:]
        size = {"min_height": self.tile_height // reduction, "min_width": self.tile_width // reduction}
        return simplejpeg.decode_jpeg(stream, strict=True, min_factor=reduction, **size)


class TiffImage(SlideBackend):
    """A pyramid of stored levels, the full resolution first."""

    name = "tifffile"

    def __init__(self, stored_levels: Sequence[StoredLevel], *, mpp: tuple[float, float] | None) -> None:
        self.mpp = mpp
        self.full_level = stored_levels[0]
        _validate_encoding(self.full_level)
        if not self.full_level.page.is_tiled:
            validate_untiled_size(*self.full_level.size)
        self.levels = []
        self.stored_levels: list[tuple[StoredLevel, int]] = []
        # Of two sources of one resolution, the one with the smaller `reduction` is cheaper, and comes first.
        for reduction, stored_level in product((1, 2, 4, 8), stored_levels):
            if reduction == 1 or stored_level.is_plain_jpeg:
                level = Level.from_size(stored_level.size, self.full_level.size)
                reduced_level = Level.from_downsample(level.width, level.height, reduction)
                self.levels.append(replace(reduced_level, downsample=level.downsample * reduction))
                self.stored_levels.append((stored_level, reduction))
        # Neighbouring blocks overlap by their halo. Strips span the image, so all of them are cached.
        self._read_cached_tile = lru_cache(maxsize=256 if self.full_level.page.is_tiled else None)(self._read_tile)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Patch:
        stored_level, reduction = self.stored_levels[level]
        tile_height, tile_width = stored_level.tile_height // reduction, stored_level.tile_width // reduction
        mosaic = Mosaic(Box(x, y, width, height))
        for row in range(y // tile_height, (y + height - 1) // tile_height + 1):
            for column in range(x // tile_width, (x + width - 1) // tile_width + 1):
                if tile := self._read_cached_tile(level, row, column):
                    mosaic.paste(tile, column * tile_width, row * tile_height)
        return mosaic.get_patch()

    def close(self) -> None:
        self._read_cached_tile.cache_clear()
        self.full_level.page.parent.close()

    def _read_tile(self, level: int, row: int, column: int) -> Patch | None:
        stored_level, reduction = self.stored_levels[level]
        if not stored_level.is_present[row, column]:
            return self._rebuild_tile(level, row, column)
        samples = stored_level.decode_tile(row, column, reduction)
        return (samples, None) if stored_level.is_plain_jpeg else self._convert_to_rgb(samples, stored_level.page)

    def _rebuild_tile(self, level: int, row: int, column: int) -> Patch | None:
        """Return an absent tile resampled from the full resolution, or None if it is absent there too."""
        stored_level, reduction = self.stored_levels[level]
        if stored_level is self.full_level:
            return None
        tile_height, tile_width = stored_level.tile_height // reduction, stored_level.tile_width // reduction
        box = Box(column * tile_width, row * tile_height, tile_width, tile_height)
        downsample = self.levels[level].downsample
        x, y, width, height = box.scale(downsample)
        rows = slice(y // self.full_level.tile_height, (y + height - 1) // self.full_level.tile_height + 1)
        columns = slice(x // self.full_level.tile_width, (x + width - 1) // self.full_level.tile_width + 1)
        if not self.full_level.is_present[rows, columns].any():
            return None
        finer_levels = [
            index
            for index, (other, step) in enumerate(self.stored_levels)
            if other is self.full_level and step <= downsample
        ]
        return self.read_reduced(box, downsample, level=finer_levels[-1])

    @cached_property
    def _white_level(self) -> float:
        """The value of full brightness, from tiles spread over the image."""
        tile_indices = np.argwhere(self.full_level.is_present)
        samples = []
        for row, column in tile_indices[
            np.unique(np.linspace(0, len(tile_indices) - 1, BIT_DEPTH_SAMPLE_COUNT).astype(int))
        ]:
            with suppress(SlideError):
                samples.append(self.full_level.decode_tile(row, column)[::4, ::4, :3])
        if not samples:
            raise make_corruption_error("Every tile", "none decodes")
        return colour.estimate_white_level(samples)

    def _convert_to_rgb(self, samples: np.ndarray, page: Any) -> Patch:
        if page.photometric == PHOTOMETRIC.PALETTE:
            # Some writers store 8-bit colours in the palette's 16 bits.
            palette = colour.convert_to_8_bit(page.colormap.T, 65535 if page.colormap.max() > 255 else 255)
            return palette[samples[..., 0]], None
        white_level = 1.0 if samples.dtype.kind == "f" else 2**page.bitspersample - 1
        if page.bitspersample > 8 and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK):
            white_level = self._white_level
        sample_count = COLOUR_SAMPLE_COUNTS[page.photometric]
        values = samples[..., :sample_count]
        if page.photometric in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB):
            high_bytes = (values >> (page.bitspersample - 8)).astype(np.uint8)
            rgb = colour.convert_lab_to_rgb(high_bytes, is_signed=page.photometric == PHOTOMETRIC.CIELAB)
        elif page.photometric == PHOTOMETRIC.SEPARATED:
            rgb = colour.convert_cmyk_to_rgb(colour.convert_to_8_bit(values, white_level))
        elif page.photometric == PHOTOMETRIC.YCBCR and page.compression not in SELF_CONVERTING_CODES:
            luma = _read_rational_tag(page, "YCbCrCoefficients") or colour.REC_601_LUMA
            codes = _read_rational_tag(page, "ReferenceBlackWhite") or colour.FULL_RANGE
            reference = [code * 255 / white_level for code in codes] if max(codes) > 255 else codes
            rgb = colour.convert_ycbcr_to_rgb(
                colour.convert_to_8_bit(values, white_level), luma=luma, reference=reference
            )
        else:
            rgb = colour.convert_to_8_bit(values, white_level)
        if samples.shape[2] > sample_count and page.extrasamples[-1:] not in ((), (EXTRASAMPLE.UNSPECIFIED,)):
            # Alpha has the depth of the colours, or of their container.
            return colour.apply_alpha(rgb, colour.convert_to_8_bit(samples[..., -1], white_level))
        return rgb, None


def _read_rational_tag(page: Any, tag: str) -> list[float]:
    terms = page.tags.valueof(tag, ())
    return (
        [numerator / denominator for numerator, denominator in zip(terms[::2], terms[1::2], strict=True)]
        if all(terms[1::2])
        else []
    )


def _validate_encoding(stored_level: StoredLevel) -> None:
    """Raise `SlideError` if `stored_level` has an unsupported encoding, so that it is not reported as corrupt."""
    page = stored_level.page
    colour_space = getattr(page.photometric, "name", page.photometric)
    is_lab = page.photometric in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB)
    sample_count = max(page.samplesperpixel, len(stored_level.parts))
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        feature = f"compression {getattr(page.compression, 'name', page.compression)}"
    elif sample_count < COLOUR_SAMPLE_COUNTS.get(page.photometric, np.inf):
        feature = f"colour space {colour_space} with {sample_count} samples"
    elif page.dtype is None or page.dtype.kind not in ("ui" if is_lab else "uif") or page.imagedepth > 1:
        feature = f"kind of sample ({page.bitspersample} bits of {colour_space}, {page.imagedepth} deep)"
    elif page.photometric == PHOTOMETRIC.YCBCR and page.is_subsampled and page.compression not in SELF_CONVERTING_CODES:
        feature = "colour space, YCbCr with subsampled chroma outside JPEG,"
    else:
        return
    raise SlideError("unsupported", f"The TIFF's {feature} is not one that CountIHC reads: export it as 8-bit RGB.")
