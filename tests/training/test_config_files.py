"""The plans of the ablation files and of the paper's recipe, each loaded by the command in its header."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from helpers import ROOT
from snakemake.utils import update_config

from countihc.config.settings import load_settings
from countihc.orchestration.training_plan import TrainingPlan

TARGETS = {
    "ablations/folds.yaml": "crossvalidate",
    "ablations/paper-ideas.yaml": "compare",
    "ablations/teachers.yaml": "compare",
    "ablations/vit.yaml": "train",
    "recipes/paper.yaml": "train",
}
CASE_COUNT = 6


def parse_header(filename):
    """Return the target, the config files and the `--config` values of the command in the header of `filename`."""
    header = (ROOT / "config" / filename).read_text()
    command = re.search(r"^# snakemake --cores \d+ (\w+) --configfile (.+) --config (.+)$", header, re.MULTILINE)
    config_files = []
    for argument in shlex.split(command[2]):
        prefix, alternatives, suffix = re.fullmatch(r"([^{]*)(?:\{(.*)\})?(.*)", argument).groups("")
        config_files += [ROOT / f"{prefix}{alternative}{suffix}" for alternative in alternatives.split(",")]
    overrides = dict(assignment.split("=") for assignment in shlex.split(command[3]))
    return command[1], config_files, {name: yaml.safe_load(value) for name, value in overrides.items()}


def write_label_set(sheet_path):
    """Write a label set with one image per case, and case names that no other set has."""
    directory = sheet_path.parent
    directory.mkdir()
    (directory / "points.csv").write_text("x,y,class\n4,4,positive\n")
    rows = ["image,points,case,mpp,split"]
    for index in range(CASE_COUNT):
        cv2.imwrite(str(directory / f"{index}.png"), np.full((8, 8, 3), index, np.uint8))
        rows.append(f"{index}.png,points.csv,{directory.name}-{index},0.5,{'train' if index else 'val'}")
    sheet_path.write_text("\n".join(rows) + "\n")


@pytest.fixture
def load_plan(tmp_path):
    def load(filename):
        _, config_files, overrides = parse_header(filename)
        config = {}
        for path in (ROOT / "config/config.yaml", *config_files):
            update_config(config, yaml.safe_load(path.read_text()) or {})
        settings = load_settings(config | overrides | {"data": str(tmp_path), "results": str(tmp_path / "results")})
        sheets = [*(label_set.path for label_set in settings.train.labels), *settings.train.sample.images]
        for sheet in set(sheets) - {"simulated"}:
            write_label_set(tmp_path / sheet)
        return TrainingPlan(settings)

    return load


def list_jobs(plan, step):
    return [job for job in plan.jobs.values() if Path(job.output).parents[1].name == step]


def test_every_ablation_is_listed():
    filenames = {f"ablations/{path.name}" for path in (ROOT / "config/ablations").iterdir()}
    assert filenames == set(TARGETS) - {"recipes/paper.yaml"}


@pytest.mark.parametrize(("filename", "expected_target"), TARGETS.items())
def test_header_command(filename, expected_target):
    target, config_files, _ = parse_header(filename)
    assert target == expected_target
    assert config_files[-1] == ROOT / "config" / filename


def test_folds_plan(load_plan):
    plan = load_plan("ablations/folds.yaml")
    recipes = [plan.recipes[name] for name in plan.compared["crossvalidate"]]
    assert [recipe.fold for recipe in recipes] == [(0, 3), (1, 3), (2, 3)]
    assert {recipe.finetune.steps for recipe in recipes} == {1500}


def test_paper_ideas_plan(load_plan):
    plan = load_plan("ablations/paper-ideas.yaml")
    recipes = [plan.recipes[name] for name in plan.compared["compare"]]
    assert Counter(recipe.seed for recipe in recipes) == {0: 13, 1: 13}
    assert Counter(recipe.agglomerate.strategy for recipe in recipes) == {"rats": 18, "none": 4, "equal": 2, "tdrop": 2}
    assert {recipe.agglomerate.only for recipe in recipes} == {None, "clip-l", "dinov2-b", "dinov2-s"}
    # A variant that changed nothing would share another's weights.
    assert len({plan.jobs[plan.models[recipe.name].key].inputs["counter"] for recipe in recipes}) == 26
    assert len(list_jobs(plan, "embed")) == 3


def test_teachers_plan(load_plan):
    plan = load_plan("ablations/teachers.yaml")
    strategies = {name: plan.recipes[name].agglomerate.strategy for name in plan.compared["compare"]}
    assert strategies == {"no-distillation.seed0": "none", "rats.seed0": "rats"}
    backbones = [json.loads(job.params)["network"]["backbone"] for job in list_jobs(plan, "count")]
    assert backbones == ["convnext_tiny.in12k_ft_in1k", "resnet34.a1_in1k"]
    label_sets = {Path(label_set.path).parent.name for label_set in plan.recipes["rats.seed0"].labels}
    assert set(plan.settings.compare.sets) <= label_sets


def test_vit_plan(load_plan):
    recipe = load_plan("ablations/vit.yaml").recipes["vit"]
    assert recipe.student.backbone == "vit_small_patch14_dinov2.lvd142m"
    assert recipe.student.window_px == recipe.agglomerate.input_px == 224
    assert list(recipe.teachers) == ["clip-l", "dinov2-b", "dinov2-s"]
    assert recipe.finetune.frozen


def test_paper_plan(load_plan):
    plan = load_plan("recipes/paper.yaml")
    assert plan.settings.gpus == 1
    assert plan.recipes["paper"].agglomerate.strategy == "rats"
    (rank_job,) = list_jobs(plan, "rank")
    assert json.loads(rank_job.params)["teachers"] == ["virchow2", "h-optimus-1", "clip-l"]
    assert len(list_jobs(plan, "probe")) == 3
