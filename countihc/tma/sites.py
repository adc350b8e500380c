"""The site of each map position on the slide, and the detected core that it holds."""

from dataclasses import dataclass

import numpy as np

from countihc.tma.alignment import UNMAPPED
from countihc.tma.assignment import MIN_CORE_WEIGHT, CoreAssignment, GridAlignment
from countihc.tma.core_boundaries import compute_distances, find_undetected_core
from countihc.tma.core_detection import CoreDetection
from countihc.tma.lattice import MAX_LINE_DISTANCE, Lattice

# These distances are in pitches.
MAX_DISPLACEMENT, MIN_SECOND_SITE_DISTANCE = 0.48, 0.75
MAX_MISPLACED_DISTANCE = 0.8


@dataclass(frozen=True)
class CoreSites:
    """The centres (n, 2) of the map positions and then of the unassigned cores, and which have a detected core.

    `misplaced_count` counts the unassigned cores that are adjacent to an empty site. They indicate a failed lattice
    fit.
    """

    centres: np.ndarray
    is_detected: np.ndarray
    misplaced_count: int


def _interpolate_line_positions(
    detected_positions: np.ndarray, matches: np.ndarray, line_count: int, pitch_px: float
) -> np.ndarray:
    """Return the position of each of the map's `line_count` lines. Missing ones are interpolated or extrapolated."""
    matched_lines, map_lines = matches[matches != UNMAPPED], np.arange(line_count)
    overhang = map_lines - map_lines.clip(matched_lines[0], matched_lines[-1])
    return np.interp(map_lines, matched_lines, detected_positions[matches != UNMAPPED]) + overhang * pitch_px


def _compute_expected_centres(lattice: Lattice, alignment: GridAlignment) -> np.ndarray:
    """Return the centre (n, 2) on `lattice` of each map position of `alignment`."""
    matching, (height, width) = alignment.matching, alignment.oriented_indices.shape
    row_positions = _interpolate_line_positions(lattice.rows.positions, matching.rows, height, lattice.row_pitch_px)
    column_positions = _interpolate_line_positions(
        lattice.columns.positions, matching.columns, width, lattice.column_pitch_px
    )
    rows, columns = np.nonzero(alignment.oriented_indices >= 0)
    order = np.argsort(alignment.oriented_indices[rows, columns])
    return lattice.compute_crossings(row_positions[rows[order]], column_positions[columns[order]])


def _interpolate_shifts(points: np.ndarray, centres: np.ndarray, shifts: np.ndarray, pitch_px: float) -> np.ndarray:
    """Return the `shifts` of the cores at `centres`, averaged with Gaussian weights around each of `points`."""
    weights = np.exp(-0.5 * (compute_distances(points, centres) / pitch_px) ** 2)
    return weights @ shifts / (weights.sum(axis=1, keepdims=True) + 0.3)


def _match_cores_to_sites(
    centres: np.ndarray, site_indices: np.ndarray, expected: np.ndarray, is_blank: np.ndarray, pitch_px: float
) -> np.ndarray:
    """Return the index of the core at each `expected` site, or -1. Of two cores for one site, the nearer is used."""
    # The map's empty lines match no detected line, but tissue on them is still at a blank position.
    site_indices = site_indices.copy()
    for core in np.flatnonzero(site_indices < 0):
        is_near = compute_distances(centres[[core]], expected)[0] < MAX_LINE_DISTANCE * pitch_px
        site_indices[core] = next(iter(np.flatnonzero(is_near & is_blank)), -1)
    core_indices = np.full(len(expected), -1)
    for core in np.argsort(-np.hypot(*(centres - expected[site_indices]).T)):
        if site_indices[core] >= 0:
            core_indices[site_indices[core]] = core
    return core_indices


def locate_sites(detection: CoreDetection, lattice: Lattice, assignment: CoreAssignment) -> CoreSites:
    """Return the sites of the cores of `detection`, given their `lattice` and `assignment`."""
    centres, pitch_px = detection.centres, min(lattice.row_pitch_px, lattice.column_pitch_px)
    is_blank = np.array([position.kind == "blank" for position in assignment.alignment.core_map.positions])
    crossing = (lattice.rows.line_indices, lattice.columns.line_indices)
    is_unassigned = lattice.is_on_grid & assignment.is_unassigned[crossing]
    site_indices = np.where(lattice.is_on_grid & ~is_unassigned, assignment.alignment.position_indices[crossing], -1)
    sites = _compute_expected_centres(lattice, assignment.alignment)
    core_indices = _match_cores_to_sites(centres, site_indices, sites, is_blank, pitch_px)
    occupied_sites, empty_sites = np.flatnonzero(core_indices >= 0), np.flatnonzero(core_indices < 0)
    occupied_centres = centres.take(core_indices[occupied_sites], axis=0)
    shifts = occupied_centres - sites[occupied_sites]
    sites[empty_sites] += _interpolate_shifts(sites[empty_sites], occupied_centres, shifts, pitch_px)

    misplaced_count = 0
    for core in np.setdiff1d(np.flatnonzero(~is_unassigned), core_indices) if len(empty_sites) else ():
        # A core that is displaced from its line is assigned to a site only if no other empty site is near.
        pitches = compute_distances(centres[[core]], sites[empty_sites])[0] / pitch_px
        site = empty_sites[pitches.argmin()]
        if (
            pitches.min() < MAX_DISPLACEMENT
            and (pitches < MIN_SECOND_SITE_DISTANCE).sum() == 1
            and core_indices[site] < 0
        ):
            core_indices[site] = core
        elif pitches.min() < MAX_MISPLACED_DISTANCE and detection.weights[core] >= MIN_CORE_WEIGHT:
            misplaced_count += 1

    is_detected = core_indices >= 0
    assigned_cores = core_indices[is_detected]
    unassigned_centres = np.delete(centres, assigned_cores, axis=0)
    sites[is_detected] = centres.take(assigned_cores, axis=0)
    for site in np.flatnonzero(~is_detected & ~is_blank):
        if (
            centre := find_undetected_core(detection, sites[site], np.vstack([sites[is_detected], unassigned_centres]))
        ) is not None:
            sites[site], is_detected[site] = centre, True
    return CoreSites(
        np.vstack([sites, unassigned_centres]),
        np.append(is_detected, np.ones(len(unassigned_centres), bool)),
        misplaced_count,
    )
