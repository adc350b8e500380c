"""The worksheets of an xlsx, xls or ods file, as the displayed text of their cells."""

import datetime
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from countihc.errors import InputError
from countihc.io.tables.workbook_formats import MAX_CELLS, CellRange, SheetFormats, format_number, read_sheet_formats

CORRUPT_FILE_ERRORS = (CalamineError, LookupError, RuntimeError, ValueError)


@dataclass(frozen=True)
class Worksheet:
    """A worksheet's rows, from row 1. `uncalculated_address` locates a formula that was saved without its value."""

    name: str
    is_hidden: bool
    lines: list[list[str]]
    merged_ranges: list[CellRange]
    uncalculated_address: str | None


def read_worksheets(path: Path) -> Iterator[Worksheet]:
    """Yield each worksheet of the workbook at `path`, with merged cells filled down."""
    content = path.read_bytes()
    try:
        formats_by_sheet = read_sheet_formats(content)
        for name, formats in formats_by_sheet.items():
            _validate_size(path, name, formats)
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
            for metadata in book.sheets_metadata:
                if metadata.typ != SheetTypeEnum.WorkSheet:
                    continue
                # openpyxl skips a worksheet that it cannot locate. Without its formats, 30% would be read as 0.3.
                if metadata.name not in formats_by_sheet:
                    raise ValueError(f"the number formats of the tab {metadata.name!r} cannot be read")
                formats = formats_by_sheet[metadata.name]
                lines, merged_ranges = _read_lines(book, metadata.name, formats)
                is_hidden = metadata.visible != SheetVisibleEnum.Visible
                yield Worksheet(metadata.name, is_hidden, lines, merged_ranges, formats.uncalculated_address)
    except InputError:
        raise
    except CORRUPT_FILE_ERRORS as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Open it, and save it again as xlsx with no password."
        ) from None


def _validate_size(path: Path, name: str, formats: SheetFormats) -> None:
    if formats.is_too_large:
        raise InputError(
            f"{path}: the tab {name!r} has values as far as row {formats.row_count:,} and column "
            f"{formats.column_count:,}, which is over the limit of {MAX_CELLS:,} cells. "
            "Delete any stray cell far from the table."
        )


def _read_lines(book: CalamineWorkbook, name: str, formats: SheetFormats) -> tuple[list[list[str]], list[CellRange]]:
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        merged_ranges = formats.merged_ranges
    values: Sequence[Sequence[object]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    lines = [
        [_format_value(value, formats.format_codes.get((row, column), "")) for column, value in enumerate(line)]
        for row, line in enumerate(values)
    ]
    _fill_merged_rows(lines, merged_ranges)
    return lines, merged_ranges


def _format_value(value: object, format_code: str) -> str:
    match value:
        case str() | bool():
            return str(value)
        case int() | float():
            return format_number(value, format_code)
        case CellError():
            return value.value
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
    return str(value)


def _fill_merged_rows(lines: list[list[str]], merged_ranges: list[CellRange]) -> None:
    """Copy the value of each of `merged_ranges` into the non-empty `lines` that it spans."""
    for (top, column), (bottom, _) in merged_ranges:
        for line in lines[top + 1 : bottom + 1]:
            if column < len(line) and any(line):
                line[column] = lines[top][column]
