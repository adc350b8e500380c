"""Inference with torch: half precision on a GPU, and the full-precision reference on a CPU."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from countihc.models.card import WEIGHTS_FILENAME, ModelCard, verify_model_file
from countihc.models.network.encoder import normalise_pixels
from countihc.models.network.loading import load_network


class TorchRunner:
    """A runner that takes batches of tiles. While one thread's batch is on the GPU, other threads read tiles."""

    batch_px = 8_000_000

    def __init__(self, model_directory: Path, card: ModelCard, *, device: str) -> None:
        self.device, self.name = device, f"torch {torch.__version__} on {device}"
        self.network = load_network(card.student, verify_model_file(model_directory, card, WEIGHTS_FILENAME))
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # torch caches convolution plans per thread and shape, so a single thread runs all GPU calls.
        self.gpu_thread = ThreadPoolExecutor(1) if device == "cuda" else None

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return (
            self.gpu_thread.submit(self._predict_maps, pixels).result()
            if self.gpu_thread
            else self._predict_maps(pixels)
        )

    def _predict_maps(self, pixels: np.ndarray) -> np.ndarray:
        with torch.inference_mode(), torch.autocast(self.device, torch.float16, enabled=self.device == "cuda"):
            images = normalise_pixels(torch.from_numpy(pixels).to(self.device))
            return self.network.predict_maps(images).contiguous().cpu().numpy()
