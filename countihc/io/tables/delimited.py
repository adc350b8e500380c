"""CSV and TSV parsing that never drops a row because of an unmatched quotation mark."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from countihc.errors import InputError

SEPARATORS = "\t;,|"


def read_text(path: Path) -> str:
    """Return the content of the text table `path`, which must be UTF-8 without NUL characters."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as xlsx.") from None
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise InputError(
            f"{path}, line {line} holds a NUL character, so the file is damaged or is not UTF-8 text. "
            "Save it again as 'CSV UTF-8' or as xlsx."
        )
    return text


def split_rows(text: str, separator: str) -> Iterator[list[str]]:
    """Yield the cells of each row of `text`, split at `separator`, without validating the quotation marks."""
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def split_rows_strictly(path: Path, text: str, separator: str, *, column_count: int) -> Iterator[list[str]]:
    """Yield the cells of each row of `text`, which was read from `path`, split at `separator`.

    Raise `InputError` if a quoted cell encloses other rows of `column_count` cells.
    """
    # The extra line makes a quotation mark that opens on the last line span two lines, like any other.
    lines = [*io.StringIO(text), "\n"]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 0
    while start < len(lines):
        try:
            cells = next(reader)
        except csv.Error:  # The unclosed cell exceeds the reader's field size limit.
            raise _make_unclosed_quote_error(path, start + 1) from None
        row_lines = lines[start : reader.line_num]
        if len(row_lines) > 1 and _has_enclosed_rows(row_lines, cells, separator, column_count):
            raise _make_unclosed_quote_error(path, start + 1)
        start = reader.line_num
        yield cells


def _make_unclosed_quote_error(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: a quotation mark is never closed, or encloses what look like other rows. "
        "Close or remove it; if it is a ditto mark, write the value out."
    )


def _has_enclosed_rows(lines: list[str], cells: list[str], separator: str, column_count: int) -> bool:
    """Return whether `lines` are rows between two unmatched quotation marks, rather than one multiline cell."""
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    opens_with_ditto = any(
        "\n" in cell and separator in cell and cell.lstrip(" ").startswith((separator, "\n")) for cell in cells
    )
    separator_counts = [line.count(separator) for line in lines]
    # A multiline cell in the first column has all the row's separators on its last line.
    has_two_rows = separator_counts[0] >= column_count - 1 and column_count - 1 in separator_counts[1:]
    return opens_with_ditto or has_two_rows
