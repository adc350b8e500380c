"""A backend that validates each level's colour space and content against its pixels when it is first read."""

from functools import cache, cached_property, partial

from countihc.errors import SlideError
from countihc.slides.backends.base import Box, Patch, SlideBackend, fill_unscanned
from countihc.slides.backends.colour import convert_ycbcr_to_rgb, is_converted_twice, is_ycbcr
from countihc.slides.backends.sampling import (
    Point,
    compute_correlation,
    find_tissue_points,
    get_scanned_pixels,
    get_window,
    make_window_grid,
    read_windows,
)

MIN_LEVEL_CORRELATION = 0.7
MAX_VALIDATED_DOWNSAMPLE = 100  # Scoring reads no coarser level, and validating one reads much of level 0.


class BackendWrapper(SlideBackend):
    """A backend with the geometry and metadata of `inner`."""

    def __init__(self, inner: SlideBackend) -> None:
        self.inner = inner
        self.name, self.levels = inner.name, inner.levels
        self.mpp, self.missing_mpp_reason = inner.mpp, inner.missing_mpp_reason
        self.origin, self.bounds_size, self.scenes = inner.origin, inner.bounds_size, inner.scenes
        self.has_unpositioned_scenes, self.stage_position_um = inner.has_unpositioned_scenes, inner.stage_position_um

    def close(self) -> None:
        self.inner.close()


class ColourSpaceCorrector(BackendWrapper):
    """Returns RGB regardless of the tags. Converters mislabel JPEG and JPEG 2000 tiles, at some or all levels."""

    def __init__(self, inner: SlideBackend) -> None:
        super().__init__(inner)
        self._is_ycbcr = cache(self._detect_ycbcr)

    @cached_property
    def tissue_points(self) -> list[Point]:
        """The points at which the levels are sampled."""
        return find_tissue_points(self.inner)

    def _detect_ycbcr(self, level: int) -> bool:
        size = self.levels[level]
        boxes = make_window_grid(size, 3) + [get_window(point, size.downsample) for point in self.tissue_points]
        windows = [get_scanned_pixels(patch) for _, patch in read_windows(self.inner, level, boxes)]
        windows = [window for window in windows if len(window)]
        if windows and is_converted_twice(windows):
            raise SlideError(
                "unsupported",
                "The file's colour space is mislabelled: its tiles are RGB, and it calls them YCbCr. "
                "Give the scanner's own file, or convert that again.",
            )
        return bool(windows) and is_ycbcr(windows)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Patch:
        rgb, unscanned = self.inner.read(level, x, y, width, height)
        if not self._is_ycbcr(level):
            return rgb, unscanned
        rgb = convert_ycbcr_to_rgb(rgb)
        return (rgb, None) if unscanned is None else fill_unscanned(rgb, unscanned)


class ValidatedPyramid(BackendWrapper):
    """A colour-corrected backend in which a level that does not match level 0 is resampled from a finer one."""

    inner: ColourSpaceCorrector

    def __init__(self, inner: SlideBackend) -> None:
        super().__init__(ColourSpaceCorrector(inner))
        self._is_valid_level = cache(self._matches_level_0)

    def _matches_level_0(self, level: int) -> bool:
        downsample = self.levels[level].downsample
        if level == 0 or downsample > MAX_VALIDATED_DOWNSAMPLE:
            return True
        read = partial(self.inner.read_reduced, downsample=downsample, level=level)
        correlation = compute_correlation(self.inner, read, downsample=downsample, points=self.inner.tissue_points)
        return correlation is None or correlation >= MIN_LEVEL_CORRELATION

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Patch:
        if self._is_valid_level(level):
            return self.inner.read(level, x, y, width, height)
        downsample = self.levels[level].downsample
        finer_levels = [index for index, other in enumerate(self.levels) if other.downsample <= downsample]
        finer_levels.sort(key=lambda index: -self.levels[index].downsample)
        return self.inner.read_reduced(
            Box(x, y, width, height), downsample, level=next(filter(self._is_valid_level, finer_levels))
        )
