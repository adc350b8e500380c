"""The anchors: one prompt per class and count bin, embedded by CLIP's text encoder."""

import torch
from torch import Tensor

CLASS_NOUNS = {
    "nuclear": ("brown-stained positive cell", "blue negative cell"),
    "membrane": ("membrane-stained positive cell", "unstained negative cell"),
    "he": ("cell",),
}
NUMERALS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight")


def build_prompts(pattern: str, *, top_count: int, style: str) -> list[list[str]]:
    """Return the prompts of the stain `pattern` by class and bin, for the bins 0 to `top_count`.

    With the `style` `rank`, a prompt states the bin's rank instead of a count.
    """
    if style == "rank":
        return [
            [f"The {noun} density is rank {bin_index + 1}." for bin_index in range(top_count + 1)]
            for noun in CLASS_NOUNS[pattern]
        ]
    amounts = [*NUMERALS[:top_count], f"more than {NUMERALS[top_count - 1]}"]
    return [
        [
            f"There is {amount} {noun}." if bin_index < min(2, top_count) else f"There are {amount} {noun}s."
            for bin_index, amount in enumerate(amounts)
        ]
        for noun in CLASS_NOUNS[pattern]
    ]


def encode_prompts(prompts: list[list[str]], *, encoder: str, pretrained: str | None) -> Tensor:
    """Embed `prompts` as unit vectors (classes, bins, dim) with the open_clip `encoder` and weights `pretrained`."""
    import open_clip

    torch.manual_seed(0)
    model = open_clip.create_model(encoder, pretrained=pretrained).eval()
    tokens = open_clip.get_tokenizer(encoder)([prompt for row in prompts for prompt in row])
    with torch.no_grad():
        return model.encode_text(tokens, normalize=True).unflatten(0, (len(prompts), -1))
