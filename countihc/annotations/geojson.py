"""GeoJSON as written by QuPath 0.2 and later, and by scripts for QuPath."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import shapely
from shapely.geometry import shape

from countihc.annotations.features import Feature, GeometryLimitCounter, read_decompressed, translate_geometry
from countihc.errors import InputError
from countihc.io.tables.reader import normalize_name

# By normalized name. QuPath 0.2 writes the Java class as the feature's `id`; 0.3 writes `tma_core`.
OBJECT_TYPES = {
    **dict.fromkeys(("annotation", "pathannotationobject"), "annotation"),
    **dict.fromkeys(("detection", "pathdetectionobject"), "detection"),
    **dict.fromkeys(("cell", "pathcellobject"), "cell"),
    **dict.fromkeys(("tile", "pathtileobject"), "tile"),
    **dict.fromkeys(("tmacore", "tmacoreobject"), "tmaCore"),
    **dict.fromkeys(("root", "pathrootobject"), "root"),
}
NON_ANNOTATION_TYPES = ("detection", "cell", "tile", "root")
# Normalized property names under which other tools store the class, used if `classification` is absent.
CLASS_KEYS = (
    *("class", "classes", "classname", "classlabel", "pathclass", "label", "labels", "labelname", "category"),
    *("categoryname", "group", "partofgroup", "layer", "tissue", "tissuetype", "regiontype", "annotation", "term"),
    "type",
)
NAME_KEYS = ("name", "title", "text")
# A long span without a JSON object, which can only be the coordinates of one geometry.
LONG_ARRAY_PATTERN = re.compile(rb"\{[^{]{1000000,}")


def read_features(path: Path, *, origin: tuple[float, float] = (0, 0)) -> list[Feature]:
    """Return the features in `path`, translated by `origin`.

    The file holds a collection, an array or one feature, and may be gzipped or zipped.
    """
    return parse_geojson(read_decompressed(path), path.name, origin=origin)


def parse_geojson(
    content: bytes, file_name: str, *, origin: tuple[float, float], annotations_only: bool = False
) -> list[Feature]:
    """Return the features in `content` and their children, translated by `origin`. Errors name `file_name`.

    With `annotations_only`, points and detections are skipped before their geometry is built.
    """
    parser = _Parser(GeometryLimitCounter(file_name), origin, annotations_only)
    for array in LONG_ARRAY_PATTERN.finditer(content):
        parser.limit_counter.validate_vertex_count(content.count(b"[", *array.span()))
    try:
        return list(parser.flatten_features(json.loads(content, object_hook=parser.convert_object)))
    except InputError:
        raise
    except (ValueError, OverflowError, RecursionError, shapely.errors.ShapelyError) as error:
        raise InputError(f"{file_name} cannot be read as GeoJSON ({error}): export it from QuPath again.") from None
    except LookupError, TypeError, AttributeError:
        raise InputError(f"{file_name} does not hold GeoJSON features: export it from QuPath again.") from None


class _Parser:
    """Converts each feature as it is decoded, since a whole file as Python lists takes ten times its size."""

    def __init__(
        self, limit_counter: GeometryLimitCounter, origin: tuple[float, float], annotations_only: bool
    ) -> None:
        self.limit_counter = limit_counter
        self.origin = origin
        self.annotations_only = annotations_only

    def convert_object(self, item: dict[str, Any]) -> dict[str, Any] | tuple[Feature, ...]:
        """Convert `item`, if it is a feature, into a tuple of itself and its children. Otherwise return it."""
        if item.get("type") != "Feature" and not isinstance(item.get("geometry"), dict):
            return item
        properties = {_normalize_cached(key): value for key, value in (item.get("properties") or {}).items()}
        children = self.flatten_features(properties.get("childobjects") or item.get("childObjects") or [])
        object_type = _get_object_type(item, properties)
        if object_type == "root" or self._is_skipped(item["geometry"], object_type):
            return tuple(children)
        geometry = shape(item["geometry"])
        self.limit_counter.add(geometry, is_annotation=self.annotations_only and geometry.area > 0)
        feature = Feature(
            geometry=translate_geometry(geometry, self.origin),
            object_type=object_type,
            classes=_get_classes(item, properties),
            name=next((str(properties[key]).strip() for key in NAME_KEYS if properties.get(key)), ""),
            missing=str(properties.get("ismissing")).casefold() in ("true", "1"),
        )
        return (feature, *children)

    def _is_skipped(self, geometry: dict[str, Any], object_type: str) -> bool:
        return self.annotations_only and (
            object_type in NON_ANNOTATION_TYPES or geometry["type"] in ("Point", "MultiPoint")
        )

    def flatten_features(self, decoded: Any) -> Iterator[Feature]:
        """Yield the features of `decoded`: a converted feature, an array, a collection or a bare geometry."""
        if isinstance(decoded, tuple):
            yield from decoded
        elif isinstance(decoded, list):
            for item in decoded:
                yield from self.flatten_features(item)
        elif "coordinates" in decoded:
            yield from self.flatten_features(self.convert_object({"geometry": decoded}))
        else:
            yield from self.flatten_features(decoded["features"])


_normalize_cached = lru_cache(maxsize=1024)(normalize_name)


def _get_object_type(item: dict[str, Any], properties: dict[str, Any]) -> str:
    if declared_type := properties.get("objecttype"):
        return OBJECT_TYPES.get(_normalize_cached(declared_type), declared_type)
    if (java_class := _normalize_cached(str(item.get("id")))).endswith("object") and java_class in OBJECT_TYPES:
        return OBJECT_TYPES[java_class]
    if "nucleusGeometry" in item:
        return "cell"
    if "ismissing" in properties:
        return "tmaCore"
    return OBJECT_TYPES.get(_normalize_cached(str(properties.get("type"))), "annotation")


def _get_classes(item: dict[str, Any], properties: dict[str, Any]) -> tuple[str, ...]:
    names = _get_class_names(properties.get("classification") or item.get("classification"))
    if not names:
        metadata = {_normalize_cached(key): value for key, value in dict(properties.get("metadata") or {}).items()}
        candidates = [
            name
            for source in (properties, metadata)
            for key in CLASS_KEYS
            for name in _get_class_names(source.get(key))
        ]
        names = [name for name in candidates if _normalize_cached(name) not in ("annotation", "polygon", "rectangle")]
    parts = [part.strip() for name in names for part in name.split(":")]
    return tuple(dict.fromkeys(part for part in parts if part and part != "Unclassified"))


def _get_class_names(value: Any) -> list[str]:
    """Return the class names in `value`, which is a string, a number, a list or an object."""
    if isinstance(value, dict):
        return _get_class_names(value.get("names") or value.get("name") or value.get("label") or value.get("value"))
    if isinstance(value, list):
        return [name for part in value for name in _get_class_names(part)]
    return [] if value is None else [str(value)]
