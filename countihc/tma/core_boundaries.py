"""Partition of the tissue among the sites of a grid, and each part's boundary. Ambiguous tissue is unassigned."""

import cv2
import numpy as np
import shapely

from countihc.preprocessing.morphology import make_disc_kernel
from countihc.tma.core_detection import CoreDetection

# These distances are in core radii.
INNER_RADIUS = 0.75
OUTER_RADIUS = 1.1  # Tissue beyond this is assigned to a core only if no other is near.
MAX_DISTANCE, MAX_TOUCHING_DISTANCE = 1.9, 1.3
MAX_SHED_DISTANCE = 1.7  # How far from its centre a torn core may leave tissue.
CONTACT_MARGIN = 0.08  # Excluded on each side of the line between touching cores, since either may overlap it.
MAX_FRAGMENT_DISTANCE = 1.65
MIN_INNER_FRACTION = 0.1
MIN_CORE_FRACTION = 0.04
SEARCH_RADIUS, MIN_UNDETECTED_FRACTION = 1.3, 0.3
MARGIN_PX = 2
UNASSIGNED = -1


def compute_distances(points: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Return the distance (points, sites) of each of `points` from each of `sites`."""
    (x, y), (site_x, site_y) = points.T, sites.T
    return np.hypot(np.subtract.outer(x, site_x), np.subtract.outer(y, site_y))


def _assign_fragment(points: np.ndarray, sites: np.ndarray, is_detected: np.ndarray, radius_px: float) -> int:
    """Return the index of the site to which the fragment `points` clearly belongs, or `UNASSIGNED`."""
    centroid = points.mean(axis=0, keepdims=True)
    distances = compute_distances(centroid, sites)[0] / radius_px
    nearest = int(distances.argmin())
    other_distances = np.delete(distances, nearest)
    if compute_distances(points, sites[[nearest]]).max() > (MAX_DISTANCE + 0.3) * radius_px:
        return UNASSIGNED
    if is_detected[nearest]:
        min_other_distance = (
            OUTER_RADIUS if distances[nearest] < INNER_RADIUS else max(MAX_SHED_DISTANCE, distances[nearest] + 0.35)
        )
        is_clear = distances[nearest] < MAX_FRAGMENT_DISTANCE and (other_distances > min_other_distance).all()
    else:
        # The remains of a core count only where they cannot be fragments of a neighbour.
        is_clear = distances[nearest] < 1 and (other_distances[np.delete(is_detected, nearest)] > MAX_DISTANCE).all()
    return nearest if is_clear else UNASSIGNED


def _assign_component(points: np.ndarray, sites: np.ndarray, is_detected: np.ndarray, radius_px: float) -> np.ndarray:
    """Return the site index of each of the `points` (n, 2) of a connected component."""
    from scipy.spatial import KDTree

    is_in_box = ((sites > points.min(axis=0) - radius_px) & (sites < points.max(axis=0) + radius_px)).all(axis=1)
    candidates = np.flatnonzero(is_in_box & is_detected)
    if len(candidates):
        distances, nearest = KDTree(sites[candidates]).query(points, distance_upper_bound=INNER_RADIUS * radius_px)
        inner_counts = np.bincount(nearest, minlength=len(candidates) + 1)[:-1]
        candidates = candidates[inner_counts > MIN_INNER_FRACTION * np.pi * (INNER_RADIUS * radius_px) ** 2]
    if not len(candidates):
        return np.full(len(points), _assign_fragment(points, sites, is_detected, radius_px))
    distances, nearest = KDTree(sites[candidates]).query(points, k=2)
    nearest_distances, second_distances = distances.T / radius_px
    # A component that extends further than a torn core is joined to other tissue.
    max_distance = (
        MAX_DISTANCE if len(candidates) == 1 and nearest_distances.max() <= MAX_DISTANCE else MAX_TOUCHING_DISTANCE
    )
    site_indices = np.where(
        (nearest_distances <= max_distance) & (second_distances - nearest_distances > 2 * CONTACT_MARGIN),
        candidates[nearest[:, 0]],
        UNASSIGNED,
    )
    outer = np.flatnonzero((site_indices != UNASSIGNED) & (nearest_distances > OUTER_RADIUS))
    if len(outer):
        distances, nearest = KDTree(sites).query(points[outer], k=2)
        is_contested = (nearest != site_indices[outer, None]) & (distances < MAX_SHED_DISTANCE * radius_px)
        site_indices[outer[is_contested.any(axis=1)]] = UNASSIGNED
    return site_indices


def find_undetected_core(detection: CoreDetection, site: np.ndarray, detected_centres: np.ndarray) -> np.ndarray | None:
    """Return the centre of a core near `site` that `detection` missed as it touches those at `detected_centres`."""
    radius_px = detection.radius_px
    left, top = (site - SEARCH_RADIUS * radius_px).clip(0).astype(int)
    right, bottom = (site + SEARCH_RADIUS * radius_px + 1).clip(0).astype(int)
    window = np.s_[top:bottom, left:right]
    points = np.argwhere(detection.tissue[window] & ~detection.bulk[window])[:, ::-1] + (left, top)
    neighbours = detected_centres[
        compute_distances(site[None], detected_centres)[0] < (SEARCH_RADIUS + OUTER_RADIUS) * radius_px
    ]
    is_free = (compute_distances(points, neighbours) > OUTER_RADIUS * radius_px).all(axis=1)
    points = points[is_free & (compute_distances(points, site[None])[:, 0] < SEARCH_RADIUS * radius_px)]
    if len(points) < MIN_UNDETECTED_FRACTION * np.pi * radius_px**2:
        return None
    centre = points.mean(axis=0)
    return centre if np.hypot(*(centre - site)) < radius_px else None


def _group_indices(keys: np.ndarray) -> list[np.ndarray]:
    """Return the indices of `keys`, grouped by value."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def get_largest_polygon(shape: shapely.Geometry) -> shapely.Polygon:
    """Return the largest polygon in `shape`, or an empty one."""
    polygons = [part for part in shapely.get_parts(shapely.get_parts(shape)) if isinstance(part, shapely.Polygon)]
    return max(polygons, key=lambda polygon: polygon.area, default=shapely.Polygon())


def _compute_boundary(points: np.ndarray, nearest_site_indices: np.ndarray, site: int) -> shapely.Polygon:
    """Return the dilated convex hull of the `points` of `site`, excluding pixels that are nearer to other tissue."""
    corner = (points.min(axis=0) - MARGIN_PX).clip(0)
    right, bottom = points.max(axis=0) + MARGIN_PX + 1
    is_nearest = nearest_site_indices[corner[1] : bottom, corner[0] : right] == site
    hull = cv2.fillConvexPoly(
        np.zeros(is_nearest.shape, np.uint8), cv2.convexHull((points - corner).astype(np.int32)), 1
    )
    region = cv2.dilate(hull, make_disc_kernel(2 * MARGIN_PX + 1)) & is_nearest
    rings, hierarchy = cv2.findContours(region, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE, offset=corner.tolist())
    outer = max(range(len(rings)), key=lambda index: cv2.contourArea(rings[index]))
    if len(rings[outer]) < 3:
        return shapely.Polygon()
    holes = [ring[:, 0] for ring, links in zip(rings, hierarchy[0], strict=True) if links[3] == outer and len(ring) > 2]
    return get_largest_polygon(shapely.make_valid(shapely.Polygon(rings[outer][:, 0], holes)))


def compute_core_boundaries(
    detection: CoreDetection, sites: np.ndarray, is_detected: np.ndarray
) -> dict[int, shapely.Polygon]:
    """Return the disjoint boundaries, in the pixels of `detection`, of those `sites` (n, 2) that have tissue.

    `is_detected` masks the sites at which a core was detected. At the others one is only expected.
    """
    tissue = detection.tissue
    _, component_labels = cv2.connectedComponents((tissue & ~detection.bulk).view(np.uint8))
    rows, columns = np.nonzero(tissue)
    points, point_labels = np.stack([columns, rows], axis=1), component_labels[rows, columns]
    site_indices = np.full(len(points), UNASSIGNED, np.int32)
    for members in _group_indices(point_labels):
        if point_labels[members[0]]:
            site_indices[members] = _assign_component(points[members], sites, is_detected, detection.radius_px)

    # OpenCV numbers the tissue's pixels from 1, in the order of np.nonzero.
    _, nearest = cv2.distanceTransformWithLabels(
        (~tissue).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    nearest_site_indices = site_indices[nearest - 1]
    min_area_px = MIN_CORE_FRACTION * np.pi * detection.radius_px**2
    members_by_site = {
        int(site_indices[members[0]]): members
        for members in _group_indices(site_indices)
        if len(members) >= min_area_px
    }
    boundaries = {
        site: _compute_boundary(points[members], nearest_site_indices, site)
        for site, members in members_by_site.items()
        if site != UNASSIGNED
    }
    return {site: boundary for site, boundary in boundaries.items() if boundary.area >= min_area_px}


def count_contacts(boundaries: list[shapely.Polygon], *, radius_px: float) -> np.ndarray:
    """Return how many others each of `boundaries` touches, allowing for the contact margin at `radius_px`."""
    indices, _ = shapely.STRtree(boundaries).query(
        boundaries, predicate="dwithin", distance=3 * CONTACT_MARGIN * radius_px
    )
    return np.bincount(indices, minlength=len(boundaries)) - 1
