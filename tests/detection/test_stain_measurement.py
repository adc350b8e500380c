import cv2
import numpy as np
import pytest

from countihc import api
from countihc.detection.stain_measurement import measure_membranes, measure_nuclei
from countihc.preprocessing.stains import DAB, HAEMATOXYLIN, convert_to_rgb
from countihc.simulation import BACKGROUND_RGB, TissueDisc, simulate_slide


def render_stains(haematoxylin, dab, background_rgb=BACKGROUND_RGB):
    return convert_to_rgb(np.float32(haematoxylin[..., None] * HAEMATOXYLIN + dab[..., None] * DAB), background_rgb)


@pytest.mark.parametrize("background_rgb", [(255, 255, 255), (215, 205, 225)])
def test_nucleus_density_ignores_background(background_rgb):
    nucleus = cv2.circle(np.zeros((40, 40)), (20, 20), 4, 1, cv2.FILLED)
    centre = np.array([20.5])
    pixels = render_stains(0.3 * nucleus, 0.45 * nucleus, background_rgb)
    measures = measure_nuclei(pixels, centre, centre, mpp=1, background_rgb=background_rgb)
    assert (measures["haematoxylin"][0], measures["dab"][0]) == pytest.approx((0.3, 0.45), abs=0.01)


@pytest.mark.parametrize(("degrees", "completeness"), [(360, 1), (180, 0.5), (0, 0)])
def test_ring_on_stained_cytoplasm(degrees, completeness):
    dab = np.full((60, 60), 0.3)
    if degrees:
        cv2.ellipse(dab, (30, 30), (8, 8), 0, 0, degrees, 1.0, 2)
    centre = np.array([30.5])
    measures = measure_membranes(render_stains(0 * dab, dab), centre, centre, mpp=1, background_rgb=BACKGROUND_RGB)
    assert measures["completeness"][0] == pytest.approx(completeness, abs=0.13)
    assert measures["cytoplasm_dab"][0] == pytest.approx(0.3, abs=0.06)
    assert measures["membrane_dab"][0] == pytest.approx(0.95 * bool(degrees), abs=0.12)


def test_membrane_is_shift_invariant():
    pixels = np.random.default_rng(0).integers(60, 256, (400, 50, 3), np.uint8)
    y = np.arange(60.5, 380)
    x = np.full(len(y), 25.5)
    original, shifted = (
        measure_membranes(pixels[top:], x, y - top, mpp=1, background_rgb=BACKGROUND_RGB) for top in (0, 37)
    )
    assert all(original[name] == pytest.approx(shifted[name], abs=1e-5) for name in original)


@pytest.mark.parametrize("grade_fractions", [(0.7, 0.1, 0.1, 0.1), (0.2, 0.5, 0.2, 0.1), (0.1, 0.1, 0.2, 0.6)])
def test_h_score_of_simulated_cells(grade_fractions):
    simulation = simulate_slide((500, 500), [TissueDisc(250, 250, 230, 0)], seed=3)
    grades, dab = (
        np.random.default_rng(0).choice(4, len(simulation.xy), p=grade_fractions),
        np.zeros(simulation.pixels.shape[:2]),
    )
    for centre, grade in zip(simulation.xy.astype(int).tolist(), grades, strict=True):
        cv2.circle(dab, centre, 9, (0, 0.3, 0.5, 0.8)[grade], cv2.FILLED)
    pixels = np.uint8(simulation.pixels * 10 ** -(cv2.GaussianBlur(dab, (0, 0), 1)[..., None] * DAB))
    cells = api.count(pixels, mpp=simulation.mpp, model="nuclear")
    assert 100 * cells.intensity.mean() == pytest.approx(100 * grades.mean(), abs=10)
