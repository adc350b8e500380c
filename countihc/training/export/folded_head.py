"""The anchor head as one matrix product, which takes half the time of the trained form."""

import copy

import torch
from torch import Tensor, nn

from countihc.models.network.counting_network import CountingNetwork
from countihc.models.network.head import NORM_FLOOR, AnchorHead, compute_expected_count


class _FoldedHead(nn.Module):
    """An inference-only `head`. With W = QR, the norm of Wf equals that of Rf, and R is only width x width."""

    def __init__(self, head: AnchorHead) -> None:
        super().__init__()
        self.bias = nn.Buffer(head.bias.detach()[..., None])
        self.to_cosines = nn.Buffer(head.compute_folded_anchors().detach())
        self.to_norm = nn.Buffer(torch.linalg.qr(head.projection.detach()).R.contiguous())

    def forward(self, features: Tensor) -> tuple[Tensor, None]:
        # The int8 kernels output channels last. The product moves them first, where reductions over them are fast.
        columns = features.permute(0, 2, 3, 1).flatten(0, 2).T
        products = torch.cat([self.to_cosines, self.to_norm]) @ columns
        cosines, rotated = products.split([len(self.to_cosines), len(self.to_norm)])
        norm = ((rotated * rotated).sum(dim=0) + NORM_FLOOR).sqrt()
        logits = (cosines / norm).unflatten(0, self.bias.shape[:2]) + self.bias
        return compute_expected_count(logits[None].unflatten(3, features.shape[2:])), None


def fold_head(network: CountingNetwork) -> CountingNetwork:
    """Return an inference-only copy of `network` that gives the same maps for a batch of one image."""
    folded = copy.deepcopy(network)
    if isinstance(network.head, AnchorHead):
        folded.head = _FoldedHead(network.head)
    return folded
