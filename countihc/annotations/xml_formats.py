"""The XML annotation files of Aperio ImageScope and of ASAP."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from xml.etree.ElementTree import Element, ParseError, iterparse

import numpy as np
import shapely
from shapely import affinity

from countihc.annotations.features import Feature, GeometryLimitCounter, make_valid_area, translate_geometry
from countihc.errors import InputError

# The shape of each tool's `Type`. Arrows, rulers and counting marks have no area.
APERIO_SHAPES = {"0": "polygon", "1": "rectangle", "2": "ellipse", "3": None, "4": None, "5": None}
ASAP_SHAPES = {"Polygon": "polygon", "Spline": "polygon", "Rectangle": "rectangle"} | dict.fromkeys(
    ("Dot", "PointSet", "Measurement")
)
APERIO_RESULTS_LAYER = "3"
DEFAULT_LAYER_PATTERN = re.compile(r"(layer|annotation group|none|)\s*\d*", flags=re.IGNORECASE)
DEFAULT_ASAP_NAME_PATTERN = re.compile(r"(Annotation |_)\d+")

type GeometriesByElement = dict[Element, shapely.Geometry]


def is_xml(content: bytes) -> bool:
    """Return whether `content` is XML rather than JSON."""
    return re.match(rb"[^<{\[\w]{0,1000}<", content) is not None


def parse_xml(content: bytes, file_name: str, *, origin: tuple[float, float]) -> tuple[list[Feature], bool]:
    """Return the features in `content`, and whether they were translated by `origin`. Errors name `file_name`.

    ASAP's coordinates are always relative to the canvas.
    """
    try:
        root, geometries = _parse_elements(content, GeometryLimitCounter(file_name))
        if root.tag == "ASAP_Annotations":
            return list(_extract_asap_features(root, geometries)), False
        if root.tag != "Annotations":
            raise ValueError(f"its root element is <{root.tag}>")
        features = [
            feature for layer in root.iterfind("Annotation") for feature in _extract_aperio_features(layer, geometries)
        ]
        return [replace(feature, geometry=translate_geometry(feature.geometry, origin)) for feature in features], True
    except InputError:
        raise
    except (ParseError, ValueError, LookupError, shapely.errors.ShapelyError) as error:
        raise InputError(
            f"{file_name} cannot be read as Aperio ImageScope or ASAP XML ({error}): save it again, or use GeoJSON."
        ) from None


def _parse_elements(content: bytes, limit_counter: GeometryLimitCounter) -> tuple[Element, GeometriesByElement]:
    """Return the root of `content` and each annotation's geometry. Vertex elements are cleared to save memory."""
    geometries: GeometriesByElement = {}
    vertices: list[tuple[float, float, float]] = []
    for _, element in iterparse(io.BytesIO(content)):
        if element.tag in ("Vertex", "Coordinate"):
            # Both tools format numbers in the system locale, which may use a decimal comma.
            order, x, y = (float(element.get(key, "nan").replace(",", ".")) for key in ("Order", "X", "Y"))
            vertices.append((order, x, y))
            limit_counter.validate_vertex_count(len(vertices))
            element.clear()
        elif element.tag in ("Vertices", "Coordinates"):
            element.clear()
        elif element.tag == "Region" or element.find("Coordinates") is not None:
            if (geometry := _build_geometry(element, np.array(vertices).reshape(-1, 3))) is not None:
                limit_counter.add(geometry, is_annotation=True)
                geometries[element] = geometry
            vertices = []
    return element, geometries


def _build_geometry(element: Element, vertices: np.ndarray) -> shapely.Geometry | None:
    """Return the geometry of `element` from its `vertices` (order, x, y), or None if it is only a marker."""
    shapes, default = (APERIO_SHAPES, "0") if element.tag == "Region" else (ASAP_SHAPES, "Polygon")
    if (type_name := element.get("Type", default)) not in shapes:
        raise ValueError(f"an outline has the unknown type {type_name!r}")
    points = vertices[np.argsort(vertices[:, 0], kind="stable"), 1:]
    if shapes[type_name] is None or len(points) < 2:
        return None
    if not np.isfinite(points).all():
        raise ValueError("a vertex lacks a number for X or Y")
    min_corner, max_corner = points.min(axis=0), points.max(axis=0)
    if shapes[type_name] == "ellipse":
        circle = shapely.Point((min_corner + max_corner) / 2).buffer(1, quad_segs=32)
        return affinity.scale(circle, *(max_corner - min_corner) / 2)
    if len(points) == 2:
        return shapely.box(*min_corner, *max_corner) if shapes[type_name] == "rectangle" else shapely.LineString(points)
    return shapely.Polygon(points)


def _filter_custom_names(names: list[str]) -> tuple[str, ...]:
    """Return the user-defined `names`, without the tool's default layer names."""
    return tuple(name.strip() for name in names if not DEFAULT_LAYER_PATTERN.fullmatch(name.strip()))


def _extract_asap_features(root: Element, geometries: GeometriesByElement) -> Iterator[Feature]:
    parents = {group.get("Name"): group.get("PartOfGroup", "None") for group in root.iter("Group")}
    for element, geometry in geometries.items():
        groups = [element.get("PartOfGroup", "None")]
        while (parent := parents.get(groups[0])) and parent not in groups:
            groups.insert(0, parent)
        name = element.get("Name", "").strip()
        name = "" if DEFAULT_ASAP_NAME_PATTERN.fullmatch(name) else name
        yield Feature(geometry, classes=_filter_custom_names(groups), name=name, layer=groups[-1])


def _get_aperio_labels(element: Element) -> list[str]:
    """Return the labels in the attributes of `element`, a layer or region: each value, or else the name."""
    labels = []
    for attribute in element.iterfind("Attributes/Attribute"):
        name = attribute.get("Name", "")
        is_heading = name == "Description" or name.isdigit()
        labels.append(attribute.get("Value") or ("" if is_heading else name))
    return labels


def _extract_aperio_features(layer: Element, geometries: GeometriesByElement) -> Iterator[Feature]:
    """Yield the annotations of `layer`, with its negative regions subtracted."""
    if layer.get("Type") == APERIO_RESULTS_LAYER:  # A results layer duplicates the analysed annotations.
        return
    regions = [region for region in layer.iter("Region") if region in geometries]
    holes = [make_valid_area(geometries[region]) for region in regions if region.get("NegativeROA") == "1"]
    tree = shapely.STRtree(holes)
    unused_hole_indices = set(range(len(holes)))
    layer_name = layer.get("Name") or f"Layer {layer.get('Id', '')}"
    layer_labels = [layer_name, *_get_aperio_labels(layer)]
    for region in regions:
        if region.get("NegativeROA") == "1":
            continue
        geometry = geometries[region]
        if holes and (area := make_valid_area(geometry)):
            # A hole is not subtracted from an annotation that lies entirely inside it.
            hole_indices = [
                index for index in tree.query(area, predicate="intersects") if not holes[index].covers(area)
            ]
            geometry = area - shapely.union_all([shapely.Polygon(), *(holes[index] for index in hole_indices)])
            unused_hole_indices.difference_update(hole_indices)
        classes = _filter_custom_names([*layer_labels, *_get_aperio_labels(region)])
        yield Feature(geometry, classes=classes, name=region.get("Text", "").strip(), layer=layer_name)
    # A negative region that intersects nothing in its layer can only be an exclusion.
    for index in sorted(unused_hole_indices):
        yield Feature(holes[index], classes=("Ignore*",))
