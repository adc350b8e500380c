"""Detection of pen strokes, and of the ink that covers tissue. Masks are on the overview's grid."""

import cv2
import numpy as np

from countihc.preprocessing.morphology import dilate_mask, find_within_distance, open_mask, resize_mask
from countihc.preprocessing.stains import compute_optical_density

# Strokes are detected at half the overview's resolution, which smooths the ink's texture.
STROKE_PX = 7  # About 110 µm.
FRINGE_PX = 5
MAX_EOSIN_FRACTION = 0.25
# These are on the overview's grid, downsampled by 4.
BRIDGE_PX = 16  # Tissue is assumed to continue under a stroke of up to twice this width: 1 mm.
OVERLAP_PX = 3


def _segment_strokes(dense_ink: np.ndarray, faint_ink: np.ndarray) -> np.ndarray:
    """Return the parts of `dense_ink` that are at least `STROKE_PX` wide, with the adjacent `faint_ink`."""
    strokes = open_mask(dense_ink, STROKE_PX)
    return dilate_mask(strokes, 2 * STROKE_PX + 1) & open_mask(faint_ink, 3) if strokes.any() else strokes


def find_pen_strokes(overview: np.ndarray, background_rgb: tuple[float, ...]) -> np.ndarray:
    """Return the pen strokes in `overview`, with densities relative to `background_rgb`.

    Their hue may be a stain's, but no tissue is as dense over the same width.
    """
    height, width = overview.shape[:2]
    downsampled = cv2.resize(overview, (-(-width // 2), -(-height // 2)), interpolation=cv2.INTER_AREA)
    red, green, blue = cv2.split(compute_optical_density(downsampled, background_rgb))
    is_blue_or_grey = blue < 1.1 * red
    is_orange = (red < 0.42 * blue) & (green < 0.58 * blue)
    is_red = (green > 1.8 * red) & (green > 1.1 * blue)
    is_purple = is_red | (green > 1.15 * red) & (green > 1.5 * blue)
    ink = _segment_strokes(is_blue_or_grey & (red > 0.56), is_blue_or_grey & (red > 0.45))
    ink |= _segment_strokes(is_orange & (blue > 0.45), is_orange & (blue > 0.3))
    purple = _segment_strokes(is_purple & (green > 0.4), is_purple & (green > 0.3))
    if purple.any():
        # H&E has the hue of red or purple ink, so that hue is ink only if the tissue has a different one.
        other_tissue = (green > 0.04) & ~dilate_mask(ink | purple, FRINGE_PX)
        eosin = other_tissue & (green > 1.15 * red) & (green > blue)
        if eosin.sum() < MAX_EOSIN_FRACTION * other_tissue.sum():
            ink |= purple
    return resize_mask(dilate_mask(ink, 3), overview.shape)


def find_ink_over_tissue(ink: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    """Return the part of `ink` that touches `tissue`, and either has it on both sides or overlaps its edge."""
    shape = (-(-ink.shape[0] // 4), -(-ink.shape[1] // 4))
    # Without a margin, the image border would count as tissue on the other side.
    margin = BRIDGE_PX + 1
    adjacent_tissue, all_tissue = (
        np.pad(resize_mask(mask, shape), margin) for mask in (tissue & dilate_mask(ink, 9), tissue)
    )
    closed_tissue = ~find_within_distance(~find_within_distance(all_tissue, BRIDGE_PX), BRIDGE_PX)
    occluded = (closed_tissue & find_within_distance(adjacent_tissue, BRIDGE_PX)) | find_within_distance(
        adjacent_tissue, OVERLAP_PX
    )
    return ink & resize_mask(occluded[margin:-margin, margin:-margin].copy(), ink.shape)
