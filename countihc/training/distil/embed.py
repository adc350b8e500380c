"""Rules `anchors`, `admit` and `embed`, which cache the outputs of foundation models."""

import logging
import shutil
import time
from pathlib import Path

import numpy as np
import torch
import zarr

from countihc.config.training import Anchors, Sampling, Student, Teacher
from countihc.errors import InputError
from countihc.io.files import write_atomically, write_json
from countihc.models.network.anchors import build_prompts, encode_prompts
from countihc.models.network.loading import load_network
from countihc.models.network.weights import save_tensors
from countihc.training.distil.cache import open_array
from countihc.training.distil.sample import extract_nested_crops
from countihc.training.distil.teachers import FrozenTeacher, TunedTeacher, get_token_shape
from countihc.training.loop import get_device, make_autocast

logger = logging.getLogger(__name__)


def write_anchors(*, pattern: str, settings: Anchors, output_path: Path) -> None:
    """Write the anchors of the stain `pattern` to `output_path`, with the prompts and the encoder in `settings`."""
    prompts = build_prompts(pattern, top_count=settings.top_count, style=settings.prompts)
    vectors = encode_prompts(prompts, encoder=settings.encoder, pretrained=settings.pretrained)
    save_tensors({"anchors": vectors}, output_path, prompts=prompts)


def estimate_cache_size(*, teacher: Teacher, network: Student | None, crop_count: int, output_path: Path) -> None:
    """Log the size of `teacher`'s cache of `crop_count` crops, and write it to `output_path`.

    `network` is the architecture of a fine-tuned teacher, and None for a frozen one. Raise `InputError` if the cache
    exceeds the free disk space.
    """
    token_count, width = get_token_shape(teacher, network)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    required_bytes = np.dtype(np.float16).itemsize * crop_count * token_count * width
    free_bytes = shutil.disk_usage(output_path.parent).free
    logger.info(
        "The cache of %s needs %.3g GB; %.0f GB are free.", teacher.model, required_bytes / 1e9, free_bytes / 1e9
    )
    if required_bytes > free_bytes:
        raise InputError("The cache does not fit. Lower train.sample.groups, or put the results on a larger disk.")
    write_json(output_path, {"tokens": token_count, "width": width, "bytes": required_bytes})


def embed_shard(
    *,
    teacher: Teacher,
    network: Student | None,
    sampling: Sampling,
    shard_index: int,
    crops_directory: Path,
    weights_path: Path | None,
    output_directory: Path,
) -> None:
    """Write `teacher`'s tokens (groups, crops, 1 + patches, width) of shard `shard_index` to `output_directory`.

    The groups in `crops_directory` are cropped as `sampling` configures. A fine-tuned teacher has the architecture
    `network` and the weights in `weights_path`. Each shard is a separate array, so that it has a single writer.
    """
    groups = open_array(crops_directory / "crops.zarr")
    pixels = np.asarray(groups[shard_index * sampling.shard_groups : (shard_index + 1) * sampling.shard_groups])
    model = (
        TunedTeacher(load_network(network, weights_path).encoder)
        if network and weights_path
        else FrozenTeacher(teacher)
    )
    model.to(get_device())
    group_tokens, seconds_per_crop = [], []
    with torch.no_grad(), make_autocast():
        for group in pixels:
            batch = extract_nested_crops(group, sampling.crops, teacher.input_px)
            started_at = time.perf_counter()
            group_tokens.append(model(torch.from_numpy(batch).to(get_device())).half().cpu().numpy())
            seconds_per_crop.append((time.perf_counter() - started_at) / sampling.crops)
    tokens = np.stack(group_tokens)
    metadata = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "seconds_per_crop": float(np.median(seconds_per_crop)),
    }
    with write_atomically(output_directory) as temporary_directory:
        zarr.create_array(
            temporary_directory / "tokens.zarr",
            data=tokens,
            chunks=(1, 1, *tokens.shape[2:]),
            shards=tokens.shape,
            compressors=None,
            attributes={"format_version": 1, **metadata},
        )
