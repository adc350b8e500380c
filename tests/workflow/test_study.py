"""A results directory remembers its settings, cohort and model, and saves what a run changes."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import (
    SCORE_ARGUMENTS,
    SHEET_TEXT,
    list_executed_jobs,
    read_result_table,
    run_countihc,
    write_json,
)

from countihc import api
from countihc.io.output_directory import MANIFEST_DIRECTORY
from countihc.io.transaction import COMMITTED_DIRECTORY
from countihc.models.card import find_model
from countihc.simulation import make_box_feature


def test_options_and_settings_are_remembered(working_directory):
    before = read_result_table(working_directory / "out")
    Path("lab.yaml").write_text("scoring: {min_cells: 50, max_lost_fraction: 0.5}")
    output = run_countihc(*SCORE_ARGUMENTS, "--threshold", 0.6, "--settings", "lab.yaml")
    changed = read_result_table(working_directory / "out")
    assert "threshold from the default to 0.6" in output
    assert "Changed 2 slides" in output
    (saved,) = (working_directory / "out/history").iterdir()
    assert read_result_table(saved).equals(before)

    assert "threshold=0.6" in run_countihc(*SCORE_ARGUMENTS)
    assert read_result_table(working_directory / "out").equals(changed)

    Path("lab.yaml").write_text("scoring: {min_cells: 50}")
    assert "max_lost_fraction from 0.5 to the default" in run_countihc(
        *SCORE_ARGUMENTS, "--settings", "lab.yaml", "--", "-n"
    )
    run_countihc(*SCORE_ARGUMENTS, "--reset")
    assert read_result_table(working_directory / "out").equals(before)


def test_new_file_added_to_cohort(working_directory):
    before = read_result_table(working_directory / "out")
    output = run_countihc("score", "scans/c.svs", "--marker", "er", "--out", "out")
    slides = read_result_table(working_directory / "out")
    assert "Added 1 slide: c" in output
    assert slides.marker.to_dict() == {"a": "ki67", "b": "ki67", "c": "er"}
    assert slides.loc[["a", "b"]].equals(before)
    assert not (working_directory / "out/history").exists()

    Path("other").mkdir()
    shutil.copy("scans/a.svs", "other/c.svs")
    assert "would get the ID 'c'" in run_countihc("score", "other", "--out", "out", status=2)

    assert "Dropped 1 slide: c" in run_countihc(*SCORE_ARGUMENTS, "--only")
    assert read_result_table(working_directory / "out").equals(before)
    assert read_result_table(next((working_directory / "out/history").iterdir())).equals(slides)


def test_renamed_sheet_keeps_options(working_directory):
    before = read_result_table(working_directory / "out")
    run_countihc("score", "scans/c.svs", "--marker", "ki67", "--threshold", 0.6, "--out", "out")
    shutil.copy("sheet.csv", "sheet-2.csv")
    output = run_countihc("score", "sheet-2.csv", "--reset", "--out", "out")
    assert "c.svs (marker=ki67 threshold=0.6)" in output
    assert read_result_table(working_directory / "out").threshold["c"] == 0.6

    shutil.copytree(working_directory, "../archive", dirs_exist_ok=True)
    shutil.rmtree("scans")
    shutil.copy("../archive/sheet.csv", "../archive/sheet-3.csv")
    run_countihc("score", "sheet-3.csv", "--out", "out", cwd="../archive")
    slides = read_result_table(working_directory / "../archive/out")
    assert slides.score[["a", "b"]].equals(before.score)
    assert slides.path.str.contains("archive").all()


def test_mixed_models_are_flagged(working_directory):
    card = shutil.copytree(find_model("nuclear"), working_directory / "own") / "card.json"
    card.write_text(card.read_text() + " ")
    output = run_countihc("score", "scans/c.svs", "--marker", "ki67", "--model", "own", "--out", "out")
    assert "mixes models for ki67" in output
    assert read_result_table(working_directory / "out", "cases", "case_id")["flags"].str.contains("mixed_models").all()


def test_edited_qupath_file_preserved(working_directory):
    export = working_directory / "out/slides/b/qupath.geojson"
    content = json.loads(export.read_text())
    content["features"] = [make_box_feature((0, 0, 400, 800))]
    edited = write_json(export, content).read_bytes()
    whole_count = read_result_table(working_directory / "out").cells["b"]
    Path("sheet.csv").write_text(SHEET_TEXT.replace("b.svs,ki67,", "b.svs,ki67,out/slides/b/qupath.geojson"))
    for _ in range(2):
        run_countihc(*SCORE_ARGUMENTS)
    assert list_executed_jobs(working_directory / "out") == set()
    assert export.read_bytes() == edited
    assert read_result_table(working_directory / "out").cells["b"] == pytest.approx(whole_count / 2, rel=0.2)

    Path("sheet.csv").write_text(SHEET_TEXT)
    run_countihc(*SCORE_ARGUMENTS)
    assert export.with_name("qupath.edited-1.geojson").read_bytes() == edited


def test_edited_table_preserved_without_state(working_directory):
    shutil.rmtree("out/.countihc")
    notes = Path("out/slides.csv").read_text().replace("software", "software,notes", 1)
    Path("out/slides.csv").write_text(notes)
    run_countihc(*SCORE_ARGUMENTS)
    assert [path.name for path in (working_directory / "out").glob("*edited*")] == ["slides.edited-1.csv"]
    assert Path("out/slides.edited-1.csv").read_text() == notes


def test_tables_consistent_after_kill(working_directory):
    earlier = shutil.copytree("out", "earlier")
    run_countihc(*SCORE_ARGUMENTS, "--population", "all")
    expected = read_result_table(working_directory / "out")
    for name in ("cases.parquet", "cases.csv", "agreement.parquet", f"{MANIFEST_DIRECTORY}/report.json"):
        (working_directory / "out" / COMMITTED_DIRECTORY / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(working_directory / "out" / name, working_directory / "out" / COMMITTED_DIRECTORY / name)
        shutil.copy(Path(earlier, name), working_directory / "out" / name)
    assert api.load_results("out").cases.cells.tolist() == expected.cells.tolist()
    run_countihc(*SCORE_ARGUMENTS)
    assert pd.read_csv("out/cases.csv").cells.tolist() == expected.cells.tolist()
    assert not list((working_directory / "out").glob("*edited*"))


def test_empty_plan_rebuilt(working_directory):
    before = read_result_table(working_directory / "out")
    Path("out/.countihc/run.json").write_text("")
    output = run_countihc("update", "out", status=2)
    assert "run.json is missing or damaged" in output
    assert "Traceback" not in run_countihc("view", "out", "--no-browser", status=2)
    run_countihc(*SCORE_ARGUMENTS)
    assert read_result_table(working_directory / "out").equals(before)
    assert "up to date" in run_countihc("update", "out")


def test_the_report_names_no_directory(working_directory):
    patient = working_directory / "Jane Q Doe (1970)"
    patient.mkdir()
    (patient / "bad.svs").write_text("not a slide")
    (patient / "bad.geojson").write_text("{")
    model = shutil.copytree(find_model("nuclear"), patient / "model")
    rows = ["bad.svs,x,", "absent.svs,y,", "../scans/c.svs,z,bad.geojson"]
    (patient / "more.csv").write_text("\n".join(["path,slide_id,regions", *rows]))
    run_countihc("score", patient / "more.csv", "--marker", "ki67", "--model", model, "--out", "out")
    page = Path("out/report.html").read_text()
    assert "bad.geojson" in page
    assert "Jane" not in page
    assert working_directory.parent.name not in page
