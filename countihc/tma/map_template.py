"""The core map template that a user fills in for a TMA without a map."""

import csv
import io

from countihc.tma.grid import CoreGrid
from countihc.tma.map_cells import NO_CORE_TEXT, UNFILLED_TEXT
from countihc.tma.names import format_row_label


def format_map_template(grid: CoreGrid) -> str:
    """Return the CSV text of a core map for the detected `grid`, with the case IDs left to fill in."""
    detected_positions = {(core.row, core.column) for core in grid.cores if core.is_detected}
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(["", *range(1, grid.columns + 1)])
    for row in range(grid.rows):
        cells = [
            UNFILLED_TEXT if (row, column) in detected_positions else NO_CORE_TEXT for column in range(grid.columns)
        ]
        writer.writerow([format_row_label(row), *cells])
    return buffer.getvalue()
