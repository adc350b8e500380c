import sys

import numpy as np
import pytest
import torch
import yaml
from helpers import ROOT, run_process

from countihc.config.settings import load_settings
from countihc.config.training import Schedule
from countihc.models.network.counting_network import CountingNetwork
from countihc.training.loop import train_module
from countihc.training.objective import CountingLoss

PAPER_RECIPE = load_settings(yaml.safe_load((ROOT / "config/recipes/paper.yaml").read_text())).train
ANCHORS = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))


def test_paper_student_frozen_encoder(tmp_path):
    network = CountingNetwork(PAPER_RECIPE.student, ANCHORS)
    assert sum(parameter.numel() for parameter in network.encoder.parameters()) == pytest.approx(85.7e6, rel=0.002)
    initial_weights = {
        name: tensor.clone() for name, tensor in network.state_dict().items() if "blocks.0." in name or "head" in name
    }
    batch = {
        "pixels": np.full((1, 224, 224, 3), 200, np.uint8),
        "by_stain": np.array([[[[50, 50]], [[70, 20]], [[np.nan, np.nan]]]], np.float32),
        "by_tissue": np.full((1, 2, 1, 2), 50, np.float32),
        "marked": np.ones((1, 1, 28, 28)),
        "complete": np.ones((1, 1, 28, 28)),
    }
    network.encoder.requires_grad_(False)
    objective = CountingLoss(network, PAPER_RECIPE.finetune.losses, block_um=4, eval_modules=[network.encoder])
    train_module(
        objective, lambda *_: batch, Schedule(steps=2, batch=1), seed=0, loss_history_path=tmp_path / "losses.csv"
    )
    changed = {name for name, tensor in initial_weights.items() if not torch.equal(tensor, network.state_dict()[name])}
    assert changed == {"head.projection", "head.log_scale", "head.bias"}
    (tmp_path / "state.pt").unlink()


def test_training_minimal_imports():
    modules = "countihc.models.network.counting_network, countihc.training.objective, countihc.training.loop"
    loaded = run_process(sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)").split()
    assert "timm" in loaded
    assert not {"pydantic", "zarr", "pyarrow", "shapely", "snakemake"} & set(loaded)
