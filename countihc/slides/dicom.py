"""Grouping of DICOM files into slides. Only headers are read."""

import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

DICOM_SUFFIXES = (".dcm", ".dicom")
MAGIC, MAGIC_OFFSET = b"DICM", 128
# The third value of ImageType in a slide's associated images.
ASSOCIATED_IMAGE_TYPES = {"LABEL", "OVERVIEW", "THUMBNAIL", "LOCALIZER"}
# Segmentations and parametric maps have pixels, but are results.
RESULT_CLASSES = ("1.2.840.10008.5.1.4.1.1.66", "1.2.840.10008.5.1.4.1.1.30")
TAGS = ["SOPClassUID", "SeriesInstanceUID", "ImageType", "Rows", "TotalPixelMatrixColumns"]


@dataclass(frozen=True)
class DicomInstance:
    """One file of a series. `is_scan` is false for labels, overviews, reports and annotations."""

    series_uid: str
    is_scan: bool
    width_px: int


def read_dicom_instance(path: Path) -> DicomInstance | None:
    """Return the header fields of the DICOM file `path`, or None if it is not DICOM or its header is unreadable."""
    # Archives name their files with no extension, or by a UID, whose last part looks like one.
    if path.suffix.lower() not in ("", *DICOM_SUFFIXES) and not path.suffix[1:].isdigit():
        return None
    try:
        stat = path.stat()
        return _read_header(path, stat.st_size, stat.st_mtime_ns) if path.is_file() else None
    except OSError:
        return None


# Every slide in a directory queries all of its files. `size` and `mtime_ns` invalidate the cache entry.
@lru_cache(maxsize=100_000)
def _read_header(path: Path, size: int, mtime_ns: int) -> DicomInstance | None:
    with path.open("rb") as stream:
        stream.seek(MAGIC_OFFSET)
        if stream.read(len(MAGIC)) != MAGIC:
            return None
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(TAGS))
            if "SeriesInstanceUID" not in header and path.name.upper() != "DICOMDIR":
                return None
            is_associated_image = bool(ASSOCIATED_IMAGE_TYPES.intersection(header.get("ImageType") or ()))
            is_result = str(header.get("SOPClassUID", "")).startswith(RESULT_CLASSES)
            is_scan = "Rows" in header and not is_associated_image and not is_result
            return DicomInstance(
                str(header.get("SeriesInstanceUID")), is_scan, header.get("TotalPixelMatrixColumns") or 0
            )
    except Exception:  # noqa: BLE001 - pydicom raises many types on a corrupt header, and the backend reports it.
        return None


def list_series_files(path: Path) -> list[Path]:
    """Return the scan files in the directory of `path` that belong to its series, highest resolution first."""
    if (instance := read_dicom_instance(path)) is None:
        return []
    siblings = {file: read_dicom_instance(file) for file in sorted(path.parent.iterdir())}
    widths = {
        file: other.width_px
        for file, other in siblings.items()
        if other and other.is_scan and other.series_uid == instance.series_uid
    }
    return sorted(widths, key=lambda file: -widths[file])
