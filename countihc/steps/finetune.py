"""Rule `finetune`: train the counting network on the labels."""

from pathlib import Path

from countihc.config.training import Recipe
from countihc.steps.runner import restart_with_torchrun
from countihc.training.finetune import finetune_network


def run_finetune(
    *,
    recipe: Recipe,
    anchors: Path | None,
    curve: Path,
    output: Path,
    start: Path | None = None,
    parent: Path | None = None,
    imitated: Path | None = None,
    gpus: int = 0,
) -> None:
    """Train by `recipe` from `parent` or `start`, and write the weights to `output` and the losses to `curve`."""
    restart_with_torchrun(gpus)
    finetune_network(
        recipe=recipe,
        anchors_path=anchors,
        encoder_weights_path=start,
        base_model_directory=parent,
        teacher_model_directory=imitated,
        loss_history_path=curve,
        output_path=output,
    )
