"""Detection of the cores of a TMA in its tissue mask, and their naming from its core map."""

from dataclasses import dataclass

import numpy as np
import shapely

from countihc.errors import InputError
from countihc.preprocessing.tissue import Mask
from countihc.tma.alignment import DetectedGrid
from countihc.tma.array_detection import has_round_components, is_regular_array
from countihc.tma.assignment import MIN_CORE_WEIGHT, assign_cores
from countihc.tma.core_boundaries import compute_core_boundaries, get_largest_polygon
from countihc.tma.core_detection import CoreDetection, detect_cores
from countihc.tma.core_map import CoreMap, GridPosition
from countihc.tma.findings import GridFinding, OffGrid, UnpositionedScenes
from countihc.tma.lattice import fit_lattice
from countihc.tma.names import format_position_name
from countihc.tma.orientation import Orientation
from countihc.tma.punches import has_punched_cores, has_small_array_area
from countihc.tma.sites import locate_sites

MAX_CORES = 2500
MAX_MISPLACED_CORES, MAX_MISPLACED_FRACTION = 1, 0.01


@dataclass(frozen=True)
class Core:
    """A core in level-0 pixels, with the `shape` to score. Unless `is_detected`, it lies at its expected site.

    `row` and `column` are the map's, from 0.
    """

    name: str
    row: int
    column: int
    x: float
    y: float
    radius_px: float
    shape: shapely.Polygon
    is_detected: bool


@dataclass(frozen=True)
class CoreGrid:
    """The cores in the map's order, the map's size, and the findings that make their names uncertain.

    `is_orientation_assumed` is true if `orientation` was not provided, and another fits the map as well.
    """

    cores: list[Core]
    rows: int
    columns: int
    findings: list[GridFinding]
    orientation: Orientation = "as_mapped"
    is_orientation_assumed: bool = False


def _build_core(
    position: GridPosition, detection: CoreDetection, site: np.ndarray, boundary: shapely.Polygon, *, is_detected: bool
) -> Core:
    x, y = detection.convert_to_level_0(site).tolist()
    shape = shapely.transform(boundary, detection.convert_to_level_0)
    return Core(
        position.name,
        position.row,
        position.column,
        x,
        y,
        detection.radius_px * detection.downsample,
        shape,
        is_detected,
    )


def _compute_missing_core_shape(
    site: int, sites: np.ndarray, radius_px: float, boundary_tree: shapely.STRtree
) -> shapely.Polygon:
    """Return the disc of the missing core at `site`, clear of the other `sites` and of `boundary_tree`."""
    nearest_px = np.hypot(*(np.delete(sites, site, axis=0) - sites[site]).T).min(initial=np.inf)
    circle = shapely.Point(sites[site]).buffer(min(radius_px, 0.49 * nearest_px), quad_segs=8)
    for other in boundary_tree.geometries[boundary_tree.query(circle.buffer(1), predicate="intersects")]:
        circle = circle.difference(other.buffer(0.5))
    return get_largest_polygon(circle)


def fit_grid(
    mask: Mask,
    *,
    mpp: float,
    core_map: CoreMap,
    orientation: Orientation | None = None,
    first_core: str | None = None,
    unpositioned_scene_count: int = 0,
) -> CoreGrid:
    """Return a core for each position of `core_map` that is not blank, and for each blank one that has tissue.

    `mask` is the tissue of a slide at `mpp`. `orientation` is how the image shows the map. `first_core` names the
    position where the top row and the left column of the detected grid meet. `unpositioned_scene_count` is the number
    of scenes in `mask`, if they are not at their physical positions. The best alignment names the cores even if there
    are findings.
    """
    if not core_map.rows:
        raise InputError(
            f"The cores in {core_map.file_name} are not named by row and column, as A-1 is, so they cannot be found on "
            "the slide: give the map as a grid, or outline the cores in QuPath."
        )
    if all(position.kind == "blank" for position in core_map.positions):
        raise InputError(f"{core_map.file_name} has only blank places: write each core's case ID in it.")
    no_grid_error = InputError(
        "No grid of cores was found on the slide: check `mpp`, outline the cores in QuPath, or empty `core_map` if it "
        "is not a TMA."
    )
    detection = detect_cores(mask, mpp=mpp)
    if detection is None or len(detection.centres) > MAX_CORES:
        raise no_grid_error
    lattice = fit_lattice(detection.centres, detection.weights, radius_px=detection.radius_px)
    if not lattice.is_on_grid.any():
        raise no_grid_error
    off_grid_count = int((~lattice.is_on_grid & (detection.weights >= MIN_CORE_WEIGHT)).sum())
    detected = DetectedGrid.from_lattice(lattice, detection.weights)
    assignment = assign_cores(
        detected, core_map, off_grid_count=off_grid_count, orientation=orientation, first_core=first_core
    )

    core_sites = locate_sites(detection, lattice, assignment)
    sites, is_detected, findings = core_sites.centres, core_sites.is_detected, assignment.findings
    if not findings and core_sites.misplaced_count > max(
        MAX_MISPLACED_CORES, MAX_MISPLACED_FRACTION * len(detection.centres)
    ):
        findings = [OffGrid(core_sites.misplaced_count)]
    if unpositioned_scene_count:
        findings = [UnpositionedScenes(unpositioned_scene_count), *findings]
    boundaries = compute_core_boundaries(detection, sites, is_detected)
    boundary_tree = shapely.STRtree(list(boundaries.values()))
    cores = []
    for site, position in enumerate(core_map.positions):
        if site in boundaries and (is_detected[site] or position.kind != "blank"):
            cores.append(_build_core(position, detection, sites[site], boundaries[site], is_detected=True))
        elif position.kind != "blank":
            shape = _compute_missing_core_shape(site, sites, detection.radius_px, boundary_tree)
            cores.append(_build_core(position, detection, sites[site], shape, is_detected=False))
    size = core_map.rows, core_map.columns
    return CoreGrid(cores, *size, findings, assignment.alignment.orientation, assignment.is_orientation_assumed)


def detect_tma(mask: Mask, *, mpp: float) -> CoreGrid | None:
    """Return the cores in `mask`, of a slide at `mpp`, named from A-1 at the top left, or None if it is not a TMA."""
    has_round_tissue = has_round_components(mask, mpp=mpp)
    if not (has_round_tissue or has_small_array_area(mask, mpp=mpp)):
        return None
    detection = detect_cores(mask, mpp=mpp)
    if detection is None or not 2 <= len(detection.centres) <= MAX_CORES:
        return None
    lattice = fit_lattice(detection.centres, detection.weights, radius_px=detection.radius_px)
    boundaries = compute_core_boundaries(detection, detection.centres, np.ones(len(detection.centres), bool))
    is_regular_grid = has_round_tissue and is_regular_array(detection, lattice, boundaries, mpp=mpp)
    if not (is_regular_grid or has_punched_cores(mask, detection, list(boundaries.values()), mpp=mpp)):
        return None
    cores = {}
    for index in np.argsort(detection.weights, kind="stable"):
        row, column = int(lattice.rows.line_indices[index]), int(lattice.columns.line_indices[index])
        if index in boundaries and lattice.is_on_grid[index]:
            position = GridPosition(format_position_name(row, column), row, column, "case", None)
            cores[row, column] = _build_core(
                position, detection, detection.centres[index], boundaries[index], is_detected=True
            )
    size = len(lattice.rows.positions), len(lattice.columns.positions)
    return CoreGrid([cores[crossing] for crossing in sorted(cores)], *size, []) if cores else None
