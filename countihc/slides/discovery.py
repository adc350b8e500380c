"""Recursive search for slides in a directory. Only file names, DICOM headers and VMS indexes are read."""

import re
from collections.abc import Callable
from pathlib import Path

from countihc.errors import InputError
from countihc.slides.dicom import read_dicom_instance
from countihc.slides.formats import (
    ASSOCIATED_IMAGE_PATTERN,
    HAMAMATSU_SUFFIXES,
    LABEL_PATTERN,
    PLAIN_SUFFIXES,
    SLIDE_SUFFIXES,
    TIFF_SUFFIXES,
    get_data_directory,
    get_slide_name,
    read_index_files,
)

# Directories in which archivers and file servers store copies and thumbnails.
SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "#recycle", "$RECYCLE.BIN")
GENERIC_IMAGE_SUFFIXES = (*PLAIN_SUFFIXES, *TIFF_SUFFIXES)
_NAME_TAIL_PATTERN = r"s?(?:[\W_]*(?:image|img))?(?:[\W_]*\d+)?"
# These match associated images in any directory. `macro` within a name may be a macrometastasis.
LABEL_NAME_PATTERN = re.compile(rf"(?:.*[\W_\d]|slide)?(?:{LABEL_PATTERN}){_NAME_TAIL_PATTERN}")
BARE_NAME_PATTERN = re.compile(rf"(?:slide[\W_]*)?(?:{ASSOCIATED_IMAGE_PATTERN}){_NAME_TAIL_PATTERN}")
# These match associated images only if the rest of the name is that of a slide in the same directory.
SUFFIXED_NAME_PATTERN = re.compile(
    rf"(.+?)[\W_]*(?:slide[\W_]*)?(?:{ASSOCIATED_IMAGE_PATTERN}|map){_NAME_TAIL_PATTERN}"
)
PREFIXED_NAME_PATTERN = re.compile(rf"(?:{ASSOCIATED_IMAGE_PATTERN})[\W_]+(.+)")


def find_slides(directory: Path, *, skip: Callable[[Path], bool]) -> list[Path]:
    """Return the sorted paths of the slides under `directory`, excluding each path for which `skip` is true."""
    return _search_directory(directory, skip, ancestors=frozenset())


def _search_directory(directory: Path, skip: Callable[[Path], bool], *, ancestors: frozenset[Path]) -> list[Path]:
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:  # A symbolic link to an ancestor.
        return []
    try:
        paths = [path for path in sorted(directory.iterdir()) if not _is_hidden(path) and not skip(path)]
        subdirectories = {path for path in paths if path.is_dir()}
    except OSError as error:
        raise InputError(f"The folder {directory} cannot be listed: {error.strerror}.") from None
    slides = _select_slides([path for path in paths if path not in subdirectories])
    if ancestors and BARE_NAME_PATTERN.fullmatch(directory.name.lower()):
        slides = [slide for slide in slides if slide.suffix.lower() not in GENERIC_IMAGE_SUFFIXES]
    subdirectories -= {get_data_directory(slide) for slide in slides if slide.suffix.lower() in (".mrxs", ".vsi")}
    for subdirectory in sorted(subdirectories):
        if not _is_data_directory(subdirectory):
            slides += _search_directory(
                subdirectory, skip, ancestors=ancestors | {resolved_directory, *resolved_directory.parents}
            )
    return sorted(slides)


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name in SYSTEM_DIRECTORIES


def _is_data_directory(directory: Path) -> bool:
    """Return whether `directory` holds the pixels of an MRXS or a VSI, even if the main file is missing."""
    is_vsi_name = directory.name.startswith("_") and directory.name.endswith("_")
    return any(directory.glob("stack*/*.ets" if is_vsi_name else "Slidedat.ini"))


def _select_slides(files: list[Path]) -> list[Path]:
    """Return the slides among the `files` of one directory."""
    instances = {file: instance for file in files if (instance := read_dicom_instance(file))}
    # Each series is represented by its file of the highest resolution.
    by_width = sorted(instances, key=lambda file: -instances[file].width_px)
    file_by_series = {instances[file].series_uid: file for file in reversed(by_width) if instances[file].is_scan}
    non_dicom_files = [file for file in files if file not in instances and file.suffix.lower() in SLIDE_SUFFIXES]
    indexes = [file for file in non_dicom_files if file.suffix.lower() in HAMAMATSU_SUFFIXES]
    data_files = {data_file for index in indexes for data_file in read_index_files(index, r"\w*File|\w*Image")}
    slides = [*file_by_series.values(), *(file for file in non_dicom_files if file not in data_files)]
    slide_names = _get_name_variants(slides)
    scan_names = _get_name_variants([slide for slide in slides if slide.suffix.lower() not in GENERIC_IMAGE_SUFFIXES])
    return [slide for slide in slides if not _is_associated_image(slide, slide_names, scan_names)]


def _get_name_variants(slides: list[Path]) -> set[str]:
    """Return the names by which an associated image's file name may refer to `slides`."""
    return {name.lower() for slide in slides for name in (slide.name, get_slide_name(slide))}


def _is_associated_image(file: Path, slide_names: set[str], scan_names: set[str]) -> bool:
    """Return whether `file` is a label, macro or thumbnail.

    `slide_names` are those of all slides in its directory, and `scan_names` those of the slides in a scanner's format.
    """
    suffix, name = file.suffix.lower(), get_slide_name(file).lower()
    if suffix not in GENERIC_IMAGE_SUFFIXES:
        return False
    # A TIFF may be a whole slide, so excluding one requires stronger evidence.
    if suffix in PLAIN_SUFFIXES and (LABEL_NAME_PATTERN.fullmatch(name) or name in scan_names):
        return True
    matches = (pattern.fullmatch(name) for pattern in (SUFFIXED_NAME_PATTERN, PREFIXED_NAME_PATTERN))
    return bool(BARE_NAME_PATTERN.fullmatch(name)) or any(match and match[1] in slide_names for match in matches)
