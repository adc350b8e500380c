"""A TMA that is stored one core a scene."""

from types import SimpleNamespace

import pytest
import tifffile

from countihc.detection.tissue_detection import get_image_metadata
from countihc.io.files import compute_digest
from countihc.io.manifest import JobSignature
from countihc.preprocessing.tissue import MASK_MPP, Mask, segment_tissue
from countihc.records.slide_record import ImageMetadata, SlideRecord, write_record
from countihc.review.corrections import Corrections
from countihc.scoring.layout import RegionBuilder
from countihc.simulation import TissueDisc, simulate_slide
from countihc.slides.reader import open_slide
from countihc.study.legacy.counts import will_move_scenes
from countihc.tma.findings import UnpositionedScenes


@pytest.mark.parametrize(("has_positions", "expected"), [(True, []), (False, [UnpositionedScenes(4)])])
def test_scene_positions(tmp_path, has_positions, expected):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        for seed, (x, y) in enumerate([(0, 0), (600, 0), (600, 600), (0, 600)]):
            metadata = {"PhysicalSizeX": 1, "PhysicalSizeY": 1}
            metadata |= {"Plane": {"PositionX": [x], "PositionY": [y]}} if has_positions else {}
            tiff.write(
                simulate_slide((500, 500), [TissueDisc(250, 250, 220, 0.3)], mpp=1, seed=seed).pixels, metadata=metadata
            )
    (tmp_path / "map.csv").write_text(",1,2\nA,P1,P2\nB,P3,P4\n")
    with open_slide(tmp_path / "a.ome.tif") as slide:
        view, image = slide.view(MASK_MPP), get_image_metadata(slide)
        mask = Mask(segment_tissue(view.read_full_image()), view.downsample)
    method = SimpleNamespace(orientation="as_mapped", first_core=None)
    layouts = RegionBuilder(mask, image, method, regions=None, core_map=tmp_path / "map.csv")
    assert layouts(Corrections()).findings[:1] == expected


@pytest.mark.parametrize(
    ("has_unpositioned_scenes", "is_recount", "expected"),
    [(None, True, True), (None, False, False), (True, True, False)],
)
def test_a_recount_moves_earlier_scenes(tmp_path, has_unpositioned_scenes, is_recount, expected):
    params = {"fingerprint": "f", "code": "v1"}
    geometry = {"mpp": 1, "width": 9, "height": 9, "origin": (0, 0), "reader": "tifffile", "scenes": 2}
    record = SlideRecord(
        fingerprint="f", image=ImageMetadata(**geometry, has_unpositioned_scenes=has_unpositioned_scenes)
    )
    write_record(record, tmp_path, step="tile", job=JobSignature(key=compute_digest(params), code="v1"))
    assert will_move_scenes(tmp_path, params, is_recount=is_recount) == expected
