import pytest
import torch
from torch.nn.functional import cosine_similarity

from countihc.config.training import Student
from countihc.models.network.anchors import build_prompts
from countihc.models.network.counting_network import CountingNetwork
from countihc.models.network.head import AnchorHead
from countihc.models.network.loading import load_network
from countihc.models.network.weights import save_tensors

ANCHORS = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))


def test_anchor_head_expected_count():
    head, features = AnchorHead(8, ANCHORS, logit_scale=14), torch.randn(1, 8, 3, 4)
    projected = torch.einsum("dw,wyx->dyx", head.projection, features[0])
    logits = 14 * cosine_similarity(projected[None, None], ANCHORS[..., None, None], dim=2) + head.bias[..., None, None]
    assert torch.allclose(
        head(features)[0][0], torch.einsum("cbyx,b->cyx", logits.softmax(dim=1), torch.arange(5.0)), atol=1e-4
    )


def test_prompts_per_class_and_bin():
    prompts = build_prompts("nuclear", top_count=4, style="text")
    assert len({text for row in prompts for text in row}) == 10
    assert prompts[1][4] == "There are more than three blue negative cells."


@pytest.mark.parametrize(
    "student",
    [
        Student(backbone="mobilenetv3_small_050", options={}, block_px=8),
        Student(backbone="convnext_atto", options={}, head="regression"),
        Student(
            backbone="swin_tiny_patch4_window7_224", options={"img_size": 224, "depths": [1, 1, 1, 1]}, window_px=224
        ),
        Student(
            backbone="vit_small_patch14_reg4_dinov2", options={"img_size": 224, "depth": 1}, block_px=8, head="learned"
        ),
    ],
)
def test_backbone_density_shape(student):
    density = CountingNetwork(student, ANCHORS)(torch.zeros(2, 3, 224, 224)).density
    assert density.shape == (2, 2, 224 // student.block_px, 224 // student.block_px)
    assert density.min() >= 0


@pytest.mark.parametrize("head", ["anchors", "learned", "regression"])
def test_load_network(head, tmp_path):
    student, images = Student(head=head), torch.randn(1, 3, 64, 64)
    network = CountingNetwork(student, ANCHORS).eval()
    save_tensors(network.state_dict(), tmp_path / "weights")
    assert torch.equal(load_network(student, tmp_path / "weights").predict_maps(images), network.predict_maps(images))
