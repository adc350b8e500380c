"""Scenes on one canvas: at their stage positions, and with shared tissue only once."""

import numpy as np
import pytest
import tifffile
from slide_files import FIELD, OME_SIZE, OTHER, compute_mean_difference, read_slide, write_vsi

from countihc.simulation import TissueDisc, simulate_slide
from countihc.slides.backends.base import Box
from countihc.slides.reader import open_slide


def write_scenes(path, scenes, positions=None, *, unit="µm", compression=None):
    with tifffile.TiffWriter(path) as tiff:
        for index, rgb in enumerate(scenes):
            metadata = dict(OME_SIZE)
            if positions:
                x, y = positions[index]
                units = {"PositionXUnit": [unit], "PositionYUnit": [unit]}
                metadata["Plane"] = {"PositionX": [x], "PositionY": [y], **units}
            tiff.write(rgb, tile=(128, 128), photometric="rgb", compression=compression, metadata=metadata)
    return path


def crop_field(boxes):
    return [FIELD[y : y + height, x : x + width] for x, y, width, height in boxes]


def get_layout(path):
    with open_slide(path) as slide:
        return [box[:2] for box in slide.source.scenes], slide.source.has_unpositioned_scenes


HALVES = [Box(0, 0, 420, 500), Box(301, 0, 359, 500)]


@pytest.mark.parametrize(("unit", "unit_um"), [("µm", 1), ("mm", 1000), ("nm", 0.001)])
def test_stage_positions(tmp_path, unit, unit_um):
    positions = (np.array([(-100, 900), (-500, 900), (-500, 600)]) / unit_um).tolist()
    path = write_scenes(tmp_path / "a.ome.tif", [OTHER] * 3, positions, unit=unit)
    assert get_layout(path) == ([(800, 600), (0, 600), (0, 0)], False)


@pytest.mark.parametrize(
    "positions", [None, [(0, 0), (0, 0)], [(0, 0), (0.4, 0)], [(0, 0), (4e5, 0)]], ids=["absent", "equal", "mm", "nm"]
)
def test_unusable_positions(tmp_path, positions):
    path = write_scenes(tmp_path / "a.ome.tif", [FIELD, OTHER], positions)
    assert get_layout(path) == ([(0, 0), (2048, 0)], True)


@pytest.mark.parametrize(
    "positions",
    [[(0, 0), (150.5, 0)], [(0, 0), (158, -6)], [(105, 125), (240.25, 125)], [(0, 0), (-150.5, 0)], [(0, 0)] * 2, None],
    ids=["corners", "stage error", "centres", "mirrored axis", "equal", "absent"],
)
def test_overlap_is_read_once(tmp_path, positions):
    assert np.array_equal(read_slide(write_scenes(tmp_path / "a.ome.tif", crop_field(HALVES), positions)), FIELD)


@pytest.mark.parametrize("seed", range(6))
def test_random_overlaps(tmp_path, seed):
    rng = np.random.default_rng(seed)
    x, y, overlap_px = rng.integers((200, 150, 50), (350, 250, 150)).tolist()
    boxes = [
        Box(left, top, right - left, bottom - top)
        for left, right in ((0, x + overlap_px), (x, 660))
        for top, bottom in ((0, y + overlap_px), (y, 500))
    ]
    boxes = [boxes[index] for index in rng.permutation(4)]
    path = write_scenes(tmp_path / "a.ome.tif", crop_field(boxes), compression="jpeg")
    assert get_layout(path) == ([box[:2] for box in boxes], False)


@pytest.mark.parametrize("box", [Box(0, 0, 660, 500), Box(333, 111, 200, 150)], ids=["copy", "crop"])
def test_repeated_scene(tmp_path, box):
    assert np.array_equal(read_slide(write_scenes(tmp_path / "a.ome.tif", [FIELD, *crop_field([box])])), FIELD)


def test_overlap_beside_separate_scene(tmp_path):
    left, right = crop_field(HALVES)
    path = write_scenes(tmp_path / "a.ome.tif", [right, OTHER, left])
    assert get_layout(path) == ([(301, 0), (2048, 0), (0, 0)], True)


def test_similar_cores_stay_separate(tmp_path):
    cores = [simulate_slide((200, 200), [TissueDisc(100, 100, 90, 0.3)], seed=seed).pixels for seed in range(3)]
    corners, _ = get_layout(write_scenes(tmp_path / "a.ome.tif", cores))
    assert corners == [(0, 0), (2048, 0), (0, 2048)]


def test_other_stain_stays_separate(tmp_path):
    cores = [simulate_slide((200, 200), [TissueDisc(100, 100, 90, positive)]).pixels for positive in (0.05, 0.6)]
    assert get_layout(write_scenes(tmp_path / "a.ome.tif", cores)) == ([(0, 0), (2048, 0)], True)


def test_vsi_positions(tmp_path):
    pytest.importorskip("slideio")
    stacks = [("20x_01", 0, FIELD, 0.5), ("20x_02", 0, OTHER, 0.5)]
    path = write_vsi(tmp_path / "a.vsi", stacks, {"20x_01": (-9000, -500), "20x_02": (-9400, -450)})
    assert get_layout(path) == ([(800, 0), (0, 100)], False)


def test_vsi_overlap(tmp_path):
    pytest.importorskip("slideio")
    path = write_vsi(tmp_path / "a.vsi", [("20x", 0, rgb, 0.5) for rgb in crop_field(HALVES)])
    assert compute_mean_difference(read_slide(path), FIELD) < 3.5
