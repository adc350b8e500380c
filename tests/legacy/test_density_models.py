import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from countihc.detection.nuclei import Nuclei
from countihc.evaluation.accuracy import count_matches
from countihc.legacy.density_models import locate_cells
from countihc.training.losses import compute_block_counts

seeds = st.integers(0, 10_000)


def locate_nuclei(density, floor=0):
    return Nuclei.from_positions(*locate_cells(density, gains=[1] * len(density), floor=floor))


def test_plateau_and_spike_counts():
    spike = np.zeros((1, 9, 9), np.float32)
    spike[0, 4, 4] = 3.6
    assert len(locate_nuclei(np.full((1, 20, 20), 0.05, np.float32))) == 20
    assert locate_nuclei(spike).x.tolist() == pytest.approx([4.5] * 4, abs=1)


@given(seeds, st.integers(1, 2), st.floats(0, 0.6))
def test_count_is_rounded_integral(seed, class_count, scale):
    density = np.float32(np.random.default_rng(seed).random((class_count, 20, 30)) ** 6 * scale)
    cells, counts = locate_nuclei(density), np.rint(density.sum(axis=(1, 2), dtype=float))
    assert (len(cells), cells.positive.sum()) == (counts.sum(), counts[0] * (class_count - 1))
    assert ((cells.x >= 0) & (cells.x <= 30) & (cells.y >= 0) & (cells.y <= 20)).all()


def test_merged_points_are_resolved():
    points = [[[10.3, 7.6], [20.0, 20.5]], [[5.5, 25.2], [21.1, 20.5]]]
    cells = locate_nuclei(compute_block_counts(torch.tensor([points]), (32, 32), block_px=1, blur_px=0.6)[0].numpy())
    located = np.stack([cells.x, cells.y], axis=1)
    assert count_matches(located, np.reshape(points, (-1, 2)), radius=0.25) == 4
    assert count_matches(located[cells.positive], np.array(points[0]), radius=1.5) == 2


def test_floor_drops_diffuse_density():
    density = np.full((1, 40, 40), 0.004, np.float32)
    density[0, 10:12, 10:12] = 0.25
    assert (len(locate_nuclei(density)), len(locate_nuclei(density, floor=0.15))) == (7, 1)
