from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from countihc.config.training import LabelSet
from countihc.report.page_names import anonymise_set_names, get_page_identifier
from countihc.report.privacy import remove_directories


@given(st.lists(st.text("abcXYZ09 ()'-é", min_size=1, max_size=8), min_size=1, max_size=4))
def test_strip_known_path(directories):
    path = Path("/", *directories, "a b.csv")
    assert remove_directories(f"{path}, row 2: no class.", [path]) == "a b.csv, row 2: no class."


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Cannot open '/data/Smith/a.svs'.", "Cannot open 'a.svs'."),
        ("At 2 µm/px, and/or in `review/`.", "At 2 µm/px, and/or in `review/`."),
    ],
)
def test_strip_only_paths(message, expected):
    assert remove_directories(message, []) == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Cannot open /scans/Jane Doe/b.svs", "Cannot open b.svs"),
        ("/data/JaneDoe/b.dat is missing", "b.dat is missing"),
        ("/data/Jane Doe/b.dat is missing", "b.dat is missing"),
        ("error:/scans/JaneDoe/b.svs", "error:b.svs"),
        ("See `/scans/JaneDoe/b.svs`.", "See `b.svs`."),
        ("/data/a.mrxs has 2 µm/px", "a.mrxs has 2 µm/px"),
    ],
)
def test_strip_beside_known_path(message, expected):
    assert remove_directories(message, [Path("/data/a.mrxs"), None]) == expected


@pytest.mark.parametrize(
    ("identifier", "expected"),
    [("Smith/a.png", "a.png"), ("Smith\\a.png", "a.png"), ("/data/Smith", "a.png"), ("H123/24", "H123/24")],
)
def test_identifier_from_path(identifier, expected):
    assert get_page_identifier(identifier, Path("/data/Smith/a.png")) == expected


def test_set_names_numbered():
    label_sets = [LabelSet(path=path) for path in ("/Smith/labels.csv", "/data/site-b.csv", "/Jones/labels.csv")]
    assert anonymise_set_names(label_sets) == {"Smith": "Label set 1", "Jones": "Label set 2"}
