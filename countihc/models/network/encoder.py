"""The encoder: a timm backbone that returns feature maps and a summary vector."""

import logging
from typing import Any

import timm
import torch
from torch import Tensor, nn

# ImageNet's mean and standard deviation, equal for all channels so that the ONNX graph can take uint8 input directly.
PIXEL_MEAN, PIXEL_SCALE = 114, 58
MAX_STRIDE = 16


def normalise_pixels(pixels: Tensor) -> Tensor:
    """Convert the 8-bit RGB `pixels` (batch, height, width, 3) to the encoder's input (batch, 3, height, width)."""
    return (pixels.permute(0, 3, 1, 2).float() - PIXEL_MEAN) / PIXEL_SCALE


def split_tokens(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the timm `model`'s last map (batch, width, rows, columns) of `images`, and its class token or mean.

    Register tokens are excluded.
    """
    features = model.forward_features(images)
    if features.ndim == 4:
        feature_map = features.permute(0, 3, 1, 2) if getattr(model, "output_fmt", "") == "NHWC" else features
        return feature_map, feature_map.mean(dim=(2, 3))
    patches = features[:, model.num_prefix_tokens :]
    grid_side = round(patches.shape[1] ** 0.5)
    summary = features[:, 0] if getattr(model, "cls_token", None) is not None else patches.mean(dim=1)
    return patches.transpose(1, 2).unflatten(2, (grid_side, grid_side)), summary


class Encoder(nn.Module):
    """The student's backbone. A convolutional network is truncated at `MAX_STRIDE`; a ViT returns a single map."""

    def __init__(self, backbone: str, options: dict[str, Any], *, pretrained: bool, block_px: int) -> None:
        super().__init__()
        self.model: Any
        with torch.device("meta"):
            meta_model: Any = timm.create_model(backbone, **options)
        self.is_vit = hasattr(meta_model, "num_prefix_tokens")
        # Options such as `layers` can remove blocks, and timm warns about their unused pretrained weights.
        logging.getLogger("timm.models").setLevel(logging.ERROR)
        strictness = {"pretrained_strict": False} if {"layers", "depth", "depths"} & set(options) else {}
        model_options = {"pretrained": pretrained, **strictness, **options}
        if self.is_vit:
            self.model = timm.create_model(backbone, num_classes=0, **model_options)
            self.widths = [self.model.num_features]
            return
        with torch.device("meta"):
            meta_model = timm.create_model(backbone, features_only=True, **options)
        strides = zip(meta_model.feature_info.out_indices, meta_model.feature_info.reduction(), strict=True)
        stage_indices = [index for index, stride in strides if block_px <= stride <= MAX_STRIDE]
        self.model = timm.create_model(backbone, features_only=True, out_indices=stage_indices, **model_options)
        self.widths = self.model.feature_info.channels()

    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the maps (batch, width, rows, columns) of `images`, finest first, and a summary (batch, width)."""
        if self.is_vit:
            feature_map, summary = split_tokens(self.model, images)
            return [feature_map], summary
        maps = self.model(images)
        if getattr(self.model, "output_fmt", "") == "NHWC":
            maps = [feature_map.permute(0, 3, 1, 2) for feature_map in maps]
        return maps, maps[-1].mean(dim=(2, 3))
