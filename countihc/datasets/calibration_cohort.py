"""The cohort of a calibration: slides with pathologists' scores, or a label sheet's images with their points."""

from dataclasses import replace
from pathlib import Path

from countihc.cohort.sample_sheet import list_rows
from countihc.datasets.sheet import read_labels
from countihc.errors import InputError
from countihc.io.tables.reader import Row, normalize_name, read_table
from countihc.slides.formats import get_slide_name


def _is_label_sheet(path: Path) -> bool:
    try:
        read_table(path, required=["image", "points"])
    except InputError:
        return False
    return True


def _get_cell(row: Row, column: str) -> str:
    return next((text for name, text in row.cells.items() if normalize_name(name) == column), "")


def read_calibration_rows(input_name: str, *, marker: str) -> list[Row]:
    """Return the rows of `input_name`, except the split `test`, as sample sheet rows.

    `marker` is the default for a label sheet's row that names none.
    """
    path = Path(input_name).absolute()
    if not _is_label_sheet(path):
        return [row for row in list_rows(input_name) if normalize_name(_get_cell(row, "split")) != "test"]
    rows = []
    for number, sheet_row in enumerate(read_labels(path), start=1):
        row = Row(sheet_row.columns, f"{path}, image {number}", path.parent)
        cells = {
            "path": str(sheet_row.image),
            "slide_id": f"{number}-{get_slide_name(sheet_row.image)}",
            "case_id": sheet_row.case,
            "marker": _get_cell(row, "marker") or marker,
            "mpp": f"{sheet_row.mpp:f}" if sheet_row.mpp else "",
            "regions": "",
            "points": str(sheet_row.points),
            "marked": str(sheet_row.regions or ""),
        }
        if sheet_row.split != "test":
            rows.append(replace(row, cells=cells))
    return rows
