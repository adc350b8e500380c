"""Worksheet properties that python-calamine does not report: number formats, extent, and merged cells in ods."""

import io
import re
import shutil
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import odfdo

type CellIndex = tuple[int, int]  # Zero-based row and column.
type CellRange = tuple[CellIndex, CellIndex]  # The first and the last cell.

MAX_XLSX_BYTES = 1_000_000_000  # Uncompressed.
MAX_ODS_BYTES = 100_000_000  # Uncompressed. odfdo parses the whole XML, into about ten times its size in memory.
MAX_CELLS = 10_000_000
STRICT_NAMESPACE_PATTERN = re.compile(rb"http://purl\.oclc\.org/ooxml/(\w+)/")
TRANSITIONAL_NAMESPACE_TEMPLATE = rb"http://schemas.openxmlformats.org/\1/2006/"
XML_HEAD_BYTES = 1_000_000  # Covers the root element of any part, and the whole of a part that lists relationships.
# A token of a format code: quoted text, an escaped character, padding, a colour or locale, or any one character.
FORMAT_TOKEN_PATTERN = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]|.')


@dataclass
class SheetFormats:
    """The formats of one worksheet. `row_count` and `column_count` extend to its last cell with a value.

    `uncalculated_address` is the address of the first formula that was saved without its value.
    """

    format_codes: dict[CellIndex, str] = field(default_factory=dict)
    merged_ranges: list[CellRange] = field(default_factory=list)
    uncalculated_address: str | None = None
    row_count: int = 0
    column_count: int = 0

    @property
    def is_too_large(self) -> bool:
        """Whether the rectangle that python-calamine would allocate exceeds `MAX_CELLS`."""
        return self.row_count * self.column_count > MAX_CELLS

    def extend_to_cell(self, row: int, column: int) -> None:
        """Extend the worksheet's size to include the cell at the zero-based `row` and `column`."""
        self.row_count = max(self.row_count, row + 1)
        self.column_count = max(self.column_count, column + 1)


def format_number(value: float, format_code: str) -> str:
    """Return `value` unrounded, applying `format_code` only where that changes its meaning, as in 30% or 007."""
    tokens = FORMAT_TOKEN_PATTERN.findall(format_code.partition(";")[0])
    if "%" in tokens:
        return f"{value * 100:.12g}%"
    digit_count = tokens.count("0")
    is_padded = digit_count > 1 and not set(tokens) & set(".,#?E/")
    if not (is_padded and value >= 0 and float(value).is_integer()):
        return f"{value:.15g}"
    digits = str(int(value)).zfill(digit_count)
    surplus = len(digits) - digit_count
    digit_groups = iter([digits[: surplus + 1], *digits[surplus + 1 :]])
    visible_tokens = [token for token in tokens if token[0] not in "_*["]
    return "".join(
        next(digit_groups) if token == "0" else token.strip('"').removeprefix("\\") for token in visible_tokens
    )


def read_sheet_formats(content: bytes) -> dict[str, SheetFormats]:
    """Return the formats of each worksheet in the xlsx, ods or xls file `content`, by name.

    Raise `ValueError` if the file is corrupt or exceeds `MAX_XLSX_BYTES` or `MAX_ODS_BYTES`.
    """
    try:
        if not content.startswith(b"PK"):
            return _read_xls_formats(content)
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            is_ods = "content.xml" in archive.namelist()
            max_bytes = MAX_ODS_BYTES if is_ods else MAX_XLSX_BYTES
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise ValueError(f"unpacked, it is over the limit of {max_bytes // 10**6:,} MB")
            if is_ods:
                return _read_ods_formats(content)
            return _read_xlsx_formats(_convert_to_transitional(archive) if _is_strict(archive) else content)
    except ImportError:
        raise
    except Exception as error:  # noqa: BLE001  All three libraries raise arbitrary exceptions on a corrupt file.
        raise ValueError(str(error) or "it is damaged") from None


def _read_xls_formats(content: bytes) -> dict[str, SheetFormats]:
    import xlrd

    book = xlrd.open_workbook(file_contents=content, formatting_info=True, ragged_rows=True, logfile=io.StringIO())
    formats_by_sheet: dict[str, SheetFormats] = {}
    for sheet in book.sheets():
        formats = formats_by_sheet[sheet.name] = SheetFormats()
        for row in range(sheet.nrows):
            for column, cell in enumerate(sheet.row(row)):
                if cell.ctype == xlrd.XL_CELL_NUMBER:
                    number_format = book.format_map[book.xf_list[cell.xf_index].format_key]
                    formats.format_codes[row, column] = number_format.format_str or ""
    return formats_by_sheet


def _is_strict(archive: zipfile.ZipFile) -> bool:
    return "_rels/.rels" in archive.namelist() and bool(STRICT_NAMESPACE_PATTERN.search(archive.read("_rels/.rels")))


def _convert_to_transitional(archive: zipfile.ZipFile) -> bytes:
    """Return the Strict Open XML `archive` with the transitional namespaces, the only ones that openpyxl reads."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as converted:
        for name in archive.namelist():
            with archive.open(name) as source, converted.open(name, "w") as target:
                head = source.read(XML_HEAD_BYTES)
                target.write(STRICT_NAMESPACE_PATTERN.sub(TRANSITIONAL_NAMESPACE_TEMPLATE, head))
                shutil.copyfileobj(source, target)
    return buffer.getvalue()


def _read_xlsx_formats(content: bytes) -> dict[str, SheetFormats]:
    formats_by_sheet = {}
    formula_indices: dict[str, set[CellIndex]] = defaultdict(set)
    # openpyxl warns about each feature that it would drop when saving, and nothing is saved here.
    with warnings.catch_warnings(action="ignore"):
        for name, cells in _iterate_xlsx_sheets(content, data_only=False):
            formats = formats_by_sheet[name] = SheetFormats()
            for cell in cells:
                if cell.data_type == "f":
                    formula_indices[name].add((cell.row, cell.column))
                elif cell.value is not None:
                    _add_xlsx_cell(formats, cell)
        # openpyxl reports either a formula or its cached value, so formulas need a second pass.
        for name, cells in _iterate_xlsx_sheets(content, data_only=True) if formula_indices else ():
            if indices := formula_indices.get(name):
                formula_cells = (cell for cell in cells if (cell.row, cell.column) in indices)
                _add_xlsx_formula_values(formats_by_sheet[name], formula_cells)
    return formats_by_sheet


def _iterate_xlsx_sheets(content: bytes, *, data_only: bool) -> Iterator[tuple[str, Iterator[Any]]]:
    """Yield the name and a lazy iterator over the stored cells of each worksheet in `content`."""
    from openpyxl import load_workbook

    with closing(load_workbook(io.BytesIO(content), read_only=True, data_only=data_only, keep_links=False)) as book:
        for sheet in book.worksheets:
            yield sheet.title, _iterate_xlsx_cells(sheet)


def _iterate_xlsx_cells(sheet: Any) -> Iterator[Any]:
    from openpyxl.cell.read_only import EMPTY_CELL

    # Some writers declare wrong dimensions, to which openpyxl would truncate or pad the rows.
    sheet.reset_dimensions()
    for row_number, cells in enumerate(sheet.iter_rows(), start=1):
        if row_number > MAX_CELLS:  # openpyxl yields every absent row, so a corrupt row number needs a bound.
            raise ValueError(f"the tab {sheet.title!r} has over {MAX_CELLS:,} rows")
        yield from (cell for cell in cells if cell is not EMPTY_CELL)


def _add_xlsx_formula_values(formats: SheetFormats, cells: Iterator[Any]) -> None:
    for cell in cells:
        if cell.value is not None:
            _add_xlsx_cell(formats, cell)
        elif cell.data_type != "str":  # The type `str` marks a formula whose cached value is the empty string.
            formats.uncalculated_address = formats.uncalculated_address or cell.coordinate


def _add_xlsx_cell(formats: SheetFormats, cell: Any) -> None:
    index = (cell.row - 1, cell.column - 1)
    formats.extend_to_cell(*index)
    if cell.data_type == "n" and cell.has_style:
        formats.format_codes[index] = cell.number_format


def _read_ods_formats(content: bytes) -> dict[str, SheetFormats]:
    from odfdo import Cell, Document, Row
    from odfdo.security import security

    # The size is already checked, and odfdo would reject a valid table of repetitive rows for its compression ratio.
    security.max_uncompressed_size = MAX_ODS_BYTES
    security.max_compression_ratio = MAX_ODS_BYTES
    formats_by_sheet = {}
    for table in Document(io.BytesIO(content)).body.tables:
        formats = formats_by_sheet[table.name or ""] = SheetFormats()
        rows = range(0)
        # `Table.rows` and `Row.cells` expand repeats, and the padding of a worksheet can be 10**10 empty cells.
        for row in table.get_elements("descendant::table:table-row"):
            assert isinstance(row, Row)
            rows = range(rows.stop, rows.stop + max(1, row.repeated or 1))
            columns = range(0)
            for cell in row.children:
                if isinstance(cell, Cell):
                    columns = range(columns.stop, columns.stop + max(1, cell.repeated or 1))
                    if cell.type is not None:
                        _add_ods_cell(formats, cell, rows, columns)
    return formats_by_sheet


def _add_ods_cell(formats: SheetFormats, cell: odfdo.Cell, rows: range, columns: range) -> None:
    """Add `cell`, which is repeated over `rows` and `columns`, to `formats`."""
    formats.extend_to_cell(rows[-1], columns[-1])
    if formats.is_too_large:
        return
    _, row_span = cell.span_area()
    if row_span > 1:
        formats.merged_ranges += [((rows[0], column), (rows[0] + row_span - 1, column)) for column in columns]
    if format_code := _infer_ods_format_code(cell):
        formats.format_codes |= {(row, column): format_code for row in rows for column in columns}


def _infer_ods_format_code(cell: odfdo.Cell) -> str:
    """Return a format code that reproduces the displayed text of `cell`, which ods stores with the value."""
    if cell.type == "percentage":
        return "0%"
    if cell.type != "float":
        return ""
    displayed = "".join(paragraph.inner_text for paragraph in cell.get_elements("text:p"))
    digits = re.sub(r"\D", "", displayed)
    if not digits or float(digits) != float(cell.get_attribute_string("office:value") or "nan"):
        return ""
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}(\W\d{3})+", displayed) and "-" not in displayed
    return "" if is_grouped else "".join("0" if character.isdigit() else "\\" + character for character in displayed)
