"""Stage 2's losses. Maps are (batch, classes, rows, columns), and each loss is a mean over the batch."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pixel_unshuffle, softplus

EPS = 1e-8


def compute_count_loss(density: Tensor, target: Tensor) -> Tensor:
    """Return |Z - N| per class, for the sums Z of `density` and N of `target`.

    A class's weight is the inverse square root of its count in the batch, normalised to a mean of 1.
    """
    counts = target.sum(dim=(2, 3))
    weights = (counts.sum(dim=0) + 1).rsqrt()
    return (weights / weights.mean() * (density.sum(dim=(2, 3)) - counts).abs()).sum(dim=1).mean()


def compute_variation_loss(density: Tensor, target: Tensor) -> Tensor:
    """Return N Σ|z/Z - g/N|, for `density` z with the sum Z and `target` g with the sum N."""
    predicted, counts = density.sum(dim=(2, 3), keepdim=True), target.sum(dim=(2, 3), keepdim=True)
    return (counts * (density / (predicted + EPS) - target / (counts + EPS)).abs()).sum() / len(density)


def compute_transport_loss(
    density: Tensor, points: Tensor, *, block_px: float, steps: int, regulariser: float = 10
) -> Tensor:
    """Return the entropic transport cost, in squared pixels, between the normalised `density` z/Z and `points`.

    `points` (batch, classes, n, 2) are padded with NaN, and in pixels, of which a block spans `block_px`. Sinkhorn's
    algorithm runs `steps` iterations with the entropy weight `regulariser`. The gradient is β/Z - <β, z>/Z² for the
    dual potential β.
    """
    z, points = density.flatten(0, 1), points.flatten(0, 1)
    is_present = points[..., 0].isfinite()
    has_points = is_present.any(dim=1)
    z, points, is_present = z[has_points], points[has_points].nan_to_num(), is_present[has_points]
    distribution = z / (z.sum(dim=(1, 2), keepdim=True) + EPS)
    with torch.no_grad():
        cost_x, cost_y = (
            (points[..., axis, None] - (torch.arange(size, device=z.device) + 0.5) * block_px) ** 2
            for axis, size in ((0, z.shape[2]), (1, z.shape[1]))
        )
        # The kernel is separable. Its lower bound keeps products out of the denormal range, which is slow on CPUs.
        kernel_x, kernel_y = ((-cost / regulariser).clamp(min=-20).exp() for cost in (cost_x, cost_y))
        mass = u = is_present / is_present.sum(dim=1, keepdim=True)
        for _ in range(steps):
            v = distribution / ((kernel_y * u[..., None]).mT @ kernel_x + 1e-16)
            u = mass / (((kernel_y @ v) * kernel_x).sum(dim=2) + 1e-16)
        beta = regulariser * (v + 1e-16).log()
        weighted_cost = ((kernel_y * cost_y) @ v) * kernel_x + (kernel_y @ v) * kernel_x * cost_x
        cost = (u * weighted_cost.sum(dim=2)).sum()
    dual = (beta * distribution).sum()
    return (cost + dual - dual.detach()) / len(density)


def compute_exclusivity_loss(density: Tensor, *, threshold: float = 0.1, temperature: float = 0.05) -> Tensor:
    """Return Σ m₊ m₋ D₊ D₋, which penalises confident `density` D of both classes in one block.

    The gate m is sigmoid((D - `threshold`) / `temperature`).
    """
    return (((density - threshold) / temperature).sigmoid() * density).prod(dim=1).sum() / len(density)


def compute_bin_loss(logits: Tensor, target: Tensor, valid: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` (batch, classes, bins, rows, columns) for the block counts `target`.

    `valid` weights each block.
    """
    bins = target.long().clamp(max=logits.shape[2] - 1)
    return (cross_entropy(logits.transpose(1, 2), bins, reduction="none") * valid).sum() / len(target)


def compute_poisson_loss(density: Tensor, blurred_target: Tensor, valid: Tensor | float = 1) -> Tensor:
    """Return half the Poisson deviance of `density` from `blurred_target`, weighted by `valid`.

    The blur tolerates an annotation on a nucleus's edge.
    """
    deviance = density - blurred_target + blurred_target * ((blurred_target + EPS) / (density + 1e-5)).log()
    return (valid * deviance).sum() / len(density)


def compute_class_loss(density: Tensor, blurred_target: Tensor) -> Tensor:
    """Return the cross-entropy of each class's fraction of `density`, weighted by that class's `blurred_target`."""
    probabilities = (density + 1e-5) / (density + 1e-5).sum(dim=1, keepdim=True)
    return -(blurred_target * probabilities.log()).sum() / len(density)


def compute_centre_loss(subpixel_logits: Tensor, blurred_target: Tensor) -> Tensor:
    """Return the KL divergence of `subpixel_logits` (batch, 4, rows, columns) from `blurred_target`.

    The target's grid has twice the resolution.
    """
    target = pixel_unshuffle(blurred_target, 2)
    target_probabilities = (target + EPS) / (target + EPS).sum(dim=1, keepdim=True)
    return (target * (target_probabilities.log() - subpixel_logits.log_softmax(dim=1))).sum() / len(subpixel_logits)


def compute_tumour_loss(log_odds: Tensor, *, tumour: Tensor, other: Tensor) -> Tensor:
    """Return the cross-entropy of the tumour `log_odds`, given the densities of `tumour` and `other` nuclei."""
    return (tumour * softplus(-log_odds) + other * softplus(log_odds)).sum() / len(log_odds)


def compute_consistency_loss(first: Tensor, second: Tensor, *, nuclei: Tensor) -> Tensor:
    """Return the symmetric divergence of a pair's tumour log-odds `first` and `second`, weighted by `nuclei`."""
    return (nuclei * (first.sigmoid() - second.sigmoid()) * (first - second)).sum() / len(first)


def compute_subpixel_divergence(subpixel_logits: Tensor, teacher_output: Tensor, *, nuclei: Tensor) -> Tensor:
    """Return the KL divergence of `subpixel_logits` from `teacher_output`, weighted by the density `nuclei`."""
    log_probabilities = teacher_output.log_softmax(dim=1)
    return (nuclei * log_probabilities.exp() * (log_probabilities - subpixel_logits.log_softmax(dim=1))).sum() / len(
        subpixel_logits
    )


def compute_tumour_divergence(log_odds: Tensor, teacher_output: Tensor, *, nuclei: Tensor) -> Tensor:
    """Return the KL divergence of the tumour `log_odds` from `teacher_output`, weighted by the density `nuclei`."""
    densities = {"tumour": nuclei * teacher_output.sigmoid(), "other": nuclei * (-teacher_output).sigmoid()}
    return compute_tumour_loss(log_odds, **densities) - compute_tumour_loss(teacher_output, **densities)


def compute_unexplained_variance(features: Tensor, teacher_output: Tensor, *, crop_mask: Tensor) -> Tensor:
    """Return the squared error of `features` over the variance of `teacher_output`, where `crop_mask` is true."""
    errors = (features - teacher_output).square().mean(dim=(1, 2, 3))
    return (errors * crop_mask).mean() / (
        (teacher_output - teacher_output.mean(dim=(0, 2, 3), keepdim=True)).square().mean() + EPS
    )


def compute_block_counts(points: Tensor, grid_shape: tuple[int, ...], *, block_px: float, blur_px: float = 0) -> Tensor:
    """Rasterise `points` (batch, classes, n, 2), padded with NaN, to counts on `grid_shape` blocks of `block_px`.

    If `blur_px` is not 0, each point is a Gaussian with that standard deviation.
    """
    axis_weights = []
    for axis, block_count in ((1, grid_shape[0]), (0, grid_shape[1])):
        offsets = torch.arange(block_count + 1, device=points.device) * block_px - points[..., axis, None]
        cumulative = torch.special.ndtr((offsets / blur_px).clamp(-5, 5)) if blur_px else (offsets > 0).float()
        axis_weights.append(cumulative.diff(dim=-1).nan_to_num())
    return axis_weights[0].mT @ axis_weights[1]


def compute_ranking_loss(counts: Tensor, *, margin: float) -> Tensor:
    """Return the hinge loss of `counts` (..., crops), smallest crop first, after division by their mean.

    It is positive where an outer crop exceeds an inner one by less than `margin`.
    """
    counts = counts / (counts.mean(dim=-1, keepdim=True) + EPS)
    inner, outer = torch.triu_indices(counts.shape[-1], counts.shape[-1], offset=1)
    return (counts[..., inner] - counts[..., outer] + margin).relu().mean(dim=-1)
