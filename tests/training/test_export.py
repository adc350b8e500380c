import numpy as np
import onnx
import torch
from helpers import ROOT

from countihc.config.training import Student
from countihc.models.card import FROZEN_TUMOUR_BRANCH_LIMIT, UNTRAINED_TUMOUR_BRANCH_LIMIT, find_model, read_card
from countihc.models.network.counting_network import CountingNetwork
from countihc.models.network.encoder import normalise_pixels
from countihc.models.runner import OnnxRunner
from countihc.training.export.model import Provenance, convert_to_onnx, inherit_provenance
from countihc.training.export.quantise import add_uint8_input, quantize_to_int8
from countihc.training.export.rounding import MAX_WEIGHT_LEVEL, quantize_weights_gptq

ANCHORS = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))


def test_onnx_graphs_match_network():
    torch.manual_seed(0)
    network = CountingNetwork(Student(), ANCHORS).eval()
    pixels = np.random.default_rng(0).integers(256, size=(2, 96, 160, 3), dtype=np.uint8)
    graph = convert_to_onnx(network, None)
    int8_graph, float_graph = quantize_to_int8(graph, pixels), add_uint8_input(graph)
    expected = network.predict_maps(normalise_pixels(torch.from_numpy(pixels))).detach().numpy()
    assert np.allclose(OnnxRunner(float_graph)(pixels), expected, atol=1e-4)
    assert np.corrcoef(OnnxRunner(int8_graph)(pixels).ravel(), expected.ravel())[0, 1] > 0.97
    assert str(ROOT).encode() not in float_graph + int8_graph
    operators = [node.op_type for node in onnx.load_from_string(int8_graph).graph.node]
    assert operators.count("Tile") == 2
    assert not {"BatchNormalization", "Relu"} & set(operators)
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load_from_string(int8_graph).graph.initializer]
    peak = max(np.abs(tensor.astype(int)).max() for tensor in weights if tensor.dtype == np.int8)
    assert peak > 32
    assert 2 * 255 * peak < 2**15  # The range of the int16 accumulator in AVX2's kernels.


def test_gptq_correlated_inputs():
    torch.manual_seed(0)
    weights, inputs = torch.randn(8, 64), 1 + torch.randn(2000, 8) @ torch.randn(8, 64) + 0.1 * torch.randn(2000, 64)
    step, rounded = weights.abs().amax(dim=1, keepdim=True) / MAX_WEIGHT_LEVEL, quantize_weights_gptq(weights, inputs)
    assert torch.allclose(rounded / step, (rounded / step).round(), atol=1e-3)
    assert torch.allclose(rounded.abs().amax(dim=1), weights.abs().amax(dim=1))
    gptq_error, nearest_error = (
        (inputs @ (candidate - weights).T).norm() for candidate in (rounded, (weights / step).round() * step)
    )
    assert gptq_error < 0.5 * nearest_error


def make_source_card(**fields):
    return read_card(find_model("nuclear")).model_copy(update=fields)


def test_provenance_omits_tumour_branch_limits():
    source_card = make_source_card(limits=["Breast only.", FROZEN_TUMOUR_BRANCH_LIMIT, UNTRAINED_TUMOUR_BRANCH_LIMIT])
    assert inherit_provenance(Provenance({}, "none", {}, []), source_card).limits == ["Breast only."]


def test_provenance_keeps_teacher_limits():
    source_card = make_source_card(limits=[UNTRAINED_TUMOUR_BRANCH_LIMIT])
    provenance = inherit_provenance(Provenance({}, "none", {}, []), source_card, is_teacher=True)
    assert provenance.limits == [UNTRAINED_TUMOUR_BRANCH_LIMIT]


def test_provenance_inherits_strategy_and_data():
    source_card = make_source_card(strategy="rats")
    provenance = inherit_provenance(Provenance({}, "none", {}, []), source_card)
    assert provenance.strategy == "rats"
    assert list(provenance.data_sets.values()) == source_card.data


def test_provenance_recipe_takes_precedence():
    source_card = make_source_card(strategy="rats", teachers={"clip": "unknown", "dino": "Apache-2.0"})
    provenance = inherit_provenance(Provenance({"clip": "MIT"}, "equal", {}, ["Glioma only."]), source_card)
    assert provenance.teachers == {"clip": "MIT", "dino": "Apache-2.0"}
    assert provenance.strategy == "equal"
    assert provenance.limits == ["Glioma only."]
