"""Writing a table as Parquet and as CSV."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from countihc.io.files import read_parquet, write_atomically, write_parquet


def build_table(rows: list[dict[str, Any]], columns: Mapping[str, str]) -> pa.Table:
    """Return `rows` as a table with the types in `columns`, even where all values are null. Lists become text."""

    def convert_value(value: Any) -> Any:
        return ("; ".join(map(str, value)) or None) if isinstance(value, list) else value

    return pa.table(
        {
            name: pa.array([convert_value(row.get(name)) for row in rows], arrow_type)
            for name, arrow_type in columns.items()
        }
    )


def escape_formula(value: Any) -> Any:
    """Return `value` as a CSV cell that a spreadsheet will not evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def format_csv(lines: Iterable[Iterable[Any]]) -> str:
    """Return `lines` as CSV, with formulas escaped."""
    stream = io.StringIO()
    csv.writer(stream).writerows([escape_formula(value) for value in line] for line in lines)
    return stream.getvalue()


def _format_table(table: pa.Table) -> str:
    return format_csv([table.column_names, *(row.values() for row in table.to_pylist())])


def write_table(stem: Path, table: pa.Table, provenance: Mapping[str, Any]) -> None:
    """Write `table` to `stem` with the suffixes `.csv` and `.parquet`, the latter with `provenance` as metadata."""
    write_parquet(stem.with_suffix(".parquet"), table, provenance)
    with write_atomically(stem.with_suffix(".csv")) as temporary_path:
        temporary_path.write_text(_format_table(table), encoding="utf-8", newline="")


def matches_parquet(csv_path: Path) -> bool:
    """Return whether the file at `csv_path` is what `write_table` wrote beside the Parquet file of that name."""
    try:
        return csv_path.read_bytes() == _format_table(read_parquet(csv_path.with_suffix(".parquet"))).encode()
    except OSError, ValueError, KeyError, TypeError:
        return False
