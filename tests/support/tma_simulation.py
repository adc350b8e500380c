"""Simulated tissue microarrays with their ground truth, for the tests and the benchmark."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from pathlib import Path

import cv2
import numpy as np

from countihc.preprocessing.stains import DAB, HAEMATOXYLIN, convert_to_rgb
from countihc.preprocessing.tissue import MASK_MPP, Mask, segment_tissue
from countihc.simulation import BACKGROUND_RGB, TissueDisc, simulate_slide, write_slide
from countihc.tma.core_map import CoreMap, GridPosition
from countihc.tma.grid import CoreGrid
from countihc.tma.names import format_position_name, format_row_label
from countihc.tma.orientation import ORIENTATIONS, Orientation, apply_orientation

MPP = 0.5
BACKGROUND_INDEX, UNMAPPED_INDEX = -1, -2
MAX_ARRAY_SIZE_UM = (26_000, 42_000)
NON_ARRAY_KINDS = (
    "fragments",
    "a few fragments of one size",
    "needle biopsies",
    "serial sections",
    "a section with control cores",
)


@dataclass(frozen=True)
class Design:
    """An array's construction and its section's defects. `lost` and `damaged` are fractions; `gap` is in pitches."""

    rows: int = 6
    columns: int = 8
    diameter_um: float = 1000
    pitch: float = 1.5  # In diameters.
    blanks: int = 3
    block: tuple[int, int] = (0, 0)  # The rows and columns of a block, or 0 for no gaps.
    gap: float = 1
    shows_gaps: bool = False
    markers: int = 0  # Cores beside the array, which the map leaves out.
    has_control_tissue: bool = False
    turn_degrees: float = 0
    shear: float = 0
    stretch: float = 1
    bend: float = 0  # In pitches.
    jitter: float = 0.02  # In pitches.
    lost: float = 0
    damaged: float = 0  # Torn, folded, pale, lacy, shrunken or pushed against a neighbour.
    lost_rows: tuple[int, ...] = ()
    lost_columns: tuple[int, ...] = ()
    is_cut_by_edge: bool = False
    orientation: Orientation = "as_mapped"


@dataclass(frozen=True)
class SimulatedArray:
    """The mask of a slide at `MPP`, its map, and for each pixel the index of the position whose tissue it shows."""

    mask: Mask
    core_map: CoreMap
    position_indices: np.ndarray

    def fits_as_mapped(self, orientation: Orientation) -> bool:
        """Return whether a section in `orientation` also fits the unrotated map, core on core."""
        has_core, is_present = np.zeros((2, self.core_map.rows, self.core_map.columns), bool)
        for index, position in enumerate(self.core_map.positions):
            has_core[position.row, position.column] = position.kind != "blank"
            is_present[position.row, position.column] = index in self.present
        has_core, oriented = (
            _remove_empty_lines(has_core),
            _remove_empty_lines(apply_orientation(is_present, orientation)),
        )
        if not np.less_equal(oriented.shape, has_core.shape).all():
            return False
        rows, columns = (
            combinations(range(lines), matched_count)
            for lines, matched_count in zip(has_core.shape, oriented.shape, strict=True)
        )
        return any(has_core[np.ix_(*lines)][oriented].all() for lines in product(rows, columns))

    @cached_property
    def present(self) -> set[int]:
        """The indices of the positions whose cores are on the slide."""
        return set(np.unique(self.position_indices[self.position_indices >= 0]).tolist())


def _remove_empty_lines(table: np.ndarray) -> np.ndarray:
    return table[table.any(axis=1)][:, table.any(axis=0)]


@dataclass(frozen=True)
class GridEvaluation:
    """The counts of cores that are present and detected, and of `wrong` and `mixed` boundaries: see `evaluate_grid`."""

    present: int
    detected: int
    wrong: int
    mixed: int


def sample_design(seed: int, *, max_shape: tuple[int, int] = (20, 30)) -> Design:
    """Return the random design of `seed`, of a size from 2 by 3 to `max_shape`, with several defects at once."""
    rng = np.random.default_rng([seed, 1])

    def sample_event(probability: float) -> bool:
        return bool(rng.random() < probability)

    def sample_missing_line(lines: int) -> tuple[int, ...]:
        line = rng.choice([0, lines - 1]) if sample_event(0.5) else rng.integers(lines)
        return (int(line),) if lines > 3 and sample_event(0.12) else ()

    diameter_um = float(rng.choice([600, 600, 1000, 1000, 1500, 2000]))
    pitch = rng.uniform(1.02, 1.15) if sample_event(0.15) else rng.uniform(1.15, 2)
    max_rows, max_columns = np.minimum(np.array(MAX_ARRAY_SIZE_UM) / (diameter_um * pitch), max_shape).astype(int)
    rows, columns = int(rng.integers(2, max_rows + 1)), int(rng.integers(3, max_columns + 1))
    if sample_event(0.08):
        rows, columns = int(max_rows), int(max_columns)
    has_blocks = sample_event(0.3)
    return Design(
        rows=rows,
        columns=columns,
        diameter_um=diameter_um,
        pitch=pitch,
        blanks=0 if sample_event(0.08) else int(rng.integers(1, 3 + rows * columns // 15)),
        block=(int(rng.integers(3, 8)) * has_blocks, int(rng.integers(3, 8)) * has_blocks),
        gap=1 if sample_event(0.4) else rng.uniform(0.3, 1.6),
        shows_gaps=sample_event(0.5),
        markers=int(rng.integers(1, 4)) * sample_event(0.3),
        has_control_tissue=sample_event(0.2),
        turn_degrees=rng.uniform(-10, 10),
        shear=rng.uniform(-0.08, 0.08),
        stretch=rng.uniform(0.87, 1.15),
        bend=rng.uniform(0, 0.3),
        jitter=rng.uniform(0.01, 0.06),
        lost=rng.uniform(0.2, 0.4) if sample_event(0.08) else rng.uniform(0, 0.15),
        damaged=rng.uniform(0.05, 0.4),
        lost_rows=sample_missing_line(rows),
        lost_columns=sample_missing_line(columns),
        is_cut_by_edge=sample_event(0.1),
        orientation=ORIENTATIONS[rng.integers(1, 8)] if sample_event(0.12) else "as_mapped",
    )


def _build_map(design: Design, rng: np.random.Generator) -> tuple[CoreMap, np.ndarray, np.ndarray]:
    """Return the map, each position's centre (n, 2) in the block in pitches, and which are in a missing line."""
    blanks = {int(position) for position in rng.choice(design.rows * design.columns, design.blanks, replace=False)}
    if blanks and rng.random() < 0.5:
        blanks = {0, *list(blanks)[1:]}
    replicates = int(rng.integers(1, 4))
    positions, block_centres, is_missing = [], [], []
    for number, (row, column) in enumerate(np.ndindex(design.rows, design.columns)):
        gaps_above, gaps_before = (
            line // size if size else 0 for line, size in zip((row, column), design.block, strict=True)
        )
        name, coordinates = (
            format_position_name(row, column),
            (row + design.shows_gaps * gaps_above, column + design.shows_gaps * gaps_before),
        )
        if number in blanks:
            positions.append(GridPosition(name, *coordinates, "blank", None))
        elif rng.random() < 0.03:
            positions.append(GridPosition(name, *coordinates, "control", None))
        else:
            positions.append(GridPosition(name, *coordinates, "case", f"P{number // replicates + 1:03}"))
        block_centres.append((column + design.gap * gaps_before, row + design.gap * gaps_above))
        is_missing.append(row in design.lost_rows or column in design.lost_columns)
    return (
        CoreMap(positions, positions[-1].row + 1, positions[-1].column + 1),
        np.array(block_centres, float),
        np.array(is_missing),
    )


def _sample_unmapped_centres(
    design: Design, size: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return where the markers (n, 2) and the control tissue lie, on two sides of the array, in pitches."""
    axis, is_before = rng.integers(2), rng.random() < 0.5
    distance = rng.choice([1, 2, rng.uniform(1.2, 3)])
    markers = np.zeros((design.markers, 2))
    markers[:, axis] = -distance if is_before else size[axis] + distance
    markers[:, 1 - axis] = np.arange(design.markers) + rng.choice([0, rng.uniform(0, 1)])
    control = rng.random(2) * size
    clearance = 1 + 2500 / (design.diameter_um * design.pitch)
    control[axis] = size[axis] + clearance if is_before else -clearance
    return markers, control


def _compute_section_transform(design: Design) -> np.ndarray:
    """Return the matrix that takes the block's (x, y) to the slide's."""
    corners = apply_orientation(np.array([[(0, 0), (1, 0)], [(0, 1), (1, 1)]]), design.orientation)
    mounting = np.stack([corners[0, 1] - corners[0, 0], corners[1, 0] - corners[0, 0]])
    cos, sin = np.cos(np.radians(design.turn_degrees)), np.sin(np.radians(design.turn_degrees))
    return np.array([[cos, -sin], [sin, cos]]) @ np.array([[design.stretch, design.shear], [0, 1]]) @ mounting


def _sample_noise(rng: np.random.Generator, side_px: int, grain_count: int) -> np.ndarray:
    coarse = rng.standard_normal((grain_count, grain_count), np.float32)
    return cv2.resize(coarse, (side_px, side_px), interpolation=cv2.INTER_CUBIC)


def _render_component(
    rng: np.random.Generator, radius_px: float, transform: np.ndarray, defect: str, *, rendered: bool
) -> np.ndarray:
    """Return the stain density in a square around one tissue component, which is 0 on the background."""
    half_side_px = int(1.7 * radius_px)
    side = 2 * half_side_px + 1
    steps = np.arange(-half_side_px, half_side_px + 1, dtype=np.float32) / np.float32(radius_px)
    angle = rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    u, v = (float(a) * steps + float(b) * steps[:, None] for a, b in rotation @ np.linalg.inv(transform))
    rim = rng.uniform(0.93, 1.02) * (rng.uniform(0.6, 0.8) if defect == "shrunken" else 1) + 0.025 * _sample_noise(
        rng, side, 9
    )
    chord = rng.uniform(-0.1, 0.6)
    density = (np.hypot(u, v) < rim) * np.float32(1)
    match defect:
        case "torn":
            tear, shift = chord + 0.08 * _sample_noise(rng, side, 8), rng.uniform(0.08, 0.4)
            fragment = (np.hypot(u - shift, v) < rim) & (u - shift > tear) & (rng.random() < 0.7)
            density = density * (u < tear) + fragment
        case "folded":
            density = (density + 2.5 * (np.hypot(2 * chord - u, v) < rim)) * (u < chord)
        case "lacy":
            density *= _sample_noise(rng, side, 24) > rng.uniform(-0.8, 0)
        case "pale" if rendered:
            density *= rng.uniform(0.1, 0.3) * (1 + 0.4 * _sample_noise(rng, side, 12)).clip(0.1)
        case "pale":
            density *= _sample_noise(rng, side, 12) > rng.uniform(-1, 0)
        case "irregular":
            density = (np.hypot(u, v * rng.uniform(1, 2.5)) < 1 + 0.15 * _sample_noise(rng, side, 7)) * np.float32(1)
    return density


def _render_overview(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    grain = np.resize(rng.uniform(0.6, 1.4, 100_003).astype(np.float32), density.shape)
    stain = (0.16 * HAEMATOXYLIN + 0.06 * DAB).astype(np.float32)
    return convert_to_rgb(cv2.GaussianBlur(density * grain, (3, 3), 0.5)[..., None] * stain, BACKGROUND_RGB)


def simulate_array(design: Design, *, seed: int = 0, is_rendered: bool = False) -> SimulatedArray:
    """Return an array of `design`. If `is_rendered`, its mask is detected in a rendered overview."""
    rng = np.random.default_rng([seed, 2])
    core_map, block_centres, is_missing = _build_map(design, rng)
    radius_px = design.diameter_um / MASK_MPP / 2
    pitch_px, transform, size = (
        2 * radius_px * design.pitch,
        _compute_section_transform(design),
        block_centres.max(axis=0),
    )
    markers, control = _sample_unmapped_centres(design, size, rng)

    # A component is its position index, its centre in the block, its radius and its defect.
    components = [(UNMAPPED_INDEX, marker, radius_px, "") for marker in markers]
    components += [
        (UNMAPPED_INDEX, control, rng.uniform(800, 2000) / MASK_MPP, "irregular")
    ] * design.has_control_tissue
    defects = ["torn", "torn", "folded", "pale", "lacy", "shrunken", "pushed"]
    for index, position in enumerate(core_map.positions):
        if position.kind != "blank" and not is_missing[index] and rng.random() >= design.lost:
            defect = str(rng.choice(defects)) if rng.random() < design.damaged else ""
            push = np.roll([rng.choice([-1, 1]) * min(0.3, 1.03 - 1 / design.pitch), 0], rng.integers(2))
            centre = block_centres[index] + rng.normal(0, design.jitter, 2) + push * (defect == "pushed")
            components.append((index, centre, radius_px, defect))
    centres = np.array([centre for _, centre, _, _ in components])
    waves = rng.uniform(-1, 1, (2, 2)) * 2 * np.pi / max(12, size.max())
    centres = (centres + design.bend * np.sin(centres @ waves + rng.uniform(0, 7, 2))) @ transform.T * pitch_px

    half_sides_px = np.array([[int(1.7 * radius) + 1] for _, _, radius, _ in components])
    centres = (centres - (centres - half_sides_px).min(axis=0)).astype(int) + 1
    width, height = (centres + half_sides_px).max(axis=0) + 1
    density, position_indices = (
        np.zeros((height, width), np.float32),
        np.full((height, width), BACKGROUND_INDEX, np.int16),
    )
    for (position_index, _, radius, defect), (x, y) in zip(components, centres, strict=True):
        component = _render_component(rng, radius, transform, defect, rendered=is_rendered)
        half_side_px = len(component) // 2
        window = np.s_[y - half_side_px : y + half_side_px + 1, x - half_side_px : x + half_side_px + 1]
        density[window] += component
        position_indices[window][component > 0] = position_index
    for x, y in rng.integers(0, (width, height), (len(components) // 4, 2)):
        cv2.circle(density, (int(x), int(y)), int(rng.integers(2, 7)), 1, cv2.FILLED)
    if design.is_cut_by_edge:
        left, top = centres.min(axis=0) - (rng.uniform(0, 0.7, 2) * radius_px).astype(int)
        density, position_indices = density[top:, left:], position_indices[top:, left:]
    labels = segment_tissue(_render_overview(density, rng)) if is_rendered else (density > 0).view(np.uint8)
    return SimulatedArray(Mask(labels, MASK_MPP / MPP), core_map, position_indices)


def remove_map_line(array: SimulatedArray, *, axis: int, is_first: bool) -> SimulatedArray:
    """Return `array` with the first (`is_first`) or last row (`axis` 0) or column (`axis` 1) removed from its map."""
    positions = array.core_map.positions
    coordinates = np.array([(position.row, position.column) for position in positions])
    is_retained = coordinates[:, axis] != (0 if is_first else coordinates[:, axis].max())
    coordinates -= coordinates[is_retained].min(axis=0)
    retained_positions = [
        replace(positions[index], row=int(coordinates[index, 0]), column=int(coordinates[index, 1]))
        for index in np.flatnonzero(is_retained)
    ]
    # The two negative indices select from the end, and so map to themselves.
    renumbered = np.append(
        np.where(is_retained, is_retained.cumsum() - 1, UNMAPPED_INDEX), [UNMAPPED_INDEX, BACKGROUND_INDEX]
    ).astype(np.int16)
    return SimulatedArray(
        array.mask,
        CoreMap(retained_positions, *(coordinates[is_retained].max(axis=0) + 1).tolist()),
        renumbered[array.position_indices],
    )


def simulate_non_array(kind: str, *, seed: int) -> Mask:
    """Return the mask of a `kind` of `NON_ARRAY_KINDS`: one patient's slide with several tissue components."""
    rng = np.random.default_rng([seed, 3])
    size = np.array([2600, 2000])
    identity = np.eye(2)

    def scatter_components(
        count: int, low_um: float, high_um: float, transform: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        radii_px = rng.uniform(low_um, high_um, count) / MASK_MPP
        spread = rng.uniform(0.15, 0.45)
        centres = size * (0.5 + rng.uniform(-spread, spread, (count, 2)))
        return [
            (centre, _render_component(rng, radius, transform, "irregular", rendered=False))
            for centre, radius in zip(centres, radii_px, strict=True)
        ]

    if kind == "fragments":
        components = scatter_components(int(rng.integers(5, 40)), 200, rng.uniform(500, 1500), identity)
    elif kind == "a few fragments of one size":
        radius_um = rng.uniform(400, 1200)
        components = scatter_components(int(rng.integers(2, 6)), 0.9 * radius_um, 1.1 * radius_um, identity)
    elif kind == "needle biopsies":
        needle = np.diag([0.08, 1])
        components = [
            (size * (x, 0.5), _render_component(rng, 600, needle, "irregular", rendered=False))
            for x in np.linspace(0.2, 0.8, rng.integers(3, 9))
        ]
    elif kind == "serial sections":
        component = _render_component(rng, rng.uniform(400, 1400) / MASK_MPP, identity, "irregular", rendered=False)
        centres = np.array(list(np.ndindex(rng.integers(3, 5), rng.integers(2, 4)))) + 0.6
        components = [(0.9 * len(component) * (centre + rng.normal(0, 0.04, 2)), component) for centre in centres]
    else:
        whole_section = _render_component(
            rng, rng.uniform(3500, 6000) / MASK_MPP, identity, "irregular", rendered=False
        )
        radius_px = rng.choice([300, 500, 750]) / MASK_MPP
        centres = np.array(list(np.ndindex(rng.integers(1, 3), rng.integers(2, 5)))) + 0.6
        components = [
            (3 * radius_px * centre, _render_component(rng, radius_px, identity, "", rendered=False))
            for centre in centres
        ]
        components.append((size * (0.65, 0.5), whole_section))
    margin = max(len(component) for _, component in components)
    labels = np.zeros(tuple(size[::-1] + 2 * margin), np.uint8)
    for centre, component in components:
        left, top = (centre + margin - len(component) / 2).astype(int)
        labels[top : top + len(component), left : left + len(component)] |= component > 0
    return Mask(labels, MASK_MPP / MPP)


def evaluate_grid(array: SimulatedArray, grid: CoreGrid) -> GridEvaluation:
    """Compare `grid` with the ground truth of `array`.

    A core is detected if its boundary holds half of its tissue. A case's boundary is wrong if most of the tissue in it
    is another case's, a control's or a marker's, and mixed if over a tenth is.
    """
    positions = array.core_map.positions
    index_by_name = {position.name: index for index, position in enumerate(positions)}
    position_indices = np.where(array.mask.labels > 0, array.position_indices, BACKGROUND_INDEX)
    areas = np.bincount(position_indices[position_indices >= 0], minlength=len(positions))
    detected_count = wrong_count = mixed_count = 0
    for core in (core for core in grid.cores if core.is_detected):
        ring = np.rint(np.array(core.shape.exterior.coords) / array.mask.downsample - 0.5).astype(np.int32)
        left, top = ring.min(axis=0).clip(0)
        window = position_indices[top : ring[:, 1].max() + 1, left : ring[:, 0].max() + 1]
        inside = cv2.fillPoly(np.zeros(window.shape, np.uint8), [ring], 1, offset=(-int(left), -int(top)))
        enclosed = window[(inside > 0) & (window != BACKGROUND_INDEX)]
        core_index = index_by_name[core.name]
        detected_count += int((enclosed == core_index).sum() > areas[core_index] / 2)
        if case_id := positions[core_index].case_id:
            same_case = [index for index, position in enumerate(positions) if position.case_id == case_id]
            foreign_fraction = (~np.isin(enclosed, same_case)).sum() / max(1, len(enclosed))
            wrong_count += int(foreign_fraction > 0.5)
            mixed_count += int(0.1 < foreign_fraction <= 0.5)
    return GridEvaluation(len(array.present), detected_count, wrong_count, mixed_count)


def write_array_slide(
    path: Path,
    percents: Sequence[Sequence[float | None]],
    *,
    cases: Sequence[Sequence[str]] | None = None,
    orientation: Orientation = "as_mapped",
    diameter_um: float = 600,
    mpp: float = 1,
    pattern: str = "nuclear",
    seed: int = 0,
) -> Path:
    """Write a small slide of an array with cells, and return its map, which lies beside it as `<name>-map.csv`.

    `percents` is the percent positive of each core, row by row as in the map, and None where there is no tissue.
    `cases` are the map's cells. By default each core is a case named as `case-A-1`, and the other places are blank.
    """
    pitch_um = 1.3 * diameter_um
    oriented = apply_orientation(np.array(percents, float), orientation)
    components = [
        TissueDisc((column + 0.6) * pitch_um, (row + 0.6) * pitch_um, diameter_um / 2, percent / 100)
        for (row, column), percent in np.ndenumerate(oriented)
        if not np.isnan(percent)
    ]
    size_um = (oriented.shape[1] + 0.2) * pitch_um, (oriented.shape[0] + 0.2) * pitch_um
    write_slide(path, simulate_slide(size_um, components, pattern=pattern, mpp=mpp, seed=seed).pixels, mpp)
    cases = cases or [
        ["" if percent is None else f"case-{format_position_name(row, column)}" for column, percent in enumerate(line)]
        for row, line in enumerate(percents)
    ]
    map_path = path.with_name(f"{path.stem}-map.csv")
    with map_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["", *range(1, len(cases[0]) + 1)])
        writer.writerows([format_row_label(row), *line] for row, line in enumerate(cases))
    return map_path
