"""A TMA's fitted grid before any counting: as text for a terminal, and as an image."""

import cv2
import numpy as np
import shapely

from countihc.scoring.layout import SlideRegions
from countihc.tma.core_map import CoreMap, GridPosition
from countihc.tma.grid import CoreGrid
from countihc.tma.names import format_position_name
from countihc.tma.orientation import apply_orientation

SYMBOL_LABELS = {"O": "core", "C": "control", "x": "lost", ".": "blank", "?": "core at a blank place"}
CORE_RADIUS_PX, MAX_SIDE_PX = 50, 6000
DETECTED_RGB, MISSING_RGB, TEXT_RGB, BACKGROUND_RGB = (0, 130, 60), (210, 30, 30), (0, 0, 0), (255, 255, 255)


def _get_symbol(position: GridPosition, *, is_detected: bool) -> str:
    if position.kind == "blank":
        return "?" if is_detected else "."
    return {"case": "O", "control": "C"}[position.kind] if is_detected else "x"


def _list_unmapped_positions(grid: CoreGrid) -> list[GridPosition]:
    """Return the positions of a `grid` that has no core map."""
    core_names = {core.name for core in grid.cores}
    positions = []
    for row, column in np.ndindex(grid.rows, grid.columns):
        name = format_position_name(row, column)
        positions.append(GridPosition(name, row, column, "case" if name in core_names else "blank", None))
    return positions


def format_grid(grid: CoreGrid, core_map: CoreMap | None) -> str:
    """Return a summary of `grid`, and its symbols, laid out as in the image and labelled as in `core_map`."""
    positions = core_map.positions if core_map else _list_unmapped_positions(grid)
    detected_names = {core.name for core in grid.cores if core.is_detected}
    # The labels are on all four sides, so that every orientation has them at the top and on the left.
    table = np.full((grid.rows + 2, grid.columns + 2), "", object)
    for position in positions:
        row, column = position.row + 1, position.column + 1
        table[row, column] = _get_symbol(position, is_detected=position.name in detected_names)
        table[row, [0, -1]], table[[0, -1], column] = position.name.split("-")
    oriented_table = apply_orientation(table, grid.orientation)[:-1, :-1]
    width = max(map(len, oriented_table.flat))
    lines = [" ".join(cell.rjust(width) for cell in cells).rstrip() for cells in oriented_table]

    summary = f"{len(detected_names)} cores in {grid.rows} rows and {grid.columns} columns, and no map."
    if core_map:
        expected_names = {position.name for position in positions if position.kind != "blank"}
        summary = (
            f"{len(detected_names & expected_names)} of the {len(expected_names)} cores in {core_map.file_name} were "
            f"found, and are named by the orientation {grid.orientation}."
        )
        summary += " That is assumed: the map fits as well turned or flipped." * grid.is_orientation_assumed
    legend = ", ".join(f"{symbol} {label}" for symbol, label in SYMBOL_LABELS.items() if symbol in table[1:-1, 1:-1])
    return "\n    ".join([summary, *lines, f"As the image shows them: {legend}"])


def _draw_label(image: np.ndarray, text: str, x: int, y: int) -> None:
    """Draw `text` on a white rectangle that is centred on (`x`, `y`)."""
    (width, height), baseline = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.5, 1)
    left, bottom = x - width // 2, y + height // 2
    top_left, bottom_right = (left - 1, bottom - height - 1), (left + width + 1, bottom + baseline)
    cv2.rectangle(image, top_left, bottom_right, BACKGROUND_RGB, cv2.FILLED)
    cv2.putText(image, text, (left, bottom), cv2.FONT_HERSHEY_SIMPLEX, 0.5, TEXT_RGB, 1, cv2.LINE_AA)


def render_grid_image(overview: np.ndarray, layout: SlideRegions, *, downsample: float) -> bytes:
    """Return a PNG of `overview`, which is at `downsample`, with the border, name and case of each core of `layout`."""
    centres = np.array([(core.x, core.y) for core in layout.cores.values()]) / downsample
    radius_px = max(core.radius for core in layout.cores.values()) / downsample
    # Missing cores may lie outside the overview, and orientation markers lie beside the array.
    corner = centres.min(axis=0) - 5 * radius_px
    size = centres.max(axis=0) + 5 * radius_px - corner
    scale = min(CORE_RADIUS_PX / radius_px, MAX_SIDE_PX / size.max())
    downscaled = cv2.resize(overview, None, fx=min(scale, 1), fy=min(scale, 1), interpolation=cv2.INTER_AREA)
    transform = np.column_stack([np.eye(2) * max(scale, 1), -corner * scale])
    image = cv2.warpAffine(downscaled, transform, (size * scale).astype(int).tolist(), borderValue=BACKGROUND_RGB)
    for core in layout.cores.values():
        rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(core.shape)]
        lines = [((ring / downsample - corner) * scale).astype(np.int32) for ring in rings]
        cv2.polylines(image, lines, True, MISSING_RGB if core.missing else DETECTED_RGB, 2, cv2.LINE_AA)
    for name, (x, y) in zip(layout.cores, ((centres - corner) * scale).astype(int).tolist(), strict=True):
        _draw_label(image, name, x, y - 11)
        if case_id := "control" if name in layout.controls else (layout.cases or {}).get(name):
            _draw_label(image, case_id, x, y + 11)
    return cv2.imencode(".png", image[..., ::-1])[1].tobytes()
