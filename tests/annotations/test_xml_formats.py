import math

import pytest

from countihc.annotations.regions import read_regions
from countihc.config.scoring import RegionRules
from countihc.errors import InputError


def make_square(left, top, side):
    return [(left, top), (left + side, top), (left + side, top + side), (left, top + side)]


def make_aperio_region(points, attributes='Type="0"', children=""):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
    return f"<Region {attributes}>{children}<Vertices>{vertices}</Vertices></Region>"


def make_aperio_xml(*layers):
    parts = [
        f'<Annotation Id="{index}" {attributes}><Regions>{regions_xml}</Regions></Annotation>'
        for index, (attributes, regions_xml) in enumerate(layers, 1)
    ]
    return f'<Annotations MicronsPerPixel="0.25">{"".join(parts)}</Annotations>'


def make_asap_annotation(points, group="None", name="Annotation 0", kind="Polygon"):
    coordinates = [f'<Coordinate Order="{index}" X="{x}" Y="{y}"/>' for index, (x, y) in enumerate(points)]
    shuffled = f"<Coordinates>{''.join(coordinates[1::2] + coordinates[::2])}</Coordinates>"
    return f'<Annotation Name="{name}" Type="{kind}" PartOfGroup="{group}">{shuffled}</Annotation>'


def make_asap_xml(*annotations, groups=""):
    body = f"<Annotations>{''.join(annotations)}</Annotations><AnnotationGroups>{groups}</AnnotationGroups>"
    return f'<?xml version="1.0"?>\n<ASAP_Annotations>{body}</ASAP_Annotations>'


def write_and_read_regions(tmp_path, text, encoding="utf-8", **rules):
    (tmp_path / "r.xml").write_text(text, encoding=encoding)
    return read_regions(tmp_path / "r.xml", RegionRules(**rules), bounds_origin=(100, 200))


def list_areas(regions):
    return [(region.kind, pytest.approx(region.shape.area, rel=1e-3)) for region in regions]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_aperio_shapes_and_classes(tmp_path, encoding):
    diagonal = [(0, 0), (20, 10)]
    attribute = '<Attributes><Attribute Name="1" Value="Control"/></Attributes>'
    text = make_aperio_xml(
        ('Name="Tumor"', "".join(make_aperio_region(diagonal, f'Type="{kind}"') for kind in (1, 2, 3, 4))),
        (
            'Name=""',
            make_aperio_region(make_square(0, 0, 3), 'Text="necrosis"')
            + make_aperio_region(make_square(0, 0, 4), children=attribute),
        ),
        ('Name="" Type="3"', make_aperio_region(make_square(0, 0, 99))),
    )
    expected = [("tumour", 200), ("tumour", 50 * math.pi), ("excluded", 9), ("control", 16)]
    assert list_areas(write_and_read_regions(tmp_path, text, encoding)) == expected


def test_aperio_negative_regions(tmp_path):
    def make_negative_region(*square_arguments):
        return make_aperio_region(make_square(*square_arguments), 'NegativeROA="1"')

    text = make_aperio_xml(
        (
            'Name="Tumor"',
            make_aperio_region(make_square(0, 0, 100))
            + make_negative_region(10, 10, 50)
            + make_aperio_region(make_square(20, 20, 5)),
        ),
        ('Name="Necrosis"', make_aperio_region(make_square(70, 70, 20)) + make_negative_region(75, 75, 10)),
        ('Name=""', make_negative_region(0, 90, 7)),
    )
    assert list_areas(write_and_read_regions(tmp_path, text)) == [
        ("tumour", 7500),
        ("tumour", 25),
        ("excluded", 300),
        ("excluded", 49),
    ]


def test_asap_groups_and_origin(tmp_path):
    text = make_asap_xml(
        make_asap_annotation([("0,5", 0), ("10,5", 0), ("10,5", 10), ("0,5", 10)]),
        make_asap_annotation(make_square(0, 0, 2), group="Exclusion", kind="Spline"),
        make_asap_annotation(make_square(0, 0, 3), group="Annotation Group 1"),
        make_asap_annotation(make_square(0, 0, 4), name="Necrosis", kind="Rectangle"),
        make_asap_annotation(make_square(0, 0, 5), group="Cells", kind="PointSet"),
        groups='<Group Name="Annotation Group 1" PartOfGroup="Control"/><Group Name="Control" PartOfGroup="None"/>',
    )
    regions = write_and_read_regions(tmp_path, text)
    assert list_areas(regions) == [("tumour", 100), ("excluded", 4), ("control", 9), ("excluded", 16)]
    assert regions[0].shape.bounds == (0.5, 0, 10.5, 10)


def test_unnamed_layers(tmp_path):
    text = make_aperio_xml(
        ('Name=""', make_aperio_region(make_square(0, 0, 5))), ('Name=""', make_aperio_region(make_square(0, 0, 2)))
    )
    with pytest.raises(InputError, match="both 'Layer 1' and 'Layer 2'"):
        write_and_read_regions(tmp_path, text)
    assert list_areas(write_and_read_regions(tmp_path, text, exclude=["Layer 2"])) == [("tumour", 25), ("excluded", 4)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_asap_xml(make_asap_annotation(make_square(0, 0, 5), group="_2")), "class '_2', which is unknown"),
        (make_asap_xml(make_asap_annotation(make_square("", "", "x"))), "cannot be read as Aperio"),
        (make_aperio_xml(('Name="Tumor"', make_aperio_region(make_square(0, 0, 5), 'Type="9"'))), "unknown type '9'"),
        (
            make_aperio_xml(('Name="Tumor"', make_aperio_region(make_square(0, 0, 5), 'Text="stroma"'))),
            "so that they agree",
        ),
        (make_aperio_xml(('Name="Tumor"', make_aperio_region(make_square(0, 0, 5))))[:-9], "cannot be read as Aperio"),
        ("<annotations/>", "root element is <annotations>"),
    ],
)
def test_invalid_file_message(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        write_and_read_regions(tmp_path, text)


def test_real_imagescope_file(shared):
    path = shared / "data/formats/monuseg-m42.xml"
    regions = read_regions(path, RegionRules(), bounds_origin=(0, 0))
    assert len(regions) == path.read_text().count("<Region ")
    assert regions[0].shape.area == pytest.approx(863, rel=0.02)  # The area that ImageScope states.
