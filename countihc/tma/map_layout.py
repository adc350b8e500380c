"""Location of a core map's grid among the titles, labels, notes and legends of a sheet."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from countihc.errors import InputError
from countihc.io.tables.reader import MAX_HEADER_ROW, normalize_name
from countihc.tma.map_cells import classify_cell, get_id_pattern, is_id, is_note_text, split_words
from countihc.tma.names import format_row_label, parse_label_number

ADD_LABELS_HINT = "Put a letter before each row and a number above each column."
LIST_HEADINGS = {"core", "position", "spot", "location", "row", "column", "col", "case", "patient", "id", "sample"}


class UnlabelledCoresError(InputError):
    """A map with labels has cores in a row or column without a label."""


@dataclass(frozen=True)
class MapGrid:
    """A map's cells (rows, columns), and the label of each row and column. A spacer's label is empty."""

    cells: np.ndarray
    row_labels: list[str]
    column_labels: list[str]
    is_labelled: bool


def _parse_label(text: str) -> str:
    """Return the label in a `text` such as `B`, `03` or `Row B`, or an empty string."""
    match = re.fullmatch(r"(?:(?:row|column|col|[rc](?=\d))[ ._]*)?([a-z]{1,2}|\d{1,3})(?:\.0|[.:)])?", text, re.I)
    if not match or parse_label_number(match[1]) is None:
        return ""
    return match[1].upper() if match[1].isalpha() else str(int(match[1]))


def _is_next_label(labels: list[str], label: str) -> bool:
    """Return whether `label` continues `labels`. It may skip one, as labs skip I and O, or count a spacer."""
    if not label or not labels:
        return bool(label)
    steps = np.diff([parse_label_number(item) or 0 for item in (*labels[-2:], label)]).tolist()
    return label.isdigit() == labels[0].isdigit() and 0 < abs(steps[-1]) <= 2 and steps[0] * steps[-1] > 0


def _parse_label_series(line: np.ndarray) -> list[str]:
    """Return the labels with which `line` begins, with an empty one for each other cell between them."""
    series: list[str] = []
    labels: list[str] = []
    for text in line:
        is_next = _is_next_label(labels, _parse_label(text))
        if not is_next and text and (not labels or _parse_label(text)):
            break
        labels += [_parse_label(text)] * is_next
        series.append(labels[-1] if is_next else "")
    while series and not series[-1]:
        series.pop()
    return series


def _is_counting_series(series: list[str]) -> bool:
    numbers = [parse_label_number(label) or 0 for label in series if label]
    skip_count = sum(abs(second - first) > 1 for first, second in pairwise(numbers))
    return bool(numbers) and min(numbers) <= 1 and skip_count <= len(numbers) / 3


def _find_id_patterns(cells: np.ndarray) -> set[str]:
    """Return the ID patterns that fill `cells`, as opposed to that of a stray title."""
    ids = [text for text in cells.flat if text and is_id(text)]
    counts = Counter(map(get_id_pattern, ids))
    non_note_counts = Counter(get_id_pattern(text) for text in ids if not is_note_text(text))
    return {
        pattern for pattern, count in counts.items() if non_note_counts[pattern] > 1 or count >= max(3, len(ids) / 2)
    } or set(non_note_counts)


def _count_ids(line: np.ndarray, id_patterns: set[str]) -> int:
    return sum(is_id(text) and get_id_pattern(text) in id_patterns for text in line if text)


def _clear_unlabelled_rows(
    cells: np.ndarray, row_labels: list[str], column_labels: list[str], source_location: str
) -> np.ndarray:
    """Return `cells` with its unlabelled rows cleared. Raise if one holds more than `column_labels` or a title."""
    cells = cells.copy()
    for row, label in enumerate(row_labels):
        if not label:
            texts = [
                text
                for text, column_label in zip(cells[row], column_labels, strict=True)
                if column_label and _parse_label(text) != column_label
            ]
            if stray_texts := [text for text in texts if classify_cell(text) != "blank" and not is_note_text(text)]:
                raise UnlabelledCoresError(
                    f"{source_location}: {stray_texts[0]!r} is in a row or column that has no label. {ADD_LABELS_HINT}"
                )
            cells[row] = ""
    return cells


def _validate_no_extra_cores(outer_lines: np.ndarray, grid: np.ndarray, source_location: str) -> None:
    """Raise an error if one of the `outer_lines` beyond the labelled `grid` is over half full of its IDs."""
    id_patterns = _find_id_patterns(grid)
    for line in outer_lines:
        id_count = _count_ids(
            np.array([text for text in line if not (text.isalpha() or is_note_text(text))]), id_patterns
        )
        if id_count >= 2 and id_count > 0.5 * grid.shape[1]:
            first = next(text for text in line if text)
            raise UnlabelledCoresError(
                f"{source_location} has more cores beyond the labelled grid, from {first!r} on. Keep one map in the "
                "file, and give each of its rows and columns a label of its own, in order."
            )


def _find_top_left_labelled_grid(cells: np.ndarray, source_location: str) -> MapGrid | None:
    for top, left in product(range(min(len(cells) - 1, MAX_HEADER_ROW)), range(min(cells.shape[1] - 1, 20))):
        column_labels = _parse_label_series(cells[top, left + 1 :])
        row_labels = _parse_label_series(cells[top + 1 :, left]) if column_labels else []
        if not row_labels or not any(column_labels[:2]) or not any(row_labels[:3]):
            continue
        corner = _parse_label(cells[top, left])
        first_column_label, first_row_label = (next(filter(None, series)) for series in (column_labels, row_labels))
        # If the corner belongs to either series, the other series is a line of case IDs.
        if corner not in ("", "0") and (
            _is_next_label([corner], first_column_label) or _is_next_label([corner], first_row_label)
        ):
            continue
        are_counts = [_is_counting_series(series) for series in (column_labels, row_labels)]
        are_mixed = first_column_label.isdigit() != first_row_label.isdigit()
        if not (all(are_counts) or (are_mixed and min(len(column_labels), len(row_labels)) > 1)):
            continue
        bottom, right = top + 1 + len(row_labels), left + 1 + len(column_labels)
        grid = _clear_unlabelled_rows(
            cells[top + 1 : bottom, left + 1 : right], row_labels, column_labels, source_location
        )
        grid = _clear_unlabelled_rows(grid.T, column_labels, row_labels, source_location).T
        if not any(grid.flat):
            continue
        below, beside = cells[bottom:, left + 1 : right], cells[top + 1 : bottom, right:].T
        _validate_no_extra_cores(
            np.array([line for line in below if list(map(_parse_label, line)) != column_labels]), grid, source_location
        )
        has_heading = np.array([bool(text) and not _parse_label(text) for text in cells[top, right:]], bool)
        lines_without_heading = [line for line in beside[~has_heading] if list(map(_parse_label, line)) != row_labels]
        _validate_no_extra_cores(np.array(lines_without_heading), grid.T, source_location)
        return MapGrid(grid, row_labels, column_labels, is_labelled=True)
    return None


def _find_labelled_grid(cells: np.ndarray, source_location: str) -> MapGrid | None:
    """Return the grid in `cells` that has labels along two of its sides, or None."""
    for row_step, column_step in product((1, -1), repeat=2):
        if grid := _find_top_left_labelled_grid(cells[::row_step, ::column_step], source_location):
            return MapGrid(
                grid.cells[::row_step, ::column_step],
                grid.row_labels[::row_step],
                grid.column_labels[::column_step],
                True,
            )
    return None


def _trim_empty_edges(cells: np.ndarray) -> np.ndarray:
    rows, columns = np.nonzero(cells != "")
    return cells[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] if len(rows) else cells[:0, :0]


def _remove_notes(cells: np.ndarray, source_location: str) -> np.ndarray:
    """Return `cells` without the titles above the grid, and the notes below it and beside it."""
    id_patterns = _find_id_patterns(cells)

    def is_note(text: str) -> bool:
        return is_note_text(text) and not (
            get_id_pattern(text) in id_patterns and (cells == text).sum() + len(text.split()) < 3
        )

    notes = np.vectorize(lambda text: is_note(text) and not _is_series_id(text, cells), otypes=[bool])(cells)
    starts_with_note = notes[np.arange(len(cells)), (cells != "").argmax(axis=1)]
    has_cores = [
        _count_ids(line, id_patterns) > 0 and not note for line, note in zip(cells, starts_with_note, strict=True)
    ]
    if not any(has_cores):
        return cells[:0, :0]
    first, last = np.flatnonzero(has_cores)[[0, -1]]
    top = max((row + 1 for row in range(first) if starts_with_note[row] or _is_title(cells, row)), default=0)
    bottom = min((row for row in range(first, len(cells)) if starts_with_note[row]), default=len(cells))
    if bottom < last and max(_count_ids(line[1:], id_patterns) for line in cells[bottom:]) > 1:
        text = next(filter(None, cells[bottom]))
        raise InputError(f"{source_location}: is {text!r} a note or a core? {ADD_LABELS_HINT}")
    cells, notes = cells[top:bottom], notes[top:bottom]
    right = min(np.flatnonzero(notes.any(axis=0)), default=cells.shape[1])
    # A legend begins after the last empty column before its first note.
    if right < cells.shape[1]:
        gaps = [column for column in range(right) if not any(cells[:, column])]
        if gaps and not any(re.search(r"\d", text) for text in cells[:, gaps[-1] : right].flat):
            right = gaps[-1]
        legend = [text for text in cells[:, right:][~notes[:, right:]] if re.search(r"\d", text)]
        if _count_ids(np.array(legend), id_patterns):
            text = cells[notes][0]
            raise InputError(f"{source_location}: is {text!r} a note or a core? {ADD_LABELS_HINT}")
    return _trim_empty_edges(cells[:, :right])


def _is_title(cells: np.ndarray, row: int) -> bool:
    """Return whether `row` of `cells` holds one text that has several words, or that an empty row follows."""
    texts = [text for text in set(cells[row]) if text]
    return len(texts) == 1 and is_id(texts[0]) and (" " in texts[0] or not any(cells[row + 1]))


def _is_series_id(text: str, cells: np.ndarray) -> bool:
    """Return whether `text` differs from several other `cells` only in its numbers, as `TMA 12` from `TMA 13`."""
    stem = re.sub(r"\d+", "9", text)
    return len({other for other in cells.flat if len(other) > 1 and re.sub(r"\d+", "9", other) == stem}) > 3


def _split_edge_labels(cells: np.ndarray, source_location: str, line_name: str) -> tuple[np.ndarray, list[str] | None]:
    """Return `cells` without the first or last row if that holds the column labels, and those labels or None."""
    for edge, rest in ((cells[0], cells[1:]), (cells[-1], cells[:-1])):
        series = _parse_label_series(edge)
        labels = [label for label in series if label]
        if (
            len(labels) < 2
            or len(labels) < sum(map(bool, edge))
            or not any(rest.flat)
            or not _is_counting_series(series)
        ):
            continue
        first = next(filter(None, edge))
        similar_ids = [
            text
            for text in rest.flat
            if _parse_label(text) and is_id(text) and get_id_pattern(text) == get_id_pattern(first)
        ]
        if similar_ids and first.isalnum() and not (first.isdigit() or first.isalpha()):
            continue  # `C1` may stand for column 1, but not among IDs such as `C4`.
        if any((parse_label_number(text) or 0) < 100 for text in similar_ids):
            raise InputError(
                f"{source_location}: is the {line_name} {', '.join(labels[:3])}… labels or case IDs? {ADD_LABELS_HINT}"
            )
        series += [""] * (len(edge) - len(series))
        return _clear_unlabelled_rows(rest.T, series, ["?"] * len(rest), source_location).T, series
    return cells, None


def _validate_not_list(cells: np.ndarray, source_location: str) -> None:
    """Raise `InputError` if `cells` is a list of cores under other headings, which would parse as a narrow grid."""
    for line in cells[:MAX_HEADER_ROW]:
        headings = [text for text in line if LIST_HEADINGS & set(split_words(text)) and not re.search(r"[\d=:]", text)]
        if len({normalize_name(text) for text in headings if is_id(text) and len(text.split()) < 4}) > 1:
            break
    else:
        names = [normalize_name(text).replace("0", "") for text in cells[:, 0]]
        if cells.shape[1] > 3 or not {"a1", "a2"} <= set(names):
            return
    raise InputError(
        f"{source_location} seems to be a list of cores: head its columns `core` and `case_id`, or give a grid."
    )


def _validate_edges(cells: np.ndarray, source_location: str) -> None:
    """Raise `InputError` if an outer row or column of `cells` matches no ID pattern, as a title or headings would."""
    id_patterns = _find_id_patterns(cells)
    digit_mask = np.vectorize(lambda text: bool(re.search(r"\d", text)), otypes=[bool])(cells)
    for table, has_digits in ((cells, digit_mask), (cells.T, digit_mask.T)):
        for row in (0, -1) if len(table) > 1 else ():
            ids = [text for text in table[row] if text and is_id(text)]
            are_words = has_digits.sum() > len(ids) and not has_digits[row].any()
            is_lone = len(set(ids)) == 1 and not _count_ids(table[row], id_patterns) and table.shape[1] > 1
            if ids and (are_words or is_lone):
                raise InputError(f"{source_location}: is {ids[0]!r} a title, a label or a case ID? {ADD_LABELS_HINT}")


def find_map_grid(cells: np.ndarray, source_location: str) -> MapGrid | None:
    """Return the map in a sheet's `cells`, or None if they hold no case ID. Errors cite `source_location`."""
    if map_grid := _find_labelled_grid(cells, source_location):
        return map_grid
    if not (cells := _trim_empty_edges(cells)).size:
        return None
    _validate_not_list(cells, source_location)
    if not (cells := _remove_notes(cells, source_location)).size:
        return None
    cells, column_labels = _split_edge_labels(cells, source_location, "row")
    transposed, row_labels = _split_edge_labels(cells.T, source_location, "column")
    cells = transposed.T
    if column_labels and row_labels:
        raise InputError(
            f"{source_location}: the labels of the rows and the columns do not meet at a corner. {ADD_LABELS_HINT}"
        )
    filled_rows, filled_columns = (np.flatnonzero((cells != "").any(axis=axis)) for axis in (1, 0))
    rows = slice(None) if row_labels else slice(filled_rows[0], filled_rows[-1] + 1)
    columns = slice(None) if column_labels else slice(filled_columns[0], filled_columns[-1] + 1)
    cells = cells[rows, columns]
    _validate_edges(cells, source_location)
    row_labels = row_labels or [format_row_label(row) for row in range(len(cells))]
    column_labels = column_labels or [str(column + 1) for column in range(cells.shape[1])]
    return MapGrid(cells, row_labels, column_labels, is_labelled=False)
