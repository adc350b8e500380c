"""A slide's annotated regions: tumour, excluded areas, controls and TMA cores."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from countihc.annotations.classes import RegionClassifier
from countihc.annotations.features import Feature, make_valid_area, read_decompressed
from countihc.annotations.geojson import parse_geojson
from countihc.annotations.xml_formats import is_xml, parse_xml
from countihc.config.scoring import RegionRules
from countihc.errors import InputError
from countihc.tma.core_map import CoreMap
from countihc.tma.names import compute_core_key

# The classes of the areas in CountIHC's QuPath export.
TISSUE_CLASSES, HOTSPOT_CLASSES = ("Tissue",), ("Hotspot",)
MAX_OVERHANG_FRACTION = 0.01  # Of the scanned bounds' longer side.


@dataclass(frozen=True)
class Region:
    """An area in level-0 pixels, of the kind `tumour`, `control`, `core` or `excluded`.

    A core is `missing` if it is marked as missing, or has an excluded class.
    """

    region_id: str
    kind: str
    shape: shapely.Geometry
    missing: bool = False


def read_regions(
    path: Path,
    rules: RegionRules,
    *,
    bounds_origin: tuple[float, float],
    bounds_size: tuple[float, float] | None = None,
) -> list[Region]:
    """Return the regions in the GeoJSON or XML file `path`, with unique IDs, classified by `rules`.

    Detections, points and lines are skipped. `bounds_origin` is the corner of the scanned bounds. If `bounds_size` is
    provided, annotations that fit the bounds only from the other origin are rejected.
    """
    content = read_decompressed(path)
    origin = bounds_origin if rules.origin == "bounds" else (0, 0)
    if is_xml(content):
        features, is_translated = parse_xml(content, path.name, origin=origin)
    else:
        features, is_translated = parse_geojson(content, path.name, origin=origin, annotations_only=True), True
    annotations = [feature for feature in features if _is_annotation(feature, path.name)]
    regions = _build_regions(_classify_annotations(annotations, RegionClassifier(rules, path.name)), path.name)
    if not regions:
        raise InputError(
            f"{path.name} holds no outline (detections, tiles and points are not outlines): "
            "draw one, or empty the slide's `regions` cell."
        )
    if bounds_size and is_translated:
        _validate_origin(regions, rules, bounds_origin, bounds_size, path.name)
    return regions


def _is_annotation(feature: Feature, file_name: str) -> bool:
    if feature.object_type not in ("annotation", "tmaCore"):
        raise InputError(f"{file_name} has an object of the unknown type {feature.object_type!r}: export it again.")
    return shapely.get_dimensions(feature.geometry) == 2 or feature.geometry.length > 0


def _classify_annotations(annotations: list[Feature], classifier: RegionClassifier) -> list[tuple[Feature, str]]:
    """Pair each area in `annotations` with its kind. Exported tissue is used only without a tumour or core."""
    areas = [feature for feature in annotations if shapely.get_dimensions(feature.geometry) == 2]
    for line in (feature for feature in annotations if shapely.get_dimensions(feature.geometry) == 1):
        # A line with a class was intended as a closed annotation. A ruler has no class.
        if line.classes or classifier.classify_label(line.name):
            label = line.classes[0] if line.classes else line.name
            raise InputError(f"{classifier.file_name} has a {label} line that encloses nothing: close it.")
    has_tissue = any(feature.classes == TISSUE_CLASSES for feature in areas)
    exported_classes = [
        classes
        for classes in (TISSUE_CLASSES, HOTSPOT_CLASSES)
        if has_tissue and not classifier.classify_label(classes[0])
    ]
    drawn: list[tuple[Feature, str | None]] = []
    tissue: list[tuple[Feature, str]] = []
    for feature in areas:
        if feature.classes not in exported_classes:
            drawn.append((feature, classifier.classify_feature(feature)))
        elif feature.classes == TISSUE_CLASSES:
            # An exported tissue component that was renamed, for example to `Control`, has that kind.
            if kind := classifier.classify_feature(replace(feature, classes=())):
                drawn.append((feature, kind))
            else:
                tissue.append((feature, "tumour"))
    layers = sorted({feature.layer for feature, kind in drawn if kind is None})
    if len(layers) > 1:
        raise InputError(
            f"{classifier.file_name} has outlines with no class in both {layers[0]!r} and {layers[1]!r}, which may be "
            "different tissues: name each layer or group Tumor, Control or Ignore."
        )
    paired = [(feature, kind or "tumour") for feature, kind in drawn]
    has_case = any(kind == "tumour" or feature.object_type == "tmaCore" for feature, kind in paired)
    return paired if has_case else paired + tissue


def _build_regions(annotations: list[tuple[Feature, str]], file_name: str) -> list[Region]:
    regions: dict[str, Region] = {}
    cores: set[tuple[str, ...]] = set()
    # Core names are reserved, since a core map joins on them.
    core_names = {feature.name for feature, _ in annotations if feature.object_type == "tmaCore"}
    for number, (feature, kind) in enumerate(annotations, start=1):
        is_core = feature.object_type == "tmaCore"
        missing = is_core and (feature.missing or kind == "excluded")
        if is_core and (missing or kind != "control"):
            kind = "core"
        name = feature.name or f"{kind}-{number}"
        if is_core:
            if compute_core_key(name) in cores:
                raise InputError(f"{file_name} has two cores named {name!r}: relabel the grid in QuPath.")
            cores.add(compute_core_key(name))
        while name in regions or (name in core_names and not is_core):
            name = f"{name}-{number}"
        regions[name] = Region(name, kind, make_valid_area(feature.geometry), missing)
    return list(regions.values())


def _validate_origin(
    regions: list[Region], rules: RegionRules, origin: tuple[float, float], size: tuple[float, float], file_name: str
) -> None:
    """Raise `InputError` if `regions` overhang the scanned bounds, and would overhang less from the other origin."""
    shapes = [region.shape for region in regions if not region.missing and not region.shape.is_empty]
    if not shapes:
        return
    corners = shapely.total_bounds(shapes).reshape(2, 2) - origin
    other_origin, shift = ("canvas", -np.array(origin)) if rules.origin == "bounds" else ("bounds", np.array(origin))

    def compute_overhang_px(min_corner: np.ndarray, max_corner: np.ndarray) -> float:
        return float(max(*-min_corner, *(max_corner - size), 0))

    overhang_px = compute_overhang_px(*corners)
    if overhang_px > MAX_OVERHANG_FRACTION * max(size) and compute_overhang_px(*(corners + shift)) < overhang_px:
        raise InputError(
            f"The outlines in {file_name} overhang the scanned area by {overhang_px:,.0f} pixels, and fit better from "
            f"the other origin: set regions.origin to {other_origin}. QuPath's is canvas only with --no-crop."
        )


def map_drawn_cores_to_cases(core_map: CoreMap, regions: list[Region]) -> dict[str, str]:
    """Return the case ID in `core_map` of each core in `regions`, joined by name; empty for no case.

    A blank position of the map needs no core.
    """
    controls = {compute_core_key(region.region_id) for region in regions if region.kind == "control"}
    cores = {compute_core_key(region.region_id): region for region in regions if region.kind == "core"}
    cases: dict[str, str] = {}
    for position in core_map.positions:
        key = compute_core_key(position.name)
        if key in cores and position.name not in core_map.unlisted_names:
            cases[cores[key].region_id] = position.case_id or ""
        elif key not in controls and position.kind != "blank":
            raise InputError(f"{core_map.file_name}: the regions have no core named {position.name!r}.")
    unmapped_cores = [core.region_id for core in cores.values() if core.region_id not in cases and not core.missing]
    if unmapped_cores:
        raise InputError(
            f"{core_map.file_name} has no row for the core {unmapped_cores[0]!r}: "
            "add one, with no case_id to leave it out."
        )
    return cases
