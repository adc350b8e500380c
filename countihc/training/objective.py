"""Stage 2's objective, in which each annotation supervises only the outputs that it determines."""

from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from countihc.models.network.counting_network import CountingNetwork, Prediction
from countihc.models.network.encoder import normalise_pixels
from countihc.training import losses
from countihc.training.augment.batches import count_consistency_pairs
from countihc.training.knowledge_distillation import compute_distillation_terms

if TYPE_CHECKING:  # Training nodes may lack pydantic.
    from countihc.config.training import LossWeights

MIN_COARSE_CHANNELS = 64


class CountingLoss(nn.Module):
    """The `network` with its losses, weighted by `weights`, and an optional `teacher` to distil from.

    `block_um` is a block's side. The `eval_modules` keep their batch statistics. The attribute names `counter` and
    `imitated` are keys in checkpoints.
    """

    def __init__(
        self,
        network: CountingNetwork,
        weights: LossWeights,
        *,
        block_um: float,
        eval_modules: list[nn.Module],
        teacher: CountingNetwork | None = None,
    ) -> None:
        super().__init__()
        self.counter, self.weights, self.block_um = network, weights, block_um
        self.imitated = teacher and teacher.requires_grad_(False)
        self.eval_modules = [*eval_modules, teacher] if teacher else eval_modules
        # Every receptive field in a small crop includes the padding, and none in a slide does, so the network must not
        # learn to rely on zero padding. The layers of the coarse maps are identified by their width.
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.out_channels >= MIN_COARSE_CHANNELS and layer.in_channels > 3:
                layer.padding_mode = "reflect" if layer.kernel_size[0] == 3 else layer.padding_mode

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode` of all modules except `eval_modules`."""
        super().train(mode)
        for module in self.eval_modules:
            module.eval()
        return self

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each weighted loss term of `batch`, per 100 blocks."""
        prediction = self.counter(normalise_pixels(batch["pixels"]))
        teacher_output = self.imitated(normalise_pixels(batch["intact"])) if self.imitated else None
        with torch.autocast(prediction.density.device.type, enabled=False):
            annotation_mask, complete_mask = batch["marked"].float(), batch["complete"].float()
            # Where only tumour cells are annotated, an unannotated nucleus is penalised in proportion to its tumour
            # probability.
            valid = annotation_mask * torch.maximum(complete_mask, prediction.tumour_log_odds.detach().sigmoid())
            terms = self._compute_detection_terms(prediction, batch["by_stain"], annotation_mask, valid)
            terms |= self._compute_tumour_terms(prediction, batch["by_tissue"], annotation_mask, complete_mask)
            terms |= self._compute_paper_terms(prediction, batch["by_stain"], valid)
            if teacher_output:
                terms |= compute_distillation_terms(
                    prediction, teacher_output, background_mask=batch["bare"], weights=self.weights
                )
        scale = 100 / annotation_mask.shape[2:].numel()
        return {name: scale * weight * term for name, term in terms.items() if (weight := getattr(self.weights, name))}

    def _rasterise_points(self, points: Tensor, reference_map: Tensor, *, upsampling: int = 1) -> Tensor:
        grid_shape = (upsampling * reference_map.shape[2], upsampling * reference_map.shape[3])
        return losses.compute_block_counts(
            points, grid_shape, block_px=self.block_um / upsampling, blur_px=self.weights.blur_um
        )

    def _compute_detection_terms(
        self, prediction: Prediction, points: Tensor, annotation_mask: Tensor, valid: Tensor
    ) -> dict[str, Tensor]:
        """Return the localisation terms of all `points`, with the class term of those that have a stain class."""
        subpixel_target = self._rasterise_points(points, annotation_mask, upsampling=2)
        blurred_target = nn.functional.avg_pool2d(subpixel_target, 2, divisor_override=1)
        density = prediction.density
        poisson = losses.compute_poisson_loss(
            density.sum(dim=1, keepdim=True), blurred_target.sum(dim=1, keepdim=True), valid
        )
        if density.shape[1] == 2:
            poisson = poisson + losses.compute_class_loss(density, blurred_target[:, :2] * annotation_mask)
        return {
            "poisson": poisson,
            "centres": losses.compute_centre_loss(prediction.subpixel_logits, subpixel_target.sum(dim=1, keepdim=True)),
        }

    def _compute_tumour_terms(
        self, prediction: Prediction, points: Tensor, annotation_mask: Tensor, complete_mask: Tensor
    ) -> dict[str, Tensor]:
        """Return the tumour terms. Outside `complete_mask`, a predicted nucleus without a point is non-tumour."""
        nuclei = prediction.density.detach().sum(dim=1, keepdim=True)
        tumour, other = (self._rasterise_points(points, annotation_mask) * annotation_mask).split(1, dim=1)
        other = other + nuclei * annotation_mask * (1 - complete_mask)
        log_odds = prediction.tumour_log_odds
        terms = {"tumour": losses.compute_tumour_loss(log_odds, tumour=tumour, other=other)}
        if self.weights.consistency and (pair_count := count_consistency_pairs(len(annotation_mask))):
            common_nuclei = torch.minimum(nuclei[:pair_count], nuclei[-pair_count:])
            terms["consistency"] = losses.compute_consistency_loss(
                log_odds[:pair_count], log_odds[-pair_count:], nuclei=common_nuclei
            )
        return terms

    def _compute_paper_terms(self, prediction: Prediction, points: Tensor, valid: Tensor) -> dict[str, Tensor]:
        """Return the paper's terms. They compare maps by class, so they skip a crop that has unclassified `points`."""
        if prediction.density.shape[1] == 1:
            points = points.flatten(1, 2)[:, None]
        else:
            is_classified = points[:, 2].isnan().all(dim=2).all(dim=1)[:, None, None, None]
            points, valid = torch.where(is_classified, points[:, :2], torch.nan), valid * is_classified
        density = prediction.density * valid
        target = losses.compute_block_counts(points, density.shape[2:], block_px=self.block_um) * valid
        terms = {
            "count": losses.compute_count_loss(density, target),
            "variation": losses.compute_variation_loss(density, target),
        }
        if self.weights.transport:
            # DM-Count's regulariser assumes 8 pixels per block.
            points_px = points * 8 / self.block_um
            terms["transport"] = losses.compute_transport_loss(
                density, points_px, block_px=8, steps=self.weights.sinkhorn_steps
            )
        if prediction.bin_logits is not None:
            terms["bins"] = losses.compute_bin_loss(prediction.bin_logits, target, valid)
        if density.shape[1] == 2:
            terms["exclusivity"] = losses.compute_exclusivity_loss(prediction.density)
        return terms
