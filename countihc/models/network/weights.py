"""Tensor files in the safetensors format, which loads without unpickling."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from countihc.io.files import FORMAT_VERSION, write_bytes


def save_tensors(tensors: Mapping[str, Tensor], path: Path, **metadata: object) -> None:
    """Write `tensors` to `path` atomically, with the format version and `metadata` in the header."""
    header = {"countihc": json.dumps({"format_version": FORMAT_VERSION, **metadata})}
    write_bytes(path, save({name: tensor.contiguous() for name, tensor in tensors.items()}, header))


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Read the tensors that `save_tensors` wrote to `path`."""
    return load_file(path)


def load_metadata(path: Path) -> dict[str, Any]:
    """Read the metadata that `save_tensors` wrote to `path`."""
    with safe_open(path, "pt") as tensors:
        return dict(json.loads(tensors.metadata()["countihc"]))
