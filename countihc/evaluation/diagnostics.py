"""Whether RATS selects the most accurate teacher, evaluated on crops of cases that no head was fitted on."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from countihc.detection.detector import Detector
from countihc.detection.peaks import detect_nuclei
from countihc.evaluation.accuracy import compute_labelling_index, compute_weighted_mse
from countihc.io.files import read_parquet
from countihc.models.card import WEIGHTS_FILENAME
from countihc.training.distil.cache import open_array, open_shards
from countihc.training.distil.sample import extract_nested_crop

EXAMPLE_COUNT = 6
EXAMPLE_PX = 160


def compute_selection_quality(errors: np.ndarray, selected_indices: np.ndarray) -> dict[str, float]:
    """Return the top-1 agreement and the regret of the teachers `selected_indices`, by `errors` (groups, teachers)."""
    selected_errors = errors[np.arange(len(errors)), selected_indices]
    min_errors = errors.min(axis=1)
    return {
        "top-1 agreement %": 100 * np.mean(selected_errors == min_errors),
        "by chance %": 100 * np.mean(errors == min_errors[:, None]),
        "regret": np.mean(selected_errors - min_errors),
        "regret by chance": np.mean(errors.mean(axis=1) - min_errors),
    }


def _count_with_student(model: Detector, groups: list[np.ndarray], field_um: float) -> tuple[np.ndarray, float]:
    """Return the counts (groups, classes) of `model` in each group's largest crop, and the seconds per crop."""
    student = model.card.student
    side_px = round(field_um / student.mpp / student.block_px) * student.block_px
    window_px = student.window_px or -(-side_px // 16) * 16
    side_px = min(side_px, window_px)
    padding = (0, window_px - side_px)
    counts = []
    start_time = time.perf_counter()
    for group in groups:
        pixels = np.pad(extract_nested_crop(group, 1, side_px), (padding, padding, (0, 0)), "reflect")
        nuclei = detect_nuclei(model.runner(pixels[None])[0], threshold=model.card.detection_threshold)
        is_inside = np.maximum(nuclei.x, nuclei.y) < side_px / student.block_px
        is_positive = nuclei.positive[is_inside & (nuclei.tumour >= model.card.tumour_threshold)]
        counts.append([is_inside.sum()] if model.pattern == "he" else [is_positive.sum(), (~is_positive).sum()])
    return np.array(counts), (time.perf_counter() - start_time) / len(groups)


def _compute_teacher_errors(predicted: np.ndarray, true: np.ndarray) -> dict[str, np.ndarray]:
    """Return errors (groups, teachers) by name, of the counts `predicted` (groups, teachers, classes) and `true`."""
    errors = {"weighted MSE": compute_weighted_mse(predicted, np.broadcast_to(true[:, None], predicted.shape))}
    if true.shape[1] == 2:
        differences = compute_labelling_index(predicted) - compute_labelling_index(true)[:, None]
        errors["score error"] = np.abs(np.nan_to_num(differences))
    return errors


def _select_example_groups(train_ranks: pd.DataFrame, teacher_name: str) -> np.ndarray:
    """Return up to `EXAMPLE_COUNT` evenly spaced groups for which `teacher_name` was selected."""
    groups = train_ranks.group[train_ranks.chosen & (train_ranks.teacher == teacher_name)].to_numpy()
    return groups[:: max(1, len(groups) // EXAMPLE_COUNT)][:EXAMPLE_COUNT]


def diagnose_distillation(
    model_directory: Path, *, crops: Path, statistics: list[Path], ranks: Path
) -> tuple[dict[str, pd.DataFrame], dict[str, list[np.ndarray]]]:
    """Return tables by title, and example crops by teacher, for the student in `model_directory`.

    `crops`, `statistics` and `ranks` are the outputs of the rules `sample`, `embed` and `rank`.
    """
    model = Detector(model_directory)
    rank_table = read_parquet(ranks).to_pandas()
    groups = read_parquet(crops / "groups.parquet").to_pandas()
    crop_array = open_array(crops / "crops.zarr")
    teacher_names = list(rank_table.teacher.unique())
    held_out_groups = np.flatnonzero(groups.role == "val")
    is_held_out = rank_table.group.isin(held_out_groups)
    train_ranks, held_out_ranks = rank_table[~is_held_out], rank_table[is_held_out]

    true = np.array([[len(points) for points in classes] for classes in groups.points[held_out_groups]], float)
    teacher_counts = np.array([counts[-1] for counts in held_out_ranks.counts])
    teacher_counts = teacher_counts.reshape(len(held_out_groups), len(teacher_names), -1)
    errors = _compute_teacher_errors(teacher_counts, true)
    selected_indices = held_out_ranks.chosen.to_numpy().reshape(len(held_out_groups), -1).argmax(axis=1)
    loss_ranks = held_out_ranks.ranking_loss.rank(method="min")
    quintiles = np.ceil(5 * loss_ranks / len(held_out_ranks)).astype(int).to_numpy()

    field_um = model.card.recipe["sample"]["field_um"]
    held_out_crops = [np.asarray(crop_array[int(group)]) for group in held_out_groups]
    student_counts, seconds_per_crop = _count_with_student(model, held_out_crops, field_um)
    parameter_count = sum(tensor.size for tensor in load_file(model_directory / WEIGHTS_FILENAME).values())
    properties = [dict(open_shards(path.parent)[0].attrs) for path in statistics]
    properties.append({"parameters": parameter_count, "seconds_per_crop": seconds_per_crop})
    model_table = pd.DataFrame(properties, [*teacher_names, "student"]).drop(columns="format_version")
    model_table["count error %"] = [
        100 * np.abs(counts - true).sum() / true.sum() for counts in (*teacher_counts.swapaxes(0, 1), student_counts)
    ]

    selection_percents = train_ranks.groupby("teacher", sort=False)[["chosen", "tied"]].mean() * 100
    flat_errors = pd.DataFrame({name: values.ravel() for name, values in errors.items()})
    quality = pd.DataFrame(
        {name: compute_selection_quality(values, selected_indices) for name, values in errors.items()}
    )
    tables = {
        "Teachers' shares of the training groups, and the tie rate, in percent": selection_percents,
        "Error by quintile of ranking loss": flat_errors.groupby(quintiles).mean(),
        "The chosen teacher against the one that counts best": quality.T,
        f"The student beside each teacher, on {len(held_out_groups)} held-out crops of {field_um:g} µm": model_table,
    }
    examples = {
        name: [
            extract_nested_crop(np.asarray(crop_array[int(group)]), 1, EXAMPLE_PX)
            for group in _select_example_groups(train_ranks, name)
        ]
        for name in teacher_names
    }
    return tables, examples
