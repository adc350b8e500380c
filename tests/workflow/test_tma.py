"""Tissue microarrays through the real workflow. One small slide is listed in several rows of one sheet."""

import csv
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import parse_scoring_jobs, read_result_table, run_countihc, write_json
from tma_simulation import write_array_slide

from countihc.evaluation.samples import load_sample
from countihc.qc.messages import format_reasons
from countihc.report.build import read_slide_results
from countihc.simulation import make_box_feature, write_slide
from countihc.slides.reader import open_slide
from countihc.study.run_plan import read_run_plan
from countihc.tma.orientation import apply_orientation

DIAMETER_UM = 420
PITCH_PX = 1.3 * DIAMETER_UM
# A-1 is blank, and B-4 is missing. The slide `inked` has pen over most of C-1.
PERCENTS = [[None, 10, 30, 60], [5, 45, 80, None], [20, 20, 70, 90]]
CASES = [["", "a", "a", "b"], ["c", "b", "control", "gone"], ["d", "d", "e", "e"]]
EXPECTED_PERCENTS = {f"{'ABC'[row]}-{column + 1}": PERCENTS[row][column] for row, column in np.ndindex(3, 4)}


def write_map(directory, name, cases):
    """Write a map of `cases` with IDs prefixed by the slide's `name`, so that no two slides share a case."""
    lines = [[case if case in ("", "control") else f"{name}-{case}" for case in line] for line in cases]
    with (directory / f"{name}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Study TMA 1"], ["", *range(1, len(lines[0]) + 1)]])
        csv.writer(file).writerows([letter, *line] for letter, line in zip("ABCD", lines, strict=False))
    return f"{name}.csv"


def score_sheet(directory, rows):
    sheet = [{"slide_id": name, "path": "array.svs", "marker": "ki67"} | cells for name, cells in rows.items()]
    pd.DataFrame(sheet).to_csv(directory / "sheet.csv", index=False)
    log = run_countihc("score", "sheet.csv", "--out", "out", cwd=directory)
    output_directory = directory / "out"
    return (
        read_result_table(output_directory),
        read_result_table(output_directory, "regions", ["slide_id", "region_id"]),
        read_result_table(output_directory, "cases", "case_id"),
        log,
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A first run, and a second whose sheet adds the values that the first one requested."""
    directory = tmp_path_factory.mktemp("tma")
    write_array_slide(directory / "array.svs", PERCENTS, diameter_um=DIAMETER_UM)
    with open_slide(directory / "array.svs", mpp=None) as slide:
        pixels = slide.view(1).read_full_image().copy()
    pen_slice = np.s_[round(2.6 * PITCH_PX) - 70 : round(2.6 * PITCH_PX) + 70, 110:550]
    pixels[pen_slice] = pixels[pen_slice] * (0.16, 0.27, 0.67)
    write_slide(directory / "inked.svs", pixels, 1)
    (directory / "broken.svs").write_bytes(b"no slide")
    boxes = {"A-2": (3.1, 2.1, 4.1, 3.1), "B-1": (0.1, 1.1, 1.1, 2.1)}
    cores = [
        make_box_feature(tuple(PITCH_PX * np.array(box)), objectType="tmaCore", name=name)
        for name, box in boxes.items()
    ]
    write_json(directory / "cores.geojson", cores)
    (directory / "drawn.csv").write_text("core,case_id\nA2,drawn-high\nB1,drawn-low\n")

    rows = {
        "tma": {"path": "inked.svs", "core_map": write_map(directory, "tma", CASES), "site": "breast"},
        "turned": {"core_map": write_map(directory, "turned", apply_orientation(np.array(CASES), "turned_180"))},
        "cut": {
            "core_map": write_map(directory, "cut", [["f"] * 4, ["g", *CASES[0][1:]], *CASES[1:]]),
            "orientation": "as_mapped",
        },
        # This section is rotated by 180° too, and its map has no blank to show that.
        "either": {"core_map": write_map(directory, "either", np.rot90([["g", *CASES[0][1:]], *CASES[1:]], 2))},
        "bare": {"reference": 30},
        "drawn": {"regions": "cores.geojson"},
        "broken": {"path": "broken.svs", "core_map": "tma.csv"},
    }
    first_run = score_sheet(directory, rows)
    shutil.copy(directory / "sheet.csv", directory / "first.csv")

    template = directory / "out" / first_run[0].core_map_template["bare"]
    text = template.read_text()
    for number in range(10):
        text = text.replace("FILL IN", f"bare-{number}", 1)
    template.write_text(text)
    rows["bare"]["core_map"] = template
    rows["turned"]["orientation"] = "rotated 180°"
    rows["cut"]["first_core"] = "B1"
    rows["either"] |= {"orientation": "turned_180", "first_core": "C-4"}
    rows["drawn"]["core_map"] = "drawn.csv"
    return directory, first_run, score_sheet(directory, rows)


def assert_scores(regions, expected_percents):
    """Compare the scores of `regions` with `expected_percents`, which differ enough to identify each core."""
    expected = {name: percent for name, percent in expected_percents.items() if percent is not None}
    assert regions.score[list(expected)].to_dict() == pytest.approx(expected, abs=7)


def test_core_rows(runs):
    slides, regions, _, _ = runs[1]
    cores = regions.loc["tma"]
    assert slides.status["tma"] == "ok"
    assert slides.category.isna()["tma"]
    assert {"pooled_cores", "doubtful_cores"} <= set(slides["flags"]["tma"].split("; "))
    assert list(cores.index) == list(EXPECTED_PERCENTS)[1:]
    assert cores.status[cores.status != "ok"].to_dict() == {"B-4": "no_tissue", "C-1": "needs_review"}
    assert cores.pen_mm2.idxmax() == "C-1"
    assert "Pen" in cores.reason["C-1"]
    assert cores.kind["B-3"] == "control"
    assert cores.case_id.isna()["B-3"]
    assert cores.case_id["B-2"] == "tma-b"
    assert_scores(cores, EXPECTED_PERCENTS | {"C-1": None})


def test_case_pooling(runs):
    _, regions, cases, _ = runs[1]
    pair = regions.loc["tma"].loc[["A-2", "A-3"]]
    case = cases.loc["tma-a"]
    assert case.score == pytest.approx(100 * pair.positive.sum() / pair.cells.sum(), abs=0.06)
    core_statistics = [case.core_score_min, case.core_score_max, case.core_score_sd]
    assert core_statistics == pytest.approx([pair.score.min(), pair.score.max(), pair.score.std()])
    assert cases.status["tma-d"] == "needs_review"  # Its core C-1 is.
    assert cases.score.isna()["tma-d"]
    assert (cases.status["tma-gone"], cases.score.isna()["tma-gone"]) == ("no_tissue", True)
    assert not {"tma", "control", "tma-control"} & set(cases.index)


def test_unreadable_array(runs):
    slides, regions, cases, _ = runs[1]
    assert slides.status["broken"] == "unreadable"
    assert set(regions.status["broken"]) == {"unreadable"}
    # The two slides share a map, so each case has twice its cores.
    core_counts = cases.loc[["tma-a", "tma-d", "tma-gone"], ["cores", "cores_used", "cores_lost"]]
    assert core_counts.to_numpy().tolist() == [[4, 2, 2], [4, 0, 2], [2, 0, 2]]  # Case d waits for a core's review.
    assert cases["flags"][cases.index.str.startswith("tma-")].str.contains("incomplete").all()


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("turned", "`orientation` to .*turned_180"),
        ("cut", "`first_core`.*B-1"),
        ("either", "`orientation` to .*turned_180"),
    ],
)
def test_ambiguous_grid_withholds_scores(runs, name, advice):
    slides, regions, cases, _ = runs[1]
    slide_cases = cases[cases.index.str.startswith(f"{name}-")]
    assert slides.status[name] == "needs_review"
    assert slides.reason.str.contains(advice)[name]
    assert len(slide_cases) >= 6
    assert slide_cases.score.isna().all()
    assert slide_cases.category.isna().all()
    assert regions.score[name].isna().all()


def test_grid_resolved_without_recount(runs):
    slides, regions, cases, log = runs[2]
    assert slides.status[["turned", "cut"]].tolist() == ["ok", "ok"]
    assert_scores(
        regions.loc["turned"], dict(zip(reversed(EXPECTED_PERCENTS), EXPECTED_PERCENTS.values(), strict=True))
    )
    assert_scores(
        regions.loc["cut"], {chr(ord(name[0]) + 1) + name[1:]: percent for name, percent in EXPECTED_PERCENTS.items()}
    )
    assert cases.score[["turned-e", "cut-e"]].tolist() == pytest.approx([80, 80], abs=7)
    assert cases.loc["cut-f", ["status", "cores_lost"]].tolist() == ["no_tissue", 4]
    assert {job.split()[0] for job in parse_scoring_jobs(log)} <= {"score", "fields"}


def test_explicit_orientation(runs):
    cases = runs[2][2]
    assert cases.score[["either-a", "either-e"]].tolist() == pytest.approx([20, 80], abs=7)


def test_missing_map_template(runs):
    slides, regions, cases, _ = runs[1]
    for name in ("bare", "drawn"):
        assert slides.status[name] == "needs_review"
        assert "`core_map`" in slides.reason[name]
        assert slides.loc[name, ["score", "category"]].isna().all()
        assert cases.loc[name, ["score", "category"]].isna().all()
        assert regions.case_id[name].isna().all()
    assert slides.core_map_template["bare"] in slides.reason["bare"]
    assert_scores(regions.loc["bare"], EXPECTED_PERCENTS)

    slides, _, cases, _ = runs[2]
    assert slides.status["bare"] == "ok"
    assert "bare" not in cases.index
    percents = [percent for percent in EXPECTED_PERCENTS.values() if percent is not None]
    assert cases.score[[f"bare-{number}" for number in range(10)]].tolist() == pytest.approx(percents, abs=7)


def test_drawn_cores_override_grid(runs):
    _, regions, cases, _ = runs[2]
    assert list(regions.loc["drawn"].index) == ["A-2", "B-1"]
    assert cases.score[["drawn-high", "drawn-low"]].tolist() == pytest.approx([90, 5], abs=7)


def test_array_excluded_from_calibration(runs):
    output_directory = runs[0] / "out"
    slides = {
        slide.request.entry.slide_id: slide
        for slide in read_slide_results(output_directory, read_run_plan(output_directory))
    }
    assert "tissue microarray" in format_reasons(load_sample(slides["bare"], output_directory))


def test_check_shows_grids(runs):
    directory, (slides, *_), _ = runs
    output = run_countihc("check", "first.csv", "--grids", "grids", cwd=directory, status=2)
    assert "tma: 10 of the 11 cores in tma.csv were found" in output
    assert "      1 2 3 4\n    A . O O O\n    B O O C x\n    C O O O O\n" in output
    for name in ("turned", "cut"):
        assert f"{name}: needs_review: {slides.reason[name]}" in output
    assert "bare: needs_review: The slide is a tissue microarray of 10 cores" in output
    assert "tma: needs_review" not in output
    assert sorted(path.stem for path in (directory / "grids").iterdir()) == ["bare", "cut", "either", "tma", "turned"]
    assert min(cv2.imread(directory / "grids/tma.png").shape[:2]) > 500
    assert "is in use" in run_countihc("check", "first.csv", "--grids", "grids", cwd=directory, status=2)
