"""File extensions and companion files of the slide formats. No pixels are read."""

import os
import re
from pathlib import Path

from countihc.slides.dicom import DICOM_SUFFIXES, list_series_files

PLAIN_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
TIFF_SUFFIXES = (".tif", ".tiff", ".tf2", ".tf8", ".btf")
HAMAMATSU_SUFFIXES = (".vms", ".vmu")
# Discovery lists these too, so that each gets a result row with an instruction.
UNSUPPORTED_FORMATS = {
    ".isyntax": "Philips iSyntax",
    ".i2syntax": "Philips iSyntax",
    ".kfb": "KFBio KFB",
    ".sdpc": "Sqray SDPC",
    ".nd2": "Nikon ND2",
    ".lif": "Leica LIF",
}
SLIDE_SUFFIXES = (
    *PLAIN_SUFFIXES,
    *TIFF_SUFFIXES,
    *HAMAMATSU_SUFFIXES,
    *DICOM_SUFFIXES,
    *(".svs", ".avs", ".qptiff", ".ndpi", ".scn", ".mrxs", ".bif", ".svslide", ".czi", ".vsi"),
    *UNSUPPORTED_FORMATS,
)
# Name patterns of a slide's associated images. A label may show the patient's name.
LABEL_PATTERN = "label|macro|thumbnail|thumb"
ASSOCIATED_IMAGE_PATTERN = f"{LABEL_PATTERN}|overview|preview"


def get_slide_name(path: Path) -> str:
    """Return the name of `path` without its extension, which may be `.ome.tif`. A DICOM UID has no extension."""
    if path.suffix[1:].isdigit():
        return path.name
    return path.stem[:-4] if path.stem.lower().endswith(".ome") else path.stem


def get_data_directory(path: Path) -> Path:
    """Return the directory that holds the pixels of the VSI or MRXS file `path`."""
    return path.with_name(f"_{path.stem}_" if path.suffix.lower() == ".vsi" else path.stem)


def list_companion_files(path: Path) -> list[Path]:
    """Return the files other than `path` that hold the slide's pixels."""
    suffix = path.suffix.lower()
    if suffix in (".mrxs", ".vsi"):
        return sorted(file for file in get_data_directory(path).rglob("*") if file.is_file())
    if suffix in HAMAMATSU_SUFFIXES:
        return [file for file in read_index_files(path, "ImageFile|MapFile|OptimisationFile") if file.is_file()]
    return sorted(file for file in list_series_files(path) if file != path)


def read_index_files(index_path: Path, key_pattern: str) -> list[Path]:
    """Return the files that the VMS or VMU `index_path` lists under keys that start with `key_pattern`."""
    try:
        with index_path.open("rb") as stream:
            text = os.fsdecode(stream.read(1 << 20))
    except OSError:
        return []
    names = re.findall(rf"^(?:{key_pattern})[^=\n]*=([^\0\n]+)", text, re.MULTILINE)
    return sorted(index_path.parent / name.strip() for name in names if name.strip())
