import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from countihc.detection.peaks import detect_nuclei
from countihc.evaluation.accuracy import count_matches
from countihc.training.losses import compute_block_counts


def make_ideal_maps(positive, negative, *, tumour_log_odds=0.0):
    upsampled = [
        compute_block_counts(torch.tensor([[xy]]).float(), (64, 64), block_px=0.5, blur_px=0.45)[0]
        for xy in (positive, negative)
    ]
    subpixel_logits = torch.nn.functional.pixel_unshuffle(sum(upsampled) + 1e-9, 2).log()
    density = torch.nn.functional.avg_pool2d(torch.cat(upsampled), 2, divisor_override=1)
    return torch.cat([density, subpixel_logits, torch.zeros(1, 32, 32) + tumour_log_odds]).numpy()


@given(st.integers(0, 10_000))
def test_one_point_per_nucleus(seed):
    rng = np.random.default_rng(seed)
    xy = np.mgrid[3:30:3, 3:30:3].reshape(2, -1).T + rng.uniform(-0.5, 0.5, (81, 2))
    nuclei = detect_nuclei(
        make_ideal_maps(xy[:20].tolist(), xy[20:].tolist(), tumour_log_odds=np.log(3)), threshold=0.2
    )
    points = np.stack([nuclei.x, nuclei.y], axis=1)
    assert len(nuclei) == count_matches(points, xy, radius=0.2) == 81
    assert nuclei.positive.sum() == count_matches(points[nuclei.positive], xy[:20], radius=0.2) == 20
    assert nuclei.tumour == pytest.approx(0.75, abs=1e-3)


def test_diffuse_density_is_no_nucleus():
    maps = np.zeros((7, 32, 32), np.float32)
    maps[:2] = np.random.default_rng(0).uniform(0, 0.03, (2, 32, 32))
    assert len(detect_nuclei(maps, threshold=0.2)) == 0
