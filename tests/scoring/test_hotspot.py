import numpy as np
import pytest
from helpers import make_point_nuclei, make_random_cells
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree
from scipy.stats import hypergeom

from countihc.clinical.scores import compute_clinical_score
from countihc.clinical.validation import Validation
from countihc.config.settings import load_settings
from countihc.records.slide_record import Counts, Hotspot
from countihc.scoring.hotspot import (
    SCAN_FACTOR,
    compute_heterogeneity,
    compute_scan_p_value,
    find_hotspot,
    select_hotspot,
)
from countihc.slides.reader import open_slide

KI67_NET = load_settings({}).markers["ki67_net"]


def simulate_section(background_fraction, spot_cell_count=0, spot_fraction=0, *, cell_count=120_000):
    """Return 5,000 cells per mm² at 1 µm per pixel. The central `spot_cell_count` have exactly `spot_fraction`."""
    rng = np.random.default_rng(0)
    side_um = 1000 * np.sqrt(cell_count / 5000)
    xy = rng.random((cell_count, 2)) * side_um
    is_positive = rng.random(cell_count) < background_fraction
    spot_indices = np.argsort(np.hypot(*(xy - side_um / 2).T))[:spot_cell_count]
    is_positive[spot_indices] = rng.permutation(spot_cell_count) < round(spot_fraction * spot_cell_count)
    return make_point_nuclei(xy, is_positive)


def recount_circle(cells, hotspot, *, mpp, dtype=np.float64):
    """Return the cell count and the score within the radius in µm that the slide table gives."""
    distances_um = dtype(mpp) * np.hypot(cells.x - dtype(hotspot.x), cells.y - dtype(hotspot.y))
    is_positive = cells.positive[distances_um <= dtype(hotspot.radius * mpp)]
    return len(is_positive), 100 * int(is_positive.sum()) / len(is_positive)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 10_000),
    cell_count=st.integers(500, 4000),
    mpp=st.sampled_from([0.23, 0.4991, 1]),
    lattice_um=st.sampled_from([1e-6, 1, 10]),
    area_mm2=st.sampled_from([None, 0.5]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_recount_is_exact(seed, cell_count, mpp, lattice_um, area_mm2, dtype):
    rng = np.random.default_rng(seed)
    xy_um = np.round(rng.random((cell_count, 2)) * 500 / lattice_um) * lattice_um
    is_positive = rng.random(cell_count) < np.where(xy_um[:, 0] < 150, rng.uniform(0.1, 0.3), 0.1)
    cells = make_point_nuclei((xy_um + 3000) / mpp, is_positive)
    hotspot = select_hotspot(cells, mpp=mpp, count=500, area_mm2=area_mm2)
    assert recount_circle(cells, hotspot, mpp=mpp, dtype=dtype) == (hotspot.cells, hotspot.score)
    assert 500 <= hotspot.cells <= (cell_count if area_mm2 else 2000)


def test_real_core_recount(shared, nuclear):
    cells = nuclear.detect(open_slide(shared / "data/ki67-cores/c03.jpg", mpp=0.23)).cells
    hotspot = select_hotspot(cells, mpp=0.23, count=500)
    assert recount_circle(cells, hotspot, mpp=0.23) == (500, hotspot.score)
    assert KI67_NET.get_grade(hotspot.score) == 2


@pytest.mark.parametrize(("fraction", "expected_grade"), [(0, 0), (0.015, 0), (0.16, 1), (1, 2)])
def test_uniform_section_is_widened(fraction, expected_grade):
    hotspot = select_hotspot(simulate_section(fraction), mpp=1, count=500)
    assert hotspot.cells == pytest.approx(2000, abs=1)
    assert KI67_NET.get_grade(hotspot.score) == expected_grade


@pytest.mark.parametrize(("background_fraction", "spot_fraction"), [(0.01, 0.05), (0.16, 0.3)])
def test_significant_spot_is_not_widened(background_fraction, spot_fraction):
    hotspot = select_hotspot(simulate_section(background_fraction, 500, spot_fraction), mpp=1, count=500)
    assert hotspot.cells == pytest.approx(500, abs=1)
    assert hotspot.score == pytest.approx(100 * spot_fraction, rel=0.1)


def test_wide_spot_outranks_random_maximum():
    cells = simulate_section(0.015, 2000, 0.034)
    hotspot = select_hotspot(cells, mpp=1, count=500)
    assert np.hypot(hotspot.x - cells.x.max() / 2, hotspot.y - cells.y.max() / 2) < 300
    assert KI67_NET.get_grade(hotspot.score) == 1


@pytest.mark.parametrize(("count", "expected_count"), [(100, 400), (800, 2000), (3000, 3000)])
def test_hotspot_cells_setting(count, expected_count):
    hotspot = select_hotspot(simulate_section(0.1, cell_count=10_000), mpp=1, count=count)
    assert hotspot.cells == pytest.approx(expected_count, abs=1)


def test_hotspot_mm2_setting():
    hotspot = select_hotspot(simulate_section(0.1, cell_count=10_000), mpp=1, count=100, area_mm2=0.1)
    assert np.pi * (hotspot.radius / 1000) ** 2 == pytest.approx(0.1, rel=1e-3)


def test_widening_stops_at_distant_tissue():
    xy = np.random.default_rng(0).random((1400, 2)) * 400
    xy[700:, 0] += 10_000
    assert select_hotspot(make_point_nuclei(xy, np.arange(1400) % 10 == 0), mpp=1, count=500).cells == 700


def test_coincident_cells():
    hotspot = select_hotspot(make_point_nuclei(np.full((3000, 2), 50), np.arange(3000) < 300), mpp=1, count=500)
    assert (hotspot.cells, hotspot.score) == (3000, 10)


@pytest.mark.parametrize(("positive", "cell_count", "positive_count"), [(21, 500_000, 5000), (95, 800, 128)])
def test_scan_p_value(positive, cell_count, positive_count):
    tail = hypergeom.sf(positive - 1, cell_count, positive_count, 500)
    expected = 1 - np.exp(-tail * SCAN_FACTOR * (1 - np.log(tail)) * cell_count / 500)
    circle = Hotspot(x=0, y=0, radius=1, positive=positive, cells=500)
    p_value = compute_scan_p_value(circle, cell_count=cell_count, positive_count=positive_count)
    assert p_value == pytest.approx(expected, rel=1e-4)


def test_stored_estimate_keeps_its_grade():
    hotspot = Hotspot.model_validate({"x": 0, "y": 0, "radius": 1, "positive": 125, "cells": 500, "estimate": 18.2})
    score = compute_clinical_score(Counts(cells=2453, positive=326), hotspot, KI67_NET, Validation(True, True, 0.03))
    assert (score.hotspot_score, score.category) == (18.2, "G2")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("area_mm2", [None, 0.2])
def test_search_matches_brute_force(seed, area_mm2):
    xy, positive = make_random_cells(seed, 16_000, 2000, 0.1)
    centre = np.array([500 + 300 * seed, 1300])
    positive |= (np.linalg.norm(xy - centre, axis=1) < 230) & (np.arange(len(xy)) % 5 < 2)
    tree = KDTree(xy)
    neighbourhoods = tree.query_ball_point(xy, 1000 * np.sqrt(area_mm2 / np.pi)) if area_mm2 else tree.query(xy, 500)[1]
    expected = max(positive[indices].mean() for indices in neighbourhoods if len(indices) >= 500)
    hotspot = find_hotspot(make_point_nuclei(2 * xy, positive), mpp=0.5, count=500, area_mm2=area_mm2)
    assert hotspot.positive / hotspot.cells == pytest.approx(expected)
    assert np.linalg.norm([hotspot.x, hotspot.y] - 2 * centre) < 200


@pytest.mark.parametrize("seed", range(12))
def test_hotspot_is_not_under_global_score(seed):
    cells = make_point_nuclei(*make_random_cells(seed, count=2400, side=750))
    assert select_hotspot(cells, mpp=1, count=500).score >= 100 * cells.positive.mean()


def test_too_few_cells():
    assert find_hotspot(make_point_nuclei(*make_random_cells(0, 499)), mpp=1, count=500) is None


def test_heterogeneity_excludes_sampling_noise():
    xy, positive = make_random_cells(0, 40_000, 3000)
    assert compute_heterogeneity(make_point_nuclei(xy, positive), mpp=1) < 0.7
    assert compute_heterogeneity(make_point_nuclei(xy, positive & (xy[:, 0] < 1500)), mpp=1) == pytest.approx(
        10, abs=0.6
    )
