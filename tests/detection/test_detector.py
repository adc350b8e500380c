"""The bundled models, through tissue, tiles, density and cells."""

from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import tifffile
import torch
from helpers import make_array_slide

from countihc import api
from countihc.config.training import LabelSet
from countihc.detection.detector import Detector
from countihc.detection.inference import find_nuclei
from countihc.detection.tissue_detection import detect_tissue
from countihc.errors import SlideError
from countihc.evaluation.accuracy import count_matches
from countihc.evaluation.measure import compute_metrics, measure_images
from countihc.models.card import INT8_FULL_RANGE, find_model
from countihc.models.device import load_runner
from countihc.models.runner import OnnxRunner
from countihc.preprocessing.tissue import Label
from countihc.simulation import TissueDisc, simulate_slide
from countihc.slides.reader import open_slide

CPU_INFO = Path("/proc/cpuinfo")
HAS_VNNI = CPU_INFO.exists() and "vnni" in CPU_INFO.read_text()


def detect_with_mask(model, slide, tile_px=1536):
    detection = detect_tissue(slide, model.card, pattern="nuclear", tile_px=tile_px)
    nuclei = find_nuclei(
        slide.view(1),
        detection.mask,
        detection.tiles,
        card=model.card,
        runner=model.runner,
        pattern="nuclear",
        background_rgb=detection.background_rgb,
    )
    return nuclei, detection.mask


def count_by_class(cells):
    return np.array([cells.positive.sum(), (~cells.positive).sum()])


@pytest.mark.parametrize("positive_fraction", [0, 0.05, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("pattern", ["nuclear", "membrane"])
def test_simulated_scores(pattern, positive_fraction):
    simulation = simulate_slide((600, 600), [TissueDisc(300, 300, 280, positive_fraction)], pattern=pattern, seed=7)
    cells = api.count(simulation.pixels, mpp=simulation.mpp, model=pattern)
    tolerance = {"nuclear": 0.02, "membrane": 0.05}[pattern] if positive_fraction else 0.01
    assert (cells["class"] == "positive").mean() == pytest.approx(simulation.positive.mean(), abs=tolerance)
    assert count_matches(cells[["x", "y"]].to_numpy(), simulation.xy, radius=6 / simulation.mpp) > 0.8 * max(
        len(simulation.xy), len(cells)
    )


def test_thread_count_has_no_effect(nuclear, slide):
    with open_slide(slide[0]) as opened:
        serial, parallel = (nuclear.detect(opened, threads=threads) for threads in (1, 3))
    assert np.array_equal(serial.x, parallel.x)
    assert np.array_equal(serial.positive, parallel.positive)


def test_tile_size_has_little_effect(nuclear, slide):
    with open_slide(slide[0]) as opened:
        expected = count_by_class(nuclear.detect(opened))
        for tile_px in (256, 448, 2048):
            assert count_by_class(detect_with_mask(nuclear, opened, tile_px)[0]) == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("device", ["torch-cpu", "cuda"])
def test_int8_matches_float(nuclear, slide, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("There is no GPU.")
    assert nuclear.card.precision == "int8 with 7-bit weights"
    torch_model = Detector(find_model("nuclear"), device=device)
    with open_slide(slide[0]) as opened:
        int8_cells, float_cells = (model.detect(opened).cells for model in (nuclear, torch_model))
    assert len(int8_cells) == pytest.approx(len(float_cells), rel=0.01)
    assert int8_cells.positive.mean() == pytest.approx(float_cells.positive.mean(), abs=0.003)


def test_full_range_weights_do_not_saturate():
    """Without VNNI, the default kernels add pairs of products in 16 bits, which 255 x 127 overflows."""
    weights = onnx.numpy_helper.from_array(np.full((64, 16), 127, np.int8), "weights")
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMulInteger", ["pixels", "weights"], ["maps"])],
        "saturation",
        [onnx.helper.make_tensor_value_info("pixels", onnx.TensorProto.UINT8, (1, 64))],
        [onnx.helper.make_tensor_value_info("maps", onnx.TensorProto.INT32, (1, 16))],
        [weights],
    )
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    runner = OnnxRunner(model.SerializeToString(), can_saturate=True)
    assert runner(np.full((1, 64), 255, np.uint8)).tolist() == [[64 * 255 * 127] * 16]


@pytest.mark.skipif(HAS_VNNI, reason="A CPU with VNNI has only one kernel path.")
def test_exact_kernels_match_default(nuclear, slide):
    model_directory = find_model("nuclear")
    exact = Detector(model_directory, device="cpu")
    full_range_card = exact.card.model_copy(update={"precision": INT8_FULL_RANGE})
    exact.runner = load_runner(model_directory, full_range_card, device="cpu")
    assert exact.runner.session.get_session_options().get_session_config_entry("session.x64quantprecision") == "1"
    with open_slide(slide[0]) as opened:
        assert count_by_class(exact.detect(opened).cells) == pytest.approx(
            count_by_class(nuclear.detect(opened).cells), rel=0.005
        )


def test_blank_image_has_no_cells():
    background = np.random.default_rng(0).normal(238, 2, (512, 512, 3)).astype(np.uint8)
    assert api.count(background, mpp=1, model="nuclear").empty


def test_background_has_no_nuclei(nuclear):
    simulation = simulate_slide((1500, 600), [TissueDisc(300, 300, 250, 0.3)])
    assert nuclear.detect(make_array_slide(simulation.pixels, 0.5)).x.max() * 0.5 < 560


def test_greyscale_is_rejected(slide):
    with pytest.raises(SlideError, match="no colour"):
        api.count(slide[1].pixels[..., [1, 1, 1]], mpp=0.5, model="nuclear")


def test_blur_is_masked(nuclear):
    pixels = simulate_slide((768, 512), [TissueDisc(384, 256, 600, 0.3)], mpp=1).pixels
    pixels[:, 512:] = cv2.GaussianBlur(pixels, (0, 0), 4)[:, 512:]
    cells, mask = detect_with_mask(nuclear, make_array_slide(pixels, 1))
    assert cells.x.max() < 520
    assert (mask.labels == Label.BLUR).mean() == pytest.approx(1 / 3, abs=0.06)
    assert (mask.labels[:, :64] == Label.TISSUE).all()


def test_missing_tile_is_unreadable(nuclear, tmp_path):
    pixels = simulate_slide((512, 512), [TissueDisc(256, 256, 400, 0.3)], mpp=1).pixels
    tiles = (
        None if x == y == 128 else pixels[y : y + 128, x : x + 128].copy()
        for y in range(0, 512, 128)
        for x in range(0, 512, 128)
    )
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(tiles, shape=pixels.shape, dtype="uint8", tile=(128, 128), compression="zlib", subifds=1)
        tiff.write(cv2.resize(pixels, (64, 64), interpolation=cv2.INTER_AREA), tile=(64, 64), subfiletype=1)
    with pytest.raises(SlideError, match="missing"):
        nuclear.detect(open_slide(tmp_path / "a.ome.tif", mpp=1))


@pytest.mark.parametrize("name", ["ki67-breast", "ki67-glioma", "ki67-bcdata", "he-breast"])
def test_real_accuracy(nuclear, shared, name):
    measured = compute_metrics(
        measure_images(nuclear, [LabelSet(path=f"{shared}/data/{name}/labels.csv")], split="val")
    )
    card_results = nuclear.card.results[name]
    assert measured["f1"] > 0.7
    assert measured["f1"] == pytest.approx(card_results["f1"], abs=0.005)
    assert measured["count_error"] == pytest.approx(card_results["count_error"], abs=1)
