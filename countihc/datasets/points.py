"""Point annotations, from CSV, QuPath's TSV and QuPath's GeoJSON."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from countihc.annotations.features import Feature
from countihc.annotations.geojson import read_features
from countihc.datasets.field import PointKind
from countihc.errors import InputError
from countihc.io.tables.reader import normalize_name, read_table

NAMES_BY_KIND = {
    PointKind.POSITIVE: ("positive", "pos", "1+", "2+", "3+"),
    PointKind.NEGATIVE: ("negative", "neg"),
    PointKind.TUMOUR: ("tumor", "tumour"),
    PointKind.OTHER: ("other", "stroma", "immunecells", "lymphocyte"),
    PointKind.NUCLEUS: ("nucleus", "cell", "epithelium"),
}
KIND_BY_NAME = {name: kind for kind, names in NAMES_BY_KIND.items() for name in names}
ANNOTATED_AREA_NAMES = ("fullymarked", "region")


@dataclass(frozen=True)
class Points:
    """Cells (n, 2) in level-0 pixels, and the area within which every cell is annotated, if the file declares one."""

    xy: np.ndarray
    kinds: np.ndarray
    annotated_area: shapely.Geometry | None = None


def parse_point_kind(name: str, source_location: str) -> PointKind:
    """Return the kind of a class `name` such as `Tumor: Negative`. `source_location` prefixes the error."""
    part_kinds = [KIND_BY_NAME.get(part.strip() if "+" in part else normalize_name(part)) for part in name.split(":")]
    if PointKind.OTHER in part_kinds:
        return PointKind.OTHER
    if None in part_kinds:
        problem = f"the class {name!r} is unknown" if name else "a point has no class"
        raise InputError(
            f"{source_location}: {problem}. Use {', '.join(names[0] for names in NAMES_BY_KIND.values())}."
        )
    return min(kind for kind in part_kinds if kind is not None)


def merge_annotated_areas(features: list[Feature], *, any_class: bool) -> shapely.Geometry | None:
    """Return the union of the `features` of class `Fully marked`, or of `any_class`, less those of class `Ignore`."""
    included, ignored = [], []
    for feature in features:
        if feature.object_type == "annotation" and feature.geometry.area > 0:
            names = [normalize_name(name) for name in (*feature.classes, feature.name)]
            if "ignore" in names:
                ignored.append(shapely.make_valid(feature.geometry))
            elif any_class or any(name in ANNOTATED_AREA_NAMES for name in names):
                included.append(shapely.make_valid(feature.geometry))
    return shapely.union_all(included) - shapely.union_all([shapely.Polygon(), *ignored]) if included else None


def read_points(path: Path, *, origin: tuple[float, float] = (0, 0)) -> Points:
    """Read the points file at `path`, whose coordinates are relative to `origin`."""
    xy, kinds, annotated_area = [], [], None
    if path.name.lower().endswith(("json", ".gz", ".zip")):
        features = read_features(path, origin=origin)
        annotated_area = merge_annotated_areas(features, any_class=False)
        for feature in features:
            is_cell = feature.object_type in ("detection", "cell")
            if is_cell or feature.geometry.geom_type in ("Point", "MultiPoint"):
                coordinates = shapely.get_coordinates(
                    feature.geometry.centroid if feature.geometry.area else feature.geometry
                )
                xy += coordinates.tolist()
                kinds += [parse_point_kind(":".join(feature.classes), str(path))] * len(coordinates)
    else:
        for row in read_table(path, required=["x", "y"], optional=["class"]):
            x, y = row.parse_number("x", unit="px"), row.parse_number("y", unit="px")
            if x is None or y is None:
                raise InputError(f"{row.source_location}: a point needs both x and y.")
            xy.append([x + origin[0], y + origin[1]])
            kinds.append(parse_point_kind(row.get_text("class"), row.source_location))
    return Points(np.array(xy, float).reshape(-1, 2), np.array(kinds, np.int8), annotated_area)
