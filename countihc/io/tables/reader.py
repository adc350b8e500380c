"""Reading of text tables and workbooks, with any separator, letter case, title rows and empty rows."""

import csv
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from countihc.errors import InputError
from countihc.io.tables import delimited

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
MAX_ROWS = 1_000_000
MAX_BYTES = 100_000_000
MAX_HEADER_ROW = 50
BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "--", "---", "–", "—", "n.a.", "n.a", "<na>", "\\n"}
# Normalized placeholders for a missing ID. Punctuation alone normalizes to the empty string.
PLACEHOLDERS = {
    *("", "na", "nan", "null", "none", "nil", "nd", "nk", "tbd", "tbc", "xx", "xxx", "same"),
    *("unknown", "unk", "missing", "pending", "blank", "empty", "notavailable", "notapplicable", "notknown"),
}
DITTO_MARKS = {'"', '""', "''", "“", "”", "„", "″", "〃", '-"-', "ditto", "idem", "do.", "as above", "same as above"}
# Either 1.234 or 1234, depending on the table's decimal mark.
AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?!\d)")
DECIMAL_NUMBER_PATTERN = re.compile(r"[+-]?\d*([.,])\d+(?: ?(?:%|px|[uµμ]m))?")
GROUPED_NUMBER_PATTERN = re.compile(r"([+-]?[1-9]\d{0,2}([., '’])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d+)?")
TOTAL_LABELS = {"total", "totals", "grandtotal", "sum", "mean", "average"}
FORMULA_ERROR_PATTERN = re.compile(r"#[A-Z/0]+[!?]")
# Text pasted from a web page or a file dialog may contain zero-width characters and direction marks.
INVISIBLE_CHARACTERS = "\u200b\u200e\u200f\u202a\u202c\u2060\ufeff"


def normalize_name(name: str) -> str:
    """Return `name` without case, spaces or punctuation: `Ki-67` becomes `ki67`."""
    return re.sub(r"[\W_]", "", name.casefold())


def escape_surrogates(name: object) -> str:
    """Return `name`, a path or message, as valid UTF-8 text: a Latin-1 `é` in a file name becomes `\\xe9`."""
    return str(name).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


@dataclass(frozen=True)
class Row:
    """One row's text by column name. Messages cite `source_location`, and paths are relative to `directory`."""

    cells: dict[str, str]
    source_location: str
    directory: Path
    decimal_comma: bool = False

    def get_text(self, column: str) -> str:
        """Return the cell in `column`, or an empty string if there is no such column."""
        return self.cells.get(column, "")

    def get_nonblank_text(self, column: str) -> str:
        """Return the cell in `column`, or an empty string for a blank value such as `-` or `n/a`."""
        text = self.get_text(column)
        return "" if text.casefold() in BLANKS else text

    def get_identifier(self, column: str) -> str:
        """Return the ID in `column`, or an empty string for a placeholder, which would pool unrelated rows."""
        # A no-break space would otherwise split one case into two IDs.
        text = self.get_text(column).replace("\N{NO-BREAK SPACE}", " ")
        if re.fullmatch(r"\d([.,]\d+)?E\+\d\d", text, flags=re.IGNORECASE):
            raise InputError(
                f"{self.source_location}: {column} is {text!r}, a long number that a spreadsheet has rounded. "
                "Format the column as text, and type the IDs again."
            )
        return "" if normalize_name(text) in PLACEHOLDERS or FORMULA_ERROR_PATTERN.fullmatch(text) else text

    def get_path(self, column: str) -> Path | None:
        """Return the path in `column`, relative to the table, or None if it is blank. It may use backslashes."""
        if not (text := self.get_nonblank_text(column)):
            return None
        path = self.directory / text
        return self.directory / text.replace("\\", "/") if "\\" in text and not path.exists() else path

    def parse_number(self, column: str, *, unit: str = "") -> float | None:
        """Return the number in `column`, without a suffix that matches the pattern `unit`, or None if it is blank."""
        if not (text := self.get_nonblank_text(column)):
            return None
        normalized = unicodedata.normalize("NFKC", text).replace("−", "-")
        digits = re.sub(rf"(?:{unit})$", "", normalized, flags=re.IGNORECASE).rstrip()
        if ambiguous := AMBIGUOUS_NUMBER_PATTERN.fullmatch(digits):
            if ambiguous[1] != ("," if self.decimal_comma else "."):
                raise InputError(
                    f"{self.source_location}: {column} is {text!r}, which is ambiguous. "
                    "Use one decimal mark throughout, and no thousands separator."
                )
        elif grouped := GROUPED_NUMBER_PATTERN.fullmatch(digits):
            digits = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
        if not re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", digits):
            raise InputError(f"{self.source_location}: {column} is {text!r}, which is not a number.")
        if not math.isfinite(value := float(digits.replace(",", "."))):
            raise InputError(f"{self.source_location}: {column} is {text!r}, which is too large.")
        return value


def read_table(path: Path, *, required: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """Return the rows of the table at `path`, below the header that has the `required` columns.

    The `required` and `optional` columns get their canonical names. A ditto mark is replaced by the cell above.
    """
    read_rows = _read_workbook_rows if path.suffix.lower() in WORKBOOK_SUFFIXES else _read_text_rows
    with _convert_read_errors(path):
        lines, separator = read_rows(path, required)
        cells_by_row = _parse_rows(path, iter(lines), required, optional)
    decimal_comma = separator is not None and _has_decimal_comma(cells_by_row.values(), separator)
    directory, source = path.absolute().parent, escape_surrogates(path)
    return [Row(cells, f"{source}, row {number}", directory, decimal_comma) for number, cells in cells_by_row.items()]


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    """Validate the size of `path`, and convert errors that the block raises while reading it to `InputError`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB for a table.")
        yield
    except (OSError, csv.Error) as error:
        raise InputError(f"{path} cannot be read as a table: {error}") from None


def has_table(path: Path, *, required: Sequence[str]) -> bool:
    """Return whether the text file or a visible worksheet at `path` has a header with the `required` columns."""
    with _convert_read_errors(path):
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            from countihc.io.tables.workbook import read_worksheets

            return any(_find_header(sheet.lines, required) for sheet in read_worksheets(path) if not sheet.is_hidden)
        text = delimited.read_text(path)
        return any(_find_header(delimited.split_rows(text, separator), required) for separator in delimited.SEPARATORS)


def read_grids(path: Path, *, max_cells: int) -> dict[str, list[list[str]]]:
    """Return each visible, non-empty worksheet at `path` as a rectangular grid of at most `max_cells`, by name.

    A text file is one worksheet with an empty name. A merged cell's text is copied to every cell that it covers.
    """
    with _convert_read_errors(path):
        sheets = (
            _read_worksheet_grids(path) if path.suffix.lower() in WORKBOOK_SUFFIXES else {"": _read_text_grid(path)}
        )
    grids = {}
    for name, lines in sheets.items():
        non_empty_rows = [row for row, line in enumerate(lines) if any(line)]
        if not non_empty_rows:
            continue
        height = non_empty_rows[-1] + 1
        width = max(column for row in non_empty_rows for column, cell in enumerate(lines[row]) if cell) + 1
        if height * width > max_cells:
            raise InputError(f"{path} has {height:,} rows by {width:,} columns, over the limit of {max_cells:,} cells.")
        grids[name] = [[*map(_trim_cell, line[:width]), *[""] * (width - len(line))] for line in lines[:height]]
    return grids


def _read_worksheet_grids(path: Path) -> dict[str, list[list[str]]]:
    from countihc.io.tables.workbook import read_worksheets

    sheets = [sheet for sheet in read_worksheets(path) if not sheet.is_hidden]
    for sheet in sheets:
        _validate_formula_values(path, sheet.uncalculated_address)
        for (top, left), (bottom, right) in sheet.merged_ranges:
            if top < len(sheet.lines) and left < len(sheet.lines[top]):
                for line in sheet.lines[top : bottom + 1]:
                    line[left : right + 1] = [sheet.lines[top][left]] * len(line[left : right + 1])
    return {sheet.name: sheet.lines for sheet in sheets}


def _read_text_grid(path: Path) -> list[list[str]]:
    """Return the rows of `path`, split at the separator that occurs in the most rows. Cells may contain the others."""
    text = delimited.read_text(path)
    # Excel reads the separator from a first line of this form.
    if declaration := re.match(r'"?sep=(.)"?\n', text):
        text = text[declaration.end() :]
    widths = {
        mark: [len(cells) for cells in islice(delimited.split_rows(text, mark), 1000)] for mark in delimited.SEPARATORS
    }
    separator = max(widths, key=lambda mark: sum(width > 1 for width in widths[mark]))
    return list(delimited.split_rows_strictly(path, text, separator, column_count=max(widths[separator], default=1)))


def _validate_formula_values(path: Path, uncalculated_address: str | None) -> None:
    if uncalculated_address:
        raise InputError(
            f"{path}: the formula in cell {uncalculated_address} has no stored value. "
            "Open the file in a spreadsheet program, and save it."
        )


def _has_decimal_comma(rows: Iterable[dict[str, str]], separator: str) -> bool:
    """Return whether the decimal mark is the comma: from the numbers in `rows`, or else from `separator`."""
    marks = {
        number[1]
        for cells in rows
        for cell in cells.values()
        if (number := DECIMAL_NUMBER_PATTERN.fullmatch(cell)) and not AMBIGUOUS_NUMBER_PATTERN.match(cell)
    }
    return marks == {","} if len(marks) == 1 else separator == ";"


def _find_header(lines: Iterable[list[str]], required: Sequence[str]) -> tuple[int, list[str]] | None:
    """Return the one-based row number and the cells of the first of `lines` that has the `required` columns."""
    required_names = {normalize_name(name) for name in required}
    for row_number, cells in enumerate(islice(lines, MAX_HEADER_ROW), start=1):
        if required_names <= {normalize_name(cell) for cell in cells}:
            return row_number, cells
    return None


def _make_missing_header_error(path: Path, required: Sequence[str]) -> InputError:
    return InputError(f"{path} has no header row with the columns: {', '.join(required)}.")


def _read_text_rows(path: Path, required: Sequence[str]) -> tuple[Iterable[list[str]], str | None]:
    """Return the rows of `path`, split at the separator that gives the widest header, and that separator."""
    text = delimited.read_text(path)
    widths = {}
    for separator in delimited.SEPARATORS:
        if header_match := _find_header(delimited.split_rows(text, separator), required):
            widths[separator] = len(header_match[1])
    if not widths:
        raise _make_missing_header_error(path, required)
    separator = max(widths, key=widths.__getitem__)
    return delimited.split_rows_strictly(path, text, separator, column_count=widths[separator]), separator


def _read_workbook_rows(path: Path, required: Sequence[str]) -> tuple[Iterable[list[str]], str | None]:
    """Return the rows of the one visible worksheet at `path` that has the table, and None as the separator."""
    from countihc.io.tables.workbook import read_worksheets

    sheets = [
        (sheet, header_match[0])
        for sheet in read_worksheets(path)
        if (header_match := _find_header(sheet.lines, required))
    ]
    if not sheets:
        raise _make_missing_header_error(path, required)
    visible = [(sheet, header_row) for sheet, header_row in sheets if not sheet.is_hidden]
    if not visible:
        raise InputError(f"{path}: the table is only on the hidden tab {sheets[0][0].name!r}. Unhide it to use it.")
    non_empty = [sheet for sheet, header_row in visible if any(map(any, sheet.lines[header_row:]))]
    if len(non_empty) > 1:
        raise InputError(
            f"{path}: the tabs {non_empty[0].name!r} and {non_empty[1].name!r} both hold a table. "
            "Put all the rows on one tab, or hide the tab that is not meant."
        )
    sheet = non_empty[0] if non_empty else visible[0][0]
    _validate_formula_values(path, sheet.uncalculated_address)
    return sheet.lines, None


def _trim_cell(cell: str) -> str:
    return cell.strip().strip(INVISIBLE_CHARACTERS).strip()


def _get_column_names(path: Path, cells: list[str], canonical_names: Sequence[str]) -> list[str]:
    canonical_by_normalized = {normalize_name(name): name for name in canonical_names}
    names = [canonical_by_normalized.get(normalize_name(cell), _trim_cell(cell)) for cell in cells]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path} has more than one column named {repeated[0]!r}.")
    return names


def _parse_rows(
    path: Path, lines: Iterator[list[str]], required: Sequence[str], optional: Sequence[str]
) -> dict[int, dict[str, str]]:
    """Return the cells of each of `lines` below the header, by row number and column name."""
    if not (header_match := _find_header(lines, required)):
        raise _make_missing_header_error(path, required)
    header_row, header_cells = header_match
    header = _get_column_names(path, header_cells, [*required, *optional])
    normalized_header = [normalize_name(name) for name in header]
    rows: dict[int, dict[str, str]] = {}
    for row_number, raw_cells in enumerate(lines, start=header_row + 1):
        if not any(raw_cells) or not any(cells := [_trim_cell(cell) for cell in raw_cells]):
            continue
        if (
            normalize_name(cells[0]) == normalized_header[0]
            and [normalize_name(cell) for cell in cells] == normalized_header
        ):
            continue
        source_location = f"{path}, row {row_number}"
        if any(cells[len(header) :]):
            raise InputError(
                f"{source_location} has more cells than the header. Put quotes around a cell that holds a comma."
            )
        if len(rows) == MAX_ROWS:
            raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows.")
        cells_by_column = {name: cell for name, cell in zip(header, cells, strict=False) if name}
        for name, cell in cells_by_column.items():
            if cell.casefold() in DITTO_MARKS:
                cells_by_column[name] = _get_cell_above(rows, name, source_location)
        rows[row_number] = cells_by_column
    if rows and _is_total_row(rows[max(rows)]):
        rows.popitem()
    return rows


def _is_total_row(cells: dict[str, str]) -> bool:
    """Return whether `cells` hold only a label such as `Total`, and numbers."""
    label, *rest = [cell for cell in cells.values() if cell] or [""]
    return normalize_name(label) in TOTAL_LABELS and not any(character.isalpha() for cell in rest for character in cell)


def _get_cell_above(rows: dict[int, dict[str, str]], column: str, source_location: str) -> str:
    if not rows:
        raise InputError(f"{source_location}: {column} is a ditto mark with no row above it. Write the value out.")
    return next(reversed(rows.values())).get(column, "")
