"""CountIHC never replaces or deletes a file that it did not write."""

import shutil

import pytest
from helpers import (
    SCORE_ARGUMENTS,
    read_directory_contents,
    read_result_table,
    run_countihc,
    run_snakemake,
    write_simulated_slide,
)

from countihc.models.card import read_card


@pytest.fixture
def user_directory(tmp_path):
    (tmp_path / "slides").mkdir()
    write_simulated_slide(tmp_path / "slides/a.svs")
    (tmp_path / "slides.csv").write_text("path,marker\nslides/a.svs,ki67\n")
    for name in ("cases.csv", "regions.csv"):
        (tmp_path / name).write_text("user,data\n")
    return tmp_path


def test_user_directory_rejected(user_directory):
    before = read_directory_contents(user_directory)
    assert "did not write" in run_countihc("score", "slides.csv", "--out", ".", cwd=user_directory, status=2)
    assert read_directory_contents(user_directory) == before
    assert "did not write" in run_snakemake(
        "-c1", "--config", "slides=slides.csv", "results=.", cwd=user_directory, status=2
    )
    assert {
        name: content for name, content in read_directory_contents(user_directory).items() if ".snakemake" not in name
    } == before


def test_label_sheet_not_overwritten(working_directory, labels):
    sheet = working_directory / "out/images.csv"
    sheet.write_text(text := f"image,points,mpp\n{labels.with_name('0.png')},{labels.with_name('0.csv')},0.5\n")
    assert "images.csv was not written by CountIHC" in run_countihc("evaluate", sheet, "--out", "out", status=2)
    assert sheet.read_text() == text


def test_modified_table_preserved(working_directory):
    notes = (working_directory / "out/slides.csv").read_text().replace("software", "software,notes", 1)
    (working_directory / "out/slides.csv").write_text("path,marker\n../scans/b.svs,ki67\n")
    assert "is an input of this run" in run_countihc("score", "out/slides.csv", "--out", "out", status=2)
    (working_directory / "out/slides.csv").write_text(notes)
    assert "slides.edited-1.csv" in run_countihc(*SCORE_ARGUMENTS)
    assert (working_directory / "out/slides.edited-1.csv").read_text() == notes
    assert "notes" not in (working_directory / "out/slides.csv").read_text()


@pytest.mark.parametrize("output_name", [".", "batch"])
def test_output_inside_slide_directory(tmp_path, output_name):
    write_simulated_slide(tmp_path / "a.svs")
    command = ("score", ".", "--marker", "ki67", "--out", output_name)
    run_countihc(*command, cwd=tmp_path)
    (tmp_path / "batch").mkdir(exist_ok=True)
    shutil.copy(tmp_path / "a.svs", tmp_path / "batch/b.svs")
    run_countihc(*command, cwd=tmp_path)
    assert read_result_table(tmp_path / output_name).status.to_dict() == {"a": "ok", "b": "ok"}


def test_base_model_preserved_and_forced_retraining(labels, tmp_path):
    settings = tmp_path / "quick.yaml"
    settings.write_text("train: {int8: false, finetune: {batch: 2, crop_px: 64}}")
    options = ("--steps", 2, "--out", tmp_path / "trained", "--", "--configfile", settings)
    run_countihc("train", labels, "--from", "nuclear", *options)
    (tmp_path / "trained/models/model/notes.txt").write_text("mine")
    base_model_files = read_directory_contents(tmp_path / "trained/models/model")
    command = ("train", labels, "--from", tmp_path / "trained/models/model", *options)
    run_countihc(*command)
    assert read_directory_contents(tmp_path / "trained/models/model") == base_model_files
    assert read_card(tmp_path / "trained/models/model-2").recipe["parent"]["name"] == "model"
    output = run_countihc(*command, "--forcerun", "finetune", "--until", "finetune")
    assert "Step 2 of 2" in output
    assert "Resuming" not in output
