"""The hues of a slide's two stains, and its pigment. A metric with too few pixels is omitted."""

import cv2
import numpy as np

from countihc.preprocessing.morphology import dilate_mask, make_disc_kernel
from countihc.preprocessing.stains import DAB, HAEMATOXYLIN

MIN_PIXEL_COUNT = 60
NUCLEUS_PX = 5  # At 1 µm per pixel. A disc this wide fits in a nucleus, and not in a granule.


def _compute_chromogen_hue(pixels: np.ndarray, haematoxylin: np.ndarray) -> float:
    """Return the median green/blue density ratio of `pixels` after subtracting the counterstain.

    All red density that DAB does not explain is attributed to the stain vector `haematoxylin`.
    """
    dab_red = DAB[0] / DAB[2]
    counterstain = (pixels[:, 0] - dab_red * pixels[:, 2]) / (haematoxylin[0] - dab_red * haematoxylin[2])
    _, green, blue = (pixels - counterstain.clip(0)[:, None] * haematoxylin).T
    return float(np.median(green / blue.clip(0.01)))


def measure_stain_hues(density: np.ndarray, tissue: np.ndarray) -> dict[str, float]:
    """Return the hues and relative intensity of the counterstain and the chromogen in `density`, within `tissue`.

    A hue is a ratio of optical densities, so it is independent of the amount of stain.
    """
    # JPEG subsamples chroma, so the hue of a single pixel is unreliable.
    pixels = cv2.blur(density, (3, 3))[::2, ::2][tissue[::2, ::2]]
    red, green, blue = np.ascontiguousarray(pixels.T)
    mean_density = (red + green + blue) / 3
    blue_red_od_difference = (blue - red) / mean_density.clip(0.04)
    stained = mean_density > 0.04
    # Saturated pixels have no measurable hue.
    counterstain = (mean_density > 0.08) & (mean_density < 0.9) & (red > blue + 0.02)
    chromogen = (mean_density > 0.25) & (mean_density < 0.9) & (np.maximum(green, blue) > 1.25 * red)
    haematoxylin_densities, dab_densities = (
        mean_density[stained & (blue_red_od_difference < -0.15)],
        mean_density[stained & (blue_red_od_difference > 0.15)],
    )
    metrics = {}
    haematoxylin = HAEMATOXYLIN / HAEMATOXYLIN[0]
    if counterstain.sum() >= MIN_PIXEL_COUNT:
        haematoxylin = np.median(pixels[counterstain] / red[counterstain, None], axis=0)
        metrics["counterstain_hue"] = haematoxylin[1]
    if chromogen.sum() >= MIN_PIXEL_COUNT:
        metrics["chromogen_hue"] = _compute_chromogen_hue(pixels[chromogen], haematoxylin)
    if min(len(haematoxylin_densities), len(dab_densities)) >= MIN_PIXEL_COUNT / 4:
        metrics["strongest_blue"] = np.quantile(haematoxylin_densities, 0.9)
        metrics["blue_to_brown"] = metrics["strongest_blue"] / np.quantile(dab_densities, 0.9)
    if stained.sum() >= MIN_PIXEL_COUNT:
        metrics["pale_warmth"] = np.median(
            blue_red_od_difference[stained & (mean_density <= np.quantile(mean_density[stained], 0.6))]
        )
        metrics["blue_share"] = len(haematoxylin_densities) / stained.sum()
    return {name: float(value) for name, value in metrics.items()}


def measure_granules(density: np.ndarray, tissue: np.ndarray) -> dict[str, float]:
    """Return the fractions of `tissue` under brown or black granules, and under such nuclei, in `density`."""
    red, blue = (cv2.extractChannel(density, channel).clip(0, 1) for channel in (0, 2))
    opened_red, opened_blue = (
        cv2.morphologyEx(channel_density, cv2.MORPH_OPEN, make_disc_kernel(NUCLEUS_PX))
        for channel_density in (red, blue)
    )
    nuclei = (opened_blue > 0.25) & (opened_blue > 0.85 * opened_red)
    top_hat = blue - opened_blue
    is_granule = (top_hat > 0.45) & (top_hat > opened_blue) & (top_hat > 0.85 * (red - opened_red))
    # Granular DAB lies on weaker DAB, and the rim of a nucleus is as narrow as a granule.
    is_granule &= opened_blue < opened_red + 0.02
    is_granule &= ~dilate_mask(nuclei, NUCLEUS_PX)
    return {"granule_area": float(is_granule[tissue].mean()), "solid_area": float(nuclei[tissue].mean())}
