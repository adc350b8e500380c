"""A slide's status and figures, and how a case pools its slides and cores."""

from pathlib import Path

import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from countihc.cli.summary import describe_slide
from countihc.cohort.references import Reference
from countihc.cohort.sample_sheet import SampleSheetRow
from countihc.config.settings import load_settings
from countihc.io.manifest import Manifest
from countihc.records.slide_record import (
    CoreLocation,
    Counts,
    Hotspot,
    ImageMetadata,
    InferenceMetadata,
    ModelMetadata,
    RegionCounts,
    ScoreMetadata,
    SlideRecord,
)
from countihc.report.rows import build_agreement_rows, build_case_row, build_slide_row
from countihc.scoring.cases import group_cases
from countihc.scoring.results import SlideResult
from countihc.study.run_plan import SlideJob
from countihc.tma.findings import OtherOrientation

SETTINGS = load_settings({})
STAIN = {"counterstain": 0.4, "background": 0, "brown_area": 0, "pits": 0, "nucleus_sized": 1, "blue_share": 0.5}
LOST_TISSUE = {"lost_mm2": {"pen_mm2": 9}}


def make_counts(positive, cells):
    return {"cells": cells, "positive": positive, "intensity_sum": 2 * positive, "tissue_mm2": 1}


def make_slide(slide_id, positive=200, cells=1000, *, marker="ki67", file=None, stain=None, reference=None, **scored):
    references = {"reference": Reference(reference, reference)} if reference else {}
    entry = SampleSheetRow(Path(slide_id), slide_id, "case", marker, references=references)
    request = SlideJob(
        entry=entry, model=None, awaits_training=False, is_small=True, params={}, steps=[], away=None, decision=None
    )
    defaults = {
        "counts": Counts(**make_counts(positive, cells)),
        "regions": [],
        "lost_mm2": {},
        "tumour_threshold": 0.5,
    }
    record = SlideRecord(
        steps={"score": Manifest(key="", code="v2", files={}, software={})},
        fingerprint=file or slide_id,
        model=ModelMetadata(name="nuclear@0", validated_for="ki67", index_error=0.04),
        image=ImageMetadata(mpp=1, width=100, height=100, origin=(0, 0), reader=""),
        inference=InferenceMetadata(
            runtime="", classes=[], block_px=4, stain=STAIN | (stain or {}), tumour_threshold=0.5
        ),
        scored=ScoreMetadata(**defaults | scored),
    )
    return SlideResult(request, record, SETTINGS.markers[marker], SETTINGS.scoring)


def make_array(*core_counts, slide_id="tma", **options):
    names = [f"A-{index}" for index in range(len(core_counts))]
    return make_slide(
        slide_id,
        regions=[
            RegionCounts(region_id=name, kind="core", **make_counts(*counts))
            for name, counts in zip(names, core_counts, strict=True)
        ],
        cores=[CoreLocation(name=name, kind="core", x=0, y=0, radius=1) for name in names],
        core_cases=dict.fromkeys(names, "case"),
        outlines=[(name, "core", shapely.box(10 * n, 0, 10 * n + 9, 9).wkt) for n, name in enumerate(names)],
        **options,
    )


def pool_case(*slides):
    (case,), (uncorrected,) = group_cases(list(slides)), group_cases([slide.uncorrected for slide in slides])
    return build_case_row(case, slides[0].marker, uncorrected=uncorrected)


def outline_columns(left, right):
    return [("outline", "tumour", shapely.box(left, 0, right, 100).wkt)]


def test_a_case_waits_for_a_slide_in_doubt():
    row = pool_case(make_slide("clear", 0), make_slide("doubtful", 900, **LOST_TISSUE))
    assert (row["status"], row["score"], row["category"]) == ("needs_review", None, None)
    assert "doubtful" in row["reason"]
    assert row["model_score"] == 45


def test_a_case_pools_by_counts():
    row = pool_case(make_slide("a", 100, 1000), make_slide("b", 900, 3000))
    assert (row["cells"], row["score"], row["slides_pooled"]) == (4000, 25, 2)


def test_a_case_has_its_slides_flags():
    row = pool_case(make_slide("a"), make_slide("b", stain={"counterstain": 0.1}), make_array((20, 200)))
    assert "faint_counterstain" in row["flags"]
    assert "pooled_cores" not in row["flags"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([], [], ("ok", 1000)),
        (outline_columns(0, 50), [], ("ok", 1000)),
        (outline_columns(0, 50), outline_columns(50, 100), ("ok", 2000)),
        (outline_columns(0, 60), outline_columns(40, 100), ("needs_review", None)),
    ],
)
def test_one_file_twice_counts_each_cell_once(first, second, expected):
    row = pool_case(make_slide("a", file="same", outlines=first), make_slide("b", file="same", outlines=second))
    assert (row["status"], row.get("cells")) == expected


def test_one_array_twice_counts_each_core_once():
    arrays = [make_array((20, 200), (60, 300), slide_id=slide_id, file="same") for slide_id in "ab"]
    assert pool_case(*arrays)["cells"] == 500


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(1, 400)), min_size=1, max_size=5))
def test_a_case_lies_within_its_cores_range(cores):
    row = pool_case(make_array((38, 200), *((round(fraction * cells), cells) for fraction, cells in cores)))
    assert row["core_score_min"] - 1e-9 <= row["score"] <= row["core_score_max"] + 1e-9


@pytest.mark.parametrize("thresholds", [{"threshold": 2}, {"tumour_threshold": 0.9}])
def test_an_uncalibrated_threshold_is_not_validated(thresholds):
    assert build_slide_row(make_slide("a"))["validated"]
    row = build_slide_row(make_slide("a", **thresholds))
    assert (row["score"], row["validated"], row["category"], row["score_low"]) == (20, False, None, None)


def test_a_slide_in_review_has_a_model_score():
    row = build_slide_row(make_slide("a", **LOST_TISSUE))
    assert (row["status"], row["score"], row["model_score"]) == ("needs_review", None, 20)


@pytest.mark.parametrize(("marker", "expected"), [("ki67", None), ("ki67_net", None), ("her2", None), ("er", 5)])
def test_allred_is_for_receptors(marker, expected):
    row = build_slide_row(make_slide("a", marker=marker))
    assert (row["status"], row["allred"]) == ("ok", expected)


def test_agreement_is_of_the_models_own_scores():
    slides = [
        make_slide(str(score), 10 * score, reference=score, corrections=["cells"], uncorrected=original.record.scored)
        for score in (10, 20, 30)
        for original in [make_slide("original", 10 * (score + 7))]
    ]
    assert build_agreement_rows(slides)[0]["bias"] == pytest.approx(7)


def test_a_hotspots_grade_is_printed_beside_its_count():
    hotspot = Hotspot(x=0, y=0, radius=9, positive=125, cells=500)
    row = build_slide_row(make_slide("a", 100, marker="ki67_net", hotspot=hotspot)) | {"flags": []}
    line = describe_slide({name: str(value or "") for name, value in row.items()})
    assert line == "a: 10.0% of 1,000 cells; hotspot 25.0% of 500 cells (G3)"


def test_an_unconfirmed_grid_gives_no_case_a_model_score():
    row = pool_case(make_array((20, 200), grid_doubts=[OtherOrientation(("as_mapped", "turned_180"))]))
    assert (row["status"], row["score"], row.get("model_score")) == ("needs_review", None, None)
