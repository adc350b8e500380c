"""Synthetic background beside the tissue, as at the edge of a biopsy or a core. Labelled fields have almost none."""

from dataclasses import replace

import cv2
import numpy as np

from countihc.training.augment.brushes import apply_soft_step
from countihc.training.augment.crop import Crop
from countihc.training.augment.restain import sample_noise

# The probability that background is added on two sides, as at a corner or a narrow strip.
SECOND_EDGE_PROBABILITY = 0.3


def _sample_edge_distance(side_px: int, rng: np.random.Generator) -> np.ndarray:
    """Return each pixel's signed distance from a random straight or wavy edge; the centre is usually negative."""
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.7 else rng.integers(4) * np.pi / 2
    coordinates = np.arange(side_px, dtype=np.float32) - side_px / 2
    distance = (
        coordinates * float(np.cos(angle))
        + coordinates[:, None] * float(np.sin(angle))
        - rng.uniform(-0.1, 0.45) * side_px
    )
    if rng.random() < 0.6:
        distance += rng.uniform(1, 12) * sample_noise(rng, side_px, rng.uniform(15, 60))
    return distance


def add_background(crop: Crop, rng: np.random.Generator) -> Crop:
    """Return a copy of `crop` without the tissue and the nuclei beyond one or two random edges."""
    side_px = len(crop.stains)
    distance = _sample_edge_distance(side_px, rng)
    if rng.random() < SECOND_EDGE_PROBABILITY:
        distance = np.maximum(distance, _sample_edge_distance(side_px, rng))
    stains = crop.stains * cv2.merge([apply_soft_step(-distance / rng.uniform(1, 4))] * 3)
    background_mask = distance > 0
    x, y = crop.xy.astype(int).clip(0, side_px - 1).T
    is_retained = ~background_mask[y, x]
    return replace(
        crop,
        stains=stains,
        background_mask=background_mask,
        xy=crop.xy[is_retained],
        positive=crop.positive[is_retained],
        tumour=crop.tumour[is_retained],
    )
