import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from helpers import ROOT, run_process

from countihc.config.training import Schedule
from countihc.models.network.weights import load_tensors, save_tensors
from countihc.training import loop

STAGE = {"steps": 30, "batch": 2, "crop_px": 64, "save_every_s": 0, "losses": {"poisson": 1, "sinkhorn_steps": 5}}
STUDENT = {"backbone": "resnet18", "pretrained": False, "options": {"layers": [1, 1, 1, 1], "drop_path_rate": 0.2}}


@pytest.fixture
def make_command(labels, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    save_tensors({"anchors": torch.randn(2, 5, 16)}, tmp_path / "anchors")
    recipe = {"student": STUDENT, "finetune": STAGE, "labels": [str(labels)], "pattern": "nuclear"}
    step = [sys.executable, "-P", ROOT / "countihc/steps/__main__.py", "finetune", "--recipe", json.dumps(recipe)]
    step += ["--anchors", tmp_path / "anchors"]
    return lambda name, *extra_arguments: [
        *step,
        "--curve",
        tmp_path / name / "curve.csv",
        "--output",
        tmp_path / name / "weights",
        *extra_arguments,
    ]


def test_resume_after_kill(make_command, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # CUDA's backward kernels are not deterministic.
    with subprocess.Popen(
        make_command("killed"), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        next(line for line in process.stdout if line.startswith("Step 7 "))
        time.sleep(0.03)
        process.send_signal(signal.SIGKILL)
    assert "Resuming at step" in run_process(*make_command("killed"))
    run_process(*make_command("uninterrupted"))
    resumed, uninterrupted = (load_tensors(tmp_path / name / "weights") for name in ("killed", "uninterrupted"))
    assert all(torch.equal(resumed[name], uninterrupted[name]) for name in uninterrupted)
    assert (tmp_path / "killed/curve.csv").read_text() == (tmp_path / "uninterrupted/curve.csv").read_text()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_loader_workers_accept_closure():
    dataset = loop._BatchDataset(lambda rng, batch_size: {"values": rng.random(batch_size)}, batch_size=3, seed=0)
    steps = range(2, 7)
    batches = loop.make_loader(dataset, steps, worker_count=2)
    assert np.array_equal([batch["values"].numpy() for batch in batches], [dataset[step]["values"] for step in steps])


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="Two processes need two GPUs, or none.")
def test_torchrun_two_processes(make_command, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert run_process(*make_command("two", "--gpus", "2")).count("Step 30 of 30") == 1
    assert load_tensors(tmp_path / "two/weights")["decoder.lateral.0.1.num_batches_tracked"] == 30


class Regression(torch.nn.Linear):
    def forward(self, batch):
        return {"error": (super().forward(batch["inputs"]).float() - 1).square().mean() / 100}


def sample_inputs(rng, batch_size):
    return {"inputs": rng.random((batch_size, 2), np.float32)}


def test_resume_on_other_hardware(tmp_path, monkeypatch):
    """The checkpoint is of an AdamW with the opposite `fused` setting, and has no loss scale."""
    device_type = loop.get_device().type
    history_path = tmp_path / "curve.csv"
    loop.train_module(Regression(2, 1), sample_inputs, Schedule(steps=2), seed=0, loss_history_path=history_path)
    checkpoint = torch.load(tmp_path / loop.CHECKPOINT_FILENAME)
    for group in checkpoint["optimiser"]["param_groups"]:
        group.update(fused=not group["fused"], foreach=not group["foreach"])
    torch.save(checkpoint | {"scaler": {}}, tmp_path / loop.CHECKPOINT_FILENAME)

    monkeypatch.setattr(loop, "get_compute_dtype", lambda: torch.float16)
    loop.train_module(Regression(2, 1), sample_inputs, Schedule(steps=4), seed=0, loss_history_path=history_path)
    optimiser_state = torch.load(tmp_path / loop.CHECKPOINT_FILENAME)["optimiser"]
    assert optimiser_state["state"][0]["step"] == 4
    assert optimiser_state["param_groups"][0]["fused"] == (device_type == "cuda")
