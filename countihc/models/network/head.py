"""The counting heads, from features to densities."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

EMPTY_LOG_ODDS = 3.0
NORM_FLOOR = 1e-6


def compute_expected_count(logits: Tensor) -> Tensor:
    """Return the mean count (batch, classes, rows, columns) under `logits` (batch, classes, bins, rows, columns)."""
    bin_values = torch.arange(logits.shape[2], device=logits.device, dtype=logits.dtype)
    # The softmax is explicit, because ONNX Runtime transposes the whole map for one over any axis but the last.
    odds = (logits - logits.detach().amax(dim=2, keepdim=True)).exp()
    return (odds * bin_values[:, None, None]).sum(dim=2) / odds.sum(dim=2)


class AnchorHead(nn.Module):
    """A softmax over count bins of the cosine between projected features and anchors (classes, bins, dim)."""

    def __init__(self, width: int, anchors: Tensor, *, logit_scale: float, learn_anchors: bool = False) -> None:
        super().__init__()
        class_count, bin_count, dim = anchors.shape
        self.anchors = nn.Parameter(anchors.clone(), requires_grad=learn_anchors)
        self.projection = nn.Parameter(torch.randn(dim, width) / math.sqrt(width) / 4)
        self.log_scale = nn.Parameter(torch.tensor(math.log(logit_scale)))
        # CLIP's anchors are nearly parallel, so the low prior of high counts has to come from a bias.
        self.bias = nn.Parameter((-EMPTY_LOG_ODDS * torch.arange(bin_count)).repeat(class_count, 1))

    def compute_folded_anchors(self) -> Tensor:
        """Return the scaled anchors as directions (classes * bins, width) in feature space."""
        return self.log_scale.exp() * normalize(self.anchors, dim=-1).flatten(0, 1) @ self.projection

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the densities (batch, classes, rows, columns) of `features`, and their logits by bin."""
        # cos(Wf, a) = (Wᵀa)·f / sqrt(f·WᵀWf), which never builds the wide map Wf.
        gram = self.projection.T @ self.projection
        vectors = features.permute(0, 2, 3, 1)
        norm = (((vectors @ gram) * vectors).sum(dim=-1)[:, None] + NORM_FLOOR).sqrt()
        logits = ((vectors @ self.compute_folded_anchors().T).permute(0, 3, 1, 2) / norm).unflatten(1, self.bias.shape)
        logits = logits + self.bias[..., None, None]
        return compute_expected_count(logits), logits


class RegressionHead(nn.Module):
    """Plain density regression, the baseline for anchors."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.linear = nn.Conv2d(width, class_count, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the densities (batch, classes, rows, columns) of `features`, and None for the logits."""
        return softplus(self.linear(features) - EMPTY_LOG_ODDS), None
