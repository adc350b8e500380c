"""From the network's maps to nuclei: one at each peak of the density."""

import cv2
import numpy as np
from numpy.typing import NDArray

from countihc.detection.nuclei import Nuclei

# Peaks are detected in a difference of Gaussians, which separates touching nuclei. Sizes are in half blocks.
INNER_SIGMA, OUTER_SIGMA = 0.5, 1.2
MASS_WINDOW_SIZE = 3
_BLOCK_WEIGHTS = np.array([0.2, 0.6, 0.2], np.float32)


def _upsample_density(density: NDArray[np.float32], subpixel_logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return `density` (rows, columns) at twice its resolution, split by `subpixel_logits` (4, rows, columns)."""
    odds = np.exp(subpixel_logits - subpixel_logits.max(axis=0))
    odds *= density / odds.sum(axis=0)
    upsampled = np.empty((2 * density.shape[0], 2 * density.shape[1]), np.float32)
    upsampled[::2, ::2], upsampled[::2, 1::2], upsampled[1::2, ::2], upsampled[1::2, 1::2] = odds
    return upsampled


def _find_peaks(response: NDArray[np.float32], *, min_height: float) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the rows and columns of the local maxima above `min_height`: one per plateau, none on the border."""
    is_peak = (response == cv2.dilate(response, None)) & (response > min_height)
    is_peak[[0, -1]] = is_peak[:, [0, -1]] = False
    indices, width = np.flatnonzero(is_peak), response.shape[1]
    preceding = [response.take(indices - offset) for offset in (1, width + 1, width, width - 1)]
    return np.divmod(indices[response.take(indices) > np.max(preceding, axis=0)], width)


def _interpolate_peak_offset(
    before: NDArray[np.float32], peak: NDArray[np.float32], after: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the offset, from -0.5 to 0.5, of the vertex of the parabola through three samples."""
    return (after - before) / (2 * (2 * peak - before - after))


def detect_nuclei(maps: NDArray[np.float32], *, threshold: float) -> Nuclei:
    """Return the nuclei in a tile's `maps` (classes + 5, rows, columns), with positions in blocks.

    A peak is a nucleus if the density of the 3 x 3 half blocks around it adds up to `threshold` nuclei.
    """
    density, subpixel_logits, tumour_log_odds = maps[:-5], maps[-5:-1], maps[-1]
    total = density.sum(axis=0)
    upsampled = _upsample_density(total, subpixel_logits)
    response = cv2.GaussianBlur(upsampled, (3, 3), INNER_SIGMA) - cv2.GaussianBlur(upsampled, (7, 7), OUTER_SIGMA)
    rows, columns = _find_peaks(response, min_height=1e-3)
    local_mass = cv2.boxFilter(upsampled, -1, (MASS_WINDOW_SIZE, MASS_WINDOW_SIZE), normalize=False)
    is_nucleus = local_mass[rows, columns] >= threshold
    rows, columns = rows[is_nucleus], columns[is_nucleus]
    peak = response[rows, columns]
    x = (columns + 0.5 + _interpolate_peak_offset(response[rows, columns - 1], peak, response[rows, columns + 1])) / 2
    y = (rows + 0.5 + _interpolate_peak_offset(response[rows - 1, columns], peak, response[rows + 1, columns])) / 2

    def average_at_peaks(values: NDArray[np.float32]) -> NDArray[np.float32]:
        return cv2.sepFilter2D(values, -1, _BLOCK_WEIGHTS, _BLOCK_WEIGHTS)[rows // 2, columns // 2]

    local_density = average_at_peaks(total)
    tumour = average_at_peaks(total / (1 + np.exp(-tumour_log_odds.clip(-20, 20)))) / local_density
    positive = average_at_peaks(density[0]) > local_density / 2 if len(density) == 2 else np.zeros(len(x), bool)
    return Nuclei.from_positions(x, y, positive, tumour.clip(0, 1))
