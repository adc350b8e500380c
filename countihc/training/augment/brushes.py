"""The masks and stain amounts that synthetic staining uses."""

import cv2
import numpy as np

from countihc.training.augment.crop import DAB_CHANNEL, HAEMATOXYLIN_CHANNEL, Crop
from countihc.training.augment.restain import blur_image, sample_log_uniform, sample_noise


def apply_soft_step(value: np.ndarray) -> np.ndarray:
    """Return a linear step from 0 to 1, of unit width, centred where `value` is 0."""
    return (value + 0.5).clip(0, 1)


def find_nearest_points(xy: np.ndarray, side_px: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each pixel of a square of `side_px`, the distance to the nearest point in `xy` and its index."""
    x, y = xy.astype(int).clip(0, side_px - 1).T
    non_point_mask = np.ones((side_px, side_px), np.uint8)
    non_point_mask[y, x] = 0
    distance, label = cv2.distanceTransformWithLabels(non_point_mask, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)
    index = np.zeros(label.max() + 1, int)
    index[label[y, x]] = np.arange(len(xy))
    return distance, index[label]


def compute_cell_free_mask(crop: Crop, radius_um: float, rng: np.random.Generator) -> np.ndarray:
    """Return a soft mask of the pixels of `crop` that have no annotated nucleus within `radius_um`."""
    side_px = len(crop.stains)
    if not len(crop.xy):
        return np.ones((side_px, side_px), np.float32)
    # The edge is noisy, because an exact circle would leak each cell's position.
    return apply_soft_step(
        (find_nearest_points(crop.xy, side_px)[0] * crop.mpp - radius_um - 2 * np.abs(sample_noise(rng, side_px, 6)))
        / 2.5
    )


def detect_unannotated_nuclei(crop: Crop) -> np.ndarray:
    """Return the haematoxylin peaks (n, 2) of `crop` far from any annotation: mostly stroma and lymphocytes."""
    blob_response = blur_image(crop.stains[..., HAEMATOXYLIN_CHANNEL], 1.5 / crop.mpp) - blur_image(
        crop.stains[..., HAEMATOXYLIN_CHANNEL], 4 / crop.mpp
    )
    peaks = (blob_response == cv2.dilate(blob_response, np.ones((5, 5)))) & (
        blob_response > max(blob_response.std(), 0.012)
    )
    if len(crop.xy):
        peaks &= find_nearest_points(crop.xy, len(blob_response))[0] * crop.mpp > 11
    return np.argwhere(peaks)[:, ::-1] + 0.5


def compute_nuclear_masks(
    crop: Crop, xy: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each pixel's distance in microns to the nearest nucleus in `xy`, its index, and a soft nuclear mask.

    The mask depends only on the stain of `crop`, so that its shape cannot leak a nucleus's label.
    """
    side_px = len(crop.stains)
    stain = crop.stains[..., HAEMATOXYLIN_CHANNEL] + crop.stains[..., DAB_CHANNEL].clip(0)
    smoothed_stain = blur_image(stain, 1.8 / crop.mpp)
    # Annotations are imprecise, so each point takes two hill-climbing steps towards its nucleus's centre.
    xy = xy.astype(int).clip(0, side_px - 1)
    offsets = np.array([(dx, dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)])
    for _ in range(2):
        candidates = (xy[:, None] + offsets).clip(0, side_px - 1)
        xy = candidates[np.arange(len(xy)), smoothed_stain[candidates[..., 1], candidates[..., 0]].argmax(axis=1)]
    distance, nearest_index = find_nearest_points(xy, side_px)
    distance_um = distance * np.float32(crop.mpp)
    background = blur_image(cv2.erode(smoothed_stain, np.ones((11, 11))), 3)
    contrast = np.maximum(smoothed_stain[xy[:, 1], xy[:, 0]][nearest_index] - background, 0.03)
    relative_density = ((blur_image(stain, rng.uniform(0.7, 1.2)) - background) / contrast).clip(0, 1.1) - rng.uniform(
        0.4, 0.65
    )
    proximity = 1 - distance_um / rng.uniform(3.2, 5)
    return (
        distance_um,
        nearest_index,
        apply_soft_step(3.5 * (relative_density + 0.45 * proximity)) * apply_soft_step(9 - distance_um),
    )


def compute_cell_boundaries(nearest_index: np.ndarray) -> np.ndarray:
    """Return the mask of the boundaries between Voronoi cells, which the map `nearest_index` labels."""
    return (cv2.morphologyEx(nearest_index.astype(np.uint16), cv2.MORPH_GRADIENT, np.ones((2, 2))) > 0).astype(
        np.float32
    )


def sample_stain_amounts(rng: np.random.Generator, cell_count: int, low: float, high: float) -> np.ndarray:
    """Return `cell_count` stain amounts, log-normal around one level that is sampled between `low` and `high`."""
    return (sample_log_uniform(rng, low, high) * np.exp(rng.normal(0, rng.uniform(0.1, 0.6), cell_count))).clip(
        low, 1.2 * high
    )
