"""Results and models of release 0.5.0, which have format version 1."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import extract_release, read_directory_contents, read_result_table, run_countihc

from countihc import api
from countihc.models.card import read_card
from countihc.simulation import TissueDisc, simulate_slide
from countihc.study.legacy.counts import compute_version_1_fingerprint

RELEASE = "f9aea38"
CELL_COUNT, POSITIVE_COUNT = 309, 51


@pytest.fixture
def study(tmp_path):
    """A simulated slide, its sheet, and their output directory `out` from release 0.5.0."""
    shutil.unpack_archive(Path(__file__).with_name("study-0.5.0.tar.xz"), tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return extract_release(f"{RELEASE}:countihc/model/bundled", tmp_path_factory.mktemp("released"))


def test_released_results_load(study):
    results = api.load_results(study / "out")
    row = results.slides.iloc[0]
    assert (row.status, row.cells, row.positive) == ("ok", CELL_COUNT, POSITIVE_COUNT)
    assert results.provenance["versions"]["countihc"] == "0.5.0"
    assert results.cases.cells.tolist() == [CELL_COUNT]
    assert len(results.cells("a")) == CELL_COUNT
    assert results.density("a")[:].sum() == pytest.approx(CELL_COUNT, abs=1)
    next((study / "out").rglob("c.0.*")).unlink()
    with pytest.raises(api.DamagedError):
        results.density("a")


def test_released_results_with_missing_slide(study):
    command, stored = ("score", "sheet.csv", "--out", "out"), read_directory_contents(study / "out/slides")
    (study / "a.svs").rename(study / "moved")
    run_countihc(*command, cwd=study)
    assert read_result_table(study / "out").cells["a"] == CELL_COUNT
    assert read_directory_contents(study / "out/slides") == stored
    (study / "moved").rename(study / "a.svs")
    run_countihc(*command, "--recount", cwd=study)
    run_countihc("score", "sheet.csv", "--out", "fresh", cwd=study)
    columns = ["status", "model", "nuclei", "cells", "positive"]
    row, fresh = (read_result_table(study / name).loc["a", columns] for name in ("out", "fresh"))
    assert row.status == "ok"
    assert row.tolist() == fresh.tolist()


def test_released_counts_retained(study):
    before = read_result_table(study / "out")
    record = json.loads((path := study / "out/slides/a/score.json").read_text())
    # The archive does not preserve the file's mtime to the nanosecond.
    path.write_text(json.dumps(record | {"fingerprint": compute_version_1_fingerprint(study / "a.svs")}))
    output = run_countihc("score", "sheet.csv", "--out", "out", cwd=study)
    columns = ["status", "cells", "score", "score_low", "category", "model"]
    assert read_result_table(study / "out")[columns].equals(before[columns])
    assert "lymphocytes near bare glass" in output


def test_released_nuclear_model_counts(study, models):
    run_countihc("score", "sheet.csv", "--model", models / "nuclear", "--out", "new", cwd=study)
    row, released = read_result_table(study / "new").loc["a"], read_result_table(study / "out").loc["a"]
    assert (row.model, row.validated, row.category) == (released.model, True, released.category)
    assert [row.cells, row.positive] == pytest.approx([CELL_COUNT, POSITIVE_COUNT], abs=3)
    assert read_result_table(study / "new")[["nuclei", "score_all"]].isna().all(axis=None)


@pytest.mark.parametrize(("name", "expected_count"), [("he", 485), ("membrane", 616)])
def test_released_other_model_counts(models, name, expected_count):
    simulation = simulate_slide((400, 400), [TissueDisc(200, 200, 180, 0.3, 0)], pattern=name)
    assert len(api.count(simulation.pixels, mpp=simulation.mpp, model=models / name)) == pytest.approx(
        expected_count, abs=3
    )


def test_released_model_finetuning(models, labels, tmp_path):
    (tmp_path / "quick.yaml").write_text("train: {int8: false, finetune: {batch: 2, crop_px: 64}}")
    options = ("--steps", 2, "--settings", tmp_path / "quick.yaml", "--out", tmp_path / "trained")
    run_countihc("train", labels, "--from", models / "nuclear", *options)
    card = read_card(tmp_path / "trained/models/model")
    assert card.density_only is None
    assert card.recipe["parent"]["name"] == "nuclear"
