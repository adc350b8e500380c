"""Synthetic staining: in-place changes to a crop's stains, with matching changes to its labels."""

import cv2
import numpy as np

from countihc.preprocessing.stains import make_stain_basis
from countihc.training.augment.brushes import (
    apply_soft_step,
    compute_cell_boundaries,
    compute_nuclear_masks,
    detect_unannotated_nuclei,
    find_nearest_points,
    sample_stain_amounts,
)
from countihc.training.augment.crop import DAB_CHANNEL, HAEMATOXYLIN_CHANNEL, NO, RESIDUAL_CHANNEL, YES, Crop
from countihc.training.augment.restain import blur_image, sample_log_uniform, sample_noise


def stain_nuclei(
    crop: Crop,
    rng: np.random.Generator,
    *,
    with_unannotated: bool,
    mostly_positive: bool = False,
    overstained: bool = False,
) -> None:
    """Add DAB to a random fraction of the negative nuclei of `crop`, and label them positive.

    Every kind of nucleus is stained with equal probability, or DAB would predict tumour; `with_unannotated` includes
    those without a point. If `mostly_positive`, over half are stained. If `overstained`, the positives are dark, and
    the negatives may receive weak DAB too.
    """
    unannotated_xy = detect_unannotated_nuclei(crop) if with_unannotated else np.zeros((0, 2))
    is_negative = np.concatenate([crop.positive == NO, np.ones(len(unannotated_xy), bool)])
    if not is_negative.any():
        return
    _, nearest_index, nucleus_mask = compute_nuclear_masks(crop, np.concatenate([crop.xy, unannotated_xy]), rng)
    positive_fraction = rng.uniform(0.15, 0.95) if overstained else 1.1 * rng.random() ** 1.5
    draws = rng.random(len(is_negative))
    is_selected = is_negative & (draws < (rng.uniform(0.5, 1.2) if mostly_positive else positive_fraction))
    amounts = sample_stain_amounts(rng, len(is_selected), 0.4 if overstained else 0.16, 1.4) * is_selected
    if overstained and rng.random() < 0.6:
        amounts += (is_negative & ~is_selected) * rng.uniform(0.02, 0.13) * rng.random(len(is_selected)) ** 2
    # DAB proportional to the haematoxylin preserves each nucleus's contour and chromatin.
    if rng.random() < 0.5:
        haematoxylin = crop.stains[..., HAEMATOXYLIN_CHANNEL].clip(0) + 0.02
        areas = np.bincount(nearest_index.ravel(), nucleus_mask.ravel())
        mean_amounts = np.bincount(nearest_index.ravel(), (haematoxylin * nucleus_mask).ravel()) / (areas + 1e-3)
        relative_amount = (haematoxylin / (mean_amounts.astype(np.float32)[nearest_index] + 1e-3)).clip(max=1.8)
        dab_profile = nucleus_mask * relative_amount ** rng.uniform(0.7, 1.6)
    else:
        chromatin = (1 + rng.uniform(0.05, 0.5) * sample_noise(rng, len(nearest_index), rng.uniform(1.2, 3))).clip(0.1)
        boundary_attenuation = 1 - rng.uniform(0, 0.8) * compute_cell_boundaries(nearest_index)
        dab_profile = blur_image(nucleus_mask * chromatin * boundary_attenuation, 0.55)
    crop.stains[..., DAB_CHANNEL] += dab_profile * amounts.astype(np.float32)[nearest_index]
    crop.stains[..., HAEMATOXYLIN_CHANNEL] *= 1 - rng.uniform(-0.2, 0.95) * nucleus_mask * is_selected[nearest_index]
    crop.positive[is_selected[: len(crop.xy)]] = YES


def stain_cytoplasm(crop: Crop, rng: np.random.Generator) -> None:
    """Add DAB around random nuclei of `crop`, without changing their labels."""
    if not len(crop.xy):
        return
    distance_um, nearest_index, nucleus_mask = compute_nuclear_masks(crop, crop.xy, rng)
    amounts = sample_stain_amounts(rng, len(crop.xy), 0.06, 0.5) * (rng.random(len(crop.xy)) < rng.uniform(0.1, 1))
    cell_mask = apply_soft_step(rng.uniform(5, 9) - distance_um + sample_noise(rng, len(nearest_index), 5))
    cytoplasm_mask = cell_mask * (1 - nucleus_mask)
    crop.stains[..., DAB_CHANNEL] += blur_image(cytoplasm_mask * amounts.astype(np.float32)[nearest_index], 0.7)


def fade_nuclei(crop: Crop, rng: np.random.Generator) -> None:
    """Make most nuclei of `crop` pale, or vesicular: clear in the centre, with the chromatin at the rim."""
    if not len(crop.xy):
        return
    side_px = len(crop.stains)
    distance, nearest_index = find_nearest_points(crop.xy, side_px)
    is_selected = (rng.random(len(crop.xy)) < rng.uniform(0.4, 1.2))[nearest_index]
    stain = blur_image(crop.stains[..., HAEMATOXYLIN_CHANNEL], 0.5 / crop.mpp)
    is_dark = stain > blur_image(stain, 6 / crop.mpp) * 1.1
    nucleus_mask = (is_dark & (distance * crop.mpp < 5.5) & is_selected).astype(np.uint8)
    if rng.random() < 0.6:
        interior_depth_um = cv2.distanceTransform(nucleus_mask, cv2.DIST_L2, 3) * crop.mpp - rng.uniform(0.7, 1.4)
        strength = (rng.uniform(0.6, 1) + 0.15 * sample_noise(rng, side_px, 2)).clip(0, 1)
        clearing = apply_soft_step(2 * interior_depth_um) * strength
        crop.stains *= 1 - blur_image(clearing, 0.5)[..., None]
    else:
        blend_weight = rng.uniform(0.3, 0.7) * blur_image(nucleus_mask.astype(np.float32), 1)
        crop.stains += blend_weight[..., None] * (blur_image(crop.stains, 8) - crop.stains)


def remove_eosin(crop: Crop, rng: np.random.Generator) -> None:
    """Reduce the H&E `crop` to haematoxylin as weak as an IHC counterstain, and label every nucleus negative."""
    eosin = crop.stains[..., DAB_CHANNEL].clip(0)  # In H&E, this channel holds the eosin.
    haematoxylin = crop.stains[..., HAEMATOXYLIN_CHANNEL].clip(0) + rng.uniform(0, 0.15) * eosin
    baseline = blur_image(cv2.erode(blur_image(haematoxylin, 1.5), np.ones((13, 13))), 5)
    haematoxylin = cv2.max(haematoxylin - rng.uniform(0, 0.8) * baseline, 0.0)
    peak = max(0.15, np.quantile(haematoxylin[::3, ::3], 0.98))
    crop.stains[..., HAEMATOXYLIN_CHANNEL] = haematoxylin * rng.uniform(0.3, 0.6) / peak
    crop.stains[..., DAB_CHANNEL:] = 0
    crop.basis = make_stain_basis()
    crop.positive[:] = NO


def remove_dab(crop: Crop, rng: np.random.Generator) -> None:
    """Convert the DAB of `crop` to haematoxylin, and label every nucleus negative."""
    dab = crop.stains[..., DAB_CHANNEL]
    dab_mask = apply_soft_step((dab - 0.08) / 0.1)
    peak_haematoxylin = max(0.25, np.quantile(crop.stains[::4, ::4, HAEMATOXYLIN_CHANNEL], 0.95))
    peak_dab = max(0.3, np.quantile(dab[::4, ::4], 0.97))
    replacement = peak_haematoxylin * rng.uniform(0.8, 1.2) * np.tanh(1.5 * dab / peak_dab + 0.15)
    crop.stains[..., HAEMATOXYLIN_CHANNEL] += dab_mask * (replacement - crop.stains[..., HAEMATOXYLIN_CHANNEL])
    crop.stains[..., DAB_CHANNEL] = dab.clip(max=0.02) * (1 - dab_mask)
    crop.stains[..., RESIDUAL_CHANNEL] *= 1 - dab_mask
    crop.positive[:] = NO


def stain_membranes(crop: Crop, rng: np.random.Generator) -> None:
    """Add complete or partial DAB membranes to random cells of `crop`, and cytoplasmic DAB, which is not positive."""
    side_px = len(crop.stains)
    crop.positive[:] = NO
    if len(crop.xy):
        distance, nearest_index, nucleus_mask = compute_nuclear_masks(crop, crop.xy, rng)
        # Immune cells have little cytoplasm, and so do some tumours.
        radius_um = np.where(crop.tumour == NO, rng.uniform(4, 7), rng.uniform(4.5, 12)).astype(np.float32)
        radius_map_um = radius_um[nearest_index] + 0.9 * sample_noise(rng, side_px, 7)
        cell_mask = apply_soft_step(radius_map_um - distance)
        x, y = crop.xy.astype(int).clip(0, side_px - 1).T
        # Positive cells occur both in clusters and singly.
        spatial_noise = sample_noise(rng, side_px, rng.uniform(15, 80))[y, x]
        cluster_score = spatial_noise + rng.uniform(0, 0.8) * rng.standard_normal(len(x))
        positive_fraction = np.clip(rng.uniform(-0.4, 1.25), 0, 1)
        is_selected = cluster_score < np.quantile(cluster_score, positive_fraction) + rng.choice([-1e-6, 1e-6])
        cell_amounts = sample_stain_amounts(rng, len(x), 0.22, 2)
        if rng.random() < 0.15:  # Staining so strong that the nuclei are barely visible.
            cell_amounts, is_selected = rng.uniform(1.2, 2.2, len(x)), is_selected | (crop.tumour == YES)
        # Only tumour cells have the darkest membranes.
        cell_amounts = np.where(crop.tumour == NO, cell_amounts.clip(max=rng.uniform(0.5, 1)), cell_amounts)
        amount_map = (cell_amounts * is_selected).astype(np.float32)[nearest_index]
        membrane_mask = np.maximum(
            compute_cell_boundaries(nearest_index) * cell_mask,
            apply_soft_step(1.1 - np.abs(radius_map_um - distance) / crop.mpp),
        )
        arc_coverage = apply_soft_step(sample_noise(rng, side_px, 6) + rng.uniform(0.1, 2.5))
        arc_mask = arc_coverage * (1 + 0.25 * sample_noise(rng, side_px, 2))
        membrane_dab = blur_image(
            cv2.dilate(amount_map, np.ones((2, 2))) * membrane_mask * arc_mask * (1 - 0.8 * nucleus_mask),
            rng.uniform(0.4, 1.1),
        )
        cytoplasm = amount_map * rng.uniform(0, 0.55) * rng.random() ** 0.5
        # Cytoplasmic DAB that is independent of the membranes, uniform or patchy.
        if rng.random() < 0.7:
            diffuse_dab = (sample_log_uniform(rng, 0.05, 0.5) * rng.uniform(0.7, 1.25, len(x)))[nearest_index]
            variation = np.exp(rng.uniform(0, 0.8) * sample_noise(rng, side_px, rng.uniform(6, 40)))
            cytoplasm = cytoplasm + diffuse_dab * variation
        texture = (1 + rng.uniform(0, 0.4) * sample_noise(rng, side_px, rng.uniform(2, 6))).clip(0)
        nuclear_attenuation = 1 - rng.uniform(0.3, 1) * nucleus_mask
        cytoplasm_dab = (cytoplasm * cell_mask * nuclear_attenuation * texture).clip(max=1.2).astype(np.float32)
        crop.stains[..., DAB_CHANNEL] += membrane_dab + blur_image(cytoplasm_dab, 1)
        crop.stains[..., HAEMATOXYLIN_CHANNEL] *= 1 - rng.uniform(0, 0.8) * (amount_map / 1.5).clip(max=1)
        crop.positive[is_selected] = YES
