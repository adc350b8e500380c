"""Rule `export`: write a model directory, with its ONNX graph and its card."""

import logging
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnx
import torch
from torch import Tensor, nn

from countihc.config.training import Recipe
from countihc.datasets.sheet import get_label_set_name, read_labels
from countihc.io.files import compute_digest, compute_file_hash, write_atomically
from countihc.models.card import (
    ANCHORS_FILENAME,
    FLOAT32,
    FROZEN_TUMOUR_BRANCH_LIMIT,
    INT8,
    ONNX_FILENAME,
    UNTRAINED_TUMOUR_BRANCH_LIMIT,
    WEIGHTS_FILENAME,
    DataSet,
    ModelCard,
    get_class_names,
    read_card,
    write_card,
)
from countihc.models.network.counting_network import CountingNetwork
from countihc.models.network.encoder import normalise_pixels
from countihc.models.network.loading import load_network
from countihc.models.network.weights import load_metadata
from countihc.models.runner import OnnxRunner
from countihc.training.augment.batches import BatchSampler
from countihc.training.export.folded_head import fold_head
from countihc.training.export.quantise import add_uint8_input, quantize_to_int8
from countihc.training.export.rounding import quantize_convolutions
from countihc.training.finetune import read_training_sets

logger = logging.getLogger(__name__)

TERMS = "For research use only, and not for diagnosis. The terms of the data and of the teachers apply too."
CALIBRATION_CROP_COUNT, VALIDATION_CROP_COUNT = 96, 96
INT8_TOLERANCE = 0.01


class _ExportWrapper(nn.Module):
    """The module to export. Its attribute `counter` is the prefix of the names in `quantise.INT8_MODULES`."""

    def __init__(self, network: CountingNetwork) -> None:
        super().__init__()
        self.counter = network

    def forward(self, images: Tensor) -> Tensor:
        return self.counter.predict_maps(images)


def _find_fusable_output(value: Any) -> Any:
    """Return the output of a `BatchNormalization` or `Relu` node that consumes `value`, or None."""
    return next((node.outputs[0] for node in value.consumers() if node.op_type in ("BatchNormalization", "Relu")), None)


def convert_to_onnx(network: CountingNetwork, window_px: int | None) -> onnx.ModelProto:
    """Return `network` as a float32 graph of normalised images of side `window_px`, or any multiple of 16 if None."""
    side_px = window_px or 128
    dynamic_shapes = None if window_px else ({2: 16 * torch.export.Dim("rows"), 3: 16 * torch.export.Dim("columns")},)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(1, 3, side_px, side_px),)
        options = {"input_names": ["images"], "output_names": ["maps"], "verbose": False, "optimize": False}
        module = _ExportWrapper(fold_head(network)).eval()
        program = torch.onnx.export(module, example, dynamic_shapes=dynamic_shapes, **options)  # type: ignore[arg-type]
    assert program is not None
    # The exporter applies `Shape` to a convolution's raw output, which prevents its fusion with the next nodes.
    for node in list(program.model.graph):
        while node.op_type == "Shape" and (fusable_output := _find_fusable_output(node.inputs[0])):
            node.replace_input_with(0, fusable_output)
    program.model.graph.sort()
    program.optimize()
    return program.model_proto


def _describe_label_sets(recipe: Recipe) -> Iterator[DataSet]:
    for labels in recipe.labels:
        rows = read_labels(Path(labels.path), fold=recipe.fold)
        train_cases = {row.case for row in rows if row.split == "train" and labels.weight}
        yield DataSet(
            name=get_label_set_name(Path(labels.path)),
            credit=labels.credit,
            terms=labels.terms,
            simulated=any(row.simulated for row in rows),
            checksum=compute_digest(
                [[row.split, compute_file_hash(row.points), row.image.stat().st_size] for row in rows]
            ),
            train_cases=len(train_cases),
            held_out_cases=len({row.case for row in rows} - train_cases),
        )


def _count_tumour_cells(maps: np.ndarray) -> np.ndarray:
    """Return the expected number of tumour cells of each class in a batch of `maps`."""
    return (maps[:, :-5] / (1 + np.exp(-maps[:, -1:]))).sum(axis=(0, 2, 3))


@torch.no_grad()
def _build_onnx_graph(network: CountingNetwork, recipe: Recipe) -> tuple[bytes, str]:
    """Return the graph of `network` and its precision: int8 if its counts are within `INT8_TOLERANCE` of float32's."""
    assert recipe.pattern
    student, rng = recipe.student, np.random.default_rng(recipe.seed)
    if recipe.int8 and not network.encoder.is_vit:
        side_px = student.window_px or 128
        sampler = BatchSampler(
            read_training_sets(recipe), recipe.finetune.augment, student, pattern=recipe.pattern, side_px=side_px
        )
        calibration_pixels = sampler(rng, CALIBRATION_CROP_COUNT)["pixels"]
        validation_pixels = sampler(rng, VALIDATION_CROP_COUNT)["pixels"]
        rounded_network = quantize_convolutions(network, calibration_pixels)
        int8_graph = quantize_to_int8(convert_to_onnx(rounded_network, student.window_px), calibration_pixels)
        reference_maps = network.predict_maps(normalise_pixels(torch.from_numpy(validation_pixels)))
        reference_counts = _count_tumour_cells(reference_maps.numpy())
        int8_counts = _count_tumour_cells(OnnxRunner(int8_graph)(validation_pixels))
        relative_error = np.abs(int8_counts - reference_counts).sum() / reference_counts.sum()
        if relative_error <= INT8_TOLERANCE:
            return int8_graph, INT8
        logger.info(
            "Kept in float32, which is three times as slow: int8 moves the counts by %.1f%%.", 100 * relative_error
        )
    return add_uint8_input(convert_to_onnx(network, student.window_px)), FLOAT32


def _get_teacher_terms(recipe: Recipe) -> dict[str, str]:
    """Return the terms of each teacher that `recipe` distils from."""
    stage = recipe.agglomerate
    used_teachers = [teacher for name, teacher in recipe.teachers.items() if stage.only in (None, name)]
    return {} if stage.strategy == "none" else {teacher.model: teacher.terms for teacher in used_teachers}


class Provenance(NamedTuple):
    """The fields of a card that a model inherits from the models that it learned from."""

    teachers: dict[str, str]
    strategy: str
    data_sets: dict[str, DataSet]  # By checksum.
    limits: list[str]


def inherit_provenance(provenance: Provenance, source_card: ModelCard, *, is_teacher: bool = False) -> Provenance:
    """Return `provenance` merged with that of `source_card`, the card of a base model or a teacher model.

    A base model's limits about its tumour branch are not inherited, because rule `finetune` derives them again for each
    run. If `is_teacher`, they are: a student learns its teacher's tumour calls.
    """
    limits = [
        limit
        for limit in source_card.limits
        if is_teacher or limit not in (FROZEN_TUMOUR_BRANCH_LIMIT, UNTRAINED_TUMOUR_BRANCH_LIMIT)
    ]
    return Provenance(
        teachers=source_card.teachers | provenance.teachers,
        strategy=source_card.strategy if provenance.strategy == "none" else provenance.strategy,
        data_sets=provenance.data_sets | {entry.checksum: entry for entry in source_card.data},
        limits=provenance.limits or limits,
    )


def export_model(
    *,
    recipe: Recipe,
    base_model_directory: Path | None,
    weights_path: Path,
    anchors_path: Path | None,
    output_directory: Path,
    teacher_model_directory: Path | None = None,
) -> None:
    """Write the model with the weights in `weights_path`, which `recipe` trained, to `output_directory`.

    Its card inherits from the cards in `base_model_directory` and `teacher_model_directory`. `anchors_path` defaults to
    the base model's anchors.
    """
    assert recipe.marker and recipe.pattern
    cv2.setNumThreads(0)
    anchors_path, augment = anchors_path or (base_model_directory or Path()) / ANCHORS_FILENAME, recipe.finetune.augment
    network = load_network(recipe.student, weights_path)
    graph, precision = _build_onnx_graph(network, recipe)

    teachers = _get_teacher_terms(recipe)
    provenance = Provenance(teachers, recipe.agglomerate.strategy if teachers else "none", {}, recipe.limits)
    recipe_record = recipe.model_dump(mode="json", exclude={"labels", "limits", "student"})
    for role, source_directory in (("parent", base_model_directory), ("imitated", teacher_model_directory)):
        if source_directory:
            source_card = read_card(source_directory)
            provenance = inherit_provenance(provenance, source_card, is_teacher=role == "imitated")
            recipe_record[role] = source_card.recipe
    data_sets = dict(provenance.data_sets)
    for entry in _describe_label_sets(recipe):
        # A label set without a credit keeps the entry of an earlier model that was trained on it.
        data_sets[entry.checksum] = entry if entry.credit else data_sets.get(entry.checksum, entry)

    with write_atomically(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        shutil.copyfile(weights_path, temporary_directory / WEIGHTS_FILENAME)
        shutil.copyfile(anchors_path, temporary_directory / ANCHORS_FILENAME)
        (temporary_directory / ONNX_FILENAME).write_bytes(graph)
        card = ModelCard(
            name=recipe.name,
            marker=recipe.marker,
            pattern=recipe.pattern,
            classes=get_class_names(recipe.pattern),
            student=recipe.student,
            counts_he=bool(augment.keep_he) and any(labels.he and labels.weight for labels in recipe.labels),
            detection_threshold=recipe.detection_threshold,
            tumour_threshold=recipe.tumour_threshold,
            precision=precision,
            hashes={
                name: compute_file_hash(temporary_directory / name)
                for name in (WEIGHTS_FILENAME, ANCHORS_FILENAME, ONNX_FILENAME)
            },
            strategy=provenance.strategy,
            teachers=provenance.teachers,
            data=list(data_sets.values()),
            simulated_stain=augment.membrane,
            limits=provenance.limits + load_metadata(weights_path)["limits"],
            terms=TERMS,
            recipe=recipe_record,
        )
        write_card(temporary_directory, card)
