"""Stain and focus metrics, which determine whether a slide can be counted."""

import cv2
import numpy as np

from countihc.errors import SlideError
from countihc.preprocessing.morphology import compute_blob_response, make_disc_kernel
from countihc.preprocessing.nuclear_stains import measure_nuclear_stains
from countihc.preprocessing.nucleus_size import estimate_nucleus_diameter_um
from countihc.preprocessing.patches import Patches, read_patches
from countihc.preprocessing.stain_hues import measure_granules, measure_stain_hues
from countihc.preprocessing.stains import (
    compute_channel_range,
    compute_optical_density,
    estimate_stains,
    make_stain_basis,
    unmix_stains,
)
from countihc.preprocessing.tissue import Mask, compute_sampling_step
from countihc.slides.reader import View

FOCUS_PX = 64
MEASURING_MPP = 1.0
MIN_DAB_DENSITY = 0.15
MAX_EOSIN_FRACTION = 0.12


def validate_brightfield(overview: np.ndarray) -> None:
    """Raise `SlideError` if `overview` lacks the bright background of brightfield. Pure black is padding."""
    step = compute_sampling_step(overview.shape[0] * overview.shape[1])
    min_channel, max_channel = compute_channel_range(overview[::step, ::step])
    scanned = min_channel[(max_channel > 3) & (min_channel < 255)]
    is_dark = np.quantile(scanned, 0.9) < 50 if len(scanned) else max_channel.max() <= 3
    if is_dark:
        raise SlideError(
            "unsupported",
            "The image is dark throughout, so it is fluorescence or a failed scan, and not brightfield: "
            "give a brightfield scan.",
        )


def validate_colour_image(tissue: np.ndarray) -> None:
    """Raise `SlideError` if the pixels `tissue` are greyscale, where dark nuclei would be classified as positive."""
    min_channel, max_channel = compute_channel_range(tissue)
    if np.quantile(max_channel - min_channel, 0.99) <= 2:
        raise SlideError("unsupported", "The image has no colour, so its stains cannot be told: give the colour scan.")


def measure_hue_fractions(tissue: np.ndarray, background_rgb: tuple[float, ...]) -> dict[str, float]:
    """Return the fractions of the pixels `tissue` that are pink or purple, and that only eosin explains.

    Densities are relative to `background_rgb`.
    """
    density = compute_optical_density(tissue, background_rgb)[0]
    # An image without background has a neutral density offset.
    density = density - max(0, np.quantile(compute_channel_range(density)[0], 0.02))
    red, green, blue = density.T
    purple, excess = (green > red) & (green >= blue), -density @ make_stain_basis()[:, 2]
    eosin = purple & (excess > 0.07 * np.sqrt(red**2 + green**2 + blue**2) + 0.005)
    return {"purple": float(purple.mean()), "eosin": float(eosin.mean())}


def validate_eosin_fraction(tissue: np.ndarray, background_rgb: tuple[float, ...], *, eosin_fraction: float) -> None:
    """Raise `SlideError` if `eosin_fraction` is too high for haematoxylin with DAB.

    The pixels `tissue` and `background_rgb` determine whether the reason names swapped channels or a different stain.
    """
    if eosin_fraction <= MAX_EOSIN_FRACTION:
        return
    # With red and blue swapped, eosin stays pink, whereas haematoxylin in a BGR image becomes blue.
    if (
        measure_hue_fractions(np.ascontiguousarray(tissue[..., ::-1]), background_rgb[::-1])["eosin"]
        < 0.1 * eosin_fraction
    ):
        raise SlideError(
            "unsupported",
            "The tissue is red where it should be blue, as when the red and blue channels are swapped (BGR for RGB): "
            "export the image again as RGB, or check its stains.",
        )
    raise SlideError(
        "unsupported",
        "The tissue is pink, as in H&E or with a red stain, and not haematoxylin with DAB: "
        "check the slide's marker and stains.",
    )


def _compute_grid_means(image: np.ndarray, grid_size: tuple[int, int]) -> np.ndarray:
    """Return the means of the 8-bit `image` over a grid of `grid_size` (columns, rows)."""
    height, width = image.shape
    if height % grid_size[1] == 0:  # Summing whole rows as integers first is several times faster.
        rows = image.reshape(grid_size[1], -1, width)
        image = rows.sum(axis=1, dtype=np.uint16) / rows.shape[1]
    return cv2.resize(image.astype(np.float32), grid_size, interpolation=cv2.INTER_AREA)


def measure_sharpness(rgb: np.ndarray, mpp: float) -> np.ndarray:
    """Return the ratio of detail at 1 µm to detail at 4 µm for each `FOCUS_PX` square of `rgb`, at `mpp`.

    The ratio is infinite for a square without detail.
    """
    grid_size = (rgb.shape[1] // FOCUS_PX, rgb.shape[0] // FOCUS_PX)
    grey, scale = cv2.extractChannel(rgb, 1), 1 / max(1, round(1 / mpp))
    fine = cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) if scale < 1 else grey
    coarse = cv2.resize(fine, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    detail = [_compute_grid_means(cv2.absdiff(image, cv2.blur(image, (3, 3))), grid_size) for image in (fine, coarse)]
    return np.where(detail[1] > 1.5, detail[0] / (detail[1] + 1e-6), np.inf)


def measure_stain_metrics(view: View, mask: Mask) -> dict[str, float]:
    """Return stain intensity, distribution and hue, pigment and nucleus size, from patches of `view` in `mask`."""
    patches = read_patches(view, mask)
    background_rgb, basis = estimate_stains(patches.rgb)
    density = compute_optical_density(patches.rgb, background_rgb)
    metrics = _measure_dab_distribution(patches, density, basis)
    if abs(patches.mpp / MEASURING_MPP - 1) > 0.1:
        patches = patches.resample(MEASURING_MPP)
        density = compute_optical_density(patches.rgb, background_rgb)
    if patches.tissue.any():
        metrics |= measure_stain_hues(density, patches.tissue) | measure_granules(density, patches.tissue)
        metrics |= measure_nuclear_stains(density, patches.tissue)
        metrics["sampled_mm2"] = patches.tissue.size * patches.mpp**2 / 1e6
        metrics["light_blue_to_red"] = background_rgb[2] / background_rgb[0]
        metrics["nucleus_um"] = estimate_nucleus_diameter_um(patches)
    return metrics


def _measure_dab_distribution(patches: Patches, density: np.ndarray, basis: np.ndarray) -> dict[str, float]:
    tissue, mpp = patches.tissue, patches.mpp
    haematoxylin, dab, _ = cv2.split(unmix_stains(density, basis))
    dab, sample_indices = cv2.max(dab, 0.0) * tissue, np.flatnonzero(tissue)[::7]
    smoothed_dab = cv2.GaussianBlur(dab, (0, 0), 0.6 / mpp)
    stained = smoothed_dab > MIN_DAB_DENSITY
    # Nuclear DAB gives a local maximum at each nucleus, and membranous or cytoplasmic DAB a local minimum.
    maxima_energy, minima_energy = (
        cv2.norm(response, cv2.NORM_L2SQR) for response in compute_blob_response(dab, 1.5 / mpp)
    )
    # A structure that survives opening by a 5 µm disc, but not by a 17 µm square, has the size of a nucleus.
    kernels = (make_disc_kernel(round(5 / mpp)), np.ones((round(17 / mpp),) * 2, np.uint8))
    dab_after_disc, dab_after_square = (
        float(cv2.morphologyEx(smoothed_dab, cv2.MORPH_OPEN, kernel)[stained].sum()) for kernel in kernels
    )
    # Both stains absorb red light, so the maxima of the red density are the nuclei of either class.
    nucleus_weights = np.square(
        compute_blob_response(cv2.extractChannel(density, 0), 2.2 / mpp)[0].flat[sample_indices]
    )
    return {
        "counterstain": float(np.quantile(haematoxylin.flat[sample_indices], 0.95)),
        "background": float(np.quantile(dab.flat[sample_indices], 0.25)),
        "brown_area": float(stained[tissue].mean()),
        "pits": minima_energy / (maxima_energy + minima_energy + 1e-9),
        "nucleus_sized": (dab_after_disc - dab_after_square) / (float(smoothed_dab[stained].sum()) + 1e-9),
        "nuclear_brown": float(np.average(smoothed_dab.flat[sample_indices], weights=nucleus_weights + 1e-12)),
        "strongest_brown": float(np.quantile(smoothed_dab.flat[sample_indices], 0.95)),
    }
