"""`study.json`: the settings, inputs and models that a results directory keeps for later runs."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from countihc.errors import DamagedError, NewerFormatError
from countihc.io.files import read_json, write_json
from countihc.io.output_directory import STUDY_FILENAME
from countihc.io.tables.reader import Row
from countihc.models.card import list_bundled_models

type Config = dict[str, Any]

# An input keeps its own options, so that a later input of another marker leaves it as it is.
OPTION_KEYS = ("marker", "mpp", "model", "population", "threshold", "intensity_bounds")
PATH_COLUMNS = ("path", "regions", "core_map")
SECTION_KEYS = ("markers", "inference", "regions", "scoring")
SETTING_KEYS = (*SECTION_KEYS, "qupath_cells")


@dataclass(frozen=True)
class StudyInput:
    """A sheet, directory or file that was scored: its path from the results, its options, and its rows as read."""

    relative_path: str
    options: Config
    rows: list[Row] = field(default_factory=list)


@dataclass(frozen=True)
class Study:
    """What later runs use unless their call changes it."""

    settings: Config = field(default_factory=dict)
    inputs: dict[str, StudyInput] = field(default_factory=dict)  # By absolute path, the latest last.
    models: dict[str, str] = field(default_factory=dict)  # Each bundled model's name with its hash, by its name.
    settings_files: dict[str, list[list[str]]] = field(default_factory=dict)  # The keys that each file set.

    def follow_move(self, results: Path) -> Study:
        """Return the study with the new path of each input that has moved, or was copied, together with `results`."""
        inputs = {}
        for name, study_input in self.inputs.items():
            path = os.path.normpath(results.absolute() / study_input.relative_path)
            if path == os.path.normpath(name) or not Path(path).exists():
                inputs[name] = replace(study_input, relative_path=get_relative_path(name, results))
            else:
                inputs[path] = replace(study_input, rows=_move_rows(study_input.rows, Path(name), Path(path)))
        return replace(self, inputs=inputs)

    def find_listing_input(self, rows: list[Row]) -> str | None:
        """Return the name of the input that lists the most of the files of `rows`, if one lists any."""
        paths = {path for row in rows if (path := row.get_path("path"))}
        filenames = {path.name for path in paths}

        def count_listed_files(name: str) -> int:
            known_paths = [path for row in self.inputs[name].rows if (path := row.get_path("path"))]
            return sum(path in paths or (path.name in filenames and not path.exists()) for path in known_paths)

        file_counts = {name: count_listed_files(name) for name in self.inputs}
        return max((name for name in file_counts if file_counts[name]), key=file_counts.__getitem__, default=None)

    def get_inherited_options(self, marker: str | None) -> Config:
        """Return the options for a new input of `marker`: those of the latest input that is not of another."""
        options = [study_input.options for study_input in self.inputs.values()]
        if marker:
            options = [candidate for candidate in options if candidate.get("marker") in (None, marker)]
        elif len({candidate.get("marker") for candidate in options} - {None}) > 1:
            return {}
        return options[-1] if options else {}

    def remove_keys(self, keys: list[list[str]]) -> Study:
        """Return the study without the settings and options at `keys`."""
        inputs = {
            name: replace(study_input, options=_remove_keys(study_input.options, keys))
            for name, study_input in self.inputs.items()
        }
        return replace(self, settings=_remove_keys(self.settings, keys), inputs=inputs)


def get_relative_path(path: str, results: Path) -> str:
    """Return `path` relative to `results`."""
    return os.path.relpath(path, results.absolute())


def _move_rows(rows: list[Row], old_path: Path, new_path: Path) -> list[Row]:
    """Return the `rows` of an input that has moved from `old_path` to `new_path`, with its neighbouring files."""
    while old_path.name and old_path.name == new_path.name:
        old_path, new_path = old_path.parent, new_path.parent

    def move_path(text: str) -> str:
        is_within = Path(text).is_absolute() and Path(text).is_relative_to(old_path)
        moved_path = new_path / Path(text).relative_to(old_path) if is_within else None
        return str(moved_path) if moved_path and moved_path.exists() else text

    return [
        replace(
            row,
            directory=Path(move_path(str(row.directory))),
            cells=row.cells | {name: move_path(row.cells[name]) for name in PATH_COLUMNS if name in row.cells},
        )
        for row in rows
    ]


def list_items(config: Mapping[str, Any]) -> Iterator[tuple[list[str], Any]]:
    """Yield the key and value of each unit that a call replaces whole: an option, a setting or a marker."""
    for name in (*OPTION_KEYS, *SETTING_KEYS):
        if name in SECTION_KEYS and isinstance(config.get(name), Mapping):
            yield from (([name, str(key)], value) for key, value in config[name].items())
        elif name in config:
            yield [name], config[name]


def _build_config(items: list[tuple[list[str], Any]]) -> Config:
    config: Config = {}
    for (name, *inner), value in items:
        config[name] = config.get(name, {}) | {inner[0]: value} if inner else value
    return config


def _remove_keys(config: Config, keys: list[list[str]]) -> Config:
    return _build_config([(key, value) for key, value in list_items(config) if key not in keys])


def select_config(config: Mapping[str, Any], names: tuple[str, ...], *, base: Config) -> Config:
    """Return `base` with the items of `config` that lie under `names`. A null removes an item."""
    items = {tuple(key): value for key, value in (*list_items(base), *list_items(config)) if key[0] in names}
    return _build_config([(list(key), value) for key, value in items.items() if value is not None])


def resolve_model_paths(config: Config, root: Path) -> Config:
    """Return `config` with each model directory's path made absolute, so that a run from elsewhere finds it."""

    def resolve_section(section: Any) -> Any:
        if not isinstance(section, Mapping):
            return section
        names = {key: name for key in ("model", "starter") if isinstance(name := section.get(key), str)}
        paths = {key: root / name for key, name in names.items() if name not in list_bundled_models()}
        return dict(section) | {key: str(path.absolute()) for key, path in paths.items() if path.is_dir()}

    markers = {name: resolve_section(marker) for name, marker in config.get("markers", {}).items()}
    resolved: Config = resolve_section(config)
    return resolved | ({"markers": markers} if markers else {})


def read_study(results: Path) -> Study | None:
    """Read the `study.json` of `results`, or return None if there is none."""
    try:
        content = read_json(results / STUDY_FILENAME)
        inputs = {}
        for name, study_input in content.pop("inputs").items():
            rows = [Row(**row | {"directory": Path(row["directory"])}) for row in study_input.pop("rows")]
            inputs[name] = StudyInput(rows=rows, **study_input)
        return Study(inputs=inputs, **content)
    except FileNotFoundError:
        return None
    except NewerFormatError:
        raise
    except ValueError, KeyError, TypeError, AttributeError:
        raise DamagedError(
            f"{results / STUDY_FILENAME} is damaged. "
            "Restore it; or move it away, and the settings of the last run are used."
        ) from None


def write_study(study: Study, results: Path) -> None:
    """Write `study` into `results`."""
    content = asdict(study)
    for study_input in content["inputs"].values():
        for row in study_input["rows"]:
            row["directory"] = str(row["directory"])
    write_json(results / STUDY_FILENAME, content)
