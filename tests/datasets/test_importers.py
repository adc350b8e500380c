import json
import shutil
import sys

import cv2
import h5py
import numpy as np
import pytest

from countihc.datasets.field import PointKind
from countihc.datasets.importers import import_labels
from countihc.datasets.points import read_points
from countihc.datasets.sheet import read_labels
from countihc.errors import InputError
from countihc.preprocessing.stains import compute_optical_density, make_stain_basis, unmix_stains


@pytest.fixture
def source_directory(tmp_path):
    (tmp_path / "set").mkdir()
    return tmp_path / "set"


def import_single_image(format_name, source_directory):
    """Import the one image in `source_directory`, and return its label sheet row and its points."""
    output_directory = source_directory.parent / "output"
    import_labels(format_name, source_directory, mpp=0.25, output_directory=output_directory)
    (row,) = read_labels(output_directory / "labels.csv")
    return row, read_points(row.points)


def write_image(path, values=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), np.zeros((1000, 1000), np.uint8) + values)


def make_binary_mask():
    mask = np.zeros((1000, 1000), np.uint8)
    mask[10:20, 30:40] = mask[50:54, 0:4] = 255
    return mask


def test_pathonet(source_directory):
    write_image(source_directory / "Test/p7_01.jpg")
    cells = [{"x": 3, "y": 9, "label_id": label_id} for label_id in (3, 1)]
    (source_directory / "Test/p7_01.json").write_text(json.dumps(cells))
    row, points = import_single_image("pathonet", source_directory)
    assert row.split == "test"
    assert row.case == "test-p7"
    assert points.kinds.tolist() == [PointKind.POSITIVE, PointKind.OTHER]
    assert points.xy[0].tolist() == [3.5, 9.5]


def test_bcdata(source_directory):
    write_image(source_directory / "images/validation/0.png")
    for name, xy in (("positive", [[3, 9]]), ("negative", [])):
        class_directory = source_directory / "annotations/validation" / name
        class_directory.mkdir(parents=True)
        with h5py.File(class_directory / "0.h5", "w") as file:
            file["coordinates"] = xy
    row, points = import_single_image("bcdata", source_directory)
    assert row.split == "val"
    assert points.xy.tolist() == [[3.5, 9.5]]


def test_bcdata_without_h5py(source_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match=r"countihc\[bcdata\]"):
        import_single_image("bcdata", source_directory)
    assert list(source_directory.parent.iterdir()) == [source_directory]


def test_masks(source_directory):
    write_image(source_directory / "Slide_01/01_1.png")
    write_image(source_directory / "GT_01/01_1.png", make_binary_mask())
    _, points = import_single_image("masks", source_directory)
    assert points.xy.tolist() == [[35, 15], [2, 52]]


def test_lynsec_touching_instances(source_directory):
    instances = make_binary_mask()
    instances[10:20, 40:50] = 7
    np.save(source_directory / "a.npy", np.dstack([instances] * 5))
    _, points = import_single_image("lynsec", source_directory)
    assert [45, 15] in points.xy.tolist()


def test_monuseg_published_file(shared, source_directory):
    write_image(source_directory / "m42.tif")
    shutil.copy(shared / "data/formats/monuseg-m42.xml", source_directory / "m42.xml")
    expected_xy = read_points(shared / "data/he-monuseg/points/m42.csv").xy
    _, points = import_single_image("monuseg", source_directory)
    assert len(points.xy) == pytest.approx(len(expected_xy), rel=0.01)
    assert np.median(np.linalg.norm(points.xy[:, None] - expected_xy, axis=2).min(axis=1)) < 1.5


def test_deepliif_published_file(shared, source_directory):
    shutil.copy(shared / "data/formats/deepliif-strip.png", source_directory)
    row, points = import_single_image("deepliif", source_directory)
    dab = unmix_stains(compute_optical_density(cv2.imread(str(row.image))[..., ::-1].copy()), make_stain_basis())[
        ..., 1
    ]
    dab_at_points = dab[tuple(points.xy.astype(int).T[::-1])]
    assert np.median(dab_at_points[points.kinds == PointKind.POSITIVE]) > 0.3
    assert np.median(dab_at_points[points.kinds == PointKind.NEGATIVE]) < 0.3
