"""Haematoxylin and DAB metrics, each restricted to its stained structures so that it is independent of positivity."""

import cv2
import numpy as np

from countihc.preprocessing.morphology import dilate_mask, open_mask
from countihc.preprocessing.stains import DAB

# Sizes are at 1 µm per pixel.
BACKGROUND_WINDOW_PX = 17  # Wider than a nucleus.
MIN_WIDTH_PX = 3
MIN_HAEMATOXYLIN_PIXELS = 60
MIN_DAB_PIXELS = 200  # A smaller sample gives no reliable estimate of the stain's intensity.
MIN_HAEMATOXYLIN_CONTRAST = 0.05
MIN_DAB_CONTRAST = 0.15
MAX_HAEMATOXYLIN_BLUE_TO_RED = 0.8  # Haematoxylin's ratio of optical densities is about 0.4, grey's 1 and DAB's 3.
SATURATED_DENSITY = 0.9


def _compute_haematoxylin_hue(densities: np.ndarray) -> float:
    """Return the median green/red ratio of `densities` (pixels, 3), with all blue density subtracted as DAB.

    Faint DAB in negative nuclei would otherwise raise the hue of a slide with many positive cells.
    """
    red, green, _ = (densities - densities[:, 2:] * DAB / DAB[2]).T
    return float(np.median(green / red))


def measure_nuclear_stains(density: np.ndarray, tissue: np.ndarray) -> dict[str, float]:
    """Return haematoxylin's area fraction in `tissue`, its contrast and hue, and the density of strong DAB.

    `density` is (height, width, 3) at 1 µm per pixel. A stain with too few pixels has no contrast, hue or density.
    """
    smoothed = cv2.blur(density, (3, 3))
    # The top-hat removes cytoplasmic DAB, under which a haematoxylin-stained nucleus appears grey.
    kernel = np.ones((BACKGROUND_WINDOW_PX,) * 2, np.uint8)
    contrast = cv2.morphologyEx(smoothed, cv2.MORPH_TOPHAT, kernel)
    red_contrast, _, blue_contrast = cv2.split(contrast)
    red_density, _, blue_density = cv2.split(smoothed)

    # Saturated DAB has no hue, and JPEG gives it a blue fringe.
    is_saturated = dilate_mask(blue_density > SATURATED_DENSITY, 5)
    has_haematoxylin_hue = (red_contrast > MIN_HAEMATOXYLIN_CONTRAST) & (
        blue_contrast < MAX_HAEMATOXYLIN_BLUE_TO_RED * red_contrast
    )
    haematoxylin = open_mask(has_haematoxylin_hue & tissue & ~is_saturated, MIN_WIDTH_PX)
    has_dab_hue = (blue_contrast > MIN_DAB_CONTRAST) & (blue_contrast > red_contrast) & (blue_density > red_density)
    dab = open_mask(has_dab_hue & tissue, MIN_WIDTH_PX)

    metrics = {"haematoxylin_area": haematoxylin[tissue].mean()}
    if haematoxylin.sum() >= MIN_HAEMATOXYLIN_PIXELS:
        metrics["haematoxylin_contrast"] = np.quantile(red_contrast[haematoxylin], 0.75)
        metrics["haematoxylin_hue"] = _compute_haematoxylin_hue(contrast[haematoxylin])
    if dab.sum() >= MIN_DAB_PIXELS:
        metrics["dab_density"] = np.quantile(blue_density[dab], 0.9)
    return {name: float(value) for name, value in metrics.items()}
