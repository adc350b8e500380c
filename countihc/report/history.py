"""A run's changes to the cohort's tables, and `history/`, which holds their previous versions."""

import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa

from countihc.io.files import read_parquet, write_atomically
from countihc.io.output_directory import COHORT_TABLES, HISTORY_DIRECTORY
from countihc.text import format_count, format_list

KEY_COLUMNS = {"slides": ("slide_id",), "cases": ("case_id", "marker"), "regions": ("slide_id", "region_id")}
# A result consists of these columns and every numeric column.
RESULT_COLUMNS = ("case_id", "marker", "status", "category", "validated", "review", "reviewer", "review_note", "model")
MAIN_COLUMNS = ("status", "category", "score")
REVIEW_SUFFIX = "-review"
type RowsByKey = dict[tuple[str, ...], dict[str, Any]]


@dataclass(frozen=True)
class TableChanges:
    """The names, by key, of the rows that a run adds, changes and drops. A changed row's name has its main change."""

    added: dict[tuple[str, ...], str]
    changed: dict[tuple[str, ...], str]
    dropped: dict[tuple[str, ...], str]


def _index_rows(table: pa.Table, name: str, columns: list[str]) -> RowsByKey:
    rows = table.select(list(dict.fromkeys([*KEY_COLUMNS[name], *columns]))).to_pylist()
    return {tuple(row[column] for column in KEY_COLUMNS[name]): row for row in rows}


def _format_value(value: object) -> str:
    return "none" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)


def _describe_change(before: dict[str, Any], after: dict[str, Any]) -> str:
    """Describe the first columns that differ, preferring those whose difference survives rounding."""
    columns = [name for name in dict.fromkeys((*MAIN_COLUMNS, *before)) if before.get(name) != after.get(name)]
    visible_columns = [name for name in columns if _format_value(before[name]) != _format_value(after[name])]
    main_columns = [name for name in visible_columns if name in MAIN_COLUMNS]
    return ", ".join(
        f"{name} {_format_value(before[name])} to {_format_value(after[name])}"
        for name in main_columns or (visible_columns or columns)[:1]
    )


def compare_tables(output_directory: Path, name: str, table: pa.Table) -> TableChanges:
    """Return how `table` differs from the stored table `name` in `output_directory`."""
    try:
        stored = read_parquet(output_directory / f"{name}.parquet")
    except OSError, ValueError, KeyError, TypeError:
        stored = table.slice(0, 0)
    numeric_columns = [
        field.name for field in stored.schema if pa.types.is_floating(field.type) or field.type == pa.int64()
    ]
    columns = [column for column in (*numeric_columns, *RESULT_COLUMNS) if column in stored.schema.names]
    columns = [column for column in columns if column in table.schema.names]
    before, after = _index_rows(stored, name, columns), _index_rows(table, name, columns)
    changed_keys = [key for key in after if key in before and before[key] != after[key]]
    return TableChanges(
        added={key: " ".join(key) for key in after if key not in before},
        changed={key: f"{' '.join(key)} ({_describe_change(before[key], after[key])})" for key in changed_keys},
        dropped={key: " ".join(key) for key in before if key not in after},
    )


def back_up_tables(output_directory: Path, *, is_update: bool) -> Path | None:
    """Copy the tables of `output_directory` into a new directory of `history/`, and return that directory.

    The viewer updates the tables after every action. So if `is_update`, and the latest copy is from an update of the
    same day, nothing is copied and None is returned.
    """
    now, suffix = datetime.now(UTC), REVIEW_SUFFIX if is_update else ""
    latest_name = max((path.name for path in (output_directory / HISTORY_DIRECTORY).glob("[0-9]*")), default="")
    if is_update and latest_name.startswith(f"{now:%Y-%m-%d}") and latest_name.endswith(REVIEW_SUFFIX):
        return None
    names = (f"{now:%Y-%m-%dT%H-%M-%SZ}{f'_{index}' if index else ''}{suffix}" for index in count())
    directory = next(path for name in names if not (path := output_directory / HISTORY_DIRECTORY / name).exists())
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        for path in (
            output_directory / f"{name}.{extension}" for name in COHORT_TABLES for extension in ("parquet", "csv")
        ):
            if path.exists():
                shutil.copy2(path, temporary_path)
    return directory


def record_changes(output_directory: Path, tables: dict[str, pa.Table], *, is_update: bool) -> list[str]:
    """Back up the tables in `output_directory` if `tables` change or drop a result, and describe the changes.

    `is_update` is as in `back_up_tables`.
    """
    changes = {name: compare_tables(output_directory, name, tables[name]) for name in KEY_COLUMNS}
    slide_changes, case_changes = changes["slides"], changes["cases"]
    has_stored_tables = (output_directory / "slides.parquet").exists()
    groups = [
        ("Changed", "slide", list(slide_changes.changed.values())),
        ("Dropped", "slide", list(slide_changes.dropped.values())),
        ("Added", "slide", list(slide_changes.added.values()) if has_stored_tables else []),
    ]
    # A slide without a case ID is its own case, which needs no second line.
    listed_ids = {key[0] for key in (*slide_changes.changed, *slide_changes.dropped)}
    for verb, names in (("Changed", case_changes.changed), ("Dropped", case_changes.dropped)):
        groups.append((verb, "case", [name for key, name in names.items() if key[0] not in listed_ids]))
    lines = [f"{verb} {format_count(len(names), noun)}: {format_list(names)}." for verb, noun, names in groups if names]
    if any(table_changes.changed or table_changes.dropped for table_changes in changes.values()):
        if directory := back_up_tables(output_directory, is_update=is_update):
            lines.append(f"The tables as they stood are in {HISTORY_DIRECTORY}/{directory.name}.")
    elif has_stored_tables:
        lines.append("No stored result changed.")
    return lines
