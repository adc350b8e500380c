"""A step's output changes only with its version. `test_training.py` pins the training steps."""

import pandas as pd
import pytest
from helpers import read_result_table, run_countihc, write_simulated_slide
from pinned_outputs import PINS, assert_pinned
from tma_simulation import write_array_slide

from countihc.config.training import LabelSet
from countihc.evaluation.compare import compare_models
from countihc.models.card import compute_model_hash, find_model
from countihc.records.slide_record import STEPS
from countihc.report.evaluate import evaluate_model
from countihc.simulation import TissueDisc, simulate_cohort
from countihc.step_versions import STEP_VERSIONS

PATTERNS = {
    "tile": ("tile.json", "tiles.parquet", "tissue.png", "overview.jpg"),
    "infer": ("infer.json", "detections.parquet", "focused.png"),
    "score": ("score.json", "nuclei.parquet", "cells.parquet", "density/maps.ome.zarr"),
    "fields": ("qupath.geojson",),
}
SHEET = """path,slide_id,marker,model,regions,core_map,reference
demo/simulated-control.svs,outlined,ki67,,demo/simulated-control.geojson,,4
demo/simulated-hotspot.svs,net,ki67_net,,,,50
membrane.svs,her2,her2,membrane,,,3+
he.svs,he,he,,,,
tma.svs,tma,ki67,,,tma-map.csv,
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pinned")
    simulate_cohort(output_directory=directory / "demo")
    for pattern in ("membrane", "he"):
        write_simulated_slide(directory / f"{pattern}.svs", pattern=pattern)
    write_array_slide(directory / "tma.svs", [[5, 25, 45], [85, None, 35], [55, 75, None]])
    sheet = SHEET
    for index in range(5):
        write_simulated_slide(
            directory / f"{index}.svs", (300, 300), [TissueDisc(150, 150, 140, 0.15 * index)], seed=index
        )
        sheet += f"{index}.svs,er-{index},er,,,,{8 * index}\n"
    (directory / "sheet.csv").write_text(sheet)
    run_countihc("calibrate", "sheet.csv", "--out", "out", cwd=directory)
    return directory


def find_files(root, *patterns):
    return {str(path.relative_to(root)): path for pattern in patterns for path in sorted(root.glob(pattern))}


def check_outputs(directory, step, *patterns):
    upstream = ("simulate_cohort", *STEPS[: STEPS.index(step) if step in STEPS else None])
    models = set(read_result_table(directory / "out").model)
    assert_pinned(step, find_files(directory / "out", *patterns), upstream=upstream, models=models)


@pytest.mark.parametrize("step", STEPS)
def test_slide_step(directory, step):
    check_outputs(directory, step, *(f"slides/[!e]*/{name}" for name in PATTERNS[step]))


def test_report(directory):
    check_outputs(directory, "report", "slides.parquet", "cases.parquet", "regions.parquet", "agreement.parquet")


def test_calibrate(directory):
    assert pd.read_parquet(directory / "out/calibration.parquet").after.notna().sum() >= 5
    check_outputs(directory, "calibrate", "calibration.parquet", "settings.yaml")


def test_evaluate_and_compare(labels, tmp_path):
    options = {"labels": [LabelSet(path=str(labels))], "split": None, "by": [], "marker": None, "threads": 1}
    model, images = find_model("nuclear"), tmp_path / "nuclear/images.parquet"
    evaluate_model(model=model, page_path=images.with_name("evaluation.html"), **options)
    compare_models(
        pooled=False,
        sets=[],
        images=[images],
        scores_csv=tmp_path / "compare.csv",
        markdown_path=tmp_path / "compare.md",
    )
    pinned_on = {"upstream": ("simulate_labels", *STEPS[:2]), "models": [compute_model_hash(model)]}
    assert_pinned("evaluate", find_files(images.parent, "*.parquet"), **pinned_on)
    assert_pinned("compare", find_files(tmp_path, "compare.csv"), **pinned_on)


def test_simulate_cohort(directory):
    assert_pinned("simulate_cohort", find_files(directory / "demo", "*"), upstream=())


def test_simulate_labels(labels):
    assert_pinned("simulate_labels", find_files(labels.parent, "*"), upstream=())


def test_every_step_is_pinned():
    assert {path.stem for path in PINS.glob("*.json")} == set(STEP_VERSIONS)
