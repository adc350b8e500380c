import datetime
import zipfile

import openpyxl
import pytest
import xlwt
from hypothesis import given
from hypothesis import strategies as st

from countihc.errors import InputError
from countihc.io.tables import workbook_formats
from countihc.io.tables.reader import read_table
from countihc.io.tables.workbook_formats import format_number

HEADER = ["path", "slide_id", "case_id", "reference"]
EXPECTED_ROWS = [["a.svs", "007", "P1", "30%"], ["b.svs", "123456789012", "P1", "0.3"]]


def read_cells(path):
    return [list(row.cells.values()) for row in read_table(path, required=["path"])]


def write_xlsx(path, modify=lambda book: None):
    book = openpyxl.Workbook()
    for row in (["Trial"], [], HEADER, ["a.svs", 7, "P1", 0.3], ["b.svs", 123456789012, None, 0.3]):
        book.active.append(row)
    book.active["B4"].number_format, book.active["D4"].number_format = "000", "0%"
    book.active.merge_cells("A1:D1")
    book.active.merge_cells("C4:C7")
    modify(book)
    book.save(path)
    return path


def write_xls(path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Slides")
    for column, name in enumerate(HEADER):
        sheet.write(1, column, name)
    cells = [(2, 0, "a.svs", ""), (2, 1, 7, "000"), (2, 3, 0.3, "0%")]
    cells += [(3, 0, "b.svs", ""), (3, 1, 123456789012, ""), (3, 3, 0.3, "")]
    for row, column, value, format_code in cells:
        sheet.write(row, column, value, xlwt.easyxf(num_format_str=format_code or "General"))
    sheet.write_merge(2, 3, 2, 2, "P1")
    book.save(path)
    return path


def write_ods(path, extra_rows=""):
    def make_cell(displayed, value_type="string", value=None, attributes=""):
        value_attribute = "" if value is None else f'office:value="{value}"'
        attributes += f' office:value-type="{value_type}" {value_attribute}'
        return f"<table:table-cell {attributes}><text:p>{displayed}</text:p></table:table-cell>"

    merged = make_cell("P1", attributes='table:number-rows-spanned="2"')
    rows = [
        "".join(map(make_cell, HEADER)),
        make_cell("a.svs") + make_cell("007", "float", 7) + merged + make_cell("30%", "percentage", 0.3),
        make_cell("b.svs")
        + make_cell("1.23E+11", "float", 123456789012)
        + "<table:covered-table-cell/>"
        + make_cell("0,3", "float", 0.3),
    ]
    empty = '<table:table-row table:number-rows-repeated="{}"><table:table-cell table:number-columns-repeated="16384"/>'
    body = empty.format(2) + "</table:table-row>" + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    body += empty.format(1_048_571) + "</table:table-row>" + extra_rows
    namespaces = " ".join(
        f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix}:1.0"' for prefix in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {namespaces}><office:body><office:spreadsheet><table:table table:name="Slides">'
            f"{body}</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return path


WRITERS = {"s.xlsx": write_xlsx, "s.xls": write_xls, "s.ods": write_ods}


@pytest.mark.parametrize("name", WRITERS)
def test_formats_and_merged_cells(tmp_path, name):
    assert read_cells(WRITERS[name](tmp_path / name)) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("value", "format_code", "expected"),
    [
        (0.125, "0%", "12.5%"),
        (30, '0"%"', "30"),
        (30, r"0\%", "30"),
        (7, '"P"000', "P007"),
        (210042, r"00\-0000", "21-0042"),
        (12345, "000", "12345"),
        (0.2527, "0.00", "0.2527"),
        (2400, "#,##0.00", "2400"),
    ],
)
def test_format_number(value, format_code, expected):
    assert format_number(value, format_code) == expected


def add_worksheet(state, rows=(HEADER, ["old.svs"])):
    def modify(book):
        sheet = book.create_sheet("Old", 0)
        for row in rows:
            sheet.append(row)
        sheet.sheet_state = state
        book.active = 1

    return modify


def set_cell(address, value):
    return lambda book: book.active.__setitem__(address, value)


@pytest.mark.parametrize(
    "modify", [add_worksheet("hidden"), add_worksheet("visible", [["Notes"]]), add_worksheet("visible", [HEADER])]
)
def test_skipped_worksheets(tmp_path, modify):
    assert read_cells(write_xlsx(tmp_path / "s.xlsx", modify)) == EXPECTED_ROWS


@pytest.mark.parametrize(("value", "expected"), [("#DIV/0!", "#DIV/0!"), (datetime.date(2024, 10, 20), "2024-10-20")])
def test_error_and_date_cells(tmp_path, value, expected):
    assert read_cells(write_xlsx(tmp_path / "s.xlsx", set_cell("D5", value)))[1][3] == expected


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (add_worksheet("visible"), "'Old' and 'Sheet' both hold a table"),
        (set_cell("XFD1048576", "x"), "row 1,048,576 and column 16,384"),
        (set_cell("D5", "=D4"), "formula in cell D5"),
    ],
)
def test_invalid_workbook_message(tmp_path, modify, message):
    with pytest.raises(InputError, match=message):
        read_cells(write_xlsx(tmp_path / "s.xlsx", modify))


@pytest.mark.parametrize("name", WRITERS)
@given(retained_fraction=st.floats(0, 0.5))
def test_truncated_workbook(tmp_path, name, retained_fraction):
    path = tmp_path / name
    content = (path if path.exists() else WRITERS[name](path)).read_bytes()
    (truncated_path := tmp_path / f"cut-{name}").write_bytes(content[: int(retained_fraction * len(content))])
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        read_cells(truncated_path)


def replace_in_archive(path, replacements):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for old, new in replacements.items():
        assert any(old in content for content in members.values())
        members = {name: content.replace(old, new) for name, content in members.items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("formula_cell", "expected"),
    [(b"><f>1/4</f><v>0.25</v>", "25%"), (b' t="str"><f>1/4</f><v></v>', "")],
)
def test_xlsx_cached_formula_value(tmp_path, formula_cell, expected):
    path = write_xlsx(tmp_path / "s.xlsx", set_cell("D4", "=1/4"))
    replace_in_archive(path, {b"><f>1/4</f><v></v>": formula_cell})
    assert read_cells(path)[0][3] == expected


def test_xlsx_wrong_dimensions(tmp_path):
    path = replace_in_archive(write_xlsx(tmp_path / "s.xlsx"), {b'ref="A1:D7"': b'ref="A1:A1"'})
    assert read_cells(path) == EXPECTED_ROWS


def convert_to_strict(path):
    transitional, strict = b"http://schemas.openxmlformats.org/", b"http://purl.oclc.org/ooxml/"
    replacements = {
        transitional + b"spreadsheetml/2006/": strict + b"spreadsheetml/",
        transitional + b"officeDocument/2006/": strict + b"officeDocument/",
        transitional + b"drawingml/2006/": strict + b"drawingml/",
        b"<workbook ": b'<workbook conformance="strict" ',
        b"<workbookPr/>": b'<workbookPr dateCompatibility="0"/>',
        b"<left/><right/>": b"<start/><end/>",
    }
    return replace_in_archive(path, replacements)


def test_xlsx_strict_formats(tmp_path):
    assert read_cells(convert_to_strict(write_xlsx(tmp_path / "s.xlsx"))) == EXPECTED_ROWS


def test_xlsx_strict_large_worksheet(tmp_path):
    padding = b" " * workbook_formats.XML_HEAD_BYTES
    path = replace_in_archive(write_xlsx(tmp_path / "s.xlsx"), {b"<sheetData>": b"<sheetData>" + padding})
    assert read_cells(convert_to_strict(path)) == EXPECTED_ROWS


def test_xlsx_strict_iso_date(tmp_path):
    def add_iso_date(book):
        book.iso_dates = True
        book.active["D5"] = datetime.date(2024, 10, 20)

    assert read_cells(convert_to_strict(write_xlsx(tmp_path / "s.xlsx", add_iso_date)))[1][3] == "2024-10-20"


def test_ods_cell_limit(tmp_path):
    cell = '<table:table-cell table:number-columns-repeated="100" office:value-type="percentage" office:value="1"/>'
    path = write_ods(tmp_path / "s.ods", f"<table:table-row>{cell}</table:table-row>")
    with pytest.raises(InputError, match="row 1,048,577 and column 100,"):
        read_cells(path)


@pytest.mark.parametrize(("name", "limit_name"), [("s.xlsx", "MAX_XLSX_BYTES"), ("s.ods", "MAX_ODS_BYTES")])
def test_uncompressed_size_limit(tmp_path, monkeypatch, name, limit_name):
    monkeypatch.setattr(workbook_formats, limit_name, 100)
    with pytest.raises(InputError, match="unpacked, it is over the limit"):
        read_cells(WRITERS[name](tmp_path / name))
