"""The checks that need no counts, on simulated and real images."""

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import make_array_slide, restain_pixels

from countihc.cli.check import check_cohort
from countihc.cli.preflight import run_preflight_qc
from countihc.config.settings import load_settings
from countihc.detection.tissue_detection import detect_tissue
from countihc.errors import SlideError
from countihc.models.card import find_model, read_card
from countihc.preprocessing.stain_metrics import measure_stain_metrics
from countihc.preprocessing.stains import (
    DAB,
    HAEMATOXYLIN,
    compute_optical_density,
    convert_to_rgb,
)
from countihc.qc.checks import get_stain_flags, run_image_checks
from countihc.qc.findings import MisplacedStain, NoCounterstain, Pigment
from countihc.simulation import BACKGROUND_RGB, TissueDisc, simulate_slide, write_slide
from countihc.slides.reader import open_slide

CARD, SETTINGS = read_card(find_model("nuclear")), load_settings({})
KI67 = SETTINGS.markers["ki67"]


def simulate_field(positive_fraction=0.15):
    return simulate_slide((400, 400), [TissueDisc(200, 200, 230, positive_fraction)], mpp=1).pixels


def check_pixels(pixels, mpp=1):
    slide = make_array_slide(np.ascontiguousarray(pixels), mpp)
    return run_preflight_qc(detect_tissue(slide, CARD, pattern="nuclear"), slide, CARD, KI67, SETTINGS.scoring)


@pytest.mark.parametrize("strength", [0.5, 1, 2.2])
@pytest.mark.parametrize("positive_fraction", [0, 0.15, 0.95])
def test_pale_and_dark_slides_pass(positive_fraction, strength):
    assert (
        check_pixels(
            convert_to_rgb(
                strength * compute_optical_density(simulate_field(positive_fraction), BACKGROUND_RGB), BACKGROUND_RGB
            )
        )
        == []
    )


@pytest.mark.parametrize("unstained_tissue", [0 * DAB, 0.3 * DAB, np.full(3, 0.15)], ids=["clear", "brown", "grey"])
@pytest.mark.parametrize(("positive_fraction", "strength"), [(0.04, 1), (0.9, 1), (0.9, 2.5)])
@pytest.mark.parametrize(("pattern", "marker"), [("nuclear", "ki67"), ("membrane", "pdl1")])
def test_no_counterstain(pattern, marker, positive_fraction, strength, unstained_tissue):
    pixels = simulate_slide((300, 300), [TissueDisc(150, 150, 200, positive_fraction)], pattern=pattern, mpp=1).pixels
    slide = make_array_slide(restain_pixels(pixels, counterstain=unstained_tissue, chromogen=strength * DAB), 1)
    findings = run_preflight_qc(
        detect_tissue(slide, CARD, pattern=pattern), slide, CARD, SETTINGS.markers[marker], SETTINGS.scoring
    )
    assert NoCounterstain() in findings


@pytest.mark.parametrize("positive_fraction", [0.05, 1])
def test_pale_counterstain_passes(positive_fraction):
    assert check_pixels(restain_pixels(simulate_field(positive_fraction), counterstain=0.35 * HAEMATOXYLIN)) == []


def test_release_0_7_record_without_counterstain():
    stain = {
        "counterstain": 0.004,
        "background": 0,
        "blue_share": 0,
        "brown_area": 0.1,
        "pits": 0.02,
        "nucleus_sized": 0.7,
    }
    assert run_image_checks(stain, KI67) == [NoCounterstain()]


def test_real_slide_without_counterstain(shared):
    settings = load_settings({"slides": [str(shared / "cases/no-counterstain/muscle.tif")], "marker": "ki67"})
    assert check_cohort(settings)[1].problems == [f"muscle: needs_review: {NoCounterstain().format_message()}"]


@pytest.mark.parametrize("sheet", ["ki67-glioma/labels.csv", "ki67-bcdata/labels.csv", "her2-breast/images.csv"])
def test_real_fields_have_counterstain(shared, sheet):
    path, findings = shared / "data" / sheet, []
    for row in pd.read_csv(path).query("split != 'test'").itertuples():
        with open_slide(path.parent / row.image, mpp=row.mpp) as slide:
            findings += run_preflight_qc(
                detect_tissue(slide, CARD, pattern="nuclear"), slide, CARD, KI67, SETTINGS.scoring
            )
    assert NoCounterstain() not in findings


def test_membrane_dab_is_no_red_chromogen():
    pixels = simulate_slide((400, 400), [TissueDisc(200, 200, 230, 0.3)], pattern="membrane", mpp=1).pixels
    assert check_pixels(pixels)[:1] == [MisplacedStain("nuclear")]


def test_crowded_nuclei_are_no_membranes():
    dab = np.full((256, 256), 0.3, np.float32)
    for x, y in np.random.default_rng(0).integers(0, 256, (1500, 2)).tolist():
        cv2.circle(dab, (x, y), 3, 1.3, cv2.FILLED)
    dab[:12] = 0
    dab_only = convert_to_rgb(cv2.GaussianBlur(dab, (0, 0), 0.7)[..., None] * DAB, BACKGROUND_RGB)
    assert check_pixels(dab_only) == [NoCounterstain()]


@pytest.mark.parametrize("positive_fraction", [0, 0.15, 0.6])
def test_swapped_channels(positive_fraction):
    (finding,) = check_pixels(
        restain_pixels(simulate_field(positive_fraction), counterstain=(0.8, 0.55, 0.29))[..., ::-1]
    )
    assert "red and blue channels are swapped" in finding.format_message()


def test_swapped_channels_or_eosin():
    with pytest.raises(SlideError, match="channels are swapped"):
        check_pixels(simulate_field()[..., ::-1])
    with pytest.raises(SlideError, match="H&E"):
        check_pixels(simulate_slide((300, 300), [TissueDisc(150, 150, 130, 0)], pattern="he", mpp=1).pixels)


@pytest.mark.parametrize(
    ("stains", "name"),
    [
        ({"chromogen": (0.27, 0.7, 0.66)}, "red chromogen"),
        ({"chromogen": (0.21, 0.85, 0.48)}, "red chromogen"),
        ({"chromogen": (0.03, 0.15, 0.98)}, "yellow chromogen"),
        ({"counterstain": (0.98, 0.14, 0.13)}, "green counterstain"),
    ],
)
def test_unknown_stains(stains, name):
    (finding,) = check_pixels(restain_pixels(simulate_field(0.05), **stains))
    assert name in finding.format_message()


@pytest.mark.parametrize("colour", [(25, 24, 24), (95, 60, 35), (170, 120, 45)])
def test_pigment_granules(colour):
    rng, granule_mask = np.random.default_rng(0), np.zeros((400, 400), np.uint8)
    for x, y in rng.normal(rng.uniform(20, 380, (60, 2)), 4, (6, 60, 2)).reshape(-1, 2).astype(int).tolist():
        cv2.circle(granule_mask, (x, y), 1, 1, cv2.FILLED)
    findings = check_pixels(
        (simulate_field(0.03) * (np.array(colour) / 255) ** granule_mask[..., None]).astype(np.uint8)
    )
    (finding,) = (finding for finding in findings if isinstance(finding, Pigment))
    assert 0.5 * granule_mask.mean() < finding.area_fraction < 1.1 * granule_mask.mean()
    assert "melanin" in finding.format_message()


@pytest.mark.parametrize(("mpp", "direction"), [(1.0, "large"), (1.4, "large"), (0.17, "small")])
def test_wrong_pixel_size(mpp, direction):
    pixels = simulate_slide((400, 400), [TissueDisc(200, 200, 300, 0.1)], mpp=0.5).pixels
    finding = check_pixels(pixels, mpp)[-1]
    assert finding.nucleus_um == pytest.approx(8.8 * mpp / 0.5, rel=0.25)
    assert f"too {direction}" in finding.format_message()


@pytest.mark.parametrize("mpp", [0.4, 0.6])
def test_small_pixel_size_error_passes(mpp):
    assert check_pixels(simulate_slide((300, 300), [TissueDisc(150, 150, 300, 0.1)], mpp=0.5).pixels, mpp) == []


@pytest.mark.parametrize(("minima_fraction", "expected"), [(0.02, []), (0.5, [MisplacedStain("nuclear")])])
def test_release_0_5_metrics(minima_fraction, expected):
    stain = {"counterstain": 0.3, "background": 0, "brown_area": 0.1, "pits": minima_fraction, "nucleus_sized": 0.7}
    assert run_image_checks(stain, KI67) == expected


def test_check_command(tmp_path):
    inked = simulate_field()
    inked[100:300] = inked[100:300] * (0.16, 0.27, 0.67)
    images = {
        "clean": simulate_field(),
        "swapped": simulate_field()[..., ::-1],
        "inked": inked,
        "blank": np.full_like(inked, 240),
    }
    for name, pixels in images.items():
        write_slide(tmp_path / f"{name}.svs", np.ascontiguousarray(pixels), 1)
    row_count, report = check_cohort(load_settings({"slides": [str(tmp_path)], "marker": "ki67"}))
    assert row_count == 4
    assert sorted(problem.split(": ")[:2] for problem in report.problems) == [
        ["blank", "no_tissue"],
        ["inked", "needs_review"],
        ["swapped", "unsupported"],
    ]


@pytest.mark.parametrize(
    ("strength", "background_dab", "expected"),
    [(1, 0, []), (0.25, 0, ["faint_counterstain"]), (1, 0.2, ["heavy_background"])],
)
def test_stain_flags(strength, background_dab, expected):
    density = compute_optical_density(
        simulate_slide((400, 400), [TissueDisc(200, 200, 170, 0.1)]).pixels, BACKGROUND_RGB
    )
    slide = make_array_slide(
        convert_to_rgb(strength * density + np.float32(background_dab) * DAB * (density[..., :1] > 0.02)), 0.5
    )
    stain = measure_stain_metrics(slide.view(1), detect_tissue(slide, CARD, pattern="nuclear").mask)
    assert get_stain_flags(stain, KI67) == expected
