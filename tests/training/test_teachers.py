import timm
import torch
import yaml
from helpers import ROOT

from countihc.config.settings import load_settings
from countihc.config.training import Teacher
from countihc.training.distil.teachers import FrozenTeacher, get_token_shape

PAPER_RECIPE = load_settings(yaml.safe_load((ROOT / "config/recipes/paper.yaml").read_text())).train


def test_paper_teacher_token_shapes():
    virchow = {"reg_tokens": 4, "mlp_ratio": 5.3375, "init_values": 1e-5, "global_pool": ""}
    virchow |= PAPER_RECIPE.teachers["virchow2"].options
    assert get_token_shape(Teacher(model="vit_huge_patch14_224", options=virchow)) == (257, 1280)
    optimus = {"img_size": 224} | PAPER_RECIPE.teachers["h-optimus-1"].options
    assert get_token_shape(Teacher(model="vit_giant_patch14_reg4_dinov2", options=optimus)) == (257, 1536)
    assert get_token_shape(PAPER_RECIPE.teachers["clip-l"]) == (257, 1024)


def test_teacher_local_directory(tmp_path):
    options = {"img_size": 28, "depth": 1}
    model = timm.create_model("vit_small_patch14_reg4_dinov2", **options).eval()
    timm.models.save_for_hf(model, tmp_path, model_args=options, safe_serialization=True)
    teacher = FrozenTeacher(Teacher(model=f"local-dir:{tmp_path}", mean=(0.5,) * 3, std=(0.25,) * 3))
    expected = model.forward_features(torch.full((1, 3, 28, 28), 2.0))[:, [0, 5, 6, 7, 8]]
    assert torch.allclose(teacher(torch.full((1, 28, 28, 3), 255)), expected, atol=1e-5)
