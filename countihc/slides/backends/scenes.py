"""Selection of the scenes among a file's images, and one canvas that holds them all."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from countihc.errors import SlideError
from countihc.slides.backends.base import SCALE_TOLERANCE, Box, Level, Mosaic, Patch, SlideBackend
from countihc.slides.backends.sampling import compute_correlation, find_tissue_points, select_sharpest_plane
from countihc.slides.backends.scene_layout import lay_out_scenes
from countihc.slides.backends.validated_pyramid import ValidatedPyramid
from countihc.slides.formats import ASSOCIATED_IMAGE_PATTERN

MAX_SCENE_MPP = 1.5  # A coarser image, in a file that has a finer one, is an overview.
MAX_ASSOCIATED_IMAGE_FRACTION = 0.05  # Of a scan's area, for an image with no pixel size.
# Only the end of a name is matched, since converters prefix every image's name with the file name.
ASSOCIATED_NAME_PATTERN = re.compile(
    rf"(?<![a-z])({ASSOCIATED_IMAGE_PATTERN}|mask|focus ?map)[ _]?(image)?[\W_\dx]*$", re.IGNORECASE
)
MIN_COPY_CORRELATION, MAX_DISTINCT_CORRELATION = 0.9, 0.7
STACK_DOWNSAMPLE = 8  # Coarse enough that a defocused plane still correlates with its neighbour.


def remove_associated_images[T](images: Sequence[T], get_name: Callable[[T], str]) -> list[T]:
    """Return the `images` that `get_name` does not name as a label, an overview or another associated image."""
    return [image for image in images if not ASSOCIATED_NAME_PATTERN.search(get_name(image))] or list(images)


def _correlate_images(larger: SlideBackend, smaller: SlideBackend) -> float:
    """Return the correlation of `larger` with `smaller`, which may be a copy of it at any scale."""
    large, small = larger.levels[0], smaller.levels[0]
    ratio = Level.from_size((small.width, small.height), (large.width, large.height)).downsample
    downsample = ratio * math.ceil(STACK_DOWNSAMPLE / ratio)
    read = partial(smaller.read_reduced, downsample=downsample / ratio)
    return compute_correlation(larger, read, downsample=downsample, points=find_tissue_points(larger)) or 0


def select_scene_pages(pages: Sequence[SlideBackend]) -> list[SlideBackend]:
    """Return the sharpest of `pages` if they are a focal stack, or all of them if they are distinct fields."""
    correlations = [_correlate_images(first, second) for first, second in pairwise(pages)]
    if all(correlation >= MIN_COPY_CORRELATION for correlation in correlations):
        return [select_sharpest_plane(pages)]
    if all(correlation < MAX_DISTINCT_CORRELATION for correlation in correlations):
        return list(pages)
    raise SlideError(
        "unsupported",
        f"The file's {len(pages)} pages are neither one focal stack nor all different fields: "
        "save each field as a file of its own.",
    )


def _get_area(image: SlideBackend) -> int:
    return image.levels[0].width * image.levels[0].height


def _is_overview(image: SlideBackend, other: SlideBackend) -> bool:
    """Return whether `image` is an overview of the scan `other`, judged by size and pixel size alone."""
    if other.mpp is None:
        return False
    if image.mpp is None:
        return _get_area(image) < MAX_ASSOCIATED_IMAGE_FRACTION * _get_area(other)
    return image.mpp[0] > max(MAX_SCENE_MPP, 2 * other.mpp[0])


def _is_reduced_copy(image: SlideBackend, larger: SlideBackend) -> bool:
    return _get_area(larger) > 2 * _get_area(image) and _correlate_images(larger, image) >= MIN_COPY_CORRELATION


def join_scenes(images: Sequence[SlideBackend]) -> SlideBackend:
    """Return one validated backend for `images`, excluding the overviews and reduced copies among them."""
    scenes = [ValidatedPyramid(image) for image in images if not any(_is_overview(image, other) for other in images)]
    scenes = [scene for scene in scenes if not any(_is_reduced_copy(scene, other) for other in scenes)]
    pixel_sizes = sorted(scene.mpp[0] for scene in scenes if scene.mpp)
    if 0 < len(pixel_sizes) < len(scenes):
        raise SlideError(
            "unsupported",
            "The file holds several images, and some state no pixel size, so they may be scenes or pictures of the "
            "slide: export each scene to score as a file of its own.",
        )
    if pixel_sizes and pixel_sizes[-1] > pixel_sizes[0] * (1 + SCALE_TOLERANCE):
        raise SlideError(
            "unsupported",
            f"The file's scenes have pixels of {pixel_sizes[0]:.3g} to {pixel_sizes[-1]:.3g} µm, and may show the "
            "same tissue: export each scene to score as a file of its own.",
        )
    if len(scenes) == 1:
        return scenes[0]
    layout = lay_out_scenes(scenes)
    return SceneCanvas(scenes, layout.boxes, is_positioned=layout.is_positioned)


class SceneCanvas(SlideBackend):
    """Scenes, each in its box, with unscanned gaps. QuPath opens each alone, so the origin is the first's corner."""

    def __init__(self, images: Sequence[SlideBackend], boxes: Sequence[Box], *, is_positioned: bool = True) -> None:
        self.has_unpositioned_scenes = not is_positioned
        self.images = images
        self.name, self.mpp, self.missing_mpp_reason = images[0].name, images[0].mpp, images[0].missing_mpp_reason
        self.boxes = boxes
        self.scenes = tuple(boxes) if len(boxes) > 1 else ()
        self.origin = (boxes[0].x, boxes[0].y)
        width = max(box.x + box.width for box in boxes)
        height = max(box.y + box.height for box in boxes)
        downsamples = sorted({level.downsample for level in max(images, key=_get_area).levels})
        self.levels = [Level.from_downsample(width, height, downsample) for downsample in downsamples]

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Patch:
        downsample = self.levels[level].downsample
        mosaic = Mosaic(Box(x, y, width, height))
        for image, scene in zip(self.images, self.boxes, strict=True):
            scene_box = scene.scale(1 / downsample)
            if part := Box(x - scene_box.x, y - scene_box.y, width, height).clip(scene_box.width, scene_box.height):
                mosaic.paste(image.read_reduced(part, downsample), scene_box.x + part.x, scene_box.y + part.y)
        return mosaic.get_patch()

    def close(self) -> None:
        for image in self.images:
            image.close()
