import cv2
import numpy as np
import pytest
from helpers import write_json
from hypothesis import given
from hypothesis import strategies as st

from countihc.datasets import fields
from countihc.datasets.field import Field
from countihc.datasets.sheet import read_labels
from countihc.errors import InputError
from countihc.preprocessing.stains import convert_to_rgb, make_stain_basis
from countihc.simulation import make_box_feature
from countihc.training.augment.crop import extract_random_crop


def test_large_image_needs_annotated_area(slide, tmp_path, monkeypatch):
    monkeypatch.setattr(fields, "MAX_WHOLE_IMAGE_MM2", 1)
    geometry = {"type": "MultiPoint", "coordinates": [[900, 950], [50, 50]]}
    cells = make_box_feature((0,) * 4, "Tumor: Positive") | {"geometry": geometry}
    write_json(tmp_path / "points.geojson", [cells, make_box_feature((800, 800, 1200, 1000), "Fully marked")])
    (tmp_path / "labels.csv").write_text(f"image,points,case,split\n{slide[0]},points.geojson,c,train")
    (row,) = read_labels(tmp_path / "labels.csv")
    (field,) = fields.read_fields(row, mpp=1)
    assert field.annotated_mask.sum() == 200 * 100
    assert field.xy.tolist() == [[82, 107]]
    write_json(tmp_path / "points.geojson", [cells])
    with pytest.raises(InputError, match="learned as background"):
        fields.read_fields(row, mpp=1)


@given(st.integers(0, 1000), st.floats(0.75, 1.35), st.sampled_from([0.5, 0.74, 1.2]), st.floats(0.9, 1.1))
def test_crop_aligns_points_with_pixels(seed, mpp, field_mpp, stretch):
    pixels = np.full((200, 240, 3), 255, np.uint8)
    pixels[88:94, 128:134] = 55
    annotated_mask = np.ones((200, 240), np.uint8)
    field = Field(
        pixels, field_mpp, np.array([[131.0, 91]]), np.zeros(1, int), annotated_mask, (255,) * 3, make_stain_basis()
    )
    crop = extract_random_crop(
        field, np.random.default_rng(seed), side_px=96, mpp=mpp, stretch=stretch, near_xy=field.xy[0]
    )
    for xy in crop.xy[(np.abs(crop.xy - 48) < 38).all(axis=1)]:
        moments = cv2.moments(255 - convert_to_rgb(cv2.transform(crop.stains, crop.basis))[..., 0])
        assert np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5 == pytest.approx(xy, abs=0.2)
        assert moments["m00"] / 200 == pytest.approx((6 * field_mpp / mpp) ** 2, rel=0.1)
