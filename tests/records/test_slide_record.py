import pytest

from countihc.io.manifest import Manifest
from countihc.records.slide_record import SlideRecord


@pytest.mark.parametrize(("step", "expected"), [("score", 2), ("infer", 0)])
def test_score_version(step, expected):
    record = SlideRecord(steps={step: Manifest(key="", code="v2", files={}, software={})})
    assert record.score_version == expected
