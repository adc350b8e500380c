"""Check that a slide can be counted, detect its tissue, and plan the tiles."""

from dataclasses import dataclass

import numpy as np

from countihc.config.scoring import Inference, StainPattern
from countihc.errors import SlideError
from countihc.models.card import ModelCard
from countihc.preprocessing.stain_metrics import (
    measure_hue_fractions,
    validate_brightfield,
    validate_colour_image,
    validate_eosin_fraction,
)
from countihc.preprocessing.stains import WHITE
from countihc.preprocessing.tiling import plan_tiles
from countihc.preprocessing.tissue import (
    MASK_MPP,
    Label,
    Mask,
    estimate_background_rgb,
    sample_tissue_pixels,
    segment_tissue,
)
from countihc.preprocessing.white_balance import Gains, apply_white_balance, estimate_white_point, make_balanced_view
from countihc.records.slide_record import ImageMetadata
from countihc.slides.backends.base import SCALE_TOLERANCE
from countihc.slides.reader import PLAUSIBLE_MPP_RANGE, Slide, View

MAX_MPP = 1.5
TILE_PX = Inference().tile_px


@dataclass(frozen=True)
class TissueDetection:
    """A slide's overview, its mask on the same grid, and its tiles in the model's view.

    `overview` and `background_rgb` are white-balanced by `gains`.
    """

    overview: np.ndarray
    mask: Mask
    tiles: np.ndarray
    hues: dict[str, float]
    background_rgb: tuple[float, ...]
    gains: Gains | None

    def get_model_view(self, slide: Slide, card: ModelCard) -> View:
        """Return `slide` at the pixel size of the model of `card`, white-balanced."""
        return make_balanced_view(slide, card.student.mpp, self.gains)


def _validate_resolution(slide: Slide, card: ModelCard) -> None:
    """Raise `SlideError` if the pixels of `slide` are too large for the model of `card` to resolve cells."""
    if slide.mpp > (max_mpp := MAX_MPP * max(1, card.student.mpp)):
        raise SlideError(
            "unsupported",
            f"At {slide.mpp:.3g} µm per pixel the image is too coarse for cells: give one at {max_mpp:g} or finer.",
        )


def validate_metadata_mpp(slide: Slide) -> None:
    """Raise `SlideError` if the metadata of `slide` has a plausible pixel size that the cohort's `mpp` contradicts."""
    metadata_mpp = slide.source.mpp[0] if slide.source.mpp else 0
    if PLAUSIBLE_MPP_RANGE[0] <= metadata_mpp <= MAX_MPP and abs(slide.mpp / metadata_mpp - 1) > SCALE_TOLERANCE:
        raise SlideError(
            "no_pixel_size",
            f"The file states {metadata_mpp:.4g} µm per pixel, and --mpp or the `mpp` setting says {slide.mpp:g}: "
            "give each slide's true size in a sheet's `mpp` column.",
        )


def detect_tissue(
    slide: Slide, card: ModelCard, *, pattern: StainPattern, tile_px: int = TILE_PX, threads: int = 1
) -> TissueDetection:
    """Detect the tissue of `slide` with `threads` workers, and plan tiles of `tile_px` for the model of `card`.

    Raises `SlideError` if the slide cannot be counted as `pattern`.
    """
    _validate_resolution(slide, card)
    view = slide.view(MASK_MPP)
    overview = view.read_full_image(threads=threads)
    validate_brightfield(overview)
    background = estimate_background_rgb(overview)
    white_point = estimate_white_point(slide, overview, downsample=view.downsample, background_rgb=background)
    if white_point.gains:
        overview = apply_white_balance(overview, white_point.gains)
        background = estimate_background_rgb(overview)
    labels = segment_tissue(overview, background_rgb=background or WHITE, threads=threads)
    mask, tile_px = Mask(labels, view.downsample), card.step_px if card.student.window_px else tile_px
    tiles = plan_tiles(slide.view(card.student.mpp), mask, tile_px=tile_px, step_px=card.step_px)
    if not len(tiles):
        raise SlideError("no_tissue", "No tissue was found: check that the scan covers the section, and is in focus.")
    validate_colour_image(tissue := sample_tissue_pixels(overview, labels == Label.TISSUE.value))
    # With no background, the brightest pixels of H&E are still pink.
    hues = measure_hue_fractions(tissue, WHITE if pattern == "he" and not background else white_point.background_rgb)
    if pattern != "he":
        validate_eosin_fraction(tissue, white_point.background_rgb, eosin_fraction=hues["eosin"])
    return TissueDetection(overview, mask, tiles, hues, white_point.background_rgb, white_point.gains)


def get_image_metadata(slide: Slide) -> ImageMetadata:
    """Return the metadata of `slide` for its record."""
    source = slide.source
    return ImageMetadata(
        mpp=slide.mpp,
        width=slide.width,
        height=slide.height,
        origin=source.origin,
        reader=source.name,
        bounds_size=source.bounds_size,
        scenes=len(source.scenes) or 1,
        has_unpositioned_scenes=source.has_unpositioned_scenes,
    )
