"""Binary morphology and blob detection."""

import cv2
import numpy as np


def make_disc_kernel(diameter_px: int) -> np.ndarray:
    """Return an elliptical structuring element of `diameter_px`."""
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter_px, diameter_px))


def open_mask(mask: np.ndarray, diameter_px: int) -> np.ndarray:
    """Return the morphological opening of `mask` by a disc of `diameter_px`."""
    return (
        cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, make_disc_kernel(diameter_px)).view(bool)
        if mask.any()
        else mask
    )


def dilate_mask(mask: np.ndarray, diameter_px: int) -> np.ndarray:
    """Return `mask` dilated by a disc of `diameter_px`."""
    return cv2.dilate(mask.view(np.uint8), make_disc_kernel(diameter_px)).view(bool) if mask.any() else mask


def find_within_distance(mask: np.ndarray, distance_px: float) -> np.ndarray:
    """Return the pixels within `distance_px` of `mask`. The run time is independent of `distance_px`."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5) <= distance_px


def resize_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `mask` resized to `shape` by nearest-neighbour interpolation."""
    return cv2.resize(mask.view(np.uint8), (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT).view(bool)


def compute_blob_response(image: np.ndarray, sigma_px: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the Hessian responses to the local maxima and local minima of `image`, at the scale `sigma_px`.

    A response needs curvature in every direction, so edges and ridges give 0.
    """
    smoothed = cv2.GaussianBlur(image, (0, 0), sigma_px)
    xx, yy, xy = (cv2.Sobel(smoothed, -1, *order) for order in ((2, 0), (0, 2), (1, 1)))
    mean_curvature = (xx + yy) / 2
    # The rounding of cv2.magnitude depends on memory alignment, so its result is not reproducible.
    anisotropy = np.sqrt(((xx - yy) / 2) ** 2 + xy**2)
    return np.maximum(-mean_curvature - anisotropy, 0), np.maximum(mean_curvature - anisotropy, 0)
