"""Rule `probe`: fit a counting head to one frozen teacher, and count every crop with it."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from countihc.config.training import Schedule
from countihc.io.files import read_parquet, write_parquet
from countihc.models.network.head import AnchorHead
from countihc.models.network.weights import load_tensors
from countihc.training.augment.crop import pad_points
from countihc.training.distil.cache import TokenCache, read_roles
from countihc.training.distil.sample import get_crop_side_fractions, select_nested_points
from countihc.training.loop import Batch, finish_training, train_module
from countihc.training.losses import compute_block_counts, compute_count_loss, compute_poisson_loss

HIDDEN_WIDTH = 64


class Probe(nn.Module):
    """A one-layer adapter from a teacher's patch tokens of `width` to a counting head with `anchors`."""

    def __init__(self, width: int, anchors: Tensor) -> None:
        super().__init__()
        self.adapter = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, HIDDEN_WIDTH), nn.GELU())
        self.head = AnchorHead(HIDDEN_WIDTH, anchors, logit_scale=50)

    def predict_density(self, patches: Tensor) -> Tensor:
        """Return the densities (batch, classes, side, side) of `patches` (batch, side, side, width)."""
        features = self.adapter(patches).permute(0, 3, 1, 2)
        with torch.autocast(patches.device.type, enabled=False):
            return self.head(features.float())[0]

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the loss terms of `batch`."""
        density = self.predict_density(batch["patches"])
        grid_side = density.shape[-1]
        target = compute_block_counts(batch["points"] * grid_side, (grid_side, grid_side), block_px=1, blur_px=0.4)
        return {"poisson": compute_poisson_loss(density, target), "count": 0.2 * compute_count_loss(density, target)}


def read_group_points(crops_directory: Path, crop_count: int) -> list[list[list[np.ndarray]]]:
    """Return the points in `crops_directory` by group, crop (of `crop_count`) and class, as fractions of the side.

    An unlabelled group has no classes.
    """
    return [
        [
            [select_nested_points(np.reshape(xy, (-1, 2)), side_fraction) for xy in points_by_class]
            for side_fraction in get_crop_side_fractions(crop_count)
        ]
        for points_by_class in read_parquet(crops_directory / "groups.parquet")["points"].to_pylist()
    ]


def probe_teacher(
    *,
    schedule: Schedule,
    crops_directory: Path,
    statistics_path: Path,
    anchors_path: Path,
    loss_history_path: Path,
    output_path: Path,
) -> None:
    """Fit a probe, and write its counts by group, crop and class to `output_path`.

    It is trained by `schedule` on every crop size of the `probe` groups in `crops_directory`, from the cache beside
    `statistics_path` to the anchors in `anchors_path`. The losses go to `loss_history_path`.
    """
    cache, roles = TokenCache(statistics_path), read_roles(crops_directory)
    points = read_group_points(crops_directory, cache.crop_count)

    def sample_batch(rng: np.random.Generator, batch_size: int) -> Batch:
        group_indices = rng.choice(np.flatnonzero(roles == "probe"), batch_size)
        crop_indices = rng.integers(cache.crop_count, size=batch_size)
        indices = list(zip(group_indices, crop_indices, strict=True))
        return {
            "patches": np.stack([cache.read_tokens(int(group), int(crop))[0] for group, crop in indices]),
            "points": pad_points([points[group][crop] for group, crop in indices]),
        }

    torch.manual_seed(0)
    model = Probe(cache.width, load_tensors(anchors_path)["anchors"])
    train_module(model, sample_batch, schedule, seed=0, loss_history_path=loss_history_path)
    counts = []
    with torch.no_grad():
        for group in range(len(roles)):
            patches = np.stack([cache.read_tokens(group, crop)[0] for crop in range(cache.crop_count)])
            counts.append(model.predict_density(torch.from_numpy(patches)).sum(dim=(2, 3)).tolist())
    finish_training(
        loss_history_path, lambda: write_parquet(output_path, {"group": np.arange(len(roles)), "counts": counts})
    )
