"""Detection of the radius and centres of a slide's cores from its tissue mask."""

from dataclasses import dataclass

import cv2
import numpy as np

from countihc.preprocessing.morphology import find_within_distance, make_disc_kernel
from countihc.preprocessing.tissue import Mask

# Punches are 0.6 to 2 mm wide. The range is wider, since a pixel size may be wrong by half.
RADII_UM = np.geomspace(150, 2200, 18)
SEARCH_RADIUS_PX, CENTRE_RADIUS_PX, WORKING_RADIUS_PX = 4, 8, 20
RING_RADIUS = 1.35  # The outer radius of the background ring around a core, in radii.
MIN_SCALE_CONTRAST, MIN_CONTRAST = 0.3, 0.18
MIN_SEPARATION = 1.5  # Between centres, in radii.
BULK_RADIUS = 1.6  # Tissue that contains a disc of this many radii is not a core.


@dataclass(frozen=True)
class CoreDetection:
    """Tissue on a working grid, and the centres (n, 2) of the candidate cores in its pixels.

    `weights` range from near 0 for debris to 1 for a core that is at least half present. `bulk` masks the tissue that
    is too wide to be a core.
    """

    tissue: np.ndarray
    bulk: np.ndarray
    centres: np.ndarray
    weights: np.ndarray
    radius_px: float
    origin: np.ndarray
    downsample: float

    def convert_to_level_0(self, xy: np.ndarray) -> np.ndarray:
        """Return the level-0 coordinates of the centres of the working pixels `xy`."""
        return self.origin + (xy + 0.5) * self.downsample


def _downsample_image(coverage: np.ndarray, factor: float) -> np.ndarray:
    """Return `coverage` with pixels `factor` times as wide, and the same top left corner."""
    padding = int(np.ceil(factor))
    padded = cv2.copyMakeBorder(coverage, 0, padding, 0, padding, cv2.BORDER_CONSTANT)
    method = cv2.INTER_AREA if factor > 1 else cv2.INTER_LINEAR
    return cv2.resize(padded, None, fx=1 / factor, fy=1 / factor, interpolation=method)


def _detect_blobs(
    coverage: np.ndarray, radius_px: int, min_contrast: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the centres (n, 2), contrasts and fill fractions of discs that hold more tissue than their surround."""
    kernel_radius = int(np.ceil(RING_RADIUS * radius_px))
    distance = np.hypot(*np.mgrid[-kernel_radius : kernel_radius + 1, -kernel_radius : kernel_radius + 1])
    inner = (radius_px + 0.5 - distance).clip(0, 1)
    ring = (RING_RADIUS * radius_px + 0.5 - distance).clip(0, 1) - inner
    padded = cv2.copyMakeBorder(coverage, *[kernel_radius] * 4, cv2.BORDER_CONSTANT).astype(np.float32) / 255
    kernel = inner / inner.sum() - ring / ring.sum()
    contrast = cv2.filter2D(padded, -1, kernel, borderType=cv2.BORDER_CONSTANT)
    # Smoothing puts the peak of a small or broken core at its middle.
    smoothed = cv2.GaussianBlur(contrast, (0, 0), radius_px / 5)
    local_max = cv2.dilate(smoothed, np.ones((radius_px + 1, radius_px + 1), np.uint8))
    rows, columns = np.nonzero((smoothed == local_max) & (contrast > min_contrast))
    suppressed = np.zeros(padded.shape, np.uint8)
    peak_indices = []
    for index in np.argsort(-smoothed[rows, columns], kind="stable"):
        if not suppressed[rows[index], columns[index]]:
            cv2.circle(suppressed, (int(columns[index]), int(rows[index])), round(MIN_SEPARATION * radius_px), 1, -1)
            peak_indices.append(index)
    rows, columns = rows[peak_indices], columns[peak_indices]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(padded, kernel_radius), inner.shape)[rows, columns]
    fill_fractions = (windows * inner).sum(axis=(1, 2)) / inner.sum()
    return np.stack([columns, rows], axis=1) - float(kernel_radius), contrast[rows, columns], fill_fractions


def _estimate_core_radius_px(coverage: np.ndarray, pixel_um: float) -> float | None:
    """Return the radius at which the most tissue of `coverage` lies in discs, or None if there are no discs."""
    scores = np.zeros(len(RADII_UM))
    coverage_um = pixel_um
    for index, radius_um in enumerate(RADII_UM):
        search_um = radius_um / SEARCH_RADIUS_PX
        while search_um > 3 * coverage_um:
            coverage, coverage_um = _downsample_image(coverage, 2), 2 * coverage_um
        _, contrast, _ = _detect_blobs(
            _downsample_image(coverage, search_um / coverage_um), SEARCH_RADIUS_PX, MIN_SCALE_CONTRAST
        )
        votes = np.sort((contrast - MIN_SCALE_CONTRAST) ** 2)
        # One round component, such as control tissue beside the array, must not determine the radius.
        scores[index] = radius_um * (votes[:-1].sum() + 0.02 * votes[-1:].sum())
    if not scores.any():
        return None
    best_index = int(scores.argmax())
    neighbourhood = slice(max(best_index - 1, 0), best_index + 2)
    return float(np.exp(np.average(np.log(RADII_UM[neighbourhood]), weights=scores[neighbourhood] ** 2))) / pixel_um


def detect_cores(mask: Mask, *, mpp: float) -> CoreDetection | None:
    """Return the candidate cores in `mask`, of a slide at `mpp`, or None if nothing is round and of a core's size."""
    left, top, width, height = cv2.boundingRect(mask.labels)
    if not width:
        return None
    coverage = cv2.threshold(mask.labels[top : top + height, left : left + width], 0, 255, cv2.THRESH_BINARY)[1]
    if not (mask_radius_px := _estimate_core_radius_px(coverage, mask.downsample * mpp)):
        return None
    factor = max(1, round(mask_radius_px / WORKING_RADIUS_PX))
    radius_px = mask_radius_px / factor
    margin = round(radius_px / 2)
    coverage = cv2.copyMakeBorder(_downsample_image(coverage, factor), *[margin] * 4, cv2.BORDER_CONSTANT)
    tissue = coverage > 0

    is_interior = cv2.distanceTransform(tissue.view(np.uint8), cv2.DIST_L2, 5) > BULK_RADIUS * radius_px
    bulk = (
        tissue & find_within_distance(is_interior, (BULK_RADIUS + 0.3) * radius_px)
        if is_interior.any()
        else is_interior
    )
    # Closing makes fat, lung and cracked tissue count as much as solid tissue does.
    closed = cv2.morphologyEx(coverage, cv2.MORPH_CLOSE, make_disc_kernel(2 * round(radius_px / 10) + 1))
    centre_factor = radius_px / CENTRE_RADIUS_PX
    blobs, contrast, fill_fractions = _detect_blobs(
        _downsample_image(closed, centre_factor), CENTRE_RADIUS_PX, MIN_CONTRAST
    )
    centres = (blobs + 0.5) * centre_factor - 0.5
    columns, rows = np.rint(centres).astype(int).clip(0, np.array(tissue.shape[::-1]) - 1).T
    # A well-filled disc of low contrast is part of something larger, or a core that touches others on every side.
    is_core = ~bulk[rows, columns] & (contrast > 0.3 * fill_fractions)
    if not is_core.any():
        return None
    weights = ((fill_fractions[is_core] - 0.1) / 0.4).clip(0.1, 1)
    origin = (np.array([left, top]) - margin * factor) * mask.downsample
    return CoreDetection(tissue, bulk, centres[is_core], weights, radius_px, origin, factor * mask.downsample)
