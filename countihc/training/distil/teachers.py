"""Teachers: frozen ones from timm or open_clip, and ones that were first fine-tuned to count."""

from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from countihc.config.training import Student, Teacher
from countihc.models.network.encoder import Encoder, normalise_pixels, split_tokens

LAYER_CLASSES = {"SwiGLUPacked": timm.layers.SwiGLUPacked, "SiLU": nn.SiLU}


class FrozenTeacher(nn.Module):
    """The model that `teacher` configures, with its normalisation; uninitialised unless `load_weights`."""

    def __init__(self, teacher: Teacher, *, load_weights: bool = True) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.is_clip = teacher.library == "open_clip"
        self.model: Any
        if self.is_clip:
            import open_clip

            pretrained_tag = teacher.pretrained if load_weights and isinstance(teacher.pretrained, str) else None
            options = {"load_weights": load_weights, "device": torch.get_default_device(), **teacher.options}
            self.model = open_clip.create_model(teacher.model, pretrained_tag, **options).visual
            preprocessing = self.model.preprocess_cfg
        else:
            options = {
                name: LAYER_CLASSES.get(value, value) if name.endswith("_layer") else value
                for name, value in teacher.options.items()
            }
            pretrained = load_weights and bool(teacher.pretrained)
            self.model = timm.create_model(teacher.model, pretrained=pretrained, num_classes=0, **options)
            preprocessing = self.model.pretrained_cfg
        self.mean, self.std = teacher.mean or preprocessing["mean"], teacher.std or preprocessing["std"]
        self.requires_grad_(False).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the tokens (batch, 1 + patches, width), class token first, of 8-bit RGB `pixels`."""
        mean, std = (
            torch.tensor(np.array(values, np.float32), device=pixels.device) for values in (self.mean, self.std)
        )
        images = ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)
        if self.is_clip:
            outputs = self.model.forward_intermediates(
                images, indices=1, normalize_intermediates=True, intermediates_only=True, output_extra_tokens=True
            )
            grid, prefix = outputs["image_intermediates"][0], outputs.get("image_intermediates_prefix")
            summary = prefix[0][:, 0] if prefix else grid.mean(dim=(2, 3))
        else:
            grid, summary = split_tokens(self.model, images)
        return torch.cat([summary[:, None], grid.flatten(2).mT], dim=1)


class TunedTeacher(nn.Module):
    """The encoder of a fine-tuned teacher."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the tokens (batch, 1 + patches, width), summary first, of 8-bit RGB `pixels`."""
        maps, summary = self.encoder(normalise_pixels(pixels))
        return torch.cat([summary[:, None], maps[-1].flatten(2).mT], dim=1)


def get_token_shape(teacher: Teacher, network: Student | None = None) -> tuple[int, int]:
    """Return the token count and the width of `teacher`'s embedding of one crop, computed on the meta device.

    `network` is the architecture of a fine-tuned teacher, and None for a frozen one.
    """
    with torch.device("meta"):
        model: nn.Module
        if network:
            model = TunedTeacher(
                Encoder(network.backbone, network.options, pretrained=False, block_px=network.block_px)
            )
        else:
            model = FrozenTeacher(teacher, load_weights=False)
        _, token_count, width = model(torch.zeros(1, teacher.input_px, teacher.input_px, 3)).shape
    return token_count, width
