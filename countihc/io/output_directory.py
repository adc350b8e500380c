"""The output directory: its validation, the list of outputs that CountIHC manages in it, and its lock."""

import fcntl
import json
import logging
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import IO

from countihc.errors import InputError
from countihc.io.files import read_json, write_json
from countihc.legacy.output_directory import find_legacy_outputs

logger = logging.getLogger(__name__)

STATE_DIRECTORY = ".countihc"
RUN_PLAN_PATH = f"{STATE_DIRECTORY}/run.json"
MANAGED_OUTPUTS_PATH = f"{STATE_DIRECTORY}/owned.json"
STUDY_FILENAME, HISTORY_DIRECTORY = "study.json", "history"
MANIFEST_DIRECTORY = f"{STATE_DIRECTORY}/manifests"
COHORT_TABLES = ("slides", "cases", "regions", "agreement")
# Files that file managers and Snakemake create, with which a directory still counts as empty.
IGNORED_FILES = {".snakemake", ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


def _is_study_file(path: Path) -> bool:
    try:
        return "inputs" in read_json(path)
    except OSError, ValueError:
        return False


def _find_unregistered_outputs(output_directory: Path) -> set[str]:
    """Return the outputs in `output_directory` that are recognisable without the list at `MANAGED_OUTPUTS_PATH`."""
    names = find_legacy_outputs(output_directory)
    if "slides.parquet" in names and _is_study_file(output_directory / STUDY_FILENAME):
        names.add(STUDY_FILENAME)
    return names


def list_managed_outputs(output_directory: Path) -> set[str]:
    """Return the names of the files and subdirectories of `output_directory` that CountIHC wrote."""
    try:
        return set(read_json(output_directory / MANAGED_OUTPUTS_PATH)["names"])
    except FileNotFoundError, json.JSONDecodeError:
        return _find_unregistered_outputs(output_directory)


def is_output_directory(directory: Path) -> bool:
    """Return whether CountIHC has written results to `directory`."""
    return (directory / STATE_DIRECTORY).is_dir() or bool(_find_unregistered_outputs(directory))


def validate_output_directory(output_directory: Path, *, slide_directories: Iterable[Path] = ()) -> None:
    """Raise `InputError` unless `output_directory` is new, empty, CountIHC's, or one of `slide_directories`."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file: give a folder for the results.")
    if not output_directory.exists() or is_output_directory(output_directory):
        return
    unmanaged_names = sorted(path.name for path in output_directory.iterdir() if path.name not in IGNORED_FILES)
    if unmanaged_names and output_directory.resolve() not in [path.resolve() for path in slide_directories]:
        raise InputError(
            f"{output_directory.resolve()} holds files that CountIHC did not write, such as {unmanaged_names[0]}. "
            "Give a new or empty folder for the results."
        )


def _get_managed_name(output: Path) -> str:
    """Return the name under which `output` is registered. Users store their models in `models/` too."""
    return "/".join(output.parts[: 2 if output.parts[0] == "models" else 1])


def register_outputs(output_directory: Path, outputs: Iterable[Path], *, inputs: Iterable[Path]) -> None:
    """Register the `outputs` that a run will write to `output_directory`.

    Raise `InputError` if one would replace a file that CountIHC did not write, or one of the run's `inputs`.
    """
    managed_names = list_managed_outputs(output_directory)
    requested_names = {_get_managed_name(output.relative_to(output_directory)) for output in outputs} - {
        STATE_DIRECTORY
    }
    input_paths = [path.resolve() for path in inputs]
    for name in sorted(requested_names):
        path = (output_directory / name).resolve()
        has_content = path.is_file() or (path.is_dir() and any(path.iterdir()))
        if name not in managed_names and has_content:
            raise InputError(
                f"{path} was not written by CountIHC, and this run would replace it. "
                "Move it, or give another folder for the results."
            )
        if path in input_paths:
            raise InputError(
                f"{path} is an input of this run, and one of its results too. "
                "Copy it out of the results folder, and give the copy."
            )
    _back_up_modified_tables(output_directory, requested_names)
    write_json(output_directory / MANAGED_OUTPUTS_PATH, {"names": sorted(managed_names | requested_names)})


def back_up_modified_file(path: Path) -> None:
    """Rename the result `path`, which a user has modified, so that the run does not overwrite their edits."""
    candidates = (path.with_stem(f"{path.stem}.edited-{number}") for number in count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    path.rename(backup_path)
    logger.warning("Kept: %s had been changed, and is now %s.", path, backup_path.name)


def _back_up_modified_tables(output_directory: Path, requested_names: set[str]) -> None:
    """Back up each CSV table or settings file in `requested_names` that was modified after it was written."""
    names = tuple(
        name
        for name in sorted(requested_names)
        if name.endswith((".csv", ".yaml")) and (output_directory / name).is_file()
    )
    if not names:
        return
    # Importing pydantic and Arrow would delay the start of every command.
    from countihc.io.manifest import read_manifest
    from countihc.io.tables.writer import matches_parquet

    manifests = [
        manifest for path in (output_directory / MANIFEST_DIRECTORY).glob("*.json") if (manifest := read_manifest(path))
    ]
    for name in names:
        file_manifests = [manifest for manifest in manifests if name in manifest.files]
        is_unmodified = any(
            not manifest.find_corrupt_files(output_directory, names=(name,)) for manifest in file_manifests
        )
        is_table = name.endswith(".csv") and (output_directory / name).with_suffix(".parquet").exists()
        if not is_unmodified and (not matches_parquet(output_directory / name) if is_table else file_manifests):
            back_up_modified_file(output_directory / name)


def lock_output_directory(output_directory: Path, *, wait: bool) -> IO[bytes] | None:
    """Lock `output_directory` until the returned file is closed. Return None if it is locked and `wait` is false.

    Unlike Snakemake's lock, this one is released when its process ends, so a killed run never blocks the next.
    """
    try:
        (output_directory / STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        lock = (output_directory / STATE_DIRECTORY / "lock").open("ab")
    except OSError as error:
        raise InputError(f"Cannot write to {output_directory}: {error.strerror}.") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if not wait:
            lock.close()
            return None
        logger.warning("Waiting for another run in %s to finish.", output_directory)
        fcntl.flock(lock, fcntl.LOCK_EX)
    except OSError:
        logger.warning("%s does not support locks: run one command there at a time.", output_directory)
    return lock


def get_slide_directory(output_directory: Path, slug: str) -> Path:
    """Return the directory of the slide `slug` in `output_directory`."""
    return output_directory / "slides" / slug
