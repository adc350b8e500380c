"""The apparent diameter of a slide's nuclei, which reveals an incorrect pixel size."""

import cv2
import numpy as np

from countihc.preprocessing.morphology import compute_blob_response, resize_mask
from countihc.preprocessing.patches import Patches

SCALES = 2 ** (-np.arange(7) / 2)
BLOB_DIAMETER_PX = 3.0  # The disc diameter with the maximum blob response, at each scale.
# Without the offset, black nuclei would dominate the optical density.
GREY_TO_DENSITY = -np.log10((np.arange(256, dtype=np.float32) + 20) / 275)


def estimate_nucleus_diameter_um(patches: Patches) -> float:
    """Return the diameter of the dominant dark blobs in `patches`, from 3 to 24 pixels, without using a model."""
    density = cv2.LUT(cv2.cvtColor(patches.rgb, cv2.COLOR_RGB2GRAY), GREY_TO_DENSITY)
    strengths = np.zeros(len(SCALES))
    for index, scale in enumerate(SCALES):
        shape = tuple(max(1, round(side * scale)) for side in density.shape)
        scaled = cv2.resize(density, shape[::-1], interpolation=cv2.INTER_AREA)
        response = compute_blob_response(scaled, 1)[0] * resize_mask(patches.tissue, shape)
        # Cubing makes distinct nuclei dominate the texture between them.
        strengths[index] = np.cbrt(np.mean(response * response * response))
    # A soft maximum, biased to the smaller diameter because clusters of nuclei are dark blobs too.
    weights = (strengths * SCALES**0.1) ** 8 + 1e-30
    best_scale = np.exp(np.average(np.log(SCALES), weights=weights))
    return float(BLOB_DIAMETER_PX * patches.mpp / best_scale)
