"""Knowledge distillation from a trained model in stage 2, which the setting `imitate` selects."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from countihc.models.network.counting_network import CountingNetwork, Prediction
from countihc.training import losses

if TYPE_CHECKING:  # Training nodes may lack pydantic.
    from countihc.config.training import LossWeights


def copy_non_encoder_weights(network: CountingNetwork, teacher: CountingNetwork) -> None:
    """Copy to `network` each tensor of `teacher` that is outside the encoder and has a matching shape."""
    weights = network.state_dict()
    compatible_weights = {
        name: tensor
        for name, tensor in teacher.state_dict().items()
        if not name.startswith("encoder.") and name in weights and weights[name].shape == tensor.shape
    }
    network.load_state_dict(weights | compatible_weights)


def compute_distillation_terms(
    prediction: Prediction, teacher_output: Prediction, *, background_mask: Tensor, weights: LossWeights
) -> dict[str, Tensor]:
    """Return the output loss and the feature loss of `prediction` against `teacher_output`.

    `weights` balances the output loss's parts. The teacher's input had no added background, so the target density is 0
    in `background_mask`, and crops with any background have no feature loss.
    """
    density = teacher_output.density * ~background_mask
    nuclei = density.sum(dim=1, keepdim=True)
    density_loss = losses.compute_poisson_loss(prediction.density, density)
    centre_loss = losses.compute_subpixel_divergence(
        prediction.subpixel_logits, teacher_output.subpixel_logits, nuclei=nuclei
    )
    tumour_loss = losses.compute_tumour_divergence(
        prediction.tumour_log_odds, teacher_output.tumour_log_odds, nuclei=nuclei
    )
    terms = {"imitation": density_loss + weights.centres * centre_loss + weights.tumour * tumour_loss}
    feature_maps, teacher_maps = prediction.feature_maps, teacher_output.feature_maps
    if [features.shape for features in feature_maps] == [target.shape for target in teacher_maps]:
        has_no_background = ~background_mask.any(dim=(1, 2, 3))
        feature_losses = [
            losses.compute_unexplained_variance(features.float(), target.float(), crop_mask=has_no_background)
            for features, target in zip(feature_maps, teacher_maps, strict=True)
        ]
        terms["hints"] = torch.stack(feature_losses).sum() * background_mask.shape[2:].numel() / 100
    return terms
