"""The training loop: resumable, in mixed precision, on a CPU or on each GPU that torchrun assigns."""

import json
import logging
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, Dataset

from countihc.io.files import write_atomically, write_text

if TYPE_CHECKING:  # Training nodes may lack pydantic.
    from countihc.config.training import Schedule

logger = logging.getLogger(__name__)

Batch = dict[str, np.ndarray]
WARM_UP_FRACTION = 0.05
MAX_HISTORY_ROWS = 100
CHECKPOINT_FILENAME = "state.pt"


def get_device() -> torch.device:
    """Return this process's GPU, or the CPU."""
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def get_compute_dtype() -> torch.dtype:
    """Return bfloat16 where the hardware supports it, float16 on older GPUs, and float32 on older CPUs."""
    if torch.cuda.is_available():
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def make_autocast() -> torch.autocast:
    """Return the mixed-precision context for this process's device."""
    dtype = get_compute_dtype()
    return torch.autocast(get_device().type, dtype, enabled=dtype != torch.float32)


def is_main_process() -> bool:
    """Return whether this is the process of rank 0, which writes the files."""
    return os.environ.get("RANK", "0") == "0"


class _BatchDataset(Dataset[Batch]):
    """Batches by step. Each depends only on the seed, the step and the rank, so a checkpoint needs no RNG state."""

    def __init__(self, sample_batch: Callable[[np.random.Generator, int], Batch], batch_size: int, seed: int) -> None:
        self.sample_batch, self.seed = sample_batch, (seed, int(os.environ.get("RANK", 0)))
        self.batch_size = math.ceil(batch_size / int(os.environ.get("WORLD_SIZE", 1)))

    def __getitem__(self, step: int) -> Batch:
        return self.sample_batch(np.random.default_rng([*self.seed, step]), self.batch_size)


def make_loader(dataset: Dataset[Batch], steps: range, *, worker_count: int) -> DataLoader[Batch]:
    """Return the batches of `dataset` for `steps`, loaded by `worker_count` processes, or by this one if that is 0."""
    if not worker_count:
        return DataLoader(dataset, batch_size=None, sampler=steps)
    cv2.setNumThreads(0)  # A forked process has none of the threads of OpenCV's pool.
    # Python's default start method pickles `dataset`, which may hold a closure, and copies its images for each worker.
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        multiprocessing_context="fork",
        pin_memory=torch.cuda.is_available(),
    )


def _make_optimiser(objective: nn.Module, schedule: Schedule) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trainable if parameter.ndim > 1], "weight_decay": schedule.weight_decay},
        {"params": [parameter for parameter in trainable if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    on_gpu = trainable[0].is_cuda
    return torch.optim.AdamW(groups, foreach=not on_gpu, fused=on_gpu)


def _save_checkpoint(path: Path, components: dict[str, Any], loss_history: list[dict[str, float]]) -> None:
    states = {name: component.state_dict() for name, component in components.items()}
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        torch.save(states | {"history": json.dumps(loss_history)}, stream)


def _load_checkpoint(path: Path, components: dict[str, Any]) -> list[dict[str, float]]:
    """Restore `components` from `path`, which another kind of device may have written; return the loss history."""
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    defaults = components["optimiser"].defaults
    for group in checkpoint["optimiser"]["param_groups"]:
        group.update(foreach=defaults["foreach"], fused=defaults["fused"])
    for name, component in components.items():
        if checkpoint[name]:  # The scaler has a state only in float16.
            component.load_state_dict(checkpoint[name])
    return list(json.loads(checkpoint["history"]))


def compute_learning_rate(schedule: Schedule, step: int) -> float:
    """Return the learning rate of `schedule` at `step`: a linear warm-up multiplied by a cosine decay."""
    warm_up_factor = min(1.0, (step + 1) / (WARM_UP_FRACTION * schedule.steps))
    return schedule.learning_rate * warm_up_factor * (1 + math.cos(math.pi * step / schedule.steps)) / 2


def train_module(
    objective: nn.Module,
    sample_batch: Callable[[np.random.Generator, int], Batch],
    schedule: Schedule,
    *,
    seed: int,
    loss_history_path: Path,
) -> None:
    """Minimise the sum of the named losses that `objective(batch)` returns, following `schedule`.

    Batches come from `sample_batch(rng, batch_size)`, seeded by `seed`, and the losses are written to
    `loss_history_path`. Training resumes from the checkpoint beside that file, which is not a declared output, so that
    Snakemake keeps it when a job is killed.
    """
    device, checkpoint_path = get_device(), loss_history_path.with_name(CHECKPOINT_FILENAME)
    objective.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    torch.backends.cudnn.benchmark = True  # Every batch has one shape.
    optimiser = _make_optimiser(objective, schedule)
    scaler = torch.amp.GradScaler(device.type, enabled=get_compute_dtype() == torch.float16)
    components: dict[str, Any] = {"objective": objective, "optimiser": optimiser, "scaler": scaler}
    loss_history: list[dict[str, float]] = []
    if checkpoint_path.exists():
        loss_history = _load_checkpoint(checkpoint_path, components)
        logger.info("Resuming at step %d of %d", len(loss_history), schedule.steps)

    wrapped_objective = objective
    if "WORLD_SIZE" in os.environ:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group()
        wrapped_objective = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)
    dataset, steps = _BatchDataset(sample_batch, schedule.batch, seed), range(len(loss_history), schedule.steps)
    batches = make_loader(dataset, steps, worker_count=torch.get_num_threads() if device.type == "cuda" else 0)
    started_at = saved_at = time.monotonic()
    for step, batch in zip(steps, batches, strict=True):
        torch.manual_seed(int(np.random.default_rng([*dataset.seed, step, 1]).integers(2**62)))
        for group in optimiser.param_groups:
            group["lr"] = compute_learning_rate(schedule, step)
        with make_autocast():
            losses: dict[str, Tensor] = wrapped_objective(
                {name: value.to(device, non_blocking=True) for name, value in batch.items()}
            )
        terms = torch.stack(list(losses.values()))
        optimiser.zero_grad()
        scaler.scale(terms.sum()).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(objective.parameters(), 5.0, foreach=True)
        scaler.step(optimiser)
        scaler.update()
        values = terms.tolist()  # The only synchronisation with the GPU in a step.
        if not math.isfinite(sum(values)):
            raise FloatingPointError(f"The loss is {sum(values)} at step {step}: lower the learning rate.")
        loss_history.append({name: round(value, 5) for name, value in zip(losses, values, strict=True)})
        is_last_step = step + 1 == schedule.steps
        if is_main_process() and (is_last_step or time.monotonic() - saved_at >= schedule.save_every_s):
            _save_checkpoint(checkpoint_path, components, loss_history)
            saved_at = time.monotonic()
            remaining_seconds = (saved_at - started_at) / (step + 1 - steps.start) * (schedule.steps - step - 1)
            loss = np.mean([sum(losses.values()) for losses in loss_history[-50:]])
            logger.info(
                "Step %d of %d: loss %.3f, %.1f min left", step + 1, schedule.steps, loss, remaining_seconds / 60
            )
    if is_main_process():
        _write_loss_history(loss_history, loss_history_path)
    if distributed.is_initialized():
        distributed.destroy_process_group()
    objective.cpu().eval()


def finish_training(loss_history_path: Path, save_result: Callable[[], None]) -> None:
    """Call `save_result`, and then delete the checkpoint beside `loss_history_path`, so that a rerun trains again."""
    if is_main_process():
        save_result()
        loss_history_path.with_name(CHECKPOINT_FILENAME).unlink()


def _write_loss_history(loss_history: list[dict[str, float]], path: Path) -> None:
    lines, steps_per_row = [",".join(["step", *loss_history[0]])], math.ceil(len(loss_history) / MAX_HISTORY_ROWS)
    for start in range(0, len(loss_history), steps_per_row):
        means = np.mean([list(losses.values()) for losses in loss_history[start : start + steps_per_row]], axis=0)
        lines.append(",".join([str(min(start + steps_per_row, len(loss_history))), *(f"{mean:.5g}" for mean in means)]))
    write_text(path, "\n".join(lines) + "\n")
