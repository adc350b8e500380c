"""Pinning each step's output to its version. After raising a version, run the tests with COUNTIHC_REPIN=1."""

import json
import os
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import yaml
import zarr
from safetensors.numpy import load_file

from countihc.io.files import compute_digest
from countihc.step_versions import STEP_VERSIONS

PINS = Path(__file__).parents[1] / "pins"
# These depend on the machine, the directory or the installed libraries, and not on the step.
VOLATILE_KEYS = {"steps", "path", "software", "runtime", "fingerprint", "points", "set", "hashes", "id", "source"}


def summarize_values(content):
    """Return a digest of the keys and text in nested JSON values, and a weighted mean of their numbers."""
    texts, numbers = [], []

    def visit(value):
        if isinstance(value, dict):
            for key in sorted(value.keys() - VOLATILE_KEYS):
                texts.append(key)
                visit(value[key])
        elif isinstance(value, list):
            for item in value:
                visit(item)
        elif isinstance(value, int | float):
            numbers.append(float(value))
        else:
            texts.append(str(value))

    visit(content)
    # The logarithm keeps large coordinates from hiding a change in a small fraction.
    return {"text": compute_digest(texts), "count": len(numbers), "numbers": float(np.arcsinh(numbers).sum())}


def summarize_column(column):
    """Return the sum of a `column` of numbers or of arrays, or else a digest of its text."""
    if len(column) and isinstance(column.iloc[0], np.ndarray):
        return sum(summarize_column(pd.Series(values)) for values in column)
    return float(column.astype(float).sum()) if column.dtype.kind in "bif" else compute_digest(list(map(str, column)))


def summarize_file(path):
    """Return a few values, by name, that change when the content of the file at `path` does."""
    match path.suffix:
        case ".parquet":
            frame = pd.read_parquet(path).drop(columns=[*VOLATILE_KEYS, "image"], errors="ignore")
            return {name: summarize_column(column) for name, column in frame.items()}
        case ".json" | ".yaml":
            content = yaml.safe_load(path.read_text()) if path.suffix == ".yaml" else json.loads(path.read_text())
            return {
                f"{key}.{name}": value
                for key in content.keys() - VOLATILE_KEYS
                for name, value in summarize_values(content[key]).items()
            }
        case ".geojson":
            return summarize_values(json.loads(path.read_text()))
        case ".png" | ".jpg":
            pixels = cv2.imread(path, cv2.IMREAD_UNCHANGED)
            return {"size": pixels.size, "mean": float(pixels.mean())}
        case ".zarr":
            node = zarr.open(path, mode="r")
            arrays = [node] if isinstance(node, zarr.Array) else list(node.array_values())
            return {array.basename: float(np.abs(array[:].astype(float)).sum()) for array in arrays}
        case ".safetensors":
            tensors = load_file(path)
            shapes = {name: tensor.shape for name, tensor in tensors.items()}
            return {
                "shapes": compute_digest(shapes),
                "sum": sum(float(np.abs(tensor).sum()) for tensor in tensors.values()),
            }
        case ".svs":
            return {"size": path.stat().st_size}
        case ".csv":
            return summarize_values(pd.read_csv(path).astype(object).fillna("").to_dict("list"))
    raise ValueError(f"{path} has a suffix with no summary")


def assert_pinned(step, paths_by_name, *, upstream, models=(), tolerance=1e-3):
    """Assert that the files of `step` are as pinned for its version, those of the `upstream` steps and the `models`."""
    versions = {name: STEP_VERSIONS[name] for name in (*upstream, step)} | {"models": sorted(models)}
    outputs = {
        f"{name}: {key}": value for name, path in paths_by_name.items() for key, value in summarize_file(path).items()
    }
    assert outputs
    pin_path = PINS / f"{step}.json"
    pin = json.loads(pin_path.read_text()) if pin_path.exists() else {"versions": None}
    if pin["versions"] != versions and os.environ.get("COUNTIHC_REPIN"):
        pin = {"versions": versions, "outputs": outputs}
        pin_path.write_text(json.dumps(pin, indent=0, sort_keys=True) + "\n")
    assert pin["versions"] == versions, "A version has changed: run this test with COUNTIHC_REPIN=1."
    expected = {
        name: value if isinstance(value, str) else pytest.approx(value, rel=tolerance, abs=1e-6)
        for name, value in pin["outputs"].items()
    }
    assert outputs == expected, f"The output of `{step}` has changed: raise its version in countihc/step_versions.py."
