import pytest
import torch

from countihc.config.settings import load_settings
from countihc.config.training import LossWeights, Student
from countihc.errors import InputError
from countihc.models.network.counting_network import CountingNetwork
from countihc.orchestration.training_plan import TrainingPlan
from countihc.training.knowledge_distillation import compute_distillation_terms, copy_non_encoder_weights

NO_BACKGROUND = torch.zeros(2, 1, 16, 16, dtype=torch.bool)


def make_network(seed, backbone="resnet10t", width=32):
    torch.manual_seed(seed)
    return CountingNetwork(Student(backbone=backbone, width=width), torch.randn(2, 5, 8))


def predict_maps(seed, **architecture):
    images = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return make_network(seed, **architecture)(images)


def compute_terms(prediction, teacher_output, background_mask=NO_BACKGROUND):
    return {
        name: float(term)
        for name, term in compute_distillation_terms(
            prediction, teacher_output, background_mask=background_mask, weights=LossWeights()
        ).items()
    }


def test_loss_identical_outputs():
    assert compute_terms(predict_maps(0), predict_maps(0)) == pytest.approx({"imitation": 0, "hints": 0}, abs=0.01)


@pytest.mark.parametrize("map_name", ["density", "subpixel_logits", "tumour_log_odds"])
def test_loss_covers_each_map(map_name):
    teacher_output = predict_maps(0)
    perturbed = teacher_output._replace(**{map_name: 2 * getattr(teacher_output, map_name).flip(1, 2)})
    assert compute_terms(perturbed, teacher_output)["imitation"] > 0.1


def test_loss_on_background():
    teacher_output, prediction = predict_maps(0), predict_maps(1)
    assert compute_terms(prediction, teacher_output)["hints"] > 1
    empty = prediction._replace(density=0 * prediction.density)
    assert compute_terms(empty, teacher_output, ~NO_BACKGROUND) == pytest.approx({"imitation": 0, "hints": 0}, abs=1e-3)
    assert compute_terms(teacher_output, teacher_output, ~NO_BACKGROUND)["imitation"] == pytest.approx(
        float(teacher_output.density.sum()) / 2, rel=0.01
    )


def test_feature_loss_width_mismatch():
    assert set(compute_terms(predict_maps(1, width=16), predict_maps(0))) == {"imitation"}


def test_copy_non_encoder_weights():
    network, teacher = make_network(0), make_network(1, backbone="resnet14t")
    copy_non_encoder_weights(network, teacher)
    weights, teacher_state = network.state_dict(), teacher.state_dict()
    names = ("head.projection", "decoder.smooth.0.0.weight", "tumour.own.weight", "encoder.model.conv1.0.weight")
    assert [torch.equal(weights[name], teacher_state[name]) for name in names] == [True, True, True, False]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"imitate": "membrane"}, "counts a membrane stain"), ({"student": {"mpp": 0.5}}, "student.mpp must be 1,")],
)
def test_incompatible_teacher_model(overrides, message):
    with pytest.raises(InputError, match=message):
        TrainingPlan(
            load_settings({"train": {"marker": "ki67", "labels": ["simulated"], "imitate": "nuclear"} | overrides})
        )
