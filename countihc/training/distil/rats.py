"""Rank-aware teacher selection, its baselines, and rule `rank`."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from countihc.io.files import read_parquet, write_parquet
from countihc.training.losses import compute_ranking_loss

TIE_TOLERANCE = 1e-6


def select_teacher(losses: Tensor, tie_breaker: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of the teacher with the lowest of `losses` (..., teachers), and whether there was a tie.

    The highest `tie_breaker` wins a tie.
    """
    is_lowest = losses <= losses.amin(dim=-1, keepdim=True) + TIE_TOLERANCE
    return torch.where(is_lowest, tie_breaker, -1).argmax(dim=-1), is_lowest.sum(dim=-1) > 1


def compute_teacher_weights(
    strategy: str, *, ranking_losses: Tensor, tie_breaker: Tensor, distillation_losses: Tensor, per: str
) -> Tensor:
    """Return each teacher's weight for each sample under `strategy`; the rows sum to 1.

    `ranking_losses`, `tie_breaker` and `distillation_losses` are (batch, teachers). The strategy `rats` selects one
    teacher `per` sample or batch.
    """
    if strategy == "rats":
        if per == "batch":
            ranking_losses, tie_breaker = (
                ranking_losses.mean(dim=0).expand_as(ranking_losses),
                tie_breaker[0].expand_as(tie_breaker),
            )
        selection = torch.zeros_like(ranking_losses).scatter(
            1, select_teacher(ranking_losses, tie_breaker)[0][:, None], 1.0
        )
    elif strategy == "tdrop":
        selection = (
            (torch.rand_like(ranking_losses) < 0.5)
            .float()
            .scatter(1, distillation_losses.argmax(dim=1, keepdim=True), 1.0)
        )
    else:
        selection = torch.ones_like(ranking_losses)
    return selection / selection.sum(dim=1, keepdim=True)


def rank_teachers(*, teachers: list[str], margin: float, counts_paths: list[Path], output_path: Path) -> None:
    """Write one row per group and teacher to `output_path`: its counts, its ranking loss and whether it was selected.

    `counts_paths` holds one table for each of `teachers`, and `margin` is that of the ranking loss.
    """
    crop_counts = torch.tensor([read_parquet(path)["counts"].to_pylist() for path in counts_paths]).transpose(0, 1)
    losses = compute_ranking_loss(crop_counts.sum(dim=-1), margin=margin)
    tie_breaker = torch.rand(losses.shape, generator=torch.Generator().manual_seed(0))
    selected_index, is_tied = select_teacher(losses, tie_breaker)
    columns = {
        "group": np.arange(len(losses)).repeat(len(teachers)),
        "teacher": teachers * len(losses),
        "counts": crop_counts.flatten(0, 1).tolist(),
        "ranking_loss": losses.flatten().numpy(),
        "luck": tie_breaker.flatten().numpy(),
        "chosen": (selected_index[:, None] == torch.arange(len(teachers))).flatten().numpy(),
        "tied": is_tied.numpy().repeat(len(teachers)),
    }
    write_parquet(output_path, columns, {"margin": margin})
