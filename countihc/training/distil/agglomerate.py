"""Rule `agglomerate` (stage 1): distil the cached teachers into one student encoder."""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, cosine_similarity, smooth_l1_loss

from countihc.config.training import Agglomeration, Student
from countihc.io.files import read_parquet
from countihc.models.network.encoder import Encoder, normalise_pixels
from countihc.models.network.weights import save_tensors
from countihc.preprocessing.stains import compute_optical_density, estimate_stains, unmix_stains
from countihc.training.augment.restain import restain_ihc
from countihc.training.distil.cache import TokenCache, open_array, read_roles
from countihc.training.distil.rats import compute_teacher_weights
from countihc.training.distil.sample import extract_nested_crop, get_crop_side_fractions
from countihc.training.loop import Batch, finish_training, train_module

RESTAIN_PROBABILITY = 0.7


def compute_distillation_loss(student_tokens: Tensor, teacher_tokens: Tensor) -> Tensor:
    """Return each sample's mean of the cosine and smooth L1 distances between two sets of tokens.

    `student_tokens` and `teacher_tokens` are (batch, tokens, width).
    """
    distance = smooth_l1_loss(student_tokens, teacher_tokens, reduction="none").mean(dim=-1)
    return (1 - cosine_similarity(student_tokens, teacher_tokens, dim=-1) + distance).mean(dim=1) / 2


class AgglomerationLoss(nn.Module):
    """The `encoder` with one projector for each of `teacher_widths`, and their distillation loss."""

    def __init__(self, encoder: Encoder, teacher_widths: list[int], *, strategy: str, per: str) -> None:
        super().__init__()
        self.encoder, self.strategy, self.per = encoder, strategy, per
        width = encoder.widths[-1]
        self.projectors = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, teacher_width))
            for teacher_width in teacher_widths
        )

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the distillation loss of `batch`, with the teachers weighted by the selection strategy."""
        maps, summary = self.encoder(normalise_pixels(batch["pixels"]))
        teacher_losses = []
        for teacher_index, projector in enumerate(self.projectors):
            grids = (maps[-1], batch[f"patches{teacher_index}"].permute(0, 3, 1, 2))
            grid_side = min(grid.shape[-1] for grid in grids)
            student_tokens, teacher_tokens = (adaptive_avg_pool2d(grid, grid_side).flatten(2).mT for grid in grids)
            patch_loss = compute_distillation_loss(projector(student_tokens).float(), teacher_tokens)
            summary_loss = compute_distillation_loss(
                projector(summary)[:, None].float(), batch[f"summary{teacher_index}"][:, None]
            )
            teacher_losses.append((patch_loss + summary_loss) / 2)
        losses = torch.stack(teacher_losses, dim=1)
        weights = compute_teacher_weights(
            self.strategy,
            ranking_losses=batch["ranking"],
            tie_breaker=batch["luck"],
            distillation_losses=losses.detach(),
            per=self.per,
        )
        return {"distillation": (weights * losses).sum(dim=1).mean()}


def agglomerate_teachers(
    *,
    student: Student,
    stage: Agglomeration,
    per: str,
    seed: int,
    crops_directory: Path,
    statistics_paths: list[Path],
    ranks_path: Path,
    loss_history_path: Path,
    output_path: Path,
) -> None:
    """Train `student`'s encoder as `stage` and `seed` configure, and write its weights to `output_path`.

    The inputs are the groups in `crops_directory`, the teachers' caches beside `statistics_paths`, and the ranking
    losses in `ranks_path`, which select a teacher `per` sample or batch. The losses go to `loss_history_path`. The
    teachers' tokens are cached, so only the student's input is restained.
    """
    caches = [TokenCache(path) for path in statistics_paths]
    training_indices = np.flatnonzero(read_roles(crops_directory) != "val")
    group_pixels = open_array(crops_directory / "crops.zarr")
    table = read_parquet(ranks_path)
    selection_inputs = {
        name: table[column].to_numpy().reshape(-1, len(caches))
        for name, column in (("ranking", "ranking_loss"), ("luck", "luck"))
    }
    side_fractions = get_crop_side_fractions(caches[0].crop_count)

    def sample_example(rng: np.random.Generator) -> Batch:
        group_index, crop_index = int(rng.choice(training_indices)), int(rng.integers(len(side_fractions)))
        quarter_turns, row_step = int(rng.integers(4)), int(rng.choice([1, -1]))
        pixels = extract_nested_crop(np.asarray(group_pixels[group_index]), side_fractions[crop_index], stage.input_px)
        if rng.random() < RESTAIN_PROBABILITY:
            background_rgb, basis = estimate_stains(cv2.resize(pixels, (64, 64)))
            pixels = restain_ihc(unmix_stains(compute_optical_density(pixels, background_rgb), basis), basis, rng)
        example = {
            "pixels": np.rot90(pixels, quarter_turns)[::row_step],
            **{name: values[group_index] for name, values in selection_inputs.items()},
        }
        for teacher_index, cache in enumerate(caches):
            patches, example[f"summary{teacher_index}"] = cache.read_tokens(group_index, crop_index)
            example[f"patches{teacher_index}"] = np.rot90(patches, quarter_turns)[::row_step]
        return example

    def sample_batch(rng: np.random.Generator, batch_size: int) -> Batch:
        examples = [sample_example(rng) for _ in range(batch_size)]
        return {name: np.stack([example[name] for example in examples]) for name in examples[0]}

    torch.manual_seed(seed)
    encoder = Encoder(student.backbone, student.options, pretrained=student.pretrained, block_px=student.block_px)
    objective = AgglomerationLoss(encoder, [cache.width for cache in caches], strategy=stage.strategy, per=per)
    train_module(objective, sample_batch, stage, seed=seed, loss_history_path=loss_history_path)
    finish_training(loss_history_path, lambda: save_tensors(encoder.state_dict(), output_path))
