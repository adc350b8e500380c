import csv
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from countihc.cohort.references import Reference
from countihc.cohort.sample_sheet import SampleSheetRow, list_rows, read_cohort
from countihc.config.settings import load_settings
from countihc.errors import InputError
from countihc.io.files import read_json, read_parquet, write_json, write_parquet
from countihc.io.tables import reader

VALID_SHEET = "path,slide_id,marker,mpp,reference\na.svs,007,ki67,0.25,12.5\nb.svs,b,pdl1,,\n"


def load_cohort(tmp_path, text, name="sheet.csv", **config):
    if text is not None:
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_cohort([(row, load_settings(config)) for row in list_rows(str(tmp_path / name))])


def summarize_entries(entries):
    return [
        (entry.path.name, entry.slide_id, entry.case_id, entry.marker, entry.mpp, entry.references["reference"])
        for entry in entries
    ]


EXPECTED = [("a.svs", "007", "007", "ki67", 0.25, Reference(12.5, 12.5)), ("b.svs", "b", "b", "pdl1", None, None)]


@pytest.mark.parametrize(
    "text",
    [
        VALID_SHEET,
        "\ufeff" + VALID_SHEET.replace("\n", "\r\n"),
        VALID_SHEET.replace(",", ";").replace("0.25", "0,25").replace("12.5", "12,5 %"),
        VALID_SHEET.replace(",", "\t"),
        VALID_SHEET.replace(",", " , "),
        VALID_SHEET.replace("path,slide_id", "Path,Slide ID").replace("ki67", "Ki-67").replace("pdl1", "PD-L1"),
        "Trial 4; batch 2\n\n" + VALID_SHEET.replace("\nb", "\n,,,,\n\nb") + "\n\n",
        VALID_SHEET + "Total,,,,12.5\n",
        "sep=;\n" + VALID_SHEET.replace(",", ";"),
        VALID_SHEET.replace("0.25", "0.25 µm").replace("pdl1,,", "pdl1,NA,n/a"),
    ],
)
def test_sheet_dialects(tmp_path, text):
    assert summarize_entries(load_cohort(tmp_path, text)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path\na.svs\n", "no marker"),
        ("file,marker\na.svs,ki67\n", "no header row"),
        ("path,marker\na.svs,cd8\n", "'cd8' is not a marker"),
        ("path,marker\na.svs,ki67\nx/a.tif,ki67\n", "row 3: the ID 'a'"),
        ("path,marker,mpp\na.svs,ki67,0,25\n", "more cells than the header"),
        ('path,marker,mpp\na.svs,ki67,"1,004"\n', "ambiguous"),
        ("path,marker,mpp\na.svs,ki67,40x\n", "not a number"),
        ("path,marker,reference\na.svs,ki67,120\n", "from 0 to 100"),
        ("path,marker,review\na.svs,ki67,maybe\n", "accept, reject"),
        ("path,marker,Marker\na.svs,ki67,er\n", "more than one column"),
        ("path,marker,region\na.svs,ki67,a.geojson\n", "Rename it `regions`"),
        ('path,marker,note\na.svs,ki67,"open\nb.svs,ki67,\n', "never closed"),
        ('path,marker,note\na.svs,ki67,"open', "line 2: a quotation mark is never closed"),
        ('path,note,marker\na.svs,"open,ki67\nb.svs,,ki67\nc.svs,"shut",ki67\n', "line 2: a quotation mark"),
        ('path,marker,note\na.svs,ki67,"open\nb.svs,ki67,5"\nc.svs,ki67,\n', "line 2: a quotation mark"),
        ('path,case_id,marker\na.svs,P1,ki67\nb.svs,",ki67\nc.svs,",ki67\n', "line 3.*ditto"),
        ('path,marker\na.svs,ki67\nb.svs,"\nc.svs,"\n', "line 3.*ditto"),
        ("path,marker\na.svs,ditto\n", "no row above"),
        ("path,marker\na.svs,ki67\nb\0.svs,ki67\n", "line 3 holds a NUL"),
        ("path,marker,case_id\na.svs,ki67,1.23457E+11\n", "has rounded"),
        ("path,marker,case_id\n1.svs,ki67,2\n2.svs,ki67,n/a\n", "row 3: the slide has no case_id"),
        ("path,marker,annotation\na.svs,ki67,a.xml\n", "Rename it `regions`"),
        ("path,marker,reference\na.svs,ki67,20-10\n", "rising range"),
        ("path,marker,reference\na.svs,ki67,<0\n", "rising range"),
        ("path,marker,reference\na.svs,ki67,20-Oct\n", "into a date"),
        ("path,marker\na.svs,PD-L1 SP142\n", "not a marker"),
        ("path,marker\na.svs,ER/PR\n", "not a marker"),
        ("path,marker\né.svs,ki67\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_invalid_sheet_message(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_cohort(tmp_path, text)


@pytest.mark.parametrize("text", ["1,234.5", "1.234,5", "1\xa0234,5", "1234,5", "1.2345e3", "１２３４．５", "1'234.5"])
def test_number_formats(tmp_path, text):
    assert reader.Row({"x": text}, "", tmp_path).parse_number("x") == 1234.5


def test_row_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ROWS", 1)
    with pytest.raises(InputError, match="limit of 1 rows"):
        load_cohort(tmp_path, VALID_SHEET)


def test_directory_input(tmp_path):
    names = "a.SVS b.ome.tif ._a.svs notes.txt c.mrxs c/Slidedat.ini c/x.jpg sub/d.png"
    names += " out/slides/x/tile.json out/slides/x/tissue.png"
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [entry.slide_id for entry in load_cohort(tmp_path, None, "", marker="ki67")] == ["a", "b", "c", "d"]


slide_ids = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1).map(lambda text: f"s{text}1")


@given(st.lists(slide_ids, min_size=1, max_size=5, unique=True), st.sampled_from(",;\t"))
def test_id_round_trip_and_slug(tmp_path, names, separator):
    with (tmp_path / "sheet.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, delimiter=separator).writerows([("path", "slide_id"), *(("a.svs", name) for name in names)])
    entries = load_cohort(tmp_path, None, marker="ki67")
    assert [entry.slide_id for entry in entries] == names
    assert len({entry.slug.lower() for entry in entries}) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9_.-]+", entry.slug) for entry in entries)


def test_slug_case_sensitivity(tmp_path):
    assert len({SampleSheetRow(tmp_path, name, name, "ki67").slug.lower() for name in ("a1", "A1", "a 1", "a-1")}) == 4


def test_ambiguous_decimal_mark(tmp_path):
    def parse_first_number(text):
        (tmp_path / "t.csv").write_text(text)
        return reader.read_table(tmp_path / "t.csv", required=["x", "y"])[0].parse_number("x")

    assert [parse_first_number(f"x;y\n{row}") for row in ("2.400;1.5", "2,400;1,5", "2 400;1,5", "2,400;1")] == [
        2.4,
        2.4,
        2400,
        2.4,
    ]
    for text in ("x;y\n2.400;1,5", "x;y\n2.400;1", "x\ty\n2,400\t1.5"):
        with pytest.raises(InputError, match="ambiguous"):
            parse_first_number(text)


@pytest.mark.parametrize("placeholder", ["-", "n/a", "N.A.", "?", "—", "Unknown", "#REF!", "TBD"])
def test_placeholder_case_id(tmp_path, placeholder):
    text = f"path,slide_id,case_id,regions,model\na.svs,-,{placeholder},-,-\nb.svs,n/a,{placeholder},n/a,\n"
    entries = load_cohort(tmp_path, text, marker="ki67")
    assert [(entry.case_id, entry.regions, entry.model) for entry in entries] == [
        ("a", None, "nuclear"),
        ("b", None, "nuclear"),
    ]


@pytest.mark.parametrize("ditto", ['""""', "''", "〃", "Ditto"])
def test_ditto_mark(tmp_path, ditto):
    text = f"path,case_id\na.svs,P1\nb.svs,{ditto}\nc.svs,P2\nd.svs,{ditto}\ne.svs,{ditto}\n"
    assert [entry.case_id for entry in load_cohort(tmp_path, text, marker="ki67")] == ["P1", "P1", "P2", "P2", "P2"]


@pytest.mark.parametrize("note", ["two\nlines", "ends in a break\n", "\nstarts with one", 'one, "two"\nthree'])
def test_multiline_cell(tmp_path, note):
    with (tmp_path / "sheet.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("path", "marker", "note"), ("a.svs", "ki67", note), ("b.svs", "ki67", "")])
    assert [entry.extra["note"] for entry in load_cohort(tmp_path, None)] == [note.strip(), ""]


@given(st.lists(st.sampled_from(["", "x", '"', '"x', 'x"', '"x"', '""']), min_size=12, max_size=12))
def test_unmatched_quotes(tmp_path, cells):
    lines = [f"{row_index}.svs,{','.join(cells[3 * row_index : 3 * row_index + 3])}\n" for row_index in range(4)]
    (tmp_path / "t.csv").write_text("path,a,b,c\n" + "".join(lines))
    try:
        rows = reader.read_table(tmp_path / "t.csv", required=["path"])
    except InputError as error:
        assert "quotation mark" in str(error) or "ditto" in str(error)
    else:
        assert [row.get_text("path") for row in rows] == ["0.svs", "1.svs", "2.svs", "3.svs"]


def test_latin_1_file_name(tmp_path):
    for name in (b"caf\xe9.svs", b"caf\xe8.svs"):
        (tmp_path / os.fsdecode(name)).touch()
    entries = load_cohort(tmp_path, None, "", marker="ki67")
    assert all(entry.path.is_file() for entry in entries)
    columns = {
        "id": [entry.slide_id for entry in entries],
        "file": [reader.escape_surrogates(entry.path.name) for entry in entries],
    }
    assert columns == {"id": [r"caf\xe8", r"caf\xe9"], "file": [r"caf\xe8.svs", r"caf\xe9.svs"]}
    write_parquet(tmp_path / "t.parquet", columns)
    write_json(tmp_path / "t.json", columns)
    assert read_parquet(tmp_path / "t.parquet").to_pydict() == read_json(tmp_path / "t.json") == columns


def test_marker_aliases():
    names = {"MIB-1": "ki67", "Ki-67 (clone MIB-1)": "ki67", "MKI67": "ki67", "MIB1 NET": "ki67_net", "PgR": "pr"}
    names |= {"ERα": "er", "Oestrogen receptor": "er", "PD-L1 22C3": "pdl1", "H and E": "he"}
    assert {raw_value: load_settings({}).resolve_marker_name(raw_value) for raw_value in names} == names
    assert load_settings({"markers": {"MIB1": {"pattern": "nuclear"}}}).resolve_marker_name("mib-1") == "MIB1"


@pytest.mark.parametrize(
    ("marker", "raw_value", "formatted", "value", "grade"),
    [
        ("ki67", "5", "5", 5, 0),
        ("ki67", "~30 %", "30", 30, 2),
        ("ki67", "<5", "<5", None, 0),
        ("ki67", "≤ 5%", "≤5", None, 0),
        ("ki67", "10-20", "10-20", None, 1),
        ("ki67", "5% – 30%", "5-30", None, 1),
        ("ki67", "20 to 40", "20-40", None, None),
        ("ki67", "<=30", "≤30", None, None),
        ("ki67", "High", "≥30", None, 2),
        ("ki67_net", "less than 3", "<3", None, 0),
        ("ki67_net", ">20", ">20", None, 2),
        ("ki67_net", ">=20", "≥20", None, None),
        ("ki67_net", "G2", "3-20", None, 1),
    ],
)
def test_reference_range_and_grade(tmp_path, marker, raw_value, formatted, value, grade):
    reference = load_cohort(tmp_path, f"path,reference\na.svs,{raw_value}\n", marker=marker)[0].references["reference"]
    assert (str(reference), reference.value) == (formatted, value)
    assert reference.get_grade(load_settings({}).markers[marker]) == grade


def test_mpp_source(tmp_path):
    entries = load_cohort(tmp_path, VALID_SHEET, mpp=0.5)
    assert [(entry.mpp, entry.mpp_from_sheet) for entry in entries] == [(0.25, True), (0.5, False)]
