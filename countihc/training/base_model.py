"""Initialisation from a trained base model, for fine-tuning."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from countihc.models.card import WEIGHTS_FILENAME, ModelCard, verify_model_file
from countihc.models.network.counting_network import CountingNetwork
from countihc.models.network.encoder import normalise_pixels
from countihc.models.network.weights import load_tensors
from countihc.training.augment.batches import BatchSampler

MIN_NON_TUMOUR_FRACTION = 0.15
BATCH_COUNT, BATCH_SIZE = 12, 8


def load_base_weights(network: CountingNetwork, model_directory: Path, card: ModelCard) -> list[nn.Module]:
    """Load the weights in `model_directory` into `network`, and return the layers whose batch statistics to freeze.

    If `card` is of format version 1, the model has no tumour branch, and that of `network` keeps its initialisation.
    """
    weights = load_tensors(verify_model_file(model_directory, card, WEIGHTS_FILENAME))
    inherited = {name: tensor for name, tensor in weights.items() if not name.startswith("gate.")}
    network.load_state_dict(network.state_dict() | inherited)
    # A few small batches from one lab would overwrite statistics that were estimated on many labs.
    modules = [network.encoder, network.decoder] if card.density_only else [network]
    return [layer for module in modules for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]


@torch.no_grad()
def estimate_non_tumour_fraction(network: CountingNetwork, sampler: BatchSampler, *, seed: int) -> float:
    """Return the non-tumour fraction of the nuclei in the annotated areas that `sampler` yields with `seed`.

    Non-tumour nuclei are those annotated as such, and the unannotated ones that `network` detects.
    """
    rng, tumour_count, other_count = np.random.default_rng(seed), 0.0, 0.0
    for _ in range(BATCH_COUNT):
        batch = sampler(rng, BATCH_SIZE)
        nuclei = (
            network.eval()(normalise_pixels(torch.from_numpy(batch["pixels"]))).density.sum(dim=1, keepdim=True).numpy()
        )
        annotated_tumour, annotated_other = np.isfinite(batch["by_tissue"][..., 0]).sum(axis=(0, 2))
        tumour_count += annotated_tumour
        other_count += annotated_other + (nuclei * batch["marked"] * ~batch["complete"]).sum()
    return float(other_count / max(1, tumour_count + other_count))
