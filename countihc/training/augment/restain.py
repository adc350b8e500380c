"""Augmentation of unmixed stains with the variation between labs and between scanners."""

import cv2
import numpy as np

from countihc.preprocessing.stains import convert_to_rgb, make_stain_basis

# Stain vectors that span the range of labs and scanners: cyan, violet and grey haematoxylin, and red, yellow and
# near-black DAB.
HAEMATOXYLIN_VECTORS = np.array([[0.85, 0.49, 0.17], [0.65, 0.70, 0.29], [0.68, 0.58, 0.42], [0.75, 0.62, 0.22]])
DAB_VECTORS = np.array(
    [[0.27, 0.57, 0.78], [0.24, 0.64, 0.73], [0.45, 0.57, 0.69], [0.22, 0.47, 0.85], [0.48, 0.60, 0.63]]
)


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Return a factor between `low` and `high` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def blur_image(image: np.ndarray, sigma_px: float) -> np.ndarray:
    """Return `image` with a Gaussian blur of `sigma_px`."""
    return cv2.GaussianBlur(image, (2 * int(2.5 * sigma_px + 1) + 1,) * 2, sigma_px)


def sample_noise(rng: np.random.Generator, side_px: int, grain_px: float) -> np.ndarray:
    """Return smooth noise (`side_px`, `side_px`) at the scale `grain_px`, with a standard deviation near 1."""
    coarse = rng.standard_normal((int(side_px / grain_px) + 2,) * 2, np.float32)
    return cv2.resize(coarse, (side_px, side_px), interpolation=cv2.INTER_CUBIC)


def restain_ihc(
    stains: np.ndarray, basis: np.ndarray, rng: np.random.Generator, *, overstained: bool = False
) -> np.ndarray:
    """Render `stains` (side, side, 3), which were unmixed with `basis`, as 8-bit RGB with random staining.

    If `overstained`, the result has near-black DAB and almost no counterstain.
    """
    haematoxylin, dab, residual = cv2.split(stains)
    if rng.random() < 0.7:
        # Unmixing leaves crosstalk of either sign between the stains, which new stain vectors would render as colour.
        haematoxylin, dab = cv2.max(haematoxylin, 0.0), cv2.max(dab, 0.0)
    if rng.random() < 0.6:  # The contrast between nuclei and cytoplasm.
        level = float(np.maximum(haematoxylin, 0).mean()) + 0.02
        haematoxylin = level * cv2.pow(cv2.max(haematoxylin, 0.0) / level, sample_log_uniform(rng, 0.6, 1.7)).clip(
            max=2.5 / level
        )
    if rng.random() < 0.3:
        haematoxylin = cv2.max(haematoxylin - rng.uniform(-0.3, 0.7) * blur_image(haematoxylin, 5), 0.0) * 1.3
    if rng.random() < 0.3:  # The contrast between weak and strong positives.
        dab = np.where(dab > 0, 0.4 * cv2.pow(cv2.max(dab, 0.0) / 0.4, sample_log_uniform(rng, 0.7, 1.3)), dab)
    haematoxylin = haematoxylin * (
        sample_log_uniform(rng, 0.15, 0.9) if overstained else sample_log_uniform(rng, 0.3, 2.2)
    )
    dab = dab * (sample_log_uniform(rng, 1.6, 4.5) if overstained else sample_log_uniform(rng, 0.4, 2.5))
    if rng.random() < (0.4 if overstained else 0.08):  # Strong DAB diffuses beyond its nucleus.
        dab = cv2.max(dab, rng.uniform(0.5, 1) * blur_image(cv2.dilate(dab, np.ones((3, 3))), 0.7) - 0.15)
    if rng.random() < (0.5 if overstained else 0.25):  # Background DAB, which follows the tissue and is not nuclear.
        dab = dab + rng.uniform(0, 0.12) * blur_image(cv2.min(cv2.max(haematoxylin, 0.0) * 8, 1.0), 3)
    vectors = [
        original + (1 - rng.random() ** 2) * (rng.dirichlet([0.4] * len(references)) @ references - original)
        for original, references in ((basis[:, 0], HAEMATOXYLIN_VECTORS), (basis[:, 1], DAB_VECTORS))
    ]
    basis = make_stain_basis(*(vector + rng.normal(0, 0.025, 3) for vector in vectors))
    density = cv2.transform(cv2.merge([haematoxylin, dab, residual * rng.random()]), basis)
    background_rgb = 255 * (1 - 0.33 * rng.random() ** 1.7) * (1 + rng.normal(0, 0.025, 3))
    return jitter_scanner(convert_to_rgb(density, tuple(background_rgb.clip(max=262))), rng)


def restain_he(stains: np.ndarray, basis: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Render the H&E `stains` as 8-bit RGB with a perturbed `basis`, since the DAB vectors do not apply to eosin."""
    basis = basis * np.exp(rng.normal(0, 0.2, 3)) * sample_log_uniform(rng, 0.55, 1.4) + rng.normal(0, 0.05, (3, 3))
    return jitter_scanner(
        convert_to_rgb(cv2.transform(stains, basis), tuple(rng.uniform(225, 255) + rng.normal(0, 3, 3))), rng
    )


def jitter_scanner(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `pixels` with random focus, flare, sensor noise and JPEG compression."""
    focus = rng.random()
    if focus < 0.25:
        pixels = blur_image(pixels, rng.uniform(0.3, 1.0))
    elif focus < 0.65:
        amount = rng.uniform(0.2, 1.6)
        pixels = cv2.addWeighted(pixels, 1 + amount, blur_image(pixels, rng.uniform(0.6, 1.2)), -amount, 0)
    if rng.random() < 0.3:
        flare = rng.uniform(0, 0.2)
        pixels = cv2.convertScaleAbs(pixels, alpha=1 - flare, beta=flare * 230)
    if rng.random() < 0.4:
        sensor_noise = rng.standard_normal((*pixels.shape[:2], 1), np.float32) * rng.uniform(0, 4)
        pixels = (pixels + sensor_noise).clip(0, 255).astype(np.uint8)
    if rng.random() < 0.4:
        encoded = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 96))])[1]
        pixels = cv2.imdecode(encoded, cv2.IMREAD_COLOR)[..., ::-1]
    return pixels


def jitter_camera(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `pixels` with random saturation, local contrast and chroma blur."""
    if rng.random() < 0.7:
        saturation = sample_log_uniform(rng, 0.55, 1.45)
        pixels = cv2.transform(pixels, saturation * np.eye(3) + (1 - saturation) / 3)
    if rng.random() < 0.6:
        amount = rng.uniform(-0.3, 0.7)
        pixels = cv2.addWeighted(pixels, 1 + amount, blur_image(pixels, rng.uniform(1.5, 3.5)), -amount, 0)
    if rng.random() < 0.3:
        ycrcb = cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)
        blurred = blur_image(ycrcb, rng.uniform(0.5, 1.2))
        blurred[..., 0] = ycrcb[..., 0]
        pixels = cv2.cvtColor(blurred, cv2.COLOR_YCrCb2RGB)
    return pixels


def jitter_tone_curve(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `pixels` with a random gamma and black level."""
    white_level = np.quantile(pixels[::4, ::4], 0.98) + 1
    gamma = sample_log_uniform(rng, 0.6, 1.8) * rng.normal(1, 0.04, 3)
    black_level = rng.uniform(-0.1, 0.2)
    levels = np.arange(256)[:, None, None] / white_level
    lookup_table = white_level * (levels**gamma - black_level) / (1 - black_level)
    return cv2.LUT(pixels, lookup_table.clip(0, 255).round().astype(np.uint8))
