"""Cells, hotspot, tissue and TMA cores as GeoJSON that QuPath imports, written as a stream."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from countihc.annotations.features import make_valid_area
from countihc.detection.nuclei import Nuclei
from countihc.io.files import write_atomically
from countihc.preprocessing.tissue import Label, Mask
from countihc.records.slide_record import CoreLocation, Hotspot, RegionCounts, ScoreMetadata

POINTS_PER_OBJECT = 100_000
PRECISION_PX = 0.1
CASE_KEY = "Case ID"  # The metadata by which QuPath groups cores.
UNCONFIRMED_CASE_KEY = "Unconfirmed case ID"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
CLASSES: dict[str, dict[str, Any]] = {
    "tumour positive": {"names": ["Tumor", "Positive"], "color": [230, 159, 0]},
    "tumour negative": {"names": ["Tumor", "Negative"], "color": [0, 114, 178]},
    "positive": {"name": "Positive", "color": [230, 159, 0]},
    "negative": {"name": "Negative", "color": [0, 114, 178]},
    "nucleus": {"name": "Nucleus", "color": [0, 114, 178]},
    "hotspot": {"name": "Hotspot", "color": [213, 94, 0]},
    "tissue": {"name": "Tissue", "color": [0, 158, 115]},
    "control": {"name": "Control", "color": [86, 180, 233]},
}
MEASUREMENTS = {
    "dab": "Nucleus: DAB OD mean",
    "haematoxylin": "Nucleus: Hematoxylin OD mean",
    "membrane_dab": "Membrane: DAB OD mean",
    "completeness": "Membrane: Completeness",
    "cytoplasm_dab": "Cytoplasm: DAB OD mean",
    "intensity": "Intensity",
}


def _format_feature(geometry: str, properties: dict[str, Any]) -> str:
    return f'{{"type":"Feature","geometry":{geometry},"properties":{json.dumps(properties)}}}'


def _format_classified_feature(
    geometry: str, class_key: str, measurements: dict[str, float] | None = None, *, is_cell: bool = False
) -> str:
    properties: dict[str, Any] = (
        {"objectType": "detection"} if is_cell else {"objectType": "annotation", "isLocked": True}
    )
    properties["classification"] = CLASSES[class_key]
    if measurements:
        properties["measurements"] = measurements
    return _format_feature(geometry, properties)


def _summarise_measurements(cells: Nuclei) -> dict[str, float]:
    """Return the mean measurements of `cells`, and their counts by intensity."""
    means = {
        name: cells.measures[column].mean(dtype=float)
        for column, name in MEASUREMENTS.items()
        if column in cells.measures
    }
    summary = {name: round(float(mean), 4) for name, mean in means.items()}
    if "intensity" in cells.measures:
        summary |= {f"Num {grade}+": int((cells.measures["intensity"] == grade).sum()) for grade in (1, 2, 3)}
    return summary


def _format_detections(cells: Nuclei, class_key: str, origin: tuple[float, float]) -> Iterator[str]:
    """Yield a detection with measurements for each of `cells`."""
    columns = {
        name: cells.measures[column].astype(float).round(4).tolist()
        for column, name in MEASUREMENTS.items()
        if column in cells.measures
    }
    for index, (x, y) in enumerate(zip((cells.x - origin[0]).tolist(), (cells.y - origin[1]).tolist(), strict=True)):
        point = f'{{"type":"Point","coordinates":[{x:.1f},{y:.1f}]}}'
        yield _format_classified_feature(
            point, class_key, {name: values[index] for name, values in columns.items()}, is_cell=True
        )


def _format_multi_point(x: np.ndarray, y: np.ndarray) -> str:
    """Return GeoJSON in tenths of a pixel, as in `123e-1`. Arrow formats numbers many times faster than `json`."""
    columns = [pa.array(np.rint(values * 10).astype(np.int32)).cast(pa.string()) for values in (x, y)]
    pairs = pc.binary_join_element_wise(*columns, "e-1,")
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(pairs)], pairs), "e-1],[")[0].as_py()
    return f'{{"type":"MultiPoint","coordinates":[[{joined}e-1]]}}'


def _trace_tissue(mask: Mask) -> Iterator[shapely.Geometry]:
    """Yield each component of counted tissue in `mask`, with its holes, in level-0 pixels."""
    tissue = cv2.inRange(mask.labels, Label.TISSUE.value, Label.TISSUE.value)
    contours, hierarchy = cv2.findContours(tissue, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings: dict[int, list[np.ndarray]] = {}
    for index, contour in enumerate(contours):
        ring, parent = cv2.approxPolyDP(contour, 0.8, True)[:, 0], hierarchy[0, index, 3]
        if len(ring) >= 3 and (parent < 0 or (parent in rings and cv2.contourArea(ring) > 30)):
            rings.setdefault(index if parent < 0 else parent, []).append(ring + 0.5)
    for shell, *holes in rings.values():
        polygon = make_valid_area(shapely.Polygon(shell, holes))
        # A contour runs through the centres of the outermost pixels, so the tissue extends half a pixel further.
        component = polygon.buffer(0.5, join_style="mitre", mitre_limit=1.5)
        if not component.is_empty:
            yield shapely.transform(component, lambda xy: xy * mask.downsample)


def _transform_for_export(shape: shapely.Geometry, origin: tuple[float, float]) -> shapely.Geometry:
    """Translate `shape` to `origin`, and reduce its precision last, since later arithmetic could invalidate it."""
    translated = shapely.transform(shape, lambda xy: xy - origin)
    # Plain rounding is several times faster than snapping to the grid, and seldom invalidates a shape.
    rounded = shapely.set_precision(translated, PRECISION_PX, mode="pointwise")
    return rounded if rounded.is_valid else shapely.set_precision(make_valid_area(translated), PRECISION_PX)


def _get_core_shape(core: CoreLocation, polygon_wkt: str | None) -> shapely.Geometry:
    """Return the shape of `core`. `polygon_wkt` is simplified, so a round core is rebuilt from its radius."""
    circle = shapely.Point(core.x, core.y).buffer(core.radius, quad_segs=32)
    if polygon_wkt is None:
        return circle
    polygon = shapely.from_wkt(polygon_wkt)
    vertex_radii = np.hypot(*(shapely.get_coordinates(polygon) - (core.x, core.y)).T)
    is_round = np.allclose(vertex_radii, core.radius, rtol=0.02) and polygon.area > 0.8 * circle.area
    return circle if is_round else polygon


def _get_core_measurements(counts: RegionCounts, *, has_classes: bool) -> dict[str, float]:
    measurements = {"Num cells": counts.cells, "Tissue mm^2": round(counts.tissue_mm2, 4)}
    if has_classes:
        measurements |= {"Num positive": counts.positive, "Num negative": counts.cells - counts.positive}
    if has_classes and counts.score is not None:
        measurements["Positive %"] = round(counts.score, 2)
    return measurements


def _format_cores(scored: ScoreMetadata, origin: tuple[float, float], *, has_classes: bool) -> Iterator[str]:
    """Yield each TMA core with its case and counts. A grid with QC findings gives QuPath no case to group by."""
    case_key = UNCONFIRMED_CASE_KEY if scored.grid_doubts else CASE_KEY
    wkt_by_name = {name: wkt for name, _, wkt in scored.outlines}
    counts = {region.region_id: region for region in scored.regions}
    for core in (core for core in scored.cores if core.radius):
        properties: dict[str, Any] = {"objectType": "tmaCore", "name": core.name, "isMissing": core.missing}
        if core.kind == "control":
            properties["classification"] = CLASSES["control"]
        if core.case_id:
            properties["metadata"] = {case_key: core.case_id}
        if core.name in counts and not core.missing:
            properties["measurements"] = _get_core_measurements(counts[core.name], has_classes=has_classes)
        shape = _transform_for_export(_get_core_shape(core, wkt_by_name.get(core.name)), origin)
        yield _format_feature(shapely.to_geojson(shape), properties)


def _format_areas(mask: Mask, hotspot: Hotspot | None, origin: tuple[float, float]) -> Iterator[str]:
    shapes = [(component, "tissue") for component in _trace_tissue(mask)]
    if hotspot:
        # The default of 16 segments per quadrant loses 0.16% of the area, which is 3 of 2,000 cells.
        circle = shapely.Point(hotspot.x, hotspot.y).buffer(hotspot.radius, quad_segs=64)
        shapes.append((circle, "hotspot"))
    for shape, class_key in shapes:
        if not (exported := _transform_for_export(shape, origin)).is_empty:
            yield _format_classified_feature(shapely.to_geojson(exported), class_key)


def _format_cells(
    cells: Nuclei, classes: list[str], origin: tuple[float, float], *, are_tumour: bool, as_detections: bool
) -> Iterator[str]:
    for start in range(0, len(cells), POINTS_PER_OBJECT):
        chunk = cells[start : start + POINTS_PER_OBJECT]
        for name in classes:
            class_cells = chunk[np.flatnonzero(chunk.positive == (name == "positive"))]
            class_key = f"tumour {name}" if are_tumour and name != "nucleus" else name
            if as_detections:
                yield from _format_detections(class_cells, class_key, origin)
            elif len(class_cells):
                points = _format_multi_point(class_cells.x - origin[0], class_cells.y - origin[1])
                yield _format_classified_feature(points, class_key, _summarise_measurements(class_cells))


def write_geojson(
    path: Path,
    cells: Nuclei,
    classes: list[str],
    mask: Mask,
    scored: ScoreMetadata | None,
    *,
    origin: tuple[float, float],
    as_detections: bool = False,
) -> None:
    """Write to `path` a FeatureCollection of `cells` by `classes`, and of the tissue in `mask`, relative to `origin`.

    `scored` gives the hotspot and the cores. If `as_detections`, each cell is a separate object.
    """
    are_tumour = scored is None or scored.population == "tumour"
    features = chain(
        _format_areas(mask, scored.hotspot if scored else None, origin),
        _format_cores(scored, origin, has_classes=len(classes) == 2) if scored else (),
        _format_cells(cells, classes, origin, are_tumour=are_tumour, as_detections=as_detections),
    )
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as stream:
        stream.write('{"type":"FeatureCollection","features":[')
        for index, feature in enumerate(features):
            stream.write(",\n" if index else "\n")
            stream.write(feature)
        stream.write("\n]}\n")
