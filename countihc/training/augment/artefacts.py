"""Synthetic artefacts that are not nuclei: pigment, DAB smears, ink, blood and tissue folds."""

import numpy as np

from countihc.training.augment.brushes import (
    apply_soft_step,
    compute_cell_boundaries,
    compute_cell_free_mask,
    find_nearest_points,
)
from countihc.training.augment.crop import DAB_CHANNEL, HAEMATOXYLIN_CHANNEL, Crop
from countihc.training.augment.restain import blur_image, sample_log_uniform, sample_noise


def _add_blood(crop: Crop, rng: np.random.Generator) -> None:
    """Add packed red blood cells, which are unstained but yellow, tan or grey, away from annotated nuclei."""
    side_px, cell_diameter_px = len(crop.stains), rng.uniform(4, 7) / crop.mpp
    cell_centres = rng.random((round(rng.uniform(0.6, 1.3) * (side_px / cell_diameter_px) ** 2), 2)) * side_px
    distance, nearest_index = find_nearest_points(cell_centres, side_px)
    cell_mask = (
        apply_soft_step(0.55 * cell_diameter_px - distance)
        * rng.uniform(0.5, 1.2, len(cell_centres)).astype(np.float32)[nearest_index]
    )
    cell_mask *= (
        1 + rng.uniform(-0.6, 0.6) * compute_cell_boundaries(nearest_index) - rng.uniform(0, 0.6) * (distance < 1)
    )
    region_mask = (sample_noise(rng, side_px, rng.uniform(30, 120)) > rng.uniform(-0.7, 1)) * compute_cell_free_mask(
        crop, 9, rng
    )
    colour = np.array([rng.uniform(0.35, 1), rng.uniform(0.5, 0.9), 1], np.float32) * sample_log_uniform(
        rng, 0.08, 0.45
    )
    cell_stains = blur_image(cell_mask, 0.5)[..., None] * np.linalg.solve(crop.basis, colour)
    blood = cell_stains + rng.uniform(0, 0.25) * blur_image(crop.stains, 4)
    crop.stains += blur_image(region_mask, 1)[..., None] * (blood - crop.stains)


def add_artefact(crop: Crop, rng: np.random.Generator) -> None:
    """Add one random artefact to `crop`: carbon, brown granules, a DAB smear, ink, blood or a tissue fold."""
    side_px, artefact_index = len(crop.stains), rng.integers(6)
    patch_mask = apply_soft_step(2 * (sample_noise(rng, side_px, rng.uniform(10, 40)) - rng.uniform(0.5, 1.5)))
    granule_mask = patch_mask * apply_soft_step(
        2 * (sample_noise(rng, side_px, rng.uniform(1.2, 2.5)) - rng.uniform(0, 1.2))
    )
    if artefact_index == 0:
        carbon = np.linalg.solve(crop.basis, np.ones(3, np.float32))
        crop.stains += (granule_mask * rng.uniform(0.5, 1.8))[..., None] * carbon
    elif artefact_index == 1:
        crop.stains[..., DAB_CHANNEL] += granule_mask * rng.uniform(0.1, 0.5)
    elif artefact_index == 2:
        crop.stains[..., DAB_CHANNEL] += blur_image(patch_mask, 4) * rng.uniform(0.05, 0.25)
    elif artefact_index == 3:
        ink = np.linalg.solve(crop.basis, rng.uniform(0, 0.25, 3).astype(np.float32))
        crop.stains += apply_soft_step(3 * sample_noise(rng, side_px, side_px))[..., None] * ink
    elif artefact_index == 4:
        _add_blood(crop, rng)
    else:
        fold_mask = apply_soft_step(6 * (0.2 - np.abs(sample_noise(rng, side_px, side_px))))
        crop.stains[..., HAEMATOXYLIN_CHANNEL] += fold_mask * crop.stains[::-1, :, HAEMATOXYLIN_CHANNEL].clip(0, 0.4)
