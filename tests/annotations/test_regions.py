import gzip
import json
import tracemalloc
import zipfile

import pytest
from helpers import write_json

from countihc.annotations import features, geojson
from countihc.annotations.regions import map_drawn_cores_to_cases, read_regions
from countihc.config.scoring import RegionRules
from countihc.errors import InputError
from countihc.simulation import make_box_feature
from countihc.tma.core_map import read_core_map

BOX = (0, 0, 10, 20)


def write_and_read_regions(tmp_path, content, **rules):
    return read_regions(write_json(tmp_path / "r.geojson", content), RegionRules(**rules), bounds_origin=(100, 200))


def test_containers_and_origins(tmp_path):
    feature = make_box_feature(BOX)
    for content in (feature, [feature], {"type": "FeatureCollection", "features": [feature]}):
        assert [(region.kind, region.shape.bounds) for region in write_and_read_regions(tmp_path, content)] == [
            ("tumour", (100, 200, 110, 220))
        ]
    assert write_and_read_regions(tmp_path, feature, origin="canvas")[0].shape.bounds == BOX
    (tmp_path / "r.geojson.gz").write_bytes(gzip.compress(json.dumps(feature).encode()))
    assert geojson.read_features(tmp_path / "r.geojson.gz")[0].geometry.area == 200


def test_class_kinds(tmp_path):
    expected_kinds = {"tumour": "tumour", "Tumor: Positive": "tumour", "Ignore*": "excluded", "NECROSIS": "excluded"}
    expected_kinds |= {"Tumor: Necrosis": "excluded", "Control": "control", "Stroma": "excluded"}
    annotations = [
        *(make_box_feature(BOX, name) for name in expected_kinds),
        make_box_feature(BOX, "Other", objectType="detection"),
    ]
    assert [
        region.kind for region in write_and_read_regions(tmp_path, annotations, exclude=["Necrosis", "Stroma"])
    ] == list(expected_kinds.values())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "no outline"),
        ([make_box_feature(BOX, "Stroma")], "'Stroma', which is unknown"),
        ([make_box_feature(BOX, "Region*")], "unknown"),
        ({"a": 1}, "does not hold GeoJSON"),
        (
            [make_box_feature(BOX, "Tumor") | {"geometry": {"type": "LineString", "coordinates": [[0, 0], [5, 5]]}}],
            "close it",
        ),
    ],
)
def test_invalid_file_message(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        write_and_read_regions(tmp_path, content)


def test_vertex_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "MAX_VERTICES", 4)
    with pytest.raises(InputError, match="limit of 4 vertices"):
        write_and_read_regions(tmp_path, make_box_feature(BOX))


def test_core_map_join(tmp_path):
    cores = write_and_read_regions(
        tmp_path, [make_box_feature(BOX, objectType="tmaCore", name=name) for name in ("A-1", "A-2")]
    )
    (path := tmp_path / "map.csv").write_text("Core;Case ID\na1;007\nA-2;008\n")
    assert map_drawn_cores_to_cases(read_core_map(path), cores) == {"A-1": "007", "A-2": "008"}
    path.write_text("core,case_id\nA-1,007\n")
    with pytest.raises(InputError, match="no row for the core 'A-2'"):
        map_drawn_cores_to_cases(read_core_map(path), cores)


def test_real_qupath_file(shared):
    regions = read_regions(shared / "data/formats/qupath/objects.geojson", RegionRules(), bounds_origin=(0, 0))
    assert [(region.region_id, region.kind, round(region.shape.area, -2)) for region in regions] == [
        ("ROI 1", "tumour", 5000),
        ("A-1", "core", 31400),
    ]


def make_feature(box=BOX, members=None, **properties):
    return {**make_box_feature(box), **(members or {}), "properties": properties}


def read_kinds(tmp_path, content, **rules):
    return [region.kind for region in write_and_read_regions(tmp_path, content, **rules)]


def test_zip_archive(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "r.geojson.zip", "w") as archive:
        archive.writestr("r.geojson", json.dumps(make_box_feature(BOX)))
        archive.writestr("__MACOSX/._r.geojson", "x")
    assert read_regions(path, RegionRules(), bounds_origin=(0, 0))[0].shape.bounds == BOX
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("other.geojson", "[]")
    with pytest.raises(InputError, match="holds 2 files"):
        read_regions(path, RegionRules(), bounds_origin=(0, 0))


def test_qupath_object_types(tmp_path):
    other_objects = [make_feature(object_type=name) for name in ("tile", "detection", "cell")]
    other_objects += [make_feature(members={"id": f"Path{name}Object"}) for name in ("Tile", "Detection", "Cell")]
    legacy_annotation = make_feature(
        members={"id": "PathAnnotationObject"}, measurements=[{"name": "Area", "value": float("nan")}]
    )
    assert read_kinds(tmp_path, [legacy_annotation, *other_objects]) == ["tumour"]
    cores = [
        make_feature(object_type="tma_core", name="A-1"),
        make_feature(members={"id": "TMACoreObject"}, name="A-2", isMissing=True),
    ]
    assert [(region.kind, region.missing) for region in write_and_read_regions(tmp_path, cores)] == [
        ("core", False),
        ("core", True),
    ]


@pytest.mark.parametrize("key", ["name", "label", "label_name", "className", "classification", "Group"])
def test_class_property_keys(tmp_path, key):
    labels = {"tumor": "tumour", "Necrosis 2": "excluded", "Positive ctrl": "control", "Ignore*": "excluded"}
    assert read_kinds(tmp_path, [make_feature(**{key: label}) for label in labels]) == list(labels.values())


def test_root_children(tmp_path):
    tumour = make_box_feature(BOX, "Tumor", childObjects=[make_box_feature(BOX, "Necrosis")])
    root = {"type": "Feature", "properties": {"objectType": "root", "childObjects": [tumour]}}
    assert read_kinds(tmp_path, root) == ["tumour", "excluded"]


def test_neutral_names(tmp_path):
    names = ["ROI 1", "B", "left half", "S21-1234", "ROI 1"]
    assert [
        (region.region_id, region.kind)
        for region in write_and_read_regions(tmp_path, [make_feature(name=name) for name in names])
    ] == [(name, "tumour") for name in [*names[:4], "ROI 1-5"]]
    assert read_kinds(tmp_path, make_feature(name="Invasive front"), tumour=["invasive front"]) == ["tumour"]


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (make_feature(name="Stroma"), "may not be tumour"),
        (make_feature(name="non-tumor"), "may not be tumour"),
        (make_feature(name="坏死"), "may not be tumour"),
        (make_feature(label=2), "class '2', which is unknown"),
        (make_feature(objectType="superpixel"), "unknown type"),
        (make_box_feature(BOX, "Tumor: DCIS"), "unknown"),
        (make_box_feature(BOX, "Hotspot"), "unknown"),
        (make_box_feature(BOX, "Tumor", name="Control"), "so that they agree"),
        (make_box_feature(BOX, "Tumor", name="normal mucosa"), "so that they agree"),
        (make_box_feature((0, 0, float("inf"), 5)), "not a number"),
    ],
)
def test_ambiguous_labels(tmp_path, feature, message):
    with pytest.raises(InputError, match=message):
        write_and_read_regions(tmp_path, [feature])


def test_cores_without_case(tmp_path):
    classes = {"A-1": "Tumor", "A-2": "Ignore*", "A-3": "Control", "A-4": None}
    cores = write_and_read_regions(
        tmp_path, [make_box_feature(BOX, kind, objectType="tmaCore", name=name) for name, kind in classes.items()]
    )
    assert [(region.kind, region.missing) for region in cores] == [
        ("core", False),
        ("core", True),
        ("control", False),
        ("core", False),
    ]
    (path := tmp_path / "map.csv").write_text("core,case_id\nA01,P1\nA02,P1\nA03,P1\nA04,?\n")
    assert map_drawn_cores_to_cases(read_core_map(path), cores) == {"A-1": "P1", "A-2": "P1", "A-4": ""}


def test_exported_tissue_precedence(tmp_path):
    exported = [make_box_feature((0, 0, 90, 90), "Tissue"), make_box_feature((0, 0, 5, 5), "Hotspot")]
    assert [region.shape.area for region in write_and_read_regions(tmp_path, exported)] == [8100]
    assert [
        region.shape.area for region in write_and_read_regions(tmp_path, [*exported, make_box_feature(BOX, "Tumor")])
    ] == [200]


@pytest.mark.parametrize(
    ("box", "correct_origin", "wrong_origin"),
    [((0, 0, 1000, 800), "bounds", "canvas"), ((500, 300, 1500, 1100), "canvas", "bounds")],
)
def test_origin_mismatch(tmp_path, box, correct_origin, wrong_origin):
    path = write_json(tmp_path / "r.json", make_box_feature(box))
    bounds = {"bounds_origin": (500, 300), "bounds_size": (1000, 800)}
    assert read_regions(path, RegionRules(origin=correct_origin), **bounds)[0].shape.bounds == (500, 300, 1500, 1100)
    with pytest.raises(InputError, match=f"set regions.origin to {correct_origin}"):
        read_regions(path, RegionRules(origin=wrong_origin), **bounds)


def test_annotation_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "MAX_ANNOTATIONS", 1)
    assert read_kinds(tmp_path, [make_feature(), make_feature(objectType="cell")]) == ["tumour"]
    with pytest.raises(InputError, match="limit of 1 outlines"):
        write_and_read_regions(tmp_path, [make_feature(), make_feature()])


def test_oversized_polygon_memory():
    content = b'{"type":"Polygon","coordinates":[[' + b"[1,2]," * 2_100_000 + b"[1,2]]]}"
    tracemalloc.start()
    with pytest.raises(InputError, match="limit of 2,000,000 vertices"):
        geojson.parse_geojson(content, "r.geojson", origin=(0, 0))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(content)
