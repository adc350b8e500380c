import cv2
import numpy as np
import pytest
from helpers import make_array_slide
from hypothesis import given
from hypothesis import strategies as st

from countihc.config.settings import load_settings
from countihc.preprocessing.stain_metrics import measure_stain_metrics
from countihc.preprocessing.stains import DAB, compute_optical_density, convert_to_rgb, make_stain_basis, unmix_stains
from countihc.preprocessing.tiling import plan_tiles
from countihc.preprocessing.tissue import Label, Mask, segment_tissue
from countihc.qc.stain_metrics import StainMetrics
from countihc.qc.stain_pattern import check_stain_pattern
from countihc.simulation import TissueDisc, simulate_slide
from countihc.slides.reader import open_slide


def segment_slide(slide):
    view = slide.view(8)
    return Mask(segment_tissue(view.read_full_image()), view.downsample)


def measure_tissue_mm2(pixels):
    return np.count_nonzero(segment_slide(make_array_slide(pixels, 1)).labels == Label.TISSUE) * 64e-6


@pytest.mark.parametrize("background_rgb", [(255, 255, 255), (205, 205, 205), (228, 218, 240)])
def test_faint_tissue_beside_dab(background_rgb):
    simulation = simulate_slide(
        (1600, 800),
        [TissueDisc(400, 400, 300, 0.95), TissueDisc(1100, 400, 300, 0), TissueDisc(1520, 100, 40, 0)],
        mpp=1,
    )
    density = compute_optical_density(simulation.pixels, (243, 243, 245))
    density[:, 750:] *= 0.3
    pixels = convert_to_rgb(density, background_rgb)
    assert measure_tissue_mm2(pixels) == pytest.approx(np.pi * (0.18 + 0.04**2), rel=0.07)
    assert segment_slide(make_array_slide(pixels, 1)).labels[100 // 8, 1520 // 8] == Label.TISSUE


def test_no_background():
    assert measure_tissue_mm2(
        simulate_slide((400, 400), [TissueDisc(200, 200, 400, 0.1)], mpp=1).pixels
    ) == pytest.approx(0.16, rel=0.01)


@pytest.mark.parametrize("padding_level", [0, 255])
def test_padding_and_coverslip_edge(padding_level):
    pixels = np.random.default_rng(0).normal(232, 3, (800, 800, 3)).astype(np.uint8)
    pixels[:, 600:], pixels[400:408, :600] = padding_level, 150
    assert measure_tissue_mm2(pixels) < 0.001


@pytest.mark.parametrize(
    ("density", "width", "label"),
    [
        ((0.9, 0.3, 0.7), 120, Label.PEN),
        ((0.05, 0.9, 0.8), 120, Label.PEN),
        ((1.2, 0.9, 0.3), 120, Label.PEN),
        ((1.2, 1.2, 1.2), 120, Label.PEN),
        ((1.0, 1.0, 1.0), 44, Label.PIGMENT),
        (None, 48, Label.FOLD),
    ],
)
def test_artefact_labels(density, width, label):
    stains = compute_optical_density(
        simulate_slide((800, 800), [TissueDisc(400, 400, 600, 0.05, 0.05)], mpp=1).pixels, (243, 243, 245)
    )
    band = stains[400 : 400 + width]
    band += 1.5 * (stains[:width] + stains[-width:]) if density is None else np.float32(density)
    labels = segment_slide(make_array_slide(convert_to_rgb(stains), 1)).labels
    assert (labels[50 + width // 16] == label).mean() > 0.8
    assert (labels[:44] == Label.TISSUE).all()


INKS = [(40, 70, 170), (40, 140, 90), (40, 40, 45), (210, 50, 60), (220, 130, 40), (120, 60, 160)]


def segment_inked_section(ink, rows):
    """Return the labels of a square section, 560 µm wide, under a textured stroke of `ink` across `rows` (µm)."""
    pixels = np.full((960, 800, 3), 243.0)
    pixels[400:, 120:680] = simulate_slide((560, 560), [TissueDisc(280, 280, 500, 0.1)], mpp=1).pixels
    grain = np.random.default_rng(0).uniform(0.6, 1.2, (240, 200, 1)).repeat(4, 0).repeat(4, 1)
    pixels[rows] *= (np.array(ink) / 255) ** grain[rows]
    return segment_slide(make_array_slide(pixels.astype(np.uint8), 1)).labels


@pytest.mark.parametrize("ink", INKS)
def test_ink_on_background(ink):
    labels = segment_inked_section(ink, slice(100, 300))
    assert not labels[:48].any()
    assert (labels[50:, 15:85] == Label.TISSUE).all()


@pytest.mark.parametrize("ink", INKS)
def test_ink_over_tissue(ink):
    labels = segment_inked_section(ink, slice(600, 760))
    assert not (labels[75:95] == Label.TISSUE).any()
    assert (labels[:, 15:85] == Label.PEN).sum() * 64 == pytest.approx(560 * 160, rel=0.25)
    assert (labels == Label.TISSUE).sum() * 64 == pytest.approx(560 * 400, rel=0.15)


def test_dense_positive_nuclei():
    stains = compute_optical_density(
        simulate_slide((600, 600), [TissueDisc(300, 300, 500, 0.98, 0)], mpp=1).pixels, (243, 243, 245)
    )
    assert (segment_slide(make_array_slide(convert_to_rgb(2.5 * stains), 1)).labels == Label.TISSUE).mean() > 0.995


def test_unmix_base_ten():
    amounts = unmix_stains(compute_optical_density(convert_to_rgb(0.5 * DAB[None, None])), make_stain_basis())
    assert amounts[0, 0] == pytest.approx([0, 0.5, 0], abs=0.01)


@pytest.mark.parametrize("positive_fraction", [0, 0.1, 0.95])
@pytest.mark.parametrize("pattern", ["nuclear", "membrane"])
def test_stain_pattern_mismatch(pattern, positive_fraction):
    slide = make_array_slide(
        simulate_slide((400, 400), [TissueDisc(200, 200, 300, positive_fraction)], pattern=pattern).pixels, 0.5
    )
    stain, markers = measure_stain_metrics(slide.view(1), segment_slide(slide)), load_settings({}).markers
    for marker in (markers["ki67"], markers["pdl1"]):
        finding = check_stain_pattern(StainMetrics.from_dict(stain), marker.pattern)
        assert (finding is not None) == (pattern != marker.pattern and positive_fraction > 0)


@given(st.integers(0, 1000), st.sampled_from([128, 192, 1024]), st.floats(0.3, 1))
def test_tile_coverage(seed, tile_px, mpp):
    slide = make_array_slide(np.zeros((700, 900, 3), np.uint8), mpp)
    coarse, view = slide.view(8), slide.view(1)
    mask = Mask(np.uint8(np.random.default_rng(seed).random((coarse.height, coarse.width)) < 0.01), coarse.downsample)
    covered = np.zeros((view.height // 4, view.width // 4), int)
    for x, y, width, height in plan_tiles(view, mask, tile_px=tile_px, step_px=64) // 4:
        covered[y : y + height, x : x + width] += 1
    assert covered.max() <= 1
    assert covered[mask.sample_grid(0, 0, *covered.shape[::-1], 4 * view.downsample) == 1].all()


@pytest.mark.parametrize(("name", "low", "high"), [("pale", 0.3, 0.6), ("brown-centre", 0.3, 0.6), ("tma", 0.06, 0.11)])
def test_real_faint_tissue(shared, name, low, high):
    assert (
        low
        < (segment_slide(open_slide(shared / f"slides/overview-{name}.jpg", mpp=8)).labels == Label.TISSUE).mean()
        < high
    )


def test_real_ink(shared):
    slide = open_slide(shared / "slides/overview-ink.jpg", mpp=8)
    pixels, labels = slide.view(8).read_full_image().astype(int), segment_slide(slide).labels
    ink = cv2.erode(np.uint8((pixels[..., 2] > pixels[..., 0] + 30) & (pixels[..., 0] < 100)), np.ones((5, 5))) > 0
    assert ink.sum() > 10_000
    assert (labels[ink] == Label.TISSUE).mean() < 0.03
    assert (labels == Label.TISSUE).mean() > 0.25
