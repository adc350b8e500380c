import csv

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from countihc.errors import InputError
from countihc.tma.core_map import read_core_map
from countihc.tma.names import compute_core_key, format_position_name, format_row_label, parse_label_number
from countihc.tma.orientation import ORIENTATIONS, apply_orientation, parse_orientation

EXPECTED_CONTENTS = {"A-1": "blank", "A-2": "P01", "A-3": "P01", "B-1": "P02", "B-2": "control", "B-3": "P03"}


def parse_map_text(tmp_path, text):
    path = tmp_path / "map.csv"
    path.write_text(text.replace(" / ", "\n") + "\n")
    return read_core_map(path)


def get_contents(core_map):
    return {position.name: position.case_id or position.kind for position in core_map.positions}


@pytest.mark.parametrize(
    "text",
    [
        ",1,2,3 / A,,P01,P01 / B,P02,control,P03",
        ",P01,P01 / P02,control,P03",
        "\tP01\tP01 / P02\tcontrol\tP03",
        "1,2,3 / ,P01,P01 / P02,control,P03",
        "A,,P01,P01 / B,P02,control,P03",
        "Row/Col;01;02;03 / a;-;P01;P01 / b;P02;Tonsil;P03",
        "TMA 7,Col 1,Col 2,Col 3 / Row A,empty,P01,P01 / Row B,P02,Liver (ctrl),P03",
        "Breast TMA 7,,, / Cut on 3 May: 4 µm,,, / ,,, / ,1,2,3 / A,X,P01,P01 / B,P02,CTRL 1,P03 / ,,, / X = no core",
        ",,,, / ,,1,2,3 / ,A,blank,P01,P01 / ,B,P02,marker,P03",
        "n/a,P01,P01,A / P02,control,P03,B / 1,2,3,",
        ",1,2,3, / A,,P01,P01,A / B,P02,control,P03,B / ,1,2,3,",
        ",1,2,3,,Legend / A,,P01,P01,,X = empty / B,P02,control,P03,,ctrl = tonsil",
        "Breast TMA 7 / ,P01,P01 / P02,control,P03 / / Note: cores are 1 mm",
        "Smith lab / ,P01,P01 / P02,control,P03",
        "BR-2024 / ,, / ,P01,P01 / P02,control,P03",
        "core,case_id / A-2,P01 / A-3,P01 / B-1,P02 / B-2,control / B-3,P03",
        "Case ID;Core / P03;b03 / ;A1 / P01;A 2 / P01;a3 / P02;B1 / tonsil;B2",
    ],
)
def test_map_layout_variants(tmp_path, text):
    core_map = parse_map_text(tmp_path, text)
    assert (get_contents(core_map), core_map.rows, core_map.columns) == (EXPECTED_CONTENTS, 2, 3)


def test_reversed_labels(tmp_path):
    core_map = parse_map_text(tmp_path, ",2,1 / B,P1,P2 / A,P3,P4")
    assert [(position.name, position.row, position.column, position.case_id) for position in core_map.positions] == [
        ("B-2", 0, 0, "P1"),
        ("B-1", 0, 1, "P2"),
        ("A-2", 1, 0, "P3"),
        ("A-1", 1, 1, "P4"),
    ]


def test_numbered_rows(tmp_path):
    assert get_contents(parse_map_text(tmp_path, ",A,B / 1,P1,P2 / 2,P3,P4")) == {
        "1-A": "P1",
        "1-B": "P2",
        "2-A": "P3",
        "2-B": "P4",
    }


def test_spacer_has_no_name(tmp_path):
    core_map = parse_map_text(tmp_path, ",1,2,,3 / A,P1,P2,,P3 / ,,,, / B,P4,P5,,P6")
    last = core_map.positions[-1]
    assert (len(core_map.positions), last.name, last.row, last.column) == (6, "B-3", 2, 3)


@pytest.mark.parametrize(
    ("text", "first_row"),
    [
        (",1,2,3 / A,1,2,3 / B,4,5,6", ["1", "2", "3"]),
        ("101,102,103 / 104,105,106", ["101", "102", "103"]),
        ("7,7,8 / 8,9,9", ["7", "7", "8"]),
        ("C1,C2,C3 / C4,C5,C6", ["C1", "C2", "C3"]),
        ("TMA 1,TMA 2,TMA 3 / TMA 4,TMA 5,TMA 6", ["TMA 1", "TMA 2", "TMA 3"]),
        ("case-A-1,case-A-2,case-A-3 / case-B-1,case-B-2,case-B-3", ["case-A-1", "case-A-2", "case-A-3"]),
        ("Patient 1,Patient 2,Patient 3 / Patient 4,Patient 5,Patient 6", ["Patient 1", "Patient 2", "Patient 3"]),
        (",1,2,3 / A,Liver 12,007,unknown / B,P4,P5,P6", ["Liver 12", "007", None]),
    ],
)
def test_ids_resembling_labels(tmp_path, text, first_row):
    core_map = parse_map_text(tmp_path, text)
    assert (core_map.rows, core_map.columns) == (2, 3)
    assert [(position.kind, position.case_id) for position in core_map.positions[:3]] == [
        ("case", case_id) for case_id in first_row
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3 / 4,5,6 / 7,8,9", "labels or case IDs"),
        ("Position,Patient / A1,P1 / A2,P2", "head its columns `core` and `case_id`"),
        (",1,2 / A,P1,ditto / B,P2,P3", "core A-2: a ditto mark"),
        (",1,2 / A,P1,FILL IN / B,P2,P3", "core A-2: the template is not filled in"),
        (",1,2 / A,P1,1.23457E+11 / B,P2,P3", "rounded"),
        (",1,2 / A,P1,P2 / B,P3,P4 / ,, / ,1,2 / A,P5,P6 / B,P7,P8", "more cores beyond"),
        (",1,2 / A,P1,P2 / ,P3,P4 / B,P5,P6", "'P3' is in a row or column that has no label"),
        ("core,case_id / A-1,P1 / a01,P2", "given to two cases"),
        ("Breast TMA 7", "holds no map"),
        (",".join(f"P{number}" for number in range(101)), "over the limit of 100"),
    ],
)
def test_invalid_map(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parse_map_text(tmp_path, text)


def test_workbook_merged_cells_and_tabs(tmp_path):
    workbook = openpyxl.Workbook()
    for line in (["Patient", "Age"], ["P01", 61], ["P02", 48]):
        workbook.active.append(line)
    tab = workbook.create_sheet("Map")
    for line in (["Breast TMA 7"], [None, 1, 2, 3], ["A", None, "P01"], ["B", "P02", "control", "P03"]):
        tab.append(line)
    tab.merge_cells("A1:D1")
    tab.merge_cells("C3:D3")
    workbook.save(path := tmp_path / "map.xlsx")
    assert get_contents(read_core_map(path)) == EXPECTED_CONTENTS

    workbook.copy_worksheet(tab)
    workbook.save(path)
    with pytest.raises(InputError, match="may both be maps"):
        read_core_map(path)


@pytest.mark.parametrize("filename", ["map.xlsx", "labelled grid.xlsx", "no label.xlsx"])
def test_workbook_name_is_irrelevant(tmp_path, filename):
    workbook = openpyxl.Workbook()
    for line in (["Site", "Age"], ["A1", "P01"], ["A2", "P02"], ["B1", "P03"]):
        workbook.active.append(line)
    tab = workbook.create_sheet("Map")
    for line in ([None, 1, 2, 3], ["A", None, "P01", "P01"], ["B", "P02", "control", "P03"]):
        tab.append(line)
    workbook.save(tmp_path / filename)
    assert get_contents(read_core_map(tmp_path / filename)) == EXPECTED_CONTENTS


@given(
    seed=st.integers(0, 10**6),
    size=st.tuples(st.integers(2, 28), st.integers(2, 30)),
    pattern=st.sampled_from(["P{:03}", "S21-{}", "1{:04}", "{:03}/19 B", "case {}"]),
    labels=st.tuples(st.booleans(), st.booleans()),
    title=st.sampled_from(["", "Colon TMA 2", "Block: 14, cut 2024-05-01"]),
    blank=st.sampled_from(["-", "x", "empty", "blank"]),
    separator=st.sampled_from(",;\t"),
)
def test_map_round_trip(tmp_path_factory, seed, size, pattern, labels, title, blank, separator):
    rng = np.random.default_rng(seed)
    cells = np.vectorize(pattern.format, otypes=[object])(rng.integers(1, 400, size))
    cells[rng.random(size) < 0.1] = blank
    cells[0, :2] = pattern.format(500)
    expected = {
        format_position_name(*index): "blank" if text == blank else text for index, text in np.ndenumerate(cells)
    }
    lines = [[format_row_label(row)] * labels[0] + list(line) for row, line in enumerate(cells)]
    heading = [[""] * labels[0] + list(range(1, size[1] + 1))] * labels[1]
    path = tmp_path_factory.mktemp("map") / "map.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([[title]] * bool(title) + heading + lines)
    assert get_contents(read_core_map(path)) == expected


def test_position_names():
    assert (format_position_name(0, 0), format_position_name(9, 15), format_position_name(26, 0)) == (
        "A-1",
        "J-16",
        "AA-1",
    )


@given(st.integers(0, 700), st.integers(0, 99))
def test_core_key_spellings(row, column):
    assert parse_label_number(format_row_label(row)) == row + 1
    assert compute_core_key(f"{format_row_label(row).lower()}{column + 1:03}") == compute_core_key(
        format_position_name(row, column)
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("As mapped", [[1, 2], [3, 4]]),
        ("Rotated 180°", [[4, 3], [2, 1]]),
        ("flip left-right", [[2, 1], [4, 3]]),
        ("mirrored vertically", [[3, 4], [1, 2]]),
        ("90 clockwise", [[3, 1], [4, 2]]),
        ("-90", [[2, 4], [1, 3]]),
        ("turned 90 degrees anticlockwise", [[2, 4], [1, 3]]),
        ("transposed", [[1, 3], [2, 4]]),
    ],
)
def test_orientation_spellings(text, expected):
    assert apply_orientation(np.array([[1, 2], [3, 4]]), parse_orientation(text)).tolist() == expected


def test_orientation_round_trip():
    assert tuple(map(parse_orientation, ORIENTATIONS)) == ORIENTATIONS


def test_orientation_ambiguous():
    with pytest.raises(InputError, match="use one of as_mapped"):
        parse_orientation("flipped")


def test_no_break_space_in_id(tmp_path):
    assert set(
        get_contents(parse_map_text(tmp_path, ",1,2 / A,S 12,S\N{NO-BREAK SPACE}12 / B,S 12,S 12")).values()
    ) == {"S 12"}
