"""The branch that classifies nuclei as tumour or non-tumour."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from countihc.models.network.decoder import make_convolution_block

FINE_WIDTH = 16


class TumourBranch(nn.Module):
    """Classifies a nucleus from its block's features (`own`) and its context on the coarsest map (`neighbours`).

    The attribute names are keys in weights files.
    """

    def __init__(self, encoder_widths: list[int], feature_width: int, width: int) -> None:
        super().__init__()
        self.gather = make_convolution_block(sum(encoder_widths), width, 1)
        self.context = nn.Sequential(
            make_convolution_block(width, width, 3), nn.ReLU(), make_convolution_block(width, width, 3)
        )
        self.neighbours = nn.Conv2d(width, FINE_WIDTH, 1)
        self.own = nn.Conv2d(feature_width, FINE_WIDTH, 1)
        self.log_odds = nn.Conv2d(FINE_WIDTH, 1, 1)

    def forward(self, encoder_maps: list[Tensor], features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-odds (batch, 1, rows, columns), and the map that fuses `encoder_maps` (finest first).

        `features` is the decoder's output.
        """
        pooled_maps = [
            max_pool2d(feature_map, 2**level) if level else feature_map
            for level, feature_map in enumerate(reversed(encoder_maps))
        ]
        fused_map = self.gather(torch.cat(pooled_maps, dim=1)).relu()
        coarse_context = self.neighbours(fused_map + self.context(fused_map).relu())
        # A scale factor, unlike a size, adds no `Shape` node to the exported graph.
        resize_options = (
            {"scale_factor": 2.0 ** (len(encoder_maps) - 1)} if len(encoder_maps) > 1 else {"size": features.shape[2:]}
        )
        context = interpolate(coarse_context, mode="bilinear", **resize_options)  # type: ignore[arg-type]
        return self.log_odds((context + self.own(features)).relu()), fused_map
