"""Removing directory names, which can identify patients, from the report, which is sent to other people."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from countihc.io.tables.reader import escape_surrogates

TEXT_COLUMNS = ("reason", "accepted_despite")
PATH_START_PATTERN = r"(?<![\w.])"
DIRECTORY_NAME_PATTERN = r"(?:[^/\s]+(?: [^/\s]+){0,5}/)"


def remove_directories(text: str, paths: Iterable[Path | None]) -> str:
    """Return `text` with each absolute path reduced to its file name.

    The directories of `paths` may hold any characters. Other directories are recognised by names of up to six words.
    """
    known_paths = {variant for path in paths if path for variant in (path, path.resolve())}
    # A known path is replaced whole, so that the text after it is not taken for a directory's name.
    for path in sorted(known_paths, key=lambda path: len(str(path)), reverse=True):
        pattern = PATH_START_PATTERN + re.escape(escape_surrogates(path.parent) + "/")
        text = re.sub(f"{pattern}(?={re.escape(escape_surrogates(path.name))}(?![^/\\s]*/))", "", text)
    directories = {escape_surrogates(parent) + "/" for path in known_paths for parent in path.parents[:-1]}
    for directory in sorted(directories, key=len, reverse=True):
        text = re.sub(f"{PATH_START_PATTERN}{re.escape(directory)}{DIRECTORY_NAME_PATTERN}*", "", text)
    return re.sub(f"{PATH_START_PATTERN}/{DIRECTORY_NAME_PATTERN}+", "", text)


def redact_row(row: dict[str, Any], paths: list[Path | None]) -> dict[str, Any]:
    """Return a table's `row` with no directory in its reasons, which may name these `paths`."""
    return row | {name: remove_directories(row[name], paths) for name in TEXT_COLUMNS if row.get(name)}


def redact_provenance(provenance: dict[str, Any]) -> dict[str, Any]:
    """Return `provenance` without the inputs' paths, and with each model by the base name of its directory."""

    def redact_models(section: dict[str, Any]) -> dict[str, Any]:
        return section | {key: Path(section[key]).name for key in ("model", "starter") if section.get(key)}

    settings = {key: value for key, value in provenance["settings"].items() if key not in ("slides", "root")}
    markers = {name: redact_models(marker) for name, marker in settings["markers"].items()}
    return provenance | {"settings": redact_models(settings) | {"markers": markers}}
