import pytest

from countihc.clinical.scores import (
    Score,
    compute_allred_score,
    compute_clinical_score,
    compute_confidence_interval,
    compute_h_score,
)
from countihc.clinical.validation import Validation
from countihc.config.settings import load_settings
from countihc.records.slide_record import Counts, Hotspot

MARKERS = load_settings({}).markers


@pytest.mark.parametrize(
    ("positive", "intensity_sum", "expected"),
    [
        (0, 0, 0),
        (2, 2, 2),
        (3, 5, 3),
        (30, 51, 4),
        (31, 72, 5),
        (100, 234, 6),
        (101, 101, 5),
        (200, 600, 7),
        (201, 603, 8),
    ],
)
def test_allred_and_h_score_bounds(positive, intensity_sum, expected):
    counts = Counts(cells=300, positive=positive, intensity_sum=intensity_sum)
    assert (compute_allred_score(counts), compute_h_score(counts)) == (expected, pytest.approx(intensity_sum / 3))


def test_interval_includes_model_error():
    assert compute_confidence_interval(200_000, 1_000_000, 0) == pytest.approx((19.92, 20.08), abs=0.01)
    assert compute_confidence_interval(200_000, 1_000_000, 0.03) == pytest.approx((15.5, 24.9), abs=0.1)
    assert compute_confidence_interval(0, 500, 0.03)[0] == 0


def test_category_rules():
    def score_marker(marker, is_validated=True):
        hotspot = Hotspot(x=0, y=0, radius=1, positive=110, cells=500)
        validation = Validation(is_validated, is_validated, 0.03)
        return compute_clinical_score(Counts(positive=504, cells=10_000), hotspot, MARKERS[marker], validation)

    assert (score_marker("ki67").category, score_marker("ki67").flags) == ("intermediate", ["near_cut_off"])
    assert score_marker("ki67_net").category == "G3"
    assert score_marker("ki67", False) == Score(score=5.04, hotspot_score=22)
