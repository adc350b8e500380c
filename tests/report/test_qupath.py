import numpy as np
from helpers import make_point_nuclei
from hypothesis import given, settings
from hypothesis import strategies as st

from countihc.annotations.geojson import read_features
from countihc.annotations.regions import read_regions
from countihc.config.scoring import RegionRules
from countihc.detection.nuclei import Nuclei
from countihc.preprocessing.tissue import Mask
from countihc.records.slide_record import CoreLocation, Counts, Hotspot, ScoreMetadata
from countihc.report.qupath import write_geojson
from countihc.scoring.regions import partition_by_annotations
from countihc.tma.findings import UnclearLines

CLASSES = ["positive", "negative"]


@settings(max_examples=15)
@given(st.integers(0, 10_000), st.floats(5, 40))
def test_tissue_polygons_valid(tmp_path, seed, downsample):
    mask = Mask(np.uint8(np.random.default_rng(seed).random((30, 30)) < 0.55), downsample)
    write_geojson(tmp_path / "q.geojson", Nuclei.join([]), CLASSES, mask, None, origin=(13, 7))
    assert {feature.geometry.is_valid for feature in read_features(tmp_path / "q.geojson")} == {True}


def test_tissue_round_trip(tmp_path):
    labels = np.zeros((60, 90), np.uint8)
    labels[5:50, 5:40] = labels[20:, 60:] = 1
    mask = Mask(labels, 12.3)
    xy = np.random.default_rng(0).random((3000, 2)) * (90, 60)
    xy = xy[labels[xy[:, 1].astype(int), xy[:, 0].astype(int)] == 1] * mask.downsample
    cells = make_point_nuclei(xy, xy[:, 0] < 200)
    hotspot = Hotspot(x=200, y=200, radius=50, positive=0, cells=1)
    write_geojson(
        tmp_path / "q.geojson",
        cells,
        CLASSES,
        mask,
        ScoreMetadata(counts=Counts(cells=0, positive=0), regions=[], lost_mm2={}, hotspot=hotspot),
        origin=(30, 40),
    )
    regions = read_regions(tmp_path / "q.geojson", RegionRules(), bounds_origin=(30, 40))
    partition = partition_by_annotations(cells, mask, regions, mpp=0.65)
    assert len(partition.regions) == 2
    assert len(partition.nuclei) == len(cells)


def test_cores_round_trip_with_uncertain_grid(tmp_path):
    cores = [
        CoreLocation(name="A-1", kind="core", x=100, y=100, radius=60, case_id="one"),
        CoreLocation(name="A-2", kind="core", x=300, y=100, radius=60, case_id="two", missing=True),
        CoreLocation(name="A-3", kind="control", x=500, y=100, radius=60),
    ]
    scored = ScoreMetadata(
        counts=Counts(cells=0, positive=0), regions=[], lost_mm2={}, cores=cores, grid_doubts=[UnclearLines(3)]
    )
    mask, path = Mask(np.ones((20, 60), np.uint8), 10), tmp_path / "q.geojson"
    write_geojson(path, Nuclei.join([]), CLASSES, mask, scored, origin=(30, 40))
    regions = read_regions(path, RegionRules(), bounds_origin=(30, 40))
    actual = [(region.region_id, region.kind, region.missing, round(region.shape.centroid.x)) for region in regions]
    assert actual == [(core.name, core.kind, core.missing, core.x) for core in cores]
    assert '"Unconfirmed case ID": "one"' in path.read_text()
    assert '"Case ID"' not in path.read_text()
