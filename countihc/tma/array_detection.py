"""Classification of a slide without a core map as a TMA."""

import cv2
import numpy as np
import shapely

from countihc.preprocessing.tissue import Mask
from countihc.tma.core_boundaries import compute_distances, count_contacts
from countihc.tma.core_detection import CoreDetection
from countihc.tma.lattice import Lattice

MIN_CORES = 5
MIN_LARGE_ARRAY_CORES = 20  # Fewer cores beside a larger tissue component are its controls.
MIN_MEDIUM_ARRAY_CORES, MAX_CONTROL_AREA_MM2 = (
    10,
    15,
)  # This many cores beside a component that is this small are an array.
MIN_ROUND_COMPONENTS = 3  # The other cores may be torn, or touch.
SCREENING_MPP = 56
# Erosion by these depths separates touching cores of each size.
EROSION_DEPTHS_UM = (0, 170, 280, 450, 750)
MIN_ROUNDNESS = 0.7  # A hull's fraction of its enclosing circle: 0.64 for a square.
MAX_JITTER = 0.16  # In pitches.
MIN_SERIAL_SIMILARITY, MIN_IRREGULARITY = 0.7, 0.012
MIN_PACKED_CONTACTS = 3  # A part of a needle biopsy touches two others.


def has_round_components(mask: Mask, *, mpp: float) -> bool:
    """Return whether `mask`, of a slide at `mpp`, has several round components. This cheaply rejects most sections."""
    pixel_um = mask.downsample * mpp
    if mask.labels.size * pixel_um**2 < MIN_CORES * 400**2:
        return False
    step = max(1, round(SCREENING_MPP / pixel_um))
    tissue = (mask.labels[::step, ::step] > 0).view(np.uint8)
    left, top, width, height = cv2.boundingRect(tissue)
    tissue = cv2.morphologyEx(np.pad(tissue[top : top + height, left : left + width], 2), cv2.MORPH_CLOSE, None)
    depth_um = cv2.distanceTransform(tissue, cv2.DIST_L2, 3) * (step * pixel_um)
    for erosion_um in EROSION_DEPTHS_UM:
        eroded = (depth_um > erosion_um).view(np.uint8)
        contours, _ = cv2.findContours(eroded, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        if len(contours) < MIN_ROUND_COMPONENTS:
            continue
        sides = np.array([cv2.boundingRect(contour)[2:] for contour in contours])
        widths_um = sides.min(axis=1) * step * pixel_um + 2 * erosion_um
        is_round = (sides.max(axis=1) <= 1.5 * sides.min(axis=1) + 1) & (widths_um > 280) & (widths_um < 5000)
        round_fraction = sides[is_round].prod(axis=1).sum() / eroded.sum()
        has_many = erosion_um == 0 and is_round.sum() >= MIN_MEDIUM_ARRAY_CORES
        if is_round.sum() >= MIN_ROUND_COMPONENTS and (round_fraction > 0.4 or has_many):
            return True
    return False


def is_serial_sections(boundaries: list[shapely.Polygon], *, min_similarity: float = MIN_SERIAL_SIMILARITY) -> bool:
    """Return whether the harmonics of `boundaries` agree beyond `min_similarity`, as in sections of one block."""
    angles = np.linspace(-np.pi, np.pi, 48, endpoint=False)
    spectra = []
    for boundary in boundaries:
        x, y = (shapely.get_coordinates(boundary.exterior.segmentize(1)) - boundary.centroid.coords[0]).T
        radii = np.interp(angles, np.arctan2(y, x), np.hypot(x, y), period=2 * np.pi)
        # The first harmonics are size, position and stretch, which cores have in common too.
        spectra.append(np.fft.rfft(radii / radii.mean())[3:8] / len(angles))
    harmonics = np.array(spectra)
    common_amplitude, mean_amplitude = np.linalg.norm(harmonics.mean(axis=0)), np.linalg.norm(harmonics, axis=1).mean()
    return bool(common_amplitude > MIN_IRREGULARITY and common_amplitude > min_similarity * mean_amplitude)


def is_regular_array(
    detection: CoreDetection, lattice: Lattice, boundaries: dict[int, shapely.Polygon], *, mpp: float
) -> bool:
    """Return whether the `boundaries` of `detection` are round, of one size, and regularly fill `lattice`."""
    is_core = detection.weights >= 0.6
    core_indices = [index for index in boundaries if lattice.is_on_grid[index] and is_core[index]]
    if len(core_indices) < max(MIN_CORES, 0.8 * is_core.sum()):
        return False
    rows, columns = lattice.rows.line_indices[core_indices], lattice.columns.line_indices[core_indices]
    expected = lattice.compute_crossings(lattice.rows.positions[rows], lattice.columns.positions[columns])
    pitch_px = min(lattice.row_pitch_px, lattice.column_pitch_px)
    jitter = np.median(np.hypot(*(detection.centres[core_indices] - expected).T)) / pitch_px
    is_adjacent = (np.abs(rows[:, None] - rows) + np.abs(columns[:, None] - columns)) == 1
    distances = compute_distances(expected, expected)
    max_link_px = min(1.25 * max(lattice.row_pitch_px, lattice.column_pitch_px), 8 * detection.radius_px)
    link_count = (is_adjacent & (distances < max_link_px)).sum() / 2

    shapes = [boundaries[index] for index in core_indices]
    areas = shapely.area(shapely.convex_hull(shapes))
    roundness = np.median(areas / (np.pi * shapely.minimum_bounding_radius(shapes) ** 2))
    size_spread = np.median(np.abs(np.log(areas / np.median(areas))))
    # A few components can align by chance, so their tolerance is tighter.
    is_large = len(core_indices) >= MIN_LARGE_ARRAY_CORES
    tolerance_factor = 1 if is_large else 0.65
    is_regular = (
        jitter < tolerance_factor * MAX_JITTER
        and size_spread < tolerance_factor * 0.25
        and link_count >= 0.6 * len(core_indices)
    )
    other_mm2 = (detection.tissue.sum() - areas.sum()) * (detection.downsample * mpp / 1000) ** 2
    has_only_control = len(core_indices) >= MIN_MEDIUM_ARRAY_CORES and other_mm2 < MAX_CONTROL_AREA_MM2
    is_dominant = is_large or has_only_control or areas.sum() > 0.5 * detection.tissue.sum()
    # Tightly packed cores have the same flat sides, without being serial sections.
    is_packed = np.median(count_contacts(shapes, radius_px=detection.radius_px)) >= MIN_PACKED_CONTACTS
    is_serial = not is_packed and is_serial_sections(shapes)
    return bool(is_regular and is_dominant and roundness > MIN_ROUNDNESS and not is_serial)
