"""Exactly which steps run after each kind of change, and recovery from crashes."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from helpers import (
    SCORE_ARGUMENTS,
    SHEET_TEXT,
    list_executed_jobs,
    parse_scoring_jobs,
    read_result_table,
    run_countihc,
    write_json,
)

from countihc.models.card import find_model
from countihc.records.slide_record import STEPS
from countihc.simulation import make_box_feature


def get_step_names(first, slugs):
    return {f"{step} {slug}" for step in STEPS[STEPS.index(first) :] for slug in slugs}


def list_planned_jobs(*extra):
    log_text = run_countihc(*SCORE_ARGUMENTS, "--", "-n", *extra)
    return parse_scoring_jobs(log_text), "rule report:" in log_text


def test_nothing_changed(working_directory):
    assert list_planned_jobs() == (set(), False)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("b.svs,ki67,,,\n", "b.svs,ki67,,,\nscans/c.svs,ki67,,,\n", get_step_names("tile", "c")),
        ("scans/b.svs,ki67,,,\n", "", set()),
        ("b.svs,ki67,,,", "b.svs,ki67,,,reject", set()),
        ("b.svs,ki67,,,", "b.svs,pdl1,,membrane,", get_step_names("tile", "b")),
        ("a.geojson", "", get_step_names("score", "a")),
    ],
)
def test_changed_sheet(working_directory, old, new, expected):
    (working_directory / "sheet.csv").write_text(SHEET_TEXT.replace(old, new))
    if "reject" in new:
        shutil.rmtree("out/.snakemake")
    assert list_planned_jobs() == (expected, True)


def test_slide_replaced_by_older_file(working_directory):
    os.utime(shutil.copy("scans/c.svs", "scans/b.svs"), (1e9, 1e9))
    assert list_planned_jobs() == (get_step_names("tile", "b"), True)


def test_changed_annotation_without_metadata(working_directory):
    write_json(working_directory / "a.geojson", make_box_feature((0, 0, 600, 800)))
    assert list_planned_jobs() == (get_step_names("score", "a"), True)
    shutil.rmtree("out/.snakemake")
    assert list_planned_jobs() == (get_step_names("score", "a"), True)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("markers={ki67: {categories: [{name: low, below: 20}, {name: high}]}}", set()),
        ("scoring={hotspot_cells: 200}", get_step_names("score", "ab")),
        ("population=all", get_step_names("score", "ab")),
        ("scoring={tumour_threshold: 0.7}", get_step_names("score", "ab")),
        ("inference={device: cpu}", get_step_names("infer", "ab")),
        ("inference={tile_px: 512}", get_step_names("tile", "ab")),
    ],
)
def test_changed_setting(working_directory, setting, expected):
    assert list_planned_jobs("--config", setting) == (expected, True)


def test_changed_setting_and_model_without_metadata(working_directory):
    shutil.rmtree("out/.snakemake")
    assert list_planned_jobs() == (set(), False)
    assert list_planned_jobs("--config", "scoring={hotspot_cells: 200}") == (get_step_names("score", "ab"), True)
    card = shutil.copytree(find_model("nuclear"), working_directory / "own") / "card.json"
    card.write_text(card.read_text() + " ")
    assert list_planned_jobs("--config", "model=own") == (get_step_names("tile", "ab"), True)


@pytest.mark.parametrize("step", STEPS)
def test_single_rule_rerun(working_directory, step):
    before = (record := working_directory / f"out/slides/a/{step}.json").read_text()
    run_countihc(*SCORE_ARGUMENTS, "--", "--forcerun", step, "--until", step)
    assert list_executed_jobs(working_directory / "out") == {f"{step} a", f"{step} b"}
    assert record.read_text() == before


def test_crashed_job_retried(working_directory):
    before = read_result_table(working_directory / "out")
    (blocked_path := working_directory / "out/slides/b/focused.png").unlink()
    (blocked_path / "in-the-way").mkdir(parents=True)
    run_countihc(*SCORE_ARGUMENTS, "--", "--forcerun", "infer", status=1)
    assert (
        read_result_table(working_directory / "out").status.tolist() == ["ok", "failed"]
        and "infer job" in read_result_table(working_directory / "out").reason["b"]
    )
    assert (working_directory / "out/report.html").exists()
    shutil.rmtree(blocked_path, ignore_errors=True)
    run_countihc(*SCORE_ARGUMENTS)
    assert list_executed_jobs(working_directory / "out") == get_step_names("infer", "b")
    assert read_result_table(working_directory / "out").equals(before)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_resume_after_signal(working_directory, stop):
    before = read_result_table(working_directory / "out")
    shutil.rmtree("out")
    with subprocess.Popen([sys.executable, "-m", "countihc", *SCORE_ARGUMENTS]) as process:
        while process.poll() is None and not list((working_directory / "out").glob("slides/*/tile.json")):
            time.sleep(0.002)
        process.send_signal(stop)
    assert process.returncode == {signal.SIGTERM: 130, signal.SIGKILL: -9}[stop]
    run_countihc(*SCORE_ARGUMENTS)
    assert read_result_table(working_directory / "out").equals(before)


def test_resume_after_sigkill(working_directory):
    before = read_result_table(working_directory / "out")
    shutil.rmtree("out")
    for awaited in ("slides/*/tiles.parquet", "slides/*/.partial*density", "slides/*/cells.parquet"):
        with subprocess.Popen([sys.executable, "-m", "countihc", *SCORE_ARGUMENTS], start_new_session=True) as process:
            while process.poll() is None and not list((working_directory / "out").glob(awaited)):
                time.sleep(0.002)
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    run_countihc(*SCORE_ARGUMENTS)
    assert read_result_table(working_directory / "out").equals(before) and not list(
        working_directory.rglob(".partial*")
    )


def test_thread_allocation(working_directory):
    with (working_directory / "large.svs").open("wb") as large:
        large.truncate(10_000_000)

    def threads(slides):
        (working_directory / "many.csv").write_text(
            "path,slide_id\n" + "".join(f"large.svs,s{n}\n" for n in range(slides))
        )
        log_text = run_countihc("score", "many.csv", "--marker", "ki67", "--out", "many", "--cores", 8, "--", "-n")
        return set(re.findall(r"rule (\w+):\n(?:    .*\n)*?    threads: (\d+)", log_text))

    assert threads(4) == {("tile", "8"), ("infer", "8"), ("score", "4"), ("fields", "2")}
    assert threads(16) == {(step, "2") for step in STEPS}
