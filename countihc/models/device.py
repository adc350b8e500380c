"""Selection of the device that a model runs on."""

import ctypes
import logging
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from countihc.errors import TRAIN_EXTRA_MESSAGE, InputError
from countihc.models.card import INT8_FULL_RANGE, ONNX_FILENAME, ModelCard, verify_model_file
from countihc.models.runner import OnnxRunner, Runner

logger = logging.getLogger(__name__)


def has_cuda() -> bool:
    """Return whether the CUDA driver offers this process a GPU, without the seconds that importing torch takes."""
    try:
        return not ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        return False


def _load_torch_runner(model_directory: Path, card: ModelCard, *, device: str) -> Runner:
    """Return a runner after one trial call, because torch detects an unsupported GPU only on first use."""
    if card.density_only:
        raise InputError(f"The model {card.name} is from release 0.5.0 or earlier, and runs only on the device `cpu`.")
    if not (find_spec("torch") and find_spec("timm")):
        raise InputError(f"Scoring through torch {TRAIN_EXTRA_MESSAGE}")
    from countihc.models.network.torch_runner import TorchRunner

    side_px = card.student.window_px or 64
    try:
        runner = TorchRunner(model_directory, card, device=device)
        runner(np.zeros((1, side_px, side_px, 3), np.uint8))
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"torch has no usable GPU here: {str(error).strip().splitlines()[0]}") from None
    return runner


def load_runner(model_directory: Path, card: ModelCard, *, device: str = "auto") -> Runner:
    """Return a runner of the model in `model_directory`, which `card` describes.

    `device` is `cpu`, `cuda`, `torch-cpu`, or `auto`, which selects a usable GPU and otherwise the CPU.
    """
    if device in ("cuda", "torch-cpu"):
        return _load_torch_runner(model_directory, card, device=device.removeprefix("torch-"))
    if device == "auto" and has_cuda():
        try:
            return _load_torch_runner(model_directory, card, device="cuda")
        except InputError as error:
            logger.warning("Scoring on the CPU. %s", error)
    return OnnxRunner(
        verify_model_file(model_directory, card, ONNX_FILENAME), can_saturate=card.precision == INT8_FULL_RANGE
    )
