import numpy as np
import pytest
from helpers import make_array_slide

from countihc.detection.tissue_detection import detect_tissue
from countihc.models.card import find_model, read_card
from countihc.preprocessing.tissue import Label
from countihc.simulation import BACKGROUND_RGB, TissueDisc, simulate_slide

CARD = read_card(find_model("nuclear"))
DISC_PIXELS = simulate_slide((400, 400), [TissueDisc(200, 200, 150, 0.2)], mpp=1).pixels
CASTS = [(1, 0.88, 0.66), (0.8, 0.9, 1), (1, 0.9, 0.95), (0.6, 0.6, 0.6), (0.5, 0.42, 0.3)]


def detect_and_read(pixels):
    slide = make_array_slide(np.rint(pixels).astype(np.uint8), 1)
    detection = detect_tissue(slide, CARD, pattern="nuclear", tile_px=512)
    return detection, detection.get_model_view(slide, CARD).read_full_image()


@pytest.mark.parametrize("illumination", [(1, 1, 1), (0.75, 0.75, 0.75), (1, 0.98, 0.94)])
def test_white_point_within_limits(illumination):
    detection, balanced_pixels = detect_and_read(DISC_PIXELS * illumination)
    assert np.array_equal(balanced_pixels, np.rint(DISC_PIXELS * illumination))
    assert detection.background_rgb == pytest.approx(np.multiply(BACKGROUND_RGB, illumination), abs=1)


@pytest.mark.parametrize("padding_px", [0, 96])
@pytest.mark.parametrize("illumination", CASTS)
def test_cast_correction(illumination, padding_px):
    detection, balanced_pixels = detect_and_read(
        np.pad(DISC_PIXELS * illumination, ((0, padding_px), (0, 0), (0, 0)), constant_values=255)
    )
    assert np.abs(balanced_pixels[:400].astype(int) - DISC_PIXELS).max() <= 4
    assert detection.background_rgb == pytest.approx(balanced_pixels[0, 0], abs=1)
    assert (detection.mask.labels[:48] == Label.TISSUE).sum() * 64 == pytest.approx(np.pi * 150**2, rel=0.25)


@pytest.mark.parametrize("illumination", CASTS)
def test_cast_correction_without_background(illumination):
    pixels = simulate_slide((300, 300), [TissueDisc(150, 150, 400, 0.2)], mpp=1).pixels
    for offset in range(0, 300, 60):
        pixels[offset : offset + 4] = BACKGROUND_RGB
    detection, balanced_pixels = detect_and_read(pixels * illumination)
    assert np.abs(balanced_pixels.astype(int) - pixels).max() <= 5
    assert (detection.mask.labels == Label.TISSUE).all()


def test_uniform_dab_uncorrected():
    density = np.random.default_rng(0).normal(1, 0.3, (75, 75)).clip(0.35).repeat(4, 0).repeat(4, 1)
    density += np.linspace(0, 1, 300)
    detection, _ = detect_and_read(250 * 10 ** (-density[..., None] * (0.13, 0.2, 0.27)))
    assert detection.gains is None
    assert np.ptp(detection.background_rgb) == 0
