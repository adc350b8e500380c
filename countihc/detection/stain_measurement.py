"""Each nucleus's stain, in base-10 optical density against the background, with QuPath's default stain vectors."""

import cv2
import numpy as np
from numpy.typing import NDArray

from countihc.config.scoring import StainPattern
from countihc.preprocessing import morphology
from countihc.preprocessing.stains import DAB, compute_optical_density, make_stain_basis, unmix_stains

NUCLEUS_RADIUS_UM = 2.4  # A disc of this radius lies within nearly any nucleus.
RING_RADII_UM = (3.5, 12)  # A cell's membrane lies this far from the centre of its nucleus.
RAY_COUNT = 16
MAX_RIDGE_WIDTH_UM = 5  # DAB that is narrower than this is a membrane, and wider DAB is cytoplasm.
RIDGE_DAB = 0.16  # A ray meets a membrane if the DAB there exceeds the cytoplasm's by this.
STRIP_PX = 128  # This many rows of a tile, as floats, stay in the CPU cache from one filter to the next.
type Measures = dict[str, NDArray[np.float32]]


def _sample_pixels(image: np.ndarray, x: np.ndarray, y: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the pixels (points, offsets, ...) of `image` at integer `offsets` (n, 2) from the points `x`, `y`."""
    height, width = image.shape[:2]
    centres = y.astype(np.intp) * width + x.astype(np.intp)
    flat = image.reshape(height * width, *image.shape[2:])
    return flat.take(centres[:, None] + (offsets[:, 1] * width + offsets[:, 0]), axis=0, mode="clip")


def measure_nuclei(
    pixels: np.ndarray, x: np.ndarray, y: np.ndarray, *, mpp: float, background_rgb: tuple[float, ...]
) -> Measures:
    """Return the mean `dab` and `haematoxylin` of the nuclei at `x`, `y` in `pixels`.

    `mpp` is the pixel size, and `background_rgb` the colour of zero optical density.
    """
    radius_px = int(NUCLEUS_RADIUS_UM / mpp)
    offsets = np.mgrid[-radius_px : radius_px + 1, -radius_px : radius_px + 1].reshape(2, -1).T
    disc = offsets[np.hypot(*offsets.T) * mpp <= NUCLEUS_RADIUS_UM]
    amounts = np.zeros((len(x), 3), np.float32)
    if len(x):
        density = compute_optical_density(_sample_pixels(pixels, x, y, disc), background_rgb)
        amounts = unmix_stains(cv2.reduce(density, 1, cv2.REDUCE_AVG), make_stain_basis())[:, 0]
    return {"dab": amounts[:, 1], "haematoxylin": amounts[:, 0]}


def _compute_dab_and_ridges(
    pixels: np.ndarray, *, mpp: float, background_rgb: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's DAB, and its top-hat transform: how far it exceeds the DAB on either side."""
    disc, basis = morphology.make_disc_kernel(round(MAX_RIDGE_WIDTH_UM / mpp) | 1), make_stain_basis()
    margin = len(disc)  # An opening extends twice the disc's radius, and the blur one pixel more.
    tile_dab, ridges = np.empty((2, *pixels.shape[:2]), np.float32)
    for top in range(0, len(pixels), STRIP_PX):
        strip_top = max(0, top - margin)
        strip = pixels[strip_top : top + STRIP_PX + margin]
        core_rows = slice(top - strip_top, top - strip_top + STRIP_PX)
        density = cv2.GaussianBlur(compute_optical_density(strip, background_rgb), (3, 3), 0.5 / mpp)
        dab = np.maximum(unmix_stains(density, basis)[..., 1], 0)
        # Cytoplasmic DAB between two nuclei is a ridge of DAB too, but is no darker than they are.
        darkness = cv2.transform(density, np.full((1, 3), 1 / DAB.sum()))
        dab_ridges, dark_ridges = (
            cv2.morphologyEx(image, cv2.MORPH_TOPHAT, disc)[core_rows] for image in (dab, darkness)
        )
        tile_dab[top : top + STRIP_PX] = dab[core_rows]
        np.minimum(dab_ridges, dark_ridges, out=ridges[top : top + STRIP_PX])
    return tile_dab, ridges


def measure_membranes(
    pixels: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    *,
    mpp: float,
    background_rgb: tuple[float, ...],
    ridge_dab: float = RIDGE_DAB,
) -> Measures:
    """Measure the ring of DAB around each nucleus at `x`, `y` in `pixels`, along rays from its centre.

    `completeness` is the fraction of the rays that meet a ridge of at least `ridge_dab`, `membrane_dab` the mean DAB
    where they do, and `cytoplasm_dab` the mean DAB along all the rays without the ridges. `mpp` and `background_rgb`
    are as in `measure_nuclei`.
    """
    dab, ridge = _compute_dab_and_ridges(pixels, mpp=mpp, background_rgb=background_rgb)
    radii = np.arange(RING_RADII_UM[0] / mpp, RING_RADII_UM[1] / mpp)
    angles = 2 * np.pi * (np.arange(RAY_COUNT) + 0.5) / RAY_COUNT
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    offsets = np.rint(directions[:, None] * radii[:, None]).astype(int).reshape(-1, 2)
    ray_dab, ridges = (
        _sample_pixels(image, x, y, offsets).reshape(len(x), RAY_COUNT, len(radii)) for image in (dab, ridge)
    )
    peak_indices = ridges.argmax(axis=2) + len(radii) * np.arange(len(x) * RAY_COUNT).reshape(len(x), RAY_COUNT)
    has_membrane, peak_dab = ridges.take(peak_indices) >= ridge_dab, ray_dab.take(peak_indices)
    return {
        "membrane_dab": (peak_dab * has_membrane).sum(axis=1) / has_membrane.sum(axis=1, dtype=np.float32).clip(1),
        "completeness": has_membrane.mean(axis=1, dtype=np.float32),
        "cytoplasm_dab": (ray_dab - ridges).mean(axis=(1, 2)),
    }


def measure_stain(
    pixels: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    *,
    pattern: StainPattern,
    mpp: float,
    background_rgb: tuple[float, ...],
) -> Measures:
    """Return the measures that `pattern` needs of the nuclei at `x`, `y` in `pixels`. H&E needs none.

    `mpp` and `background_rgb` are as in `measure_nuclei`.
    """
    if pattern == "he":
        return {}
    measures = measure_nuclei(pixels, x, y, mpp=mpp, background_rgb=background_rgb)
    return (
        measures | measure_membranes(pixels, x, y, mpp=mpp, background_rgb=background_rgb)
        if pattern == "membrane"
        else measures
    )
