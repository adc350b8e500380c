"""The training graph and the commands that use it."""

import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pandas as pd
import pytest
import yaml
from helpers import ROOT, read_result_table, run_countihc, run_snakemake
from pinned_outputs import assert_pinned

from countihc.config.settings import load_settings, merge_config
from countihc.config.training import LabelSet
from countihc.datasets.sheet import exclude_held_out_images, read_labels
from countihc.io.files import read_json
from countihc.models.card import FROZEN_TUMOUR_BRANCH_LIMIT, find_model, read_card
from countihc.orchestration.training_plan import TrainingPlan
from countihc.report.evaluate import evaluate_model

TINY = ROOT / "config/recipes/tiny.yaml"
STAGE_TWO = "finetune export"


PINNED_FILES = {
    "anchors": "anchors/*/anchors.safetensors",
    "sample": "sample/*/crops/[cg]*",
    "embed": "embed/*/shard-00000/*.zarr",
    "statistics": "embed/*/statistics.safetensors",
    "probe": "probe/*/counts.parquet",
    "count": "count/*/counts.parquet",
    "rank": "rank/*/ranks.parquet",
    "agglomerate": "agglomerate/*/student.safetensors",
    "finetune": "finetune/*/counter.safetensors",
    "export": "export/*/model/weights.safetensors",
}


def measure_size(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


@pytest.fixture(scope="module")
def tiny_run(slide, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    config = ("--config", f"slides={slide[0]}", "marker=ki67", "model=tiny")
    return directory / "results", run_snakemake(
        "train", "all", "--cores", 2, "--configfile", TINY, *config, cwd=directory
    )


@pytest.mark.parametrize("step", PINNED_FILES)
def test_step_outputs_pinned(tiny_run, step):
    paths = sorted((tiny_run[0] / "training").glob(PINNED_FILES[step]), key=measure_size)
    upstream = ("simulate_labels", *list(PINNED_FILES)[: list(PINNED_FILES).index(step)])
    # Training's arithmetic differs between processors.
    assert_pinned(step, dict(enumerate(paths)), upstream=upstream, tolerance=0.1)


def test_train_and_score_in_one_graph(slide, tiny_run):
    results, output = tiny_run
    row, card = read_result_table(results).iloc[0], read_card(results / "models/tiny")
    assert row.score == pytest.approx(100 * slide[1].positive.mean(), abs=5)
    assert not row.validated
    assert card.results["simulated"]["f1"] > 0.8
    assert (card.strategy, len(card.teachers)) == ("rats", 2)
    ranks = pd.read_parquet(*results.glob("training/rank/*/ranks.parquet"))
    assert ranks.groupby("group").chosen.sum().tolist() == [1] * 16
    assert ranks[ranks.chosen].ranking_loss.tolist() == pytest.approx(
        ranks.groupby("group").ranking_loss.min(), abs=2e-6
    )
    teacher_metrics = next(iter(read_json(results / "evaluation/tiny/diagnostics.json").values()))
    assert sum(teacher["chosen"] for teacher in teacher_metrics.values()) == pytest.approx(100)
    assert output.count("The cache of") == 2
    for size_estimate_path in results.glob("training/embed/*/size.json"):
        written_bytes = sum(
            path.stat().st_size for path in size_estimate_path.parent.glob("shard-*/**/*") if path.is_file()
        )
        assert read_json(size_estimate_path)["bytes"] == pytest.approx(written_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("override", "expected_steps"),
    [
        ({"teachers": {"third": {"model": "vit_tiny_patch16_224"}}}, f"embed probe rank agglomerate {STAGE_TWO}"),
        ({"student": {"backbone": "resnet34"}}, f"agglomerate {STAGE_TWO}"),
        ({"rank": {"margin": 0.1}}, f"rank agglomerate {STAGE_TWO}"),
        ({"finetune": {"learning_rate": 0.001}}, STAGE_TWO),
        ({"tumour_threshold": 0.7}, "export"),
        (
            {"teachers": {"tuned": {"finetune": {"steps": 9}}}},
            f"finetune embed count rank agglomerate {STAGE_TWO}",
        ),
    ],
)
def test_config_change_invalidates_steps(override, expected_steps):
    config = yaml.safe_load(TINY.read_text())
    before, after = (
        TrainingPlan(load_settings(values)).jobs for values in (config, merge_config(config, {"train": override}))
    )
    new_steps = [job.output.split("/")[2] for key, job in after.items() if key not in before]
    assert (
        new_steps[: new_steps.index("export") + 1] == expected_steps.split()
    )  # The folds' jobs follow the final model's.


@pytest.mark.parametrize("overrides", [{}, {"tumour_threshold": 0.11}])
def test_finetuning_inherits_tumour_threshold(overrides):
    plan = TrainingPlan(load_settings({"train": {"start_from": "nuclear", "labels": ["simulated"], **overrides}}))
    exported = json.loads(plan.jobs[plan.models["model"].key].params)["recipe"]
    assert exported["tumour_threshold"] == overrides.get(
        "tumour_threshold", read_card(find_model("nuclear")).tumour_threshold
    )


def test_held_out_copy_excluded(labels, tmp_path):
    rows = read_labels(labels)
    copies = [(shutil.copy(row.image, tmp_path / f"copy{index}.png"), 0.5) for index, row in enumerate(rows)]
    assert rows[3].split == "val"
    assert exclude_held_out_images(copies, [labels]) == copies[:3]


def test_gated_teacher_fails_early(tmp_path, monkeypatch):
    class GatedRepoHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), GatedRepoHandler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        gated = "train={teachers: {big: {model: 'hf-hub:lab/gated'}}}"
        output = run_snakemake("train", "--cores", 1, "--configfile", TINY, "--config", gated, cwd=tmp_path, status=2)
        hub.shutdown()
    assert "https://huggingface.co/lab/gated" in output
    assert "HF_TOKEN" in output
    assert "localrule" not in output


@pytest.mark.parametrize(("point_class", "expected_marker"), [(None, None), ("tumor", None), ("negative", "ki67")])
def test_validation_needs_stain_classes(labels, tmp_path, point_class, expected_marker):
    points = pd.read_csv(labels.with_name("3.csv")).assign(**{"class": point_class}).dropna()
    points.to_csv(tmp_path / "points.csv", index=False)
    (tmp_path / "labels.csv").write_text(f"image,points,mpp,split\n{labels.with_name('3.png')},points.csv,0.5,val\n")
    options = {"labels": [LabelSet(path=str(tmp_path / "labels.csv"))], "split": "val", "by": [], "marker": None}
    evaluate_model(
        model=find_model("nuclear"),
        page_path=tmp_path / "page.html",
        final_directory=tmp_path / "model",
        threads=1,
        **options,
    )
    assert read_card(tmp_path / "model").get_validated_marker("nuclear") == expected_marker
    assert ("not validated" in (tmp_path / "summary.txt").read_text()) == (not expected_marker)


@pytest.mark.parametrize("name", ["nuclear", "he", "membrane"])
def test_bundled_recipe_matches_card(name):
    recipe = load_settings(yaml.safe_load((ROOT / f"config/recipes/{name}.yaml").read_text())).train
    card = read_card(find_model(name))
    assert card.recipe["finetune"]["augment"] == recipe.finetune.augment.model_dump()
    base = yaml.safe_load((ROOT / "config/recipes/nuclear-base.yaml").read_text())["train"]
    assert (card.recipe["finetune"]["steps"], card.limits) == (recipe.finetune.steps, recipe.limits or base["limits"])
    assert card.recipe["parent"]["finetune"]["steps"] == base["finetune"]["steps"]


def test_finetuning_report_matches_evaluate(labels, tmp_path):
    output = run_countihc("train", labels, "--from", "nuclear", "--steps", 10, "--out", tmp_path / "trained")
    assert "before (images: 1)" in output
    assert "after (images: 1)" in output
    card = read_card(tmp_path / "trained/models/model")
    assert card.get_validated_marker("nuclear") is None
    assert "ki67-breast" in [data.name for data in card.data]
    assert FROZEN_TUMOUR_BRANCH_LIMIT in output
    assert card.limits[-1] == FROZEN_TUMOUR_BRANCH_LIMIT
    assert "fine-tuned from an earlier model, `nuclear`" in (tmp_path / "trained/models/model/README.md").read_text()
    run_countihc("evaluate", labels, "--model", tmp_path / "trained", "--by", "Case", "--out", tmp_path / "evaluation")
    metrics = pd.read_parquet(tmp_path / "evaluation/metrics.parquet").set_index(["group", "metric"])
    assert metrics.value["case-3", "f1"] == pytest.approx(card.results["simulated"]["f1"], abs=1e-3)
    overall = metrics.loc["simulated", "count_error"]
    assert overall.low <= overall.value <= overall.high < 20
    assert metrics.value["simulated", "icc"] > 0.98
