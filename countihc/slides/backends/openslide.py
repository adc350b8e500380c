"""The backend for vendors' formats, through OpenSlide."""

import re
from pathlib import Path

import numpy as np
import openslide

from countihc.errors import SlideError
from countihc.slides.backends.base import Level, Patch, SlideBackend, make_corruption_error
from countihc.slides.backends.colour import apply_alpha

# OpenSlide has one error type, so only the message distinguishes an unsupported file from a corrupt one.
UNSUPPORTED_PATTERN = re.compile(r"unsupported|not supported|n't support|fluorescen", re.IGNORECASE)


class OpenSlideBackend(SlideBackend):
    """MRXS, DICOM, NDPI, SCN, BIF and the other formats whose geometry only OpenSlide knows."""

    name = "openslide"

    def __init__(self, path: Path) -> None:
        try:
            self.slide = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            raise _convert_error("The slide", error) from None
        properties = self.slide.properties
        sizes = self.slide.level_dimensions
        self.native_downsamples = self.slide.level_downsamples
        if properties["openslide.vendor"] == "dicom":  # OpenSlide derives downsamples from padded sizes.
            self.levels = [Level.from_size(size, sizes[0]) for size in sizes]
        else:
            self.levels = [
                Level(downsample, *size) for downsample, size in zip(self.native_downsamples, sizes, strict=True)
            ]
        x, y = properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")
        self.mpp = (float(x), float(y)) if x and y else None
        self.origin = (int(properties.get("openslide.bounds-x", 0)), int(properties.get("openslide.bounds-y", 0)))
        if "openslide.bounds-width" in properties and "openslide.bounds-height" in properties:
            self.bounds_size = (int(properties["openslide.bounds-width"]), int(properties["openslide.bounds-height"]))

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Patch:
        downsample = self.native_downsamples[level]
        try:
            region = self.slide.read_region((round(x * downsample), round(y * downsample)), level, (width, height))
        except openslide.OpenSlideError as error:
            raise _convert_error("A tile", error) from None
        rgba = np.asarray(region)
        return apply_alpha(rgba[..., :3].copy(), rgba[..., 3])

    def close(self) -> None:
        self.slide.close()


def _convert_error(subject: str, error: openslide.OpenSlideError) -> SlideError:
    if isinstance(error, openslide.OpenSlideUnsupportedFormatError) or not UNSUPPORTED_PATTERN.search(str(error)):
        return make_corruption_error(subject, error)
    feature = "colour space" if "photometric" in str(error) else "variant of its format"
    return SlideError("unsupported", f"OpenSlide does not read the slide's {feature} ({error}): export it as OME-TIFF.")
