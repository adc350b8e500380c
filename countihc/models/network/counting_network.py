"""The counting network and its output."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from countihc.models.network.decoder import Decoder
from countihc.models.network.encoder import Encoder
from countihc.models.network.head import AnchorHead, RegressionHead
from countihc.models.network.tumour import TumourBranch

if TYPE_CHECKING:  # Training nodes may lack pydantic.
    from countihc.config.training import Student


class Prediction(NamedTuple):
    """The network's maps, each (batch, channels, rows, columns) with one value per block of pixels."""

    density: Tensor  # The nucleus count, by class.
    subpixel_logits: Tensor  # Logits of the block quadrant, row-major, that holds a nucleus's centre.
    tumour_log_odds: Tensor  # The log-odds that a nucleus in the block is a tumour cell's.
    bin_logits: Tensor | None  # The anchor head's logits (batch, classes, bins, rows, columns).
    feature_maps: list[Tensor]  # The projected encoder maps, which are the targets of the feature loss.


class CountingNetwork(nn.Module):
    """The encoder, the decoder, the counting head and the tumour branch."""

    def __init__(self, student: Student, anchors: Tensor, *, pretrained: bool = False) -> None:
        super().__init__()
        self.block_px = student.block_px
        self.encoder = Encoder(student.backbone, student.options, pretrained=pretrained, block_px=student.block_px)
        self.decoder = Decoder(self.encoder.widths, student.width)
        self.head = _build_head(student, anchors)
        self.quarters = nn.Conv2d(student.width, 4, 1)  # Subpixel logits. Attribute names are keys in weights files.
        self.tumour = TumourBranch(self.encoder.widths, student.width, student.tumour_width)

    def forward(self, images: Tensor) -> Prediction:
        """Predict the maps of the normalised `images` (batch, 3, height, width)."""
        grid_shape = (images.shape[2] // self.block_px, images.shape[3] // self.block_px)
        encoder_maps, _ = self.encoder(images)
        features, projected_maps = self.decoder(encoder_maps, grid_shape)
        # The anchors differ in the second decimal, which half precision does not resolve.
        with torch.autocast(features.device.type, enabled=False):
            density, bin_logits = self.head(features.float())
        tumour_log_odds, fused_map = self.tumour(encoder_maps, features)
        subpixel_logits = self.quarters(features).float()
        return Prediction(density, subpixel_logits, tumour_log_odds.float(), bin_logits, [*projected_maps, fused_map])

    def predict_maps(self, images: Tensor) -> Tensor:
        """Return the densities, subpixel logits and tumour log-odds of `images`, concatenated on the channel axis."""
        prediction = self(images)
        return torch.cat([prediction.density, prediction.subpixel_logits, prediction.tumour_log_odds], dim=1)


def _build_head(student: Student, anchors: Tensor) -> nn.Module:
    if student.head == "regression":
        return RegressionHead(student.width, len(anchors))
    learn_anchors = student.head == "learned"
    if learn_anchors:
        anchors = torch.randn_like(anchors) / anchors.shape[-1] ** 0.5
    return AnchorHead(student.width, anchors, logit_scale=student.logit_scale, learn_anchors=learn_anchors)
