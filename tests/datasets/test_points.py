import pytest

from countihc.datasets.field import PointKind
from countihc.datasets.points import parse_point_kind, read_points
from countihc.errors import InputError


def test_class_names():
    expected = {"Tumor: Positive": 0, "POSITIVE": 0, "Tumor: 2+": 0, "Negative": 1, "Tumor": 2, "Stroma: Positive": 3}
    assert {name: parse_point_kind(name, "") for name in expected} == expected


@pytest.mark.parametrize("name", ["", "Mitosis"])
def test_unknown_class(name):
    with pytest.raises(InputError, match="class"):
        parse_point_kind(name, "")


@pytest.mark.parametrize(
    "text",
    ["x\ty\tclass\t\n12.5\t30.0\tTumor: Positive\n", "Cells\nX;Y;Class\n\n12,5;30;Positive\n"],
    ids=["QuPath TSV", "decimal comma"],
)
def test_delimited_formats(tmp_path, text):
    (tmp_path / "points.tsv").write_text(text)
    points = read_points(tmp_path / "points.tsv", origin=(100, 0))
    assert points.xy.tolist() == [[112.5, 30]]
    assert points.kinds.tolist() == [PointKind.POSITIVE]
