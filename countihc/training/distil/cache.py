"""A teacher's token cache, and rule `statistics`."""

from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from safetensors.numpy import load_file, save_file

from countihc.io.files import read_parquet, write_atomically


def open_array(path: Path) -> zarr.Array:
    """Open the Zarr array at `path` for reading, so that a missing shard raises an error instead of reading as 0."""
    return zarr.open_array(path, mode="r").with_config({"read_missing_chunks": False})


def open_shards(cache_directory: Path) -> list[zarr.Array]:
    """Open the token shards in a teacher's `cache_directory`, in order."""
    return [open_array(shard / "tokens.zarr") for shard in sorted(cache_directory.glob("shard-*"))]


def read_roles(crops_directory: Path) -> np.ndarray:
    """Return the role of each group in `crops_directory`: `unlabelled`, `probe` or `val`."""
    return np.array(read_parquet(crops_directory / "groups.parquet")["role"].to_pylist())


def write_token_statistics(*, crops_directory: Path, output_path: Path) -> None:
    """Write to `output_path` each channel's mean and standard deviation over the shards beside that file.

    The class token and the patch tokens have separate statistics. The `val` groups of `crops_directory` are excluded.
    """
    shards = [da.from_array(shard, chunks=(8, -1, -1, -1)) for shard in open_shards(output_path.parent)]
    tokens = da.concatenate(shards)[read_roles(crops_directory) != "val"].astype(np.float32)
    parts = (tokens[:, :, :1], tokens[:, :, 1:])
    mean, std = da.compute([part.mean(axis=(0, 1, 2)) for part in parts], [part.std(axis=(0, 1, 2)) for part in parts])
    with write_atomically(output_path) as temporary_path:
        save_file({"mean": np.stack(mean), "std": np.stack(std) + 1e-4}, temporary_path)


class TokenCache:
    """One teacher's tokens, standardised per channel."""

    def __init__(self, statistics_path: Path) -> None:
        self.shards = open_shards(statistics_path.parent)
        self.groups_per_shard, self.crop_count, self.token_count, self.width = self.shards[0].shape
        self.grid_side = round((self.token_count - 1) ** 0.5)
        moments, is_patch = load_file(statistics_path), np.arange(self.token_count).clip(max=1)
        self.mean, self.std = moments["mean"][is_patch], moments["std"][is_patch]

    def read_tokens(self, group_index: int, crop_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the patch map (side, side, width) and the class token (width) of `crop_index` in `group_index`."""
        shard_index, index_in_shard = divmod(int(group_index), self.groups_per_shard)
        raw_tokens = np.asarray(self.shards[shard_index][index_in_shard, int(crop_index)], np.float32)
        tokens = (raw_tokens - self.mean) / self.std
        return tokens[1:].reshape(self.grid_side, self.grid_side, -1), tokens[0]
