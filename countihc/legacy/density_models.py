"""Locating cells for a model of format version 1, whose only output is a density: its integral is the cell count."""

from collections.abc import Sequence

import cv2
import numpy as np

SMOOTHING_SIGMA_BLOCKS = 0.5
CELL_SIGMA_BLOCKS = 0.75


def _find_peaks(residual: np.ndarray) -> np.ndarray:
    """Return the height, x and y (n, 3) of each local maximum of `residual`, which has a border of one block."""
    flat, stride = residual.ravel(), residual.shape[1]
    indices = np.flatnonzero((residual == cv2.dilate(residual, None)) & (residual > 0))
    # The strict comparison leaves one peak on a plateau.
    indices = indices[(flat[indices] > flat[indices - 1]) & (flat[indices] > flat[indices - stride])]
    height, positions = flat[indices], []
    for step, block_indices in ((1, indices % stride), (stride, indices // stride)):
        before, after = (np.maximum(flat[indices + offset], 0) for offset in (-step, step))
        positions.append(block_indices + (after - before) / (2 * (2 * height - before - after) + 1e-9))
    return np.stack([height, *positions], axis=1)


def _run_matching_pursuit(density: np.ndarray, cell_count: int) -> np.ndarray:
    """Return the `cell_count` points (n, 2) that best explain `density`, by repeatedly subtracting its peaks."""
    residual = np.pad(cv2.GaussianBlur(density, (3, 3), SMOOTHING_SIGMA_BLOCKS), 1, constant_values=-np.inf)
    selected = np.zeros((0, 3))
    while cell_count:
        if not len(peaks := _find_peaks(residual)) and len(selected) < cell_count:
            # Rounding up can require one more cell than the density has mass for.
            selected = np.resize(selected, (cell_count, 3))
        if len(selected) + len(peaks) > cell_count:
            min_height = np.partition(np.concatenate([selected[:, 0], peaks[:, 0]]), -cell_count)[-cell_count]
            peaks = peaks[peaks[:, 0] >= min_height]
        selected = np.concatenate([selected, peaks])
        if len(selected) >= cell_count and len(peaks) <= cell_count // 100:
            break
        impulses, corners = np.zeros_like(residual), peaks[:, 1:].astype(int)
        for shift in ((0, 0), (0, 1), (1, 0), (1, 1)):
            x, y = (corners + shift).T
            impulses[y, x] += (1 - np.abs(corners + shift - peaks[:, 1:])).prod(axis=1)
        residual -= cv2.GaussianBlur(impulses, (5, 5), CELL_SIGMA_BLOCKS)
    return selected[np.argsort(-selected[:, 0], kind="stable")[:cell_count], 1:] - 0.5


def locate_cells(
    density: np.ndarray, *, gains: Sequence[float], floor: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the x and y, in blocks and unsorted, of the cells in `density` (classes, rows, columns), and positivity.

    Density under `floor` cells in 3 x 3 blocks is dropped, and the rest is multiplied by its class's entry in `gains`.
    """
    points_by_class = []
    for class_density, gain in zip(density, gains, strict=True):
        local_mass = cv2.dilate(cv2.boxFilter(class_density, -1, (3, 3), normalize=False), np.ones((3, 3), np.uint8))
        retained = class_density * np.float32(gain) * (local_mass >= floor)
        points_by_class.append(_run_matching_pursuit(retained, round(retained.sum(dtype=float))))
    x, y = np.concatenate(points_by_class).T
    positive_count = len(points_by_class[0]) if len(points_by_class) == 2 else 0
    return x, y, np.arange(len(x)) < positive_count
