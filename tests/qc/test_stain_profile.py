import numpy as np
import pytest
from helpers import make_array_slide, restain_pixels
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from countihc.config.scoring import Calibration
from countihc.config.settings import load_settings
from countihc.detection.tissue_detection import detect_tissue
from countihc.models.card import find_model, read_card
from countihc.preprocessing.stain_metrics import measure_stain_metrics
from countihc.preprocessing.stains import (
    DAB,
    HAEMATOXYLIN,
)
from countihc.qc.checks import run_slide_checks
from countihc.qc.stain_metrics import StainMetrics
from countihc.qc.stain_profile import PROFILE_METRICS, compute_stain_profile, find_stain_differences
from countihc.records.slide_record import Counts, ScoreMetadata
from countihc.simulation import BACKGROUND_RGB, TissueDisc, simulate_slide

CARD, SETTINGS = read_card(find_model("nuclear")), load_settings({})
CALIBRATION_0_7_0 = {
    "id": "35828bcf87b6",
    "model": "nuclear@69b9e743b78e",
    "population": "tumour",
    "threshold": 0.34,
    "tumour_threshold": 0.2,
    "cases": 13,
    "validated": True,
    "index_error": 0.07179,
}

BASE_STAIN = {"counterstain": 0.4, "background": 0, "brown_area": 0, "pits": 0, "nucleus_sized": 1}


def measure_field(positive_fraction=0.3, *, seed=0, haematoxylin=HAEMATOXYLIN, dab=DAB, background=BACKGROUND_RGB):
    pixels = simulate_slide((400, 400), [TissueDisc(200, 200, 230, positive_fraction)], mpp=1, seed=seed).pixels
    slide = make_array_slide(restain_pixels(pixels, haematoxylin, dab, background), 1)
    detection = detect_tissue(slide, CARD, pattern="nuclear")
    return measure_stain_metrics(detection.get_model_view(slide, CARD), detection.mask)


def run_calibrated_checks(stain, calibration):
    scored = ScoreMetadata.model_construct(counts=Counts(cells=500, positive=100), lost_mm2={}, islands=[])
    return run_slide_checks(scored, stain, SETTINGS.markers["ki67"], SETTINGS.scoring, calibration=calibration)


@pytest.fixture(scope="module")
def calibration():
    profile = compute_stain_profile([measure_field(seed=seed) for seed in range(1, 6)])
    return Calibration(**CALIBRATION_0_7_0, stain_profile=profile)


@pytest.mark.parametrize("positive_fraction", [0, 0.02, 0.6, 0.95])
def test_positivity_has_no_effect(calibration, positive_fraction):
    assert run_calibrated_checks(measure_field(positive_fraction), calibration) == []


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"dab": 0.55 * DAB}, "the DAB is paler"),
        ({"dab": 1.6 * DAB}, "the DAB is darker"),
        ({"dab": (0.27, 0.42, 0.87)}, "the DAB's hue is yellower"),
        ({"haematoxylin": 0.4 * HAEMATOXYLIN}, "the counterstain is paler"),
        ({"haematoxylin": (0.8, 0.55, 0.29)}, "the counterstain's hue is more cyan"),
        ({"background": (243, 240, 229)}, "the scanner's light is yellower"),
    ],
)
def test_stain_differences(calibration, change, expected):
    (finding,) = run_calibrated_checks(measure_field(**change), calibration)
    assert expected in [difference.partition(":")[0] for difference in finding.differences]


def test_release_0_7_calibration():
    assert run_calibrated_checks(measure_field(dab=0.55 * DAB), Calibration(**CALIBRATION_0_7_0)) == []


def test_release_0_7_record_uses_hue():
    profile = {"dab_density": (1.4, 1.7), "haematoxylin_hue": (0.7, 0.8), "counterstain_hue": (0.78, 1.02)}
    expected = ["the counterstain's hue is more cyan: 0.50, against 0.78 to 1.02"]
    assert find_stain_differences(StainMetrics.from_dict(BASE_STAIN | {"counterstain_hue": 0.5}), profile) == expected


def test_profile_excludes_outlier():
    stains = [{"dab_density": density} for density in (0.2, *np.linspace(1.4, 1.6, 99))]
    assert compute_stain_profile(stains) == {"dab_density": pytest.approx((1.4, 1.6), abs=0.01)}


def test_reversed_range_is_invalid():
    with pytest.raises(ValidationError, match="must not exceed"):
        Calibration(**CALIBRATION_0_7_0, stain_profile={"dab_density": (2, 1)})


@given(st.lists(st.dictionaries(st.sampled_from(list(PROFILE_METRICS)), st.floats(0.05, 3)), max_size=50))
def test_profile_includes_its_slides(stains):
    profile = compute_stain_profile(stains)
    for stain in stains:
        assert find_stain_differences(StainMetrics.from_dict(BASE_STAIN | stain), profile) == []
