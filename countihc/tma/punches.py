"""Detection of cores cut by one punch, for a TMA that is too small or too sparse for a lattice fit."""

import cv2
import numpy as np
import shapely

from countihc.preprocessing.morphology import find_within_distance
from countihc.preprocessing.tissue import Mask
from countihc.tma.array_detection import MAX_CONTROL_AREA_MM2, MIN_CORES, is_serial_sections
from countihc.tma.core_boundaries import MAX_SHED_DISTANCE, compute_distances
from countihc.tma.core_detection import CoreDetection

HULL_POINT_COUNT = 48
MAX_CIRCLE_ERROR = 0.04  # The standard deviation of a hull's distance from the centre, in radii.
MAX_RADIUS_DEVIATION = 0.15  # From the median radius, as a fraction of it.
MIN_CIRCLE_FRACTION = 0.3  # Of the components. The others may be torn or folded.
MIN_COMPONENTS_FOR_STRETCH = 3
MAX_EXACT_CIRCLE_ERROR, MIN_EXACT_CIRCLES = 0.03, 3
MIN_PAIR_RADIUS_UM = 280  # Two round components are weak evidence, so they must be exact and as wide as a punch.
# Cores with ragged edges are less round, so they must also be evenly spaced along two axes.
MIN_RAGGED_CORES, MAX_RAGGED_CIRCLE_ERROR, MIN_RAGGED_FRACTION = 4, 0.11, 0.75
MAX_SPACING_RATIO, MAX_AXIS_ERROR, MAX_SPACING_RADII = 1.5, np.radians(12), 8
SERIAL_CORRELATION = 0.35  # Between the boundary harmonics of two sections of one block.
MAX_DEBRIS_FRACTION = 0.2  # Of the tissue.
MIN_CORES_BESIDE_CONTROL = 4
MAX_CONTROL_ASPECT_RATIO = 3.5  # A longer component is a needle biopsy, and the cores beside it are its controls.
TISSUE_RANGE_MM2 = (0.2, 100)


def has_small_array_area(mask: Mask, *, mpp: float) -> bool:
    """Return whether `mask` has as much tissue as a TMA that is too small to show a grid."""
    tissue_mm2 = np.count_nonzero(mask.labels) * (mask.downsample * mpp / 1000) ** 2
    return bool(TISSUE_RANGE_MM2[0] <= tissue_mm2 <= TISSUE_RANGE_MM2[1])


def _sample_hull(boundary: shapely.Polygon, detection: CoreDetection, mask: Mask) -> np.ndarray:
    """Return evenly spaced points (n, 2) of the convex hull of `boundary` that border the background."""
    fractions = np.arange(HULL_POINT_COUNT) / HULL_POINT_COUNT
    ring = boundary.convex_hull.exterior
    points = shapely.get_coordinates(shapely.line_interpolate_point(ring, fractions, normalized=True))
    mask_points = detection.convert_to_level_0(points) / mask.downsample
    is_in_image = ((mask_points > 0) & (mask_points < mask.labels.shape[::-1])).all(axis=1)
    columns, rows = np.rint(points).astype(int).T
    return points[is_in_image & ~detection.tissue[rows, columns]]


def _remove_stretch(hulls: list[np.ndarray]) -> list[np.ndarray]:
    """Return `hulls` without their median elongation, since the microtome compresses all cores alike."""
    covariances = [np.cov(hull.T) for hull in hulls if len(hull) == HULL_POINT_COUNT]
    if len(covariances) < MIN_COMPONENTS_FOR_STRETCH:
        return hulls
    variances, axes = np.linalg.eigh(np.median([matrix / np.trace(matrix) for matrix in covariances], axis=0))
    if variances.min() <= 0:
        return hulls
    scales = np.sqrt(variances / np.sqrt(variances.prod()))
    return [hull @ axes / scales for hull in hulls]


def _fit_circle(points: np.ndarray) -> tuple[float, float]:
    """Return the radius of the least-squares circle through `points` (n, 2), and its error in radii."""
    if len(points) < HULL_POINT_COUNT / 2:
        return 0, np.inf
    terms = np.column_stack([2 * points, np.ones(len(points))])
    centre = np.linalg.lstsq(terms, (points**2).sum(axis=1))[0][:2]
    distances = np.hypot(*(points - centre).T)
    return float(distances.mean()), float(distances.std() / distances.mean())


def _find_other_tissue(detection: CoreDetection) -> np.ndarray:
    """Return a mask of the tissue that is too far from every likely core to be part of it."""
    is_centre = np.zeros(detection.tissue.shape, bool)
    columns, rows = np.rint(detection.centres).astype(int).clip(0, np.array(is_centre.shape[::-1]) - 1).T
    is_centre[rows, columns] = True
    return detection.tissue & ~find_within_distance(is_centre, MAX_SHED_DISTANCE * detection.radius_px)


def _is_control_tissue(tissue: np.ndarray, *, pixel_um: float) -> bool:
    """Return whether the mask `tissue` is, but for debris, one small and compact component."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(tissue.view(np.uint8))
    areas_px = statistics[1:, cv2.CC_STAT_AREA]
    side_lengths = cv2.minAreaRect(np.argwhere(labels == 1 + areas_px.argmax()).astype(np.float32))[1]
    is_small = areas_px.sum() * (pixel_um / 1000) ** 2 < MAX_CONTROL_AREA_MM2
    is_one_component = areas_px.max() > (1 - MAX_DEBRIS_FRACTION) * areas_px.sum()
    return bool(is_small and is_one_component and max(side_lengths) < MAX_CONTROL_ASPECT_RATIO * min(side_lengths))


def _select_one_size(radii_px: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Return a mask of the candidates in `is_candidate` whose `radii_px` are near their median."""
    if not is_candidate.any():
        return is_candidate
    return is_candidate & (np.abs(radii_px / np.median(radii_px[is_candidate]) - 1) < MAX_RADIUS_DEVIATION)


def _has_enough_circles(radii_um: np.ndarray, errors: np.ndarray) -> bool:
    """Return whether the circle fits with `radii_um` and `errors` include enough circles of one size."""
    is_circle = _select_one_size(radii_um, errors < MAX_CIRCLE_ERROR)
    if is_circle.sum() == 2:
        is_circle &= (errors < MAX_EXACT_CIRCLE_ERROR) & (radii_um > MIN_PAIR_RADIUS_UM)
        is_circle &= radii_um > (1 - MAX_RADIUS_DEVIATION) * radii_um[is_circle].max(initial=0)
    return bool(is_circle.sum() >= max(2, MIN_CIRCLE_FRACTION * len(errors)))


def _is_evenly_spaced(centres: np.ndarray, *, radius_px: float) -> bool:
    """Return whether the shortest links that join `centres` (n, 2) have one length, and run along two axes."""
    from scipy.sparse.csgraph import minimum_spanning_tree

    starts, ends = minimum_spanning_tree(compute_distances(centres, centres)).nonzero()
    links = (centres[ends] - centres[starts]) @ np.array([1, 1j])
    lengths_px = np.abs(links)
    # The fourth power gives one direction to links that are parallel or at right angles.
    directions = (links / lengths_px) ** 4
    axis_errors = np.abs(np.angle(directions * directions.sum().conjugate())) / 4
    max_length_px = min(MAX_SPACING_RATIO * lengths_px.min(), MAX_SPACING_RADII * radius_px)
    return bool(lengths_px.max() < max_length_px and axis_errors.max() < MAX_AXIS_ERROR)


def has_punched_cores(mask: Mask, detection: CoreDetection, boundaries: list[shapely.Polygon], *, mpp: float) -> bool:
    """Return whether enough of `boundaries` are circles of one size, with no other tissue in `mask` but a control."""
    if len(boundaries) < 2:
        return False
    pixel_um = detection.downsample * mpp
    hulls = _remove_stretch([_sample_hull(boundary, detection, mask) for boundary in boundaries])
    radii_px, errors = np.array([_fit_circle(hull) for hull in hulls]).T
    is_round = _select_one_size(radii_px, errors < MAX_RAGGED_CIRCLE_ERROR)
    is_ragged_array = (
        len(boundaries) >= MIN_RAGGED_CORES
        and is_round.mean() >= MIN_RAGGED_FRACTION
        and _is_evenly_spaced(shapely.get_coordinates(shapely.centroid(boundaries)), radius_px=detection.radius_px)
    )
    if is_ragged_array and len(boundaries) >= MIN_CORES:
        is_ragged_array = not is_serial_sections(boundaries)
    if not (is_ragged_array or _has_enough_circles(radii_px * pixel_um, errors)):
        return False

    # Cores that touch, or that the image's edge cuts, have the same flat sides without being serial sections.
    complete_boundaries = [
        boundaries[index] for index in np.flatnonzero(is_round) if len(hulls[index]) == HULL_POINT_COUNT
    ]
    is_exact = is_round & (errors < MAX_EXACT_CIRCLE_ERROR)  # Such a circle has no harmonics to compare.
    if len(complete_boundaries) >= 2 and is_exact.sum() < MIN_EXACT_CIRCLES:
        # The mean of a few independent shapes retains much of their harmonics' amplitude.
        min_similarity = np.sqrt(SERIAL_CORRELATION + (1 - SERIAL_CORRELATION) / len(complete_boundaries))
        if is_serial_sections(complete_boundaries, min_similarity=min_similarity):
            return False
    other_tissue = _find_other_tissue(detection)
    if other_tissue.sum() < MAX_DEBRIS_FRACTION * detection.tissue.sum():
        return True
    return len(boundaries) >= MIN_CORES_BESIDE_CONTROL and _is_control_tissue(other_tissue, pixel_um=pixel_um)
