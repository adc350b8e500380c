"""Inference with a model's ONNX graph on a CPU."""

from pathlib import Path
from typing import Protocol

import numpy as np


def read_cpu_features(cpuinfo_path: Path = Path("/proc/cpuinfo")) -> frozenset[str]:
    """Return the x86 feature flags in `cpuinfo_path`, or an empty set on a system that does not list them."""
    try:
        with cpuinfo_path.open() as lines:
            flags_line = next((line for line in lines if line.startswith("flags")), "")
    except OSError:
        return frozenset()
    return frozenset(flags_line.partition(":")[2].split())


CPU_FEATURES = read_cpu_features()


class Runner(Protocol):
    """A thread-safe network. `batch_px` is the pixel count that one call should receive, or 0 for a single tile."""

    name: str
    batch_px: int

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Return the maps (batch, channels, rows, columns) of the 8-bit RGB `pixels` (batch, height, width, 3)."""


class OnnxRunner:
    """A runner that computes each call on the calling thread, so that results are independent of the thread count.

    `model` is the graph's path or content. Set `can_saturate` if its weights span the full int8 range.
    """

    batch_px = 0

    def __init__(self, model: Path | bytes, *, can_saturate: bool = False) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        # Tile shapes vary, and each memory pattern would retain a buffer.
        options.enable_mem_pattern = False
        if can_saturate and "avx512_vnni" not in CPU_FEATURES:
            # Without VNNI, 8-bit weights overflow the default kernels. The exact kernels take three times as long.
            options.add_session_config_entry("session.x64quantprecision", "1")
        self.session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self.name = f"onnxruntime {onnxruntime.__version__}"

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return np.concatenate([self.session.run(None, {"pixels": image[None]})[0] for image in pixels])
