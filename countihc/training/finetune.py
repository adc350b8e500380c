"""Rule `finetune` (stage 2): train the counting network against its anchors."""

import logging
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn

from countihc.config.training import Recipe
from countihc.datasets.field import PointKind
from countihc.datasets.fields import read_label_set
from countihc.errors import InputError
from countihc.models.card import (
    ANCHORS_FILENAME,
    FROZEN_TUMOUR_BRANCH_LIMIT,
    UNTRAINED_TUMOUR_BRANCH_LIMIT,
    WEIGHTS_FILENAME,
    read_card,
    verify_model_file,
)
from countihc.models.network.counting_network import CountingNetwork
from countihc.models.network.loading import load_network
from countihc.models.network.weights import load_tensors, save_tensors
from countihc.training.augment.batches import BatchSampler, WeightedSets
from countihc.training.base_model import MIN_NON_TUMOUR_FRACTION, estimate_non_tumour_fraction, load_base_weights
from countihc.training.knowledge_distillation import copy_non_encoder_weights
from countihc.training.loop import finish_training, train_module
from countihc.training.objective import CountingLoss

logger = logging.getLogger(__name__)


def read_training_sets(recipe: Recipe) -> WeightedSets:
    """Return the `train` fields and the weight of each label set in `recipe` whose weight is not 0."""
    finest_mpp = recipe.student.mpp / recipe.finetune.augment.scale
    sets = [
        (fields, labels.weight)
        for labels in recipe.labels
        if labels.weight and (fields := read_label_set(labels, split="train", mpp=finest_mpp, fold=recipe.fold))
    ]
    fields = [field for set_fields, _ in sets for field in set_fields]
    for field in fields if recipe.pattern != "he" else []:
        if PointKind.NUCLEUS in field.kinds and np.isin(field.kinds, [PointKind.POSITIVE, PointKind.NEGATIVE]).any():
            raise InputError(
                f"{field.image} has `nucleus` or `cell` points, which may be any cell's, among tumour cells. "
                "Class each as `positive`, `negative`, `tumor` or `other`."
            )
    if not any(len(field.xy) for field in fields):
        raise InputError("No `train` row has a marked cell.")
    return sets


def finetune_network(
    *,
    recipe: Recipe,
    base_model_directory: Path | None,
    anchors_path: Path | None,
    encoder_weights_path: Path | None,
    loss_history_path: Path,
    output_path: Path,
    teacher_model_directory: Path | None = None,
) -> None:
    """Train a network by `recipe`, and write its weights to `output_path` and its losses to `loss_history_path`.

    The initial weights are those in `base_model_directory`, the distilled encoder's in `encoder_weights_path`, or the
    backbone's. `anchors_path` defaults to the base model's anchors. With `teacher_model_directory`, the network also
    learns that model's outputs on the same crops.
    """
    assert recipe.pattern
    cv2.setNumThreads(0)
    torch.manual_seed(recipe.seed)
    student, stage, sets = recipe.student, recipe.finetune, read_training_sets(recipe)
    anchor_vectors = load_tensors(anchors_path or (base_model_directory or Path()) / ANCHORS_FILENAME)["anchors"]
    network = CountingNetwork(
        student, anchor_vectors, pretrained=student.pretrained and not (encoder_weights_path or base_model_directory)
    )
    if encoder_weights_path:
        network.encoder.load_state_dict(load_tensors(encoder_weights_path))
    teacher = None
    if teacher_model_directory:
        teacher_card = read_card(teacher_model_directory)
        teacher = load_network(
            teacher_card.student, verify_model_file(teacher_model_directory, teacher_card, WEIGHTS_FILENAME)
        )
        copy_non_encoder_weights(network, teacher)
    sampler = BatchSampler(
        sets,
        stage.augment,
        student,
        pattern=recipe.pattern,
        side_px=student.window_px or stage.crop_px,
        with_consistency_pairs=bool(stage.losses.consistency),
        with_teacher_input=bool(teacher_model_directory),
    )

    frozen_modules: list[nn.Module] = [network.encoder] if stage.frozen else []
    frozen_batch_norms, limits = list[nn.Module](), list[str]()
    if base_model_directory:
        base_card = read_card(base_model_directory)
        frozen_batch_norms = load_base_weights(network, base_model_directory, base_card)
        non_tumour_fraction = estimate_non_tumour_fraction(network, sampler, seed=recipe.seed)
        logger.info("%.0f%% of the nuclei in the marked areas are outside the tumour.", 100 * non_tumour_fraction)
        # Labels of almost only tumour would train the branch to predict tumour everywhere, and held-out cases would not
        # reveal that.
        if non_tumour_fraction < MIN_NON_TUMOUR_FRACTION and base_card.density_only:
            limits = [UNTRAINED_TUMOUR_BRANCH_LIMIT]
        elif non_tumour_fraction < MIN_NON_TUMOUR_FRACTION:
            frozen_modules, limits = [network.encoder, network.tumour], [FROZEN_TUMOUR_BRANCH_LIMIT]
            stage = stage.model_copy(update={"losses": stage.losses.model_copy(update={"tumour": 0})})
    for module in frozen_modules:
        module.requires_grad_(False)

    block_um = student.block_px * student.mpp
    objective = CountingLoss(
        network, stage.losses, block_um=block_um, eval_modules=frozen_modules + frozen_batch_norms, teacher=teacher
    )
    train_module(objective, sampler, stage, seed=recipe.seed, loss_history_path=loss_history_path)
    finish_training(loss_history_path, lambda: save_tensors(network.state_dict(), output_path, limits=limits))
