from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from countihc.config.training import Augmentation, LabelSet, LossWeights, Student
from countihc.datasets.field import PointKind
from countihc.datasets.fields import read_label_set
from countihc.models.network.counting_network import CountingNetwork
from countihc.preprocessing.stains import compute_optical_density, make_stain_basis, unmix_stains
from countihc.training.augment.batches import BatchSampler
from countihc.training.augment.restain import jitter_camera, jitter_tone_curve, restain_ihc
from countihc.training.objective import CountingLoss

PROBABILITY_SETTINGS = (
    "decoys",
    "destain",
    "paint",
    "overstain",
    "cytoplasm",
    "fade",
    "dirt",
    "glass",
    "restain",
    "regrade",
)
NO_AUGMENTATION = dict.fromkeys(PROBABILITY_SETTINGS, 0) | {"scale": 1}


@pytest.fixture(scope="module")
def fields(labels):
    return read_label_set(LabelSet(path=str(labels)), split="train", mpp=1)


def sample_batch(field, batch_size=8, with_pairs=False, **overrides):
    sampler = BatchSampler(
        [([field], 1)],
        Augmentation(**NO_AUGMENTATION | overrides),
        Student(),
        pattern="nuclear",
        side_px=96,
        with_consistency_pairs=with_pairs,
        with_teacher_input=True,
    )
    return sampler(np.random.default_rng(0), batch_size)


def measure_dab(field, batch, group, index):
    amounts = []
    for pixels, xy in zip(batch["pixels"], batch[group][:, index], strict=True):
        dab = unmix_stains(compute_optical_density(pixels, field.background_rgb), field.stain_matrix)[..., 1]
        amounts += dab[tuple(xy[np.isfinite(xy[:, 0])].astype(int).T[::-1])].tolist()
    return np.array(amounts)


def test_synthetic_dab_matches_labels(fields):
    assert PointKind.POSITIVE not in fields[0].kinds
    batch = sample_batch(fields[0], paint=1)
    positive, negative = (measure_dab(fields[0], batch, "by_stain", index) for index in (0, 1))
    assert np.quantile(positive, 0.1) > 0.1
    assert np.quantile(negative, 0.9) < 0.04


def test_synthetic_dab_independent_of_tumour(fields):
    kinds = np.where(np.arange(len(fields[0].xy)) % 2, PointKind.TUMOUR, PointKind.OTHER)
    field = replace(fields[0], kinds=kinds, has_every_nucleus_annotated=True)
    batch = sample_batch(field, 60, paint=1)
    tumour, other = ((measure_dab(field, batch, "by_tissue", index) > 0.1).mean() for index in (0, 1))
    assert tumour > 0.1
    assert other == pytest.approx(tumour, abs=0.04)


def test_added_background(fields):
    batch = sample_batch(fields[0], 12, glass=1)
    assert 0.1 < batch["bare"].mean() < 0.6
    assert batch["complete"][batch["bare"]].all()
    for pixels, teacher_pixels, background_mask, xy in zip(
        *(batch[name] for name in ("pixels", "intact", "bare", "by_tissue")), strict=True
    ):
        is_background, is_tissue = (
            cv2.erode(mask.astype(np.uint8), np.ones((5, 5))) > 0 for mask in (background_mask[0], ~background_mask[0])
        )
        assert np.abs(pixels[2::4, 2::4][is_background] - np.array(fields[0].background_rgb)).max(initial=0) <= 1
        assert np.array_equal(pixels[2::4, 2::4][is_tissue], teacher_pixels[2::4, 2::4][is_tissue])
        x, y = (xy[np.isfinite(xy[..., 0])] / 4).astype(int).T
        assert not is_background[y, x].any()
    assert (batch["pixels"] != batch["intact"]).any(axis=-1).mean() > 0.05


@pytest.mark.parametrize("jitter", [jitter_camera, jitter_tone_curve])
@pytest.mark.parametrize("seed", range(20))
def test_restain_preserves_hue_order(seed, jitter):
    stains, rng = np.zeros((64, 64, 3), np.float32), np.random.default_rng(seed)
    cv2.circle(stains, (16, 32), 8, (0.5, 0, 0), cv2.FILLED)
    cv2.circle(stains, (48, 32), 8, (0.1, 0.5, 0), cv2.FILLED)
    pixels = jitter(restain_ihc(stains, make_stain_basis(), rng), rng).astype(float) + 1
    haematoxylin_rgb, dab_rgb = (pixels[30:35, x - 2 : x + 3].mean(axis=(0, 1)) for x in (16, 48))
    assert dab_rgb[0] / dab_rgb[2] > 1.1 * haematoxylin_rgb[0] / haematoxylin_rgb[2]


@pytest.mark.parametrize("batch_size", [3, 8, 12])
def test_consistency_pairs(fields, batch_size):
    batch, pair_count = sample_batch(fields[0], batch_size, with_pairs=True, restain=1, paint=1), batch_size // 6
    assert len({crop.tobytes() for crop in batch["pixels"]}) == batch_size
    assert len({points.tobytes() for points in batch["by_tissue"]}) == batch_size - pair_count
    assert np.array_equal(
        batch["by_tissue"][:pair_count], batch["by_tissue"][batch_size - pair_count :], equal_nan=True
    )


@pytest.mark.parametrize(
    ("kind", "supervises_class", "supervises_tumour"),
    [
        (PointKind.NEGATIVE, True, True),
        (PointKind.TUMOUR, False, True),
        (PointKind.OTHER, False, True),
        (PointKind.NUCLEUS, False, False),
    ],
)
def test_supervision_by_point_kind(fields, kind, supervises_class, supervises_tumour):
    field = replace(fields[0], kinds=np.full(len(fields[0].xy), kind), has_every_nucleus_annotated=True)
    torch.manual_seed(0)
    network = CountingNetwork(Student(head="regression"), torch.randn(2, 5, 8))
    torch.nn.init.zeros_(network.head.linear.weight)
    torch.nn.init.zeros_(network.head.linear.bias)
    objective = CountingLoss(network, LossWeights(exclusivity=0), block_um=4, eval_modules=[])
    batch = {name: torch.from_numpy(values) for name, values in sample_batch(field, 2, at_cells=1).items()}
    sum(objective(batch).values()).backward()
    positive, negative = network.head.linear.bias.grad.tolist()
    assert positive != 0
    assert (positive != pytest.approx(negative)) == supervises_class
    assert bool(network.tumour.log_odds.bias.grad) == supervises_tumour
