"""Density maps as OME-Zarr 0.5: counted cells per block, by class, in a few shards that each have one writer."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec

from countihc.detection.nuclei import Nuclei
from countihc.io.files import FORMAT_VERSION
from countihc.records.slide_record import ImageMetadata, InferenceMetadata

CHUNK_SIZE = 256
MAX_SHARD_COUNT = 4
WEIGHT_STEPS = 16  # A cell is split between blocks in sixteenths, which compress well and sum exactly in any order.
CHANNEL_COLOURS = ("E69F00", "0072B2")
# Zarr's default schedules several coroutines for each chunk, which takes longer than compressing it.
SYNCHRONOUS_CODECS = {
    "codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline",
    "codec_pipeline.max_workers": 1,
}


def _make_ome_metadata(classes: list[str], *, block_um: float) -> dict[str, Any]:
    axes = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space", "unit": "micrometer"} for name in "yx")]
    transformations = [
        {"type": "scale", "scale": [1, block_um, block_um]},
        {"type": "translation", "translation": [0, block_um / 2, block_um / 2]},
    ]
    window = {"min": 0, "max": 4, "start": 0, "end": 0.5}
    image = {"name": "density", "axes": axes, "datasets": [{"path": "0", "coordinateTransformations": transformations}]}
    channels = [
        {"label": name, "color": colour, "window": window}
        for name, colour in zip(classes, CHANNEL_COLOURS, strict=False)
    ]
    return {"version": "0.5", "multiscales": [image], "omero": {"channels": channels}}


def _compute_block_weights(positions: np.ndarray, block_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the indices and linear weights of the two blocks whose centres enclose each of `positions`."""
    centred = np.rint((positions - 0.5).clip(0, block_count - 1) * WEIGHT_STEPS) / WEIGHT_STEPS
    lower = centred.astype(np.intp)
    weight = (centred - lower).astype(np.float32)
    return [(lower, 1 - weight), (np.minimum(lower + 1, block_count - 1), weight)]


def _write_band(array: zarr.Array, cells: Nuclei, *, top: int, block_px: float) -> None:
    """Write `CHUNK_SIZE` rows of `array` from `top`, spanning only the chunks that contain `cells`."""
    class_count, height, width = array.shape
    band_cells = cells[cells.get_y_slice((top - 1) * block_px, (top + CHUNK_SIZE + 1) * block_px)]
    if not len(band_cells):
        return
    column_weights = _compute_block_weights(band_cells.x / block_px, width)
    left = int(column_weights[0][0].min()) // CHUNK_SIZE * CHUNK_SIZE
    right = min(width, (int(column_weights[1][0].max()) // CHUNK_SIZE + 1) * CHUNK_SIZE)
    band = np.zeros((class_count, min(CHUNK_SIZE, height - top), right - left), np.float32)
    channel = ~band_cells.positive * (class_count - 1)
    for rows, row_weight in _compute_block_weights(band_cells.y / block_px, height):
        inside = np.flatnonzero((rows >= top) & (rows < top + CHUNK_SIZE))
        row_starts = (channel * band.shape[1] + rows - top) * band.shape[2] - left
        for columns, column_weight in column_weights:
            np.add.at(band.ravel(), (row_starts + columns)[inside], (row_weight * column_weight)[inside])
    array[:, top : top + CHUNK_SIZE, left:right] = band


def write_density(
    store: Path, cells: Nuclei, image: ImageMetadata, inference: InferenceMetadata, *, threads: int = 1
) -> None:
    """Write the density of `cells` to `store`, on the grid of `image` and `inference`, with `threads` workers.

    Each cell adds a total of one to the four blocks around it.
    """
    block_px, classes = inference.block_px, inference.classes
    shape = (len(classes), math.ceil(image.height / block_px), math.ceil(image.width / block_px))
    chunk_row_count, chunk_column_count = (math.ceil(size / CHUNK_SIZE) for size in shape[1:])
    shard_rows = math.ceil(chunk_row_count / MAX_SHARD_COUNT) * CHUNK_SIZE
    ome = _make_ome_metadata(classes, block_um=block_px * image.mpp)

    def write_shard(first_row: int) -> None:
        for top in range(first_row, min(first_row + shard_rows, shape[1]), CHUNK_SIZE):
            _write_band(array, cells, top=top, block_px=block_px)

    with zarr.config.set(SYNCHRONOUS_CODECS), ThreadPoolExecutor(threads) as pool:
        group = zarr.create_group(store, attributes={"ome": ome, "countihc": {"format_version": FORMAT_VERSION}})
        array = group.create_array(
            "0",
            shape=shape,
            dtype="float32",
            chunks=(len(classes), CHUNK_SIZE, CHUNK_SIZE),
            shards=(len(classes), shard_rows, chunk_column_count * CHUNK_SIZE),
            compressors=BloscCodec(cname="lz4", clevel=5, shuffle="noshuffle"),
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=["c", "y", "x"],
        )
        list(pool.map(write_shard, range(0, shape[1], shard_rows)))


def open_density(store: Path) -> zarr.Array:
    """Open the array (classes, rows, columns) of the density maps in `store`."""
    return zarr.open_array(store, path="0", mode="r")
