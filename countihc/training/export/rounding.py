"""Rounding of convolution weights to int8 with minimal output error (GPTQ, Frantar et al. 2022).

Rounding each weight to the nearest level changed counts by up to 5%, because correlated inputs accumulate the errors.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import unfold

from countihc.models.network.counting_network import CountingNetwork
from countihc.models.network.encoder import normalise_pixels

# Without VNNI, a CPU sums two pixel-weight products in an int16, whose range holds at most 2 x 255 x 64.
MAX_WEIGHT_LEVEL = 64
DAMPING = 0.01
CALIBRATION_PATCH_COUNT = 12_000


def quantize_weights_gptq(weights: Tensor, inputs: Tensor) -> Tensor:
    """Return `weights` (outputs, n) rounded to their int8 grid, one column at a time.

    The remaining columns compensate for each rounding error on the calibration `inputs` (samples, n).
    """
    step = weights.abs().amax(dim=1).clamp(min=1e-12) / MAX_WEIGHT_LEVEL
    peak_indices = weights.abs().argmax(dim=1)
    hessian = (inputs.T @ inputs).double()
    hessian += torch.eye(len(hessian)) * (DAMPING * hessian.diagonal().mean() + 1e-12)
    inverse_factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True).float()
    levels = (weights / step[:, None]).T.contiguous()
    for index, row in enumerate(levels):
        # Each channel's largest weight is unchanged, so that ONNX Runtime's quantiser derives the same grid.
        rounded = torch.where(
            peak_indices == index,
            MAX_WEIGHT_LEVEL * weights[:, index].sign(),
            row.round().clamp(-MAX_WEIGHT_LEVEL, MAX_WEIGHT_LEVEL),
        )
        levels[index:].addr_(inverse_factor[index, index:] / inverse_factor[index, index], rounded - row)
    return levels.T.round() * step[:, None]


@torch.no_grad()
def quantize_convolutions(network: CountingNetwork, pixels: np.ndarray) -> CountingNetwork:
    """Return a copy of `network` whose convolutions are rounded in order, calibrated on `pixels` (n, side, side, 3)."""

    def round_weights(layer: nn.Conv2d, inputs: tuple[Tensor]) -> None:
        maps = inputs[0]
        subsampling = max(1, maps[:, 0].numel() // layer.stride[0] ** 2 // CALIBRATION_PATCH_COUNT)
        options: tuple[Any, ...] = (layer.kernel_size, layer.dilation, layer.padding, layer.stride)
        patches = [
            unfold(image, *options).T[index % subsampling :: subsampling].clone() for index, image in enumerate(maps)
        ]
        layer.weight.copy_(quantize_weights_gptq(layer.weight.flatten(1), torch.cat(patches)).view(layer.weight.shape))

    quantized = copy.deepcopy(network)
    modules = (quantized.encoder, quantized.decoder, quantized.quarters, quantized.tumour)
    layers = [layer for module in modules for layer in module.modules()]
    hooks = [
        layer.register_forward_pre_hook(round_weights)
        for layer in layers
        if isinstance(layer, nn.Conv2d) and layer.groups == 1
    ]
    quantized(normalise_pixels(torch.from_numpy(pixels)))
    for hook in hooks:
        hook.remove()
    return quantized
