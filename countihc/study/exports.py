"""Protecting a slide's `qupath.geojson` once a person has edited it, or uses it as outlines."""

from pathlib import Path

from countihc.io.output_directory import back_up_modified_file
from countihc.records.slide_record import FALLBACK_GEOJSON_FILENAME, GEOJSON_FILENAME, read_optional_record


def choose_export_name(directory: Path, input_paths: set[Path]) -> str:
    """Return the name for the QuPath file in a slide's `directory` that is none of the resolved `input_paths`."""
    is_input = bool(input_paths) and (directory / GEOJSON_FILENAME).resolve() in input_paths
    return FALLBACK_GEOJSON_FILENAME if is_input else GEOJSON_FILENAME


def clear_export(directory: Path, name: str) -> None:
    """Delete the QuPath file `name` in `directory` if it is unmodified, and otherwise back it up."""
    if not (path := directory / name).exists():
        return
    record = read_optional_record(directory, "fields")
    manifest = record.steps.get("fields") if record else None
    if manifest and name in manifest.files and not manifest.find_corrupt_files(directory, names=(name,)):
        path.unlink()
    else:
        back_up_modified_file(path)
