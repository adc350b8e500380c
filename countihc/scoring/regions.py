"""Which cells and how much tissue belong to the case, and to each annotation or tissue component."""

from dataclasses import dataclass, field, replace

import cv2
import numpy as np
import shapely

from countihc.annotations.regions import Region
from countihc.detection.counting import count_cells
from countihc.detection.nuclei import Nuclei
from countihc.detection.region_mask import RegionMask, find_cell_indices, find_covered_pixels
from countihc.errors import InputError
from countihc.preprocessing.tissue import ARTEFACTS, Label, Mask
from countihc.qc.tumour_calls import measure_tumour_calls
from countihc.records.slide_record import Counts, RegionCounts, ScoreMetadata

MIN_COMPONENT_MM2 = 0.01
CLUSTER_GAP_UM = 500


@dataclass(frozen=True)
class RegionPartition:
    """The case's nuclei and area by label, and a row for each region.

    To detect controls, it also has the case's counts in each tissue component, and in each cluster of components.
    """

    nuclei: Nuclei
    area_mm2: np.ndarray
    regions: list[RegionCounts]
    clusters: list[Counts] = field(default_factory=list)
    components: list[Counts] = field(default_factory=list)
    is_scored: np.ndarray | None = None  # Which of all the slide's nuclei are the case's or a control's; None if all.

    def to_metadata(self) -> ScoreMetadata:
        """Return the counts and areas as a slide's record holds them."""
        return ScoreMetadata(
            counts=count_cells(self.nuclei, tissue_mm2=self.area_mm2[Label.TISSUE]),
            regions=self.regions,
            lost_mm2=get_artefact_areas(self.area_mm2),
            islands=self.clusters,
            pieces=self.components,
        )


def select_cells_in(cells: Nuclei, shape: shapely.Geometry) -> Nuclei:
    """Return the `cells` in `shape`. One on a shared border belongs to the shape on its right or below it."""
    return cells[find_cell_indices(cells, shape)]


def measure_label_areas(mask: Mask, shape: shapely.Geometry | None, mpp: float) -> np.ndarray:
    """Return each label's mm² within `shape`, or in all of `mask` if that is None, at `mpp`."""
    if shape is None:
        return _compute_areas_mm2(mask, mask.labels, mpp)
    window, inside = find_covered_pixels(mask, shape)
    return _compute_areas_mm2(mask, mask.labels[window][inside], mpp)


def _compute_areas_mm2(mask: Mask, labels: np.ndarray, mpp: float) -> np.ndarray:
    pixel_mm2 = (mask.downsample * mpp / 1000) ** 2
    return np.array([np.count_nonzero(labels == label.value) for label in Label]) * pixel_mm2


def _make_region_counts(region_id: str, kind: str, counts: Counts, *, missing: bool = False) -> RegionCounts:
    return RegionCounts(region_id=region_id, kind=kind, missing=missing, **vars(counts))


def partition_by_annotations(
    cells: Nuclei, mask: Mask, regions: list[Region], *, mpp: float, tumour_threshold: float | None = None
) -> RegionPartition:
    """Partition `cells` and `mask` by `regions`, at `mpp`. Given `tumour_threshold`, measure each core's tumour calls.

    The case is its tumour annotations, within its cores if it has both, less exclusions and controls. With exclusions
    or controls alone, it is all the rest.
    """
    # Marking cells and pixels takes time in proportion to the outlines, which uniting their polygons does not.
    kinds = {region.kind for region in regions}

    def make_mask(kind: str) -> RegionMask:
        return RegionMask.from_shapes(
            cells, mask, [region.shape for region in regions if region.kind == kind and not region.missing]
        )

    included, controls = ~make_mask("excluded"), make_mask("control")
    case = included & ~controls
    for kind in kinds & {"tumour", "core"}:
        case &= make_mask(kind)
    canvas = shapely.box(0, 0, *(np.array(mask.labels.shape[::-1]) * mask.downsample))
    rows = []
    for region in regions:
        if region.kind == "excluded":
            # An exclusion may cover dirt on the background, or miss the image; but not if exclusions are all there is.
            if kinds == {"excluded"} and not region.shape.intersects(canvas):
                raise _make_off_tissue_error(region)
        else:
            allowed = included if region.kind == "control" else case
            rows.append(_count_region(cells, mask, region, allowed, mpp=mpp, tumour_threshold=tumour_threshold))
    area_mm2 = _compute_areas_mm2(mask, mask.labels[case.pixels], mpp)
    if not area_mm2[Label.TISSUE :].any():
        raise InputError("The outlines leave no tissue to score: check that they are this slide's, and regions.origin.")
    in_case, is_scored = cells[case.cells], case.cells | (controls.cells & included.cells)
    if "core" in kinds:  # The cores of a TMA are meant to differ.
        return RegionPartition(in_case, area_mm2, rows, is_scored=is_scored)
    return replace(
        partition_by_components(in_case, mask, mpp=mpp), area_mm2=area_mm2, regions=rows, is_scored=is_scored
    )


def clip_to_scored_area(shape: shapely.Geometry, regions: list[Region]) -> shapely.MultiPolygon:
    """Return the part of `shape` that is scored under `regions`, for the case or for a control."""

    def unite_regions(kind: str) -> shapely.Geometry:
        shapes = [region.shape for region in regions if region.kind == kind and not region.missing]
        return shapely.union_all([shapely.Polygon(), *(part for part in shapes if part.intersects(shape))])

    def keep_polygons(geometry: shapely.Geometry) -> shapely.MultiPolygon:
        parts = shapely.get_parts(shapely.get_parts(geometry))
        return shapely.MultiPolygon([part for part in parts if part.area > 0])

    in_case = shape
    for kind in sorted({region.kind for region in regions} & {"tumour", "core"}):
        in_case = keep_polygons(in_case & unite_regions(kind))
    return keep_polygons((in_case | keep_polygons(shape & unite_regions("control"))) - unite_regions("excluded"))


def _make_off_tissue_error(region: Region) -> InputError:
    return InputError(f"The outline {region.region_id!r} lies off the tissue: check its slide, and regions.origin.")


def _count_region(
    cells: Nuclei, mask: Mask, region: Region, allowed: RegionMask, *, mpp: float, tumour_threshold: float | None
) -> RegionCounts:
    """Return the counts and area of the part of `region` that is `allowed`."""
    window, inside = find_covered_pixels(mask, region.shape)
    labels = mask.labels[window]
    # An outline smaller than a pixel may hold no pixel's centre. A core may have fallen off.
    covered_labels = labels[inside] if inside.any() else labels
    if not covered_labels.any() and region.kind != "core":
        raise _make_off_tissue_error(region)
    indices = find_cell_indices(cells, region.shape)
    indices = indices[allowed.cells[indices]]
    area_mm2 = _compute_areas_mm2(mask, labels[inside & allowed.pixels[window]], mpp)
    row = _make_region_counts(
        region.region_id,
        region.kind,
        count_cells(cells, indices, tissue_mm2=area_mm2[Label.TISSUE]),
        missing=region.missing,
    )
    calls = None
    if tumour_threshold and region.kind == "core":
        calls = measure_tumour_calls(cells[indices], threshold=tumour_threshold, mpp=mpp)
    return row.model_copy(update={"lost_mm2": get_artefact_areas(area_mm2), "tumour_calls": calls})


def partition_by_components(nuclei: Nuclei, mask: Mask, *, mpp: float) -> RegionPartition:
    """Partition `nuclei` by the tissue components of `mask`, at `mpp`. The smallest components have one row."""
    pixel_um = mask.downsample * mpp
    contours, _ = cv2.findContours(mask.labels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    components: list[tuple[np.ndarray, RegionCounts]] = []
    in_small_fragments = np.ones(len(nuclei), bool)
    for contour in sorted(contours, key=lambda contour: cv2.boundingRect(contour)[1::-1]):
        x, y, width, height = cv2.boundingRect(contour)
        inside = cv2.drawContours(np.zeros((height, width), np.uint8), [contour], -1, 1, cv2.FILLED, offset=(-x, -y))
        area = np.count_nonzero(inside & (mask.labels[y : y + height, x : x + width] == Label.TISSUE.value))
        if (area_mm2 := area * (pixel_um / 1000) ** 2) < MIN_COMPONENT_MM2:
            continue
        band = nuclei.get_y_slice((y - 1) * mask.downsample, (y + height + 1) * mask.downsample)
        rows = (nuclei.y[band] / np.float32(mask.downsample)).astype(np.int32) - (y - 1)
        columns = (nuclei.x[band] / np.float32(mask.downsample)).astype(np.int32) - (x - 1)
        is_inside = np.pad(inside, 1)[rows.clip(0, height + 1), columns.clip(0, width + 1)] > 0
        in_small_fragments[band] &= ~is_inside
        components.append(
            (
                contour,
                _make_region_counts(
                    f"piece-{len(components) + 1}", "tissue", count_cells(nuclei[band], is_inside, tissue_mm2=area_mm2)
                ),
            )
        )
    regions, areas = [row for _, row in components], measure_label_areas(mask, None, mpp)
    if in_small_fragments.any():
        fragments_mm2 = max(0, areas[Label.TISSUE] - sum(row.tissue_mm2 for row in regions))
        regions.append(
            _make_region_counts("specks", "tissue", count_cells(nuclei, in_small_fragments, tissue_mm2=fragments_mm2))
        )
    counts = [Counts.from_parts([row]) for _, row in components]
    return RegionPartition(nuclei, areas, regions, _count_clusters(components, pixel_um), counts)


def _count_clusters(components: list[tuple[np.ndarray, RegionCounts]], pixel_um: float) -> list[Counts]:
    """Return the counts of each cluster of `components` that lies `CLUSTER_GAP_UM` from the others."""
    if len(components) < 2:
        return []
    downsample, kernel_size = 50 / pixel_um, CLUSTER_GAP_UM // 50 + 1
    contours = [(contour / downsample).astype(np.int32) for contour, _ in components]
    raster = np.zeros(np.concatenate(contours).max(axis=(0, 1))[::-1] + 1, np.uint8)
    cv2.drawContours(raster, contours, -1, 1, cv2.FILLED)
    _, cluster_labels = cv2.connectedComponents(
        cv2.dilate(raster, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (kernel_size, kernel_size)))
    )
    groups: dict[int, list[Counts]] = {}
    for contour, (_, row) in zip(contours, components, strict=True):
        groups.setdefault(cluster_labels[contour[0, 0, 1], contour[0, 0, 0]], []).append(row)
    return [Counts.from_parts(group) for group in groups.values()]


def get_artefact_areas(area_mm2: np.ndarray) -> dict[str, float]:
    """Return the area under each kind of artefact, from `area_mm2` by label."""
    return {f"{label.name.lower()}_mm2": float(area_mm2[label]) for label in ARTEFACTS}
