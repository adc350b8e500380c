"""A format-independent slide reader, addressed by microns per pixel.

Coordinates everywhere are continuous, x to the right and y down, from the top-left corner of the whole canvas.
"""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from countihc.errors import SlideError
from countihc.slides.backends.base import MAX_SIDE_MM, SCALE_TOLERANCE, Patch, SlideBackend
from countihc.slides.backends.fill import FillRemover
from countihc.slides.backends.pillow import detect_plain_format, read_plain_image
from countihc.slides.backends.validated_pyramid import ValidatedPyramid
from countihc.slides.dicom import read_dicom_instance
from countihc.slides.formats import HAMAMATSU_SUFFIXES, UNSUPPORTED_FORMATS, get_data_directory, read_index_files

PLAUSIBLE_MPP_RANGE = (0.03, 50)
MAX_SIDE_PX = 1_000_000
HEADER_BYTES = 256
# A view's scale is a whole number of sixteenths, so every 16th pixel edge is a source pixel's edge too. Blocks that
# are resampled from those edges agree exactly wherever they overlap.
GRID_PX = 16


class Slide:
    """An open slide or plain image with a known pixel size."""

    def __init__(self, source: SlideBackend, *, mpp: float | None = None) -> None:
        self.source = source
        self.width, self.height = source.levels[0].width, source.levels[0].height
        self.mpp = mpp or _get_metadata_mpp(source)
        side_px = max(self.width, self.height)
        if not PLAUSIBLE_MPP_RANGE[0] <= self.mpp <= PLAUSIBLE_MPP_RANGE[1]:
            raise SlideError(
                "no_pixel_size",
                f"A pixel size of {self.mpp:g} µm is not plausible: give the true one in the sheet's `mpp` or --mpp.",
            )
        if side_px > MAX_SIDE_PX or side_px * self.mpp > MAX_SIDE_MM * 1000:
            raise SlideError(
                "unsupported",
                f"The image is {side_px:,} pixels or {side_px * self.mpp / 1000:.0f} mm long, past the limits of "
                f"{MAX_SIDE_PX:,} pixels and {MAX_SIDE_MM} mm: check its pixel size.",
            )
        self.scan = FillRemover(source, mpp=self.mpp)

    def view(self, mpp: float) -> View:
        """Return the slide within 4% of `mpp`, read from the coarsest level that is fine enough."""
        return View(self, mpp)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.source.close()


class View:
    """A slide at one scale. `downsample` is level-0 pixels per pixel, and `mpp` is exact."""

    def __init__(self, slide: Slide, mpp: float) -> None:
        self.source, self.scan = slide.source, slide.scan
        requested_downsample = mpp / slide.mpp
        self.level = self.source.select_level(requested_downsample * (1 + SCALE_TOLERANCE))
        level = self.source.levels[self.level]
        ratio = requested_downsample / level.downsample
        is_integer_ratio = abs(round(ratio) / ratio - 1) <= SCALE_TOLERANCE
        self.ratio = round(ratio) if is_integer_ratio else max(1, round(ratio * GRID_PX)) / GRID_PX
        self.downsample = level.downsample * self.ratio
        self.mpp = slide.mpp * self.downsample
        self.width, self.height = math.ceil(level.width / self.ratio), math.ceil(level.height / self.ratio)

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Return the RGB pixels (`height`, `width`, 3) at `x`, `y`. Unscanned and out-of-bounds pixels are white."""
        pixels = self.read_patch(x, y, width, height)[0]
        if x < 0 or y < 0 or x + width > self.width or y + height > self.height:
            pixels[: max(0, -y)] = pixels[max(0, self.height - y) :] = 255
            pixels[:, : max(0, -x)] = pixels[:, max(0, self.width - x) :] = 255
        return pixels

    def read_patch(self, x: int, y: int, width: int, height: int) -> Patch:
        """Return the patch of `width` by `height` at `x`, `y` for inference: reflected past the image's edge."""
        left, top = max(x, 0), max(y, 0)
        right, bottom = min(x + width, self.width), min(y + height, self.height)
        if left >= right or top >= bottom:
            return np.full((height, width, 3), 255, np.uint8), np.ones((height, width), bool)
        grid_px = 1 if isinstance(self.ratio, int) else GRID_PX
        aligned_x, aligned_y = left // grid_px * grid_px, top // grid_px * grid_px
        size = (-(-right // grid_px) * grid_px - aligned_x, -(-bottom // grid_px) * grid_px - aligned_y)
        level = self.source.levels[self.level]
        level_x, level_y, level_width, level_height = (
            round(value * self.ratio) for value in (aligned_x, aligned_y, *size)
        )
        rgb, unscanned = self.scan.read(
            self.level,
            level_x,
            level_y,
            min(level_width, level.width - level_x),
            min(level_height, level.height - level_y),
        )

        def resample_image(image: np.ndarray) -> np.ndarray:
            image = _pad_by_reflection(image, 0, level_height - image.shape[0], 0, level_width - image.shape[1])
            if self.ratio != 1:
                image = cv2.resize(image, size, interpolation=cv2.INTER_AREA if self.ratio > 1 else cv2.INTER_CUBIC)
            image = image[top - aligned_y : bottom - aligned_y, left - aligned_x : right - aligned_x]
            return _pad_by_reflection(image, top - y, y + height - bottom, left - x, x + width - right)

        return resample_image(rgb), None if unscanned is None else resample_image(unscanned.view(np.uint8)) > 0

    def read_full_image(self, *, threads: int = 1) -> np.ndarray:
        """Return all pixels. `threads` workers read them in blocks, so level 0 is never in memory at once."""
        image = np.empty((self.height, self.width, 3), np.uint8)
        side_px = max(1, round(1024 / self.ratio / GRID_PX)) * GRID_PX

        def read_block(corner: tuple[int, int]) -> None:
            block = image[corner[1] : corner[1] + side_px, corner[0] : corner[0] + side_px]
            block[:] = self.read(*corner, block.shape[1], block.shape[0])

        with ThreadPoolExecutor(threads) as pool:
            list(
                pool.map(
                    read_block, [(x, y) for y in range(0, self.height, side_px) for x in range(0, self.width, side_px)]
                )
            )
        return image


def mirror_scanned_region(pixels: np.ndarray, unscanned: np.ndarray) -> np.ndarray:
    """Return `pixels` with the `unscanned` margins reflected from the scan, as at the edge of an image.

    The margins then show cells that do not exist, so the caller must discard detections in `unscanned`.
    """
    x, y, width, height = cv2.boundingRect((~unscanned).view(np.uint8))
    if not width:
        return pixels
    scan = pixels[y : y + height, x : x + width]
    return _pad_by_reflection(scan, y, pixels.shape[0] - y - height, x, pixels.shape[1] - x - width)


def _pad_by_reflection(image: np.ndarray, *margins: int) -> np.ndarray:
    return cv2.copyMakeBorder(image, *margins, cv2.BORDER_REFLECT) if any(margins) else image


def _get_metadata_mpp(source: SlideBackend) -> float:
    if source.mpp is None or not source.mpp[1]:
        raise SlideError(
            "no_pixel_size", f"{source.missing_mpp_reason}: give it, in µm, in the sheet's `mpp` or --mpp."
        )
    if abs(source.mpp[0] / source.mpp[1] - 1) > SCALE_TOLERANCE:
        raise SlideError(
            "no_pixel_size",
            f"The file claims pixels of {source.mpp[0]:g} by {source.mpp[1]:g} µm, which are not square: "
            "resample it, or give the true size in the sheet's `mpp`.",
        )
    return math.sqrt(source.mpp[0] * source.mpp[1])


def open_slide(path: str | Path, *, mpp: float | None = None) -> Slide:
    """Open the slide or plain image `path`. `mpp` overrides the file's pixel size. Raises `SlideError`."""
    with _translate_os_errors():
        source = _open_backend(Path(path))
    try:
        return Slide(source, mpp=mpp)
    except SlideError:
        source.close()
        raise


@contextmanager
def _translate_os_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise SlideError("unreadable", f"There is no file at {error.filename}: correct the path.") from None
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise SlideError("unreadable", f"{error.filename} cannot be opened: {error.strerror}.") from None


def _open_backend(path: Path) -> SlideBackend:
    """Return the backend for the format of `path`. There is no fallback to another backend on failure."""
    with path.open("rb") as stream:
        header = stream.read(HEADER_BYTES)
    _validate_pixel_data(path, header)
    suffix = path.suffix.lower()
    if suffix == ".vsi":
        from countihc.slides.backends.vsi import open_vsi

        return open_vsi(path)
    if header.startswith(b"ZISRAWFILE"):
        from countihc.slides.backends.czi import open_czi

        return open_czi(path)
    # An .mrxs file is itself a JPEG: the slide's preview.
    if suffix != ".mrxs" and (format_name := detect_plain_format(header)):
        return read_plain_image(path, format_name, header)

    from countihc.slides.backends.openslide import OpenSlideBackend, openslide

    vendor = openslide.OpenSlide.detect_format(path)
    needs_vendor = vendor not in (None, "aperio", "generic-tiff") or suffix in (".ndpi", ".scn", ".bif", ".dcm")
    if header[:2] in (b"II", b"MM") and not needs_vendor:
        from countihc.slides.backends.tiff import open_tiff

        return open_tiff(path)
    if vendor is None and (dicom := read_dicom_instance(path)) and not dicom.width_px:
        raise SlideError("unsupported", "The DICOM file is not a whole-slide image: export it as TIFF.")
    if vendor is None:
        raise SlideError("unreadable", "The file is damaged, or in no known format: copy it again, or export OME-TIFF.")
    return ValidatedPyramid(OpenSlideBackend(path))


def _validate_pixel_data(path: Path, header: bytes) -> None:
    """Raise `SlideError` if `path` is empty, has an unsupported format, or lacks its data files."""
    suffix = path.suffix.lower()
    if not header:
        raise SlideError("unreadable", "The file is empty: copy it again.")
    if suffix in UNSUPPORTED_FORMATS:
        raise SlideError("unsupported", f"CountIHC does not read {UNSUPPORTED_FORMATS[suffix]}: export it as OME-TIFF.")
    if suffix == ".mrxs" and not (get_data_directory(path) / "Slidedat.ini").is_file():
        raise SlideError(
            "unreadable", f"The folder {path.stem}, with Slidedat.ini and the pixels, is missing: copy it too."
        )
    if suffix in HAMAMATSU_SUFFIXES:
        for file in read_index_files(path, "ImageFile|MapFile"):
            if not file.is_file():
                raise SlideError("unreadable", f"The file {file.name}, which holds pixels, is missing: copy it too.")
