"""A study of release 0.7.0, which has review of format version 1, and a later release's bundled model."""

import os
import shutil
import sys

import pytest
from helpers import (
    ROOT,
    SCORE_ARGUMENTS,
    extract_release,
    list_executed_jobs,
    read_directory_contents,
    read_result_table,
    run_countihc,
    run_process,
    write_simulated_slide,
)

from countihc.simulation import TissueDisc

SHEET = """path,marker,case_id,review
large.svs,ki67,p1,
net.svs,ki67_net,p2,
signed.svs,er,p3,
waiting.svs,er,p3,
typed.svs,er,p4,accept
"""
# It runs under release 0.7.0, through that release's viewer.
REVIEW_SCRIPT = """
from pathlib import Path
import shapely
from countihc.scoring.review import Result
from countihc.viewer.cohort import Cohort
from countihc.viewer.gestures import Gesture, change_of

cohort, box = Cohort(Path("out"), None), shapely.box(200, 200, 400, 400).wkt
for slug in ("large", "signed"):
    slide = cohort.slide(slug)
    def apply(**change):
        slide.apply(change_of(Gesture(reviewer="Ann", change=change), slide), reviewer="Ann")
    apply(kind="choose", setting="threshold", value=0.3)
    apply(kind="mark_cells", shape=box, to="positive")
    apply(kind="check_area", name="checked", shape=box)
    apply(kind="decide", verdict="accept", code=Result.of(slide.result(slide.counted(), finish=True).record).code)
"""
TABLES = {"slides": "slide_id", "cases": "case_id", "regions": "slide_id"}


def read_results(out):
    return {
        name: read_result_table(out, name, index).drop(columns=["flags", "reason"]) for name, index in TABLES.items()
    }


@pytest.fixture(scope="module")
def released_study(tmp_path_factory):
    release = extract_release("23d7636", tmp_path_factory.mktemp("release"))
    study = tmp_path_factory.mktemp("upgrade") / "study"
    study.mkdir()
    for seed, name in enumerate(("large", "net", "signed", "waiting", "typed")):
        write_simulated_slide(study / f"{name}.svs", (500, 500), [TissueDisc(250, 250, 230, 0.2)], seed=seed)
    with (study / "large.svs").open("ab") as stream:
        stream.truncate(17_000_000)
    (study / "sheet.csv").write_text(SHEET)
    (study / "lab.yaml").write_text("scoring: {min_cells: 50}")
    options = {"cwd": study, "env": os.environ | {"PYTHONPATH": str(release)}}
    run_countihc(*SCORE_ARGUMENTS, "--settings", "lab.yaml", **options)
    run_process(sys.executable, "-c", REVIEW_SCRIPT, **options)
    run_countihc("update", "out", **options)
    return study, shutil.copytree(study, study.with_name("saved"))


@pytest.fixture
def study(released_study):
    shutil.rmtree(released_study[0])
    return shutil.copytree(released_study[1], released_study[0])


@pytest.fixture(scope="module")
def next_release(tmp_path_factory):
    """The environment of an installation whose bundled model `nuclear` is another, and with a comment added."""
    install = tmp_path_factory.mktemp("next")
    for name in ("countihc", "workflow", "config", "envs", "profiles", "Snakefile"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, install / name)
    card = install / "countihc/models/bundled/nuclear/card.json"
    card.write_text(card.read_text().replace('"tumour_threshold": 0.', '"tumour_threshold": 0.9'))
    for path in (*install.glob("countihc/io/*.py"), *install.glob("envs/*")):
        path.write_text(path.read_text() + "# A comment.\n")
    return os.environ | {"PYTHONPATH": str(install)}


def assert_results_equal(study, expected):
    for name, actual in read_results(study / "out").items():
        assert actual[expected[name].columns].equals(expected[name]), name


def test_results_unchanged_until_recount(study):
    before, stored = read_results(study / "out"), read_directory_contents(study / "out/slides")
    assert before["slides"].review.notna().sum() == 3
    output = run_countihc(*SCORE_ARGUMENTS, cwd=study)
    assert_results_equal(study, before)
    assert read_directory_contents(study / "out/slides") == stored
    assert "1 slide (net): the hotspot's grade was an estimate" in output
    assert "1 case (p3): a case was scored while one of its slides was in doubt" in output
    assert "recount_advised" in read_result_table(study / "out", "cases", "case_id")["flags"]["p3"]

    run_countihc(*SCORE_ARGUMENTS, "--recount", cwd=study)
    after = read_results(study / "out")
    assert after["slides"].review.equals(before["slides"].review)
    assert after["slides"].status.equals(before["slides"].status)
    assert after["cases"].status["p3"] == "needs_review"
    assert read_results(next((study / "out/history").glob("*Z")))["cases"].status["p3"] == "ok"


def test_renamed_copy_keeps_result(study):
    before = read_result_table(study / "out").loc["large"]
    shutil.copy(study / "large.svs", study / "renamed.svs")
    (study / "sheet.csv").write_text(SHEET.replace("large", "renamed"))
    run_countihc(*SCORE_ARGUMENTS, cwd=study)
    columns = ["score", "hotspot_score", "allred", "reviewer", "reviewed_at"]
    assert read_result_table(study / "out").loc["renamed", columns].equals(before[columns])
    assert list_executed_jobs(study / "out") == {"fields renamed"}


def test_missing_model_not_mixed(study, next_release):
    before = read_result_table(study / "out")
    write_simulated_slide(study / "new.svs", seed=9)
    run_countihc("score", "new.svs", "--marker", "ki67", "--out", "out", cwd=study, env=next_release)
    slides = read_result_table(study / "out")
    assert slides.loc[before.index, ["score", "review"]].equals(before[["score", "review"]])
    assert slides.status["new"] == "no_model"
    assert "--recount" in slides.reason["new"]


def test_bundled_model_pinned_until_recount(working_directory, next_release):
    before = read_result_table(working_directory / "out")
    output = run_countihc("score", "scans/c.svs", "--marker", "ki67", "--out", "out", env=next_release)
    assert f"keeps the model {before.model['a']}" in output
    assert {job.split()[1] for job in list_executed_jobs(working_directory / "out")} == {"c"}
    assert set(read_result_table(working_directory / "out").model) == {before.model["a"]}

    run_countihc(*SCORE_ARGUMENTS, "--recount", env=next_release)
    slides = read_result_table(working_directory / "out")
    assert slides.model.nunique() == 1
    assert slides.cells["a"] < before.cells["a"]
