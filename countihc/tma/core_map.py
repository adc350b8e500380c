"""A TMA's core map: the case, control or blank at each grid position."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from countihc.errors import InputError
from countihc.io.tables.reader import DITTO_MARKS, Row, has_table, normalize_name, read_grids, read_table
from countihc.tma.map_cells import UNFILLED_TEXT, PositionKind, classify_cell
from countihc.tma.map_layout import MapGrid, UnlabelledCoresError, find_map_grid
from countihc.tma.names import compute_core_key, parse_label_number

MAX_LINES = 100
MAX_SHEET_CELLS = 50_000
REQUIRED_COLUMNS = ("core", "case_id")


@dataclass(frozen=True)
class GridPosition:
    """A position in the map, whose `row` and `column` count from 0, spacers included.

    Only a case has a `case_id`, and it has none if its cell is a placeholder such as `unknown`.
    """

    name: str
    row: int
    column: int
    kind: PositionKind
    case_id: str | None


@dataclass(frozen=True)
class CoreMap:
    """A map's positions in row-major order, and its size, which is 0 by 0 if a table's names are not a grid's.

    `unlisted_names` are the blank positions for which a table has no row.
    """

    positions: list[GridPosition]
    rows: int
    columns: int
    file_name: str = "the map"
    unlisted_names: frozenset[str] = frozenset()

    @property
    def case_ids(self) -> dict[str, str]:
        """The case ID of each core that has one, by core name."""
        return {core.name: core.case_id for core in self.positions if core.kind == "case" and core.case_id}


def read_core_map(path: Path) -> CoreMap:
    """Read the map in the text file or workbook `path`: a grid of case IDs, or a table of `core` and `case_id`."""
    if has_table(path, required=REQUIRED_COLUMNS):
        return _read_map_table(path)
    map_grids = {}
    errors = []
    for tab, lines in read_grids(path, max_cells=MAX_SHEET_CELLS).items():
        source_location = f"{path}, tab {tab!r}" if tab else str(path)
        try:
            if map_grid := find_map_grid(np.array(lines, object), source_location):
                map_grids[tab] = map_grid
        except InputError as error:
            errors.append(error)
    # A tab of notes or of clinical data does not hide a map that has labels.
    labelled_grids = {tab: map_grid for tab, map_grid in map_grids.items() if map_grid.is_labelled}
    if errors and (not labelled_grids or any(isinstance(error, UnlabelledCoresError) for error in errors)):
        raise errors[0]
    map_grids = (
        labelled_grids
        or {tab: map_grid for tab, map_grid in map_grids.items() if map_grid.cells.shape[1] > 1}
        or map_grids
    )
    if not map_grids:
        raise InputError(f"{path} holds no map: give a grid of case IDs, or a table with the columns core, case_id.")
    if len(map_grids) > 1:
        first, second, *_ = map_grids
        raise InputError(f"{path}: the tabs {first!r} and {second!r} may both be maps. Hide the tab that is not meant.")
    (map_grid,) = map_grids.values()
    return _build_core_map(map_grid, path)


def _parse_position(name: str, row: int, column: int, cell: Row) -> GridPosition:
    text = cell.get_text("case_id")
    if normalize_name(text) == normalize_name(UNFILLED_TEXT):
        raise InputError(
            f"{cell.source_location}: the template is not filled in. Replace each {UNFILLED_TEXT} by the "
            "core's case ID, `control` or `unknown`."
        )
    kind = classify_cell(text)
    return GridPosition(name, row, column, kind, (cell.get_identifier("case_id") or None) if kind == "case" else None)


def _build_core_map(map_grid: MapGrid, path: Path) -> CoreMap:
    cells = map_grid.cells.copy()
    if max(cells.shape) > MAX_LINES:
        raise InputError(f"{path} is over the limit of {MAX_LINES} rows or columns for a map.")
    positions = []
    for row, column in np.ndindex(cells.shape):
        labels = map_grid.row_labels[row], map_grid.column_labels[column]
        if not all(labels):
            continue
        name = "-".join(labels)
        if cells[row, column].casefold() in DITTO_MARKS:
            raise InputError(f"{path}, core {name}: a ditto mark may mean the cell above or beside. Write the ID out.")
        positions.append(
            _parse_position(name, row, column, Row({"case_id": cells[row, column]}, f"{path}, core {name}", path))
        )
    row_count, column_count = cells.shape
    return CoreMap(positions, row_count, column_count, path.name)


def _read_map_table(path: Path) -> CoreMap:
    positions_by_key: dict[tuple[str, ...], GridPosition] = {}
    for row in read_table(path, required=REQUIRED_COLUMNS):
        position = _parse_position(row.get_text("core"), 0, 0, row)
        # An ID of 0 or X is a blank in a grid, where every cell needs some text. A table has no such need.
        if normalize_name(row.get_text("case_id")) == "0":
            position = replace(position, kind="case", case_id=row.get_text("case_id"))
        if positions_by_key.setdefault(compute_core_key(position.name), position).case_id != position.case_id:
            raise InputError(f"{row.source_location}: the core {position.name!r} is given to two cases.")
    return _convert_table_to_grid(positions_by_key, path.name) or CoreMap(
        list(positions_by_key.values()), 0, 0, path.name
    )


def _convert_table_to_grid(positions_by_key: dict[tuple[str, ...], GridPosition], file_name: str) -> CoreMap | None:
    """Return `positions_by_key` as a grid, or None unless each key is a row label and a column label."""
    if not positions_by_key or any(len(key) != 2 or None in map(parse_label_number, key) for key in positions_by_key):
        return None
    if len({(row.isdigit(), column.isdigit()) for row, column in positions_by_key}) > 1:
        return None
    row_numbers, column_numbers = (
        {label: parse_label_number(label) or 0 for label in labels} for labels in zip(*positions_by_key, strict=True)
    )
    top, left = min(row_numbers.values()), min(column_numbers.values())
    height, width = max(row_numbers.values()) - top + 1, max(column_numbers.values()) - left + 1
    if max(height, width) > MAX_LINES:
        return None
    positions, unlisted_names = [], set()
    for row in sorted(row_numbers, key=row_numbers.__getitem__):
        for column in sorted(column_numbers, key=column_numbers.__getitem__):
            name = f"{row}-{column}".upper()
            if (row, column) not in positions_by_key:
                unlisted_names.add(name)
            position = positions_by_key.get((row, column), GridPosition(name, 0, 0, "blank", None))
            positions.append(
                replace(position, name=name, row=row_numbers[row] - top, column=column_numbers[column] - left)
            )
    return CoreMap(positions, height, width, file_name, frozenset(unlisted_names))
