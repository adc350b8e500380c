"""Optical density (base 10, as in QuPath), and colour deconvolution into haematoxylin and DAB."""

import cv2
import numpy as np

# Ruifrok and Johnston's vectors, which are QuPath's defaults.
HAEMATOXYLIN = np.array([0.651, 0.701, 0.290], np.float32)
DAB = np.array([0.269, 0.568, 0.778], np.float32)
WHITE = (255.0, 255.0, 255.0)


def compute_channel_range(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum channel of `pixels`. NumPy's reductions are slow along an axis of length 3."""
    red, green, blue = np.ascontiguousarray(np.moveaxis(pixels, -1, 0))
    minimum, maximum = np.minimum(red, green), np.maximum(red, green)
    return np.minimum(minimum, blue), np.maximum(maximum, blue)


def compute_optical_density(rgb: np.ndarray, background_rgb: tuple[float, ...] = WHITE) -> np.ndarray:
    """Return the optical density (height, width, 3) of the 8-bit `rgb` relative to `background_rgb`."""
    levels = np.arange(256).clip(3)[:, None]
    lookup_table = np.log10(np.asarray(background_rgb) / levels).astype(np.float32)
    return cv2.LUT(rgb, lookup_table[None])


def convert_to_rgb(density: np.ndarray, background_rgb: tuple[float, ...] = WHITE) -> np.ndarray:
    """Return the 8-bit pixels that have the optical `density` relative to `background_rgb`."""
    return cv2.convertScaleAbs(cv2.transform(cv2.exp(density * np.float32(-np.log(10))), np.diag(background_rgb)))


def make_stain_basis(haematoxylin: np.ndarray = HAEMATOXYLIN, dab: np.ndarray = DAB) -> np.ndarray:
    """Return a matrix whose columns are the unit vectors of `haematoxylin`, `dab` and the residual."""
    basis = np.stack([haematoxylin, dab, np.cross(haematoxylin, dab)], axis=1)
    return (basis / np.linalg.norm(basis, axis=0)).astype(np.float32)


def unmix_stains(density: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the amounts (height, width, 3) of haematoxylin, DAB and residual in `density`, for the stain `basis`."""
    return cv2.transform(density, np.linalg.inv(basis))


def estimate_stains(rgb: np.ndarray) -> tuple[tuple[float, ...], np.ndarray]:
    """Return the background colour and stain basis of `rgb`, from its brightest, bluest and brownest pixels."""
    step = max(1, round((rgb.shape[0] * rgb.shape[1] / 100_000) ** 0.5))
    pixels = np.ascontiguousarray(rgb[::step, ::step]).reshape(1, -1, 3)
    brightness = pixels[0, :, 0].astype(np.int32) + pixels[0, :, 1] + pixels[0, :, 2]
    background_rgb = tuple(pixels[0, brightness >= np.quantile(brightness, 0.98)].mean(axis=0).clip(1).tolist())
    density = compute_optical_density(pixels, background_rgb)[0]
    red, green, blue = density.T
    mean_density, blue_red_od_difference = (red + green + blue) / 3, blue - red
    is_haematoxylin = (blue_red_od_difference <= min(np.quantile(blue_red_od_difference, 0.1), -0.01)) & (
        mean_density < 1
    )
    is_dab = (blue_red_od_difference > 0.15) & (mean_density < 1)
    vectors = [
        density[selected].mean(axis=0) if selected.sum() >= 30 else default_vector
        for selected, default_vector in ((is_haematoxylin, HAEMATOXYLIN), (is_dab, DAB))
    ]
    return background_rgb, make_stain_basis(*vectors)
