"""The format-independent objects of an annotation file, and the limits on such files."""

import gzip
import zipfile
import zlib
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
import shapely

from countihc.errors import InputError

MAX_BYTES = 200_000_000
MAX_VERTICES = 2_000_000
MAX_ANNOTATIONS = 20_000
MAX_COORDINATE_PX = 1e9


@dataclass(frozen=True, slots=True)
class Feature:
    """One object. `classes` has two or more parts for a derived class such as `Tumor: Positive`.

    `object_type` is as in QuPath 0.4 and later. `layer` names its layer or group if that has the tool's default name.
    """

    geometry: shapely.Geometry
    object_type: str = "annotation"
    classes: tuple[str, ...] = ()
    name: str = ""
    missing: bool = False
    layer: str = ""


class GeometryLimitCounter:
    """Counts a file's vertices and annotations during parsing, to reject it as soon as it exceeds a limit."""

    def __init__(self, file_name: str) -> None:
        self.file_name = file_name
        self.vertex_count = 0
        self.annotation_count = 0

    def validate_vertex_count(self, vertex_count: int) -> None:
        """Raise `InputError` if `vertex_count` more vertices would exceed `MAX_VERTICES`."""
        if self.vertex_count + vertex_count > MAX_VERTICES:
            raise InputError(f"{self.file_name} is over the limit of {MAX_VERTICES:,} vertices: simplify its outlines.")

    def add(self, geometry: shapely.Geometry, *, is_annotation: bool) -> None:
        """Validate the coordinates of `geometry` and count its vertices, and one annotation if `is_annotation`."""
        points = shapely.get_coordinates(geometry)
        if not (np.abs(points) < MAX_COORDINATE_PX).all():
            raise ValueError("a coordinate is not a number of pixels")
        self.validate_vertex_count(len(points))
        self.vertex_count += len(points)
        self.annotation_count += is_annotation
        if self.annotation_count > MAX_ANNOTATIONS:
            raise InputError(f"{self.file_name} is over the limit of {MAX_ANNOTATIONS:,} outlines.")


def translate_geometry(geometry: shapely.Geometry, origin: tuple[float, float]) -> shapely.Geometry:
    """Return `geometry`, whose coordinates are relative to `origin`, in canvas coordinates."""
    return shapely.transform(geometry, lambda points: points + origin) if any(origin) else geometry


def make_valid_area(geometry: shapely.Geometry) -> shapely.Geometry:
    """Return the valid polygonal area that `geometry` encloses, even if it self-intersects."""
    if isinstance(geometry, shapely.Polygon | shapely.MultiPolygon) and geometry.is_valid:
        return geometry  # `is_valid` is many times faster than `make_valid`.
    return shapely.make_valid(geometry, method="structure", keep_collapsed=False)


def read_decompressed(path: Path) -> bytes:
    """Return the content of `path`, which may be gzipped or a zip archive of one file."""
    try:
        with path.open("rb") as stream:
            magic = stream.peek(2)[:2]
            if magic == b"PK":
                return _read_archive(path, zipfile.ZipFile(stream))
            return _read_within_limit(path, gzip.GzipFile(fileobj=stream) if magic == b"\x1f\x8b" else stream)
    except FileNotFoundError:
        raise InputError(f"There is no file at {path}: correct the path.") from None
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{path.name} cannot be read ({error}): export it again.") from None


def _read_archive(path: Path, archive: zipfile.ZipFile) -> bytes:
    # macOS adds a hidden AppleDouble file for each file that it archives.
    members = [name for name in archive.namelist() if name[-1:] != "/" and PurePosixPath(name).name[:1] != "."]
    if len(members) != 1:
        raise InputError(f"{path.name} holds {len(members)} files: unzip it, and name the one that is meant.")
    with archive.open(members[0]) as stream:
        return _read_within_limit(path, stream)


def _read_within_limit(path: Path, stream: IO[bytes] | BufferedIOBase) -> bytes:
    content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path.name} is over the limit of {MAX_BYTES // 10**6} MB: export the annotations alone.")
    return content
