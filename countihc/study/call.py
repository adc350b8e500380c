"""One invocation on a study: its settings and rows, merged over the study's stored ones."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml

from countihc.cohort.sample_sheet import SampleSheetRow, list_rows, parse_sample_row
from countihc.config.settings import Settings, load_settings, normalize_marker_keys
from countihc.errors import InputError
from countihc.io.output_directory import STATE_DIRECTORY
from countihc.io.tables.reader import TABLE_SUFFIXES, Row
from countihc.slides.fingerprint import FingerprintCache
from countihc.study.state import (
    OPTION_KEYS,
    SETTING_KEYS,
    Config,
    Study,
    StudyInput,
    get_relative_path,
    list_items,
    resolve_model_paths,
    select_config,
)
from countihc.text import format_count, format_list

DEMO_DIRECTORY = "simulated-cohort"
SLIDE_PROPERTIES = ("marker", "mpp")  # These options describe the slides, so a reset keeps them.


def _read_keys(settings_file: Path) -> list[list[str]]:
    """Return the keys that a settings file sets. Snakemake has read it already, so it is valid."""
    return [key for key, _ in list_items(yaml.safe_load(settings_file.read_bytes()) or {})]


def _format_items(config: Config) -> dict[str, str]:
    """Return the text of each value by its dotted key. A marker shows the ID of its calibration."""
    texts = {}
    for key, value in list_items(config):
        if isinstance(value, Mapping):
            for name, inner in value.items():
                texts[".".join([*key, name])] = str(inner["id"] if name == "calibration" and inner else inner)
        else:
            texts[".".join(key)] = str(value)
    return texts


@dataclass(frozen=True)
class _Listing:
    """The slides that a call's inputs list."""

    entries: dict[str, SampleSheetRow]  # By slide ID.
    named_ids: set[str]  # The IDs that a sheet gives, and not a file's name.
    fingerprints: FingerprintCache

    @cached_property
    def _files(self) -> set[tuple[Path, str]]:
        return {(entry.path, entry.marker) for entry in self.entries.values()}

    def supersedes(self, earlier: SampleSheetRow, *, has_moved: bool) -> bool:
        """Return whether a listed slide replaces the `earlier` one, whose content `has_moved` into the listing."""
        if listed := self.entries.get(earlier.slide_id):
            contents = {self.fingerprints.try_compute_content_hash(entry.path) for entry in (earlier, listed)}
            if len(contents - {None}) > 1 and earlier.slide_id not in self.named_ids:
                raise InputError(
                    f"{listed.path} would get the ID {earlier.slide_id!r}, which the study has for {earlier.path}. "
                    "Rename the file, give it a `slide_id` in a sheet, or give --only to replace the cohort."
                )
            return True
        return has_moved or ((earlier.path, earlier.marker) in self._files and not earlier.regions)


class StudyCall:
    """A call's `config`, which Snakemake made of its options and `settings_files`, over the `earlier` study."""

    def __init__(self, earlier: Study, config: Mapping[str, Any], settings_files: list[Path]) -> None:
        call_settings = load_settings(config)
        self.results, self.is_only = Path(call_settings.results), call_settings.only
        self.earlier = earlier = earlier.follow_move(self.results)
        self._list_rows = cache(list_rows)
        self.config = resolve_model_paths(dict(config), Path(call_settings.root))
        self.config["markers"] = normalize_marker_keys(self.config.get("markers", {}))
        # The command passes its options in a file within `STATE_DIRECTORY`.
        file_keys = {
            str(path.absolute()): _read_keys(path) for path in settings_files if path.parent.name != STATE_DIRECTORY
        }
        # A setting that was deleted from a file, which is given again, goes back to its default.
        stale_keys = [
            key for name in file_keys for key in earlier.settings_files.get(name, []) if key not in file_keys[name]
        ]
        if call_settings.reset:
            remembered = [earlier.settings, *(study_input.options for study_input in earlier.inputs.values())]
            stale_keys = [
                key for section in remembered for key, _ in list_items(section) if key[0] not in SLIDE_PROPERTIES
            ]
        self.base = earlier.remove_keys(stale_keys)
        self.shared_config = select_config(self.config, SETTING_KEYS, base=self.base.settings)
        self.settings_files = earlier.settings_files | {name: keys for name, keys in file_keys.items() if keys}
        self.input_names = [str(Path(call_settings.root, name).absolute()) for name in call_settings.slides]
        self.input_names = self.input_names or [name for name in earlier.inputs if not self._is_demo(name)]
        self.settings = self._load_settings(self._get_options(self.input_names[0] if self.input_names else None))

    def _is_demo(self, input_name: str) -> bool:
        return Path(input_name).parent.name == DEMO_DIRECTORY

    def _load_settings(self, options: Config) -> Settings:
        call_only = {key: value for key, value in self.config.items() if key not in (*OPTION_KEYS, *SETTING_KEYS)}
        return load_settings(call_only | self.shared_config | options)

    def _get_remembered_options(self, input_name: str | None) -> Config:
        """Return the options that the study has for `input_name`, or for its slides if they came in another input."""
        study, marker = self.base, self._marker_option.get("marker")
        if input_name in study.inputs:
            return study.inputs[input_name].options
        if input_name and study.inputs:
            with suppress(InputError):  # `read_inputs` reports it.
                name = study.find_listing_input(self._list_rows(input_name))
                if name and (not marker or study.inputs[name].options.get("marker") in (None, marker)):
                    return study.inputs[name].options
        return study.get_inherited_options(marker)

    @cached_property
    def _marker_option(self) -> Config:
        """The call's `marker` under its canonical name, by which inputs are compared."""
        raw_marker = self.config.get("marker")
        with suppress(InputError):
            return {"marker": self._load_settings({}).resolve_marker_name(raw_marker)} if raw_marker else {}
        return {}

    def _get_options(self, input_name: str | None) -> Config:
        remembered = self._get_remembered_options(input_name)
        return select_config(self.config | self._marker_option, OPTION_KEYS, base=remembered)

    def read_inputs(self, input_names: list[str]) -> dict[str, StudyInput]:
        """Return the inputs at `input_names`, each with its rows as they are now."""
        return {
            name: StudyInput(get_relative_path(name, self.results), self._get_options(name), self._list_rows(name))
            for name in input_names
        }

    def pair_rows(self, inputs: dict[str, StudyInput]) -> list[tuple[Row, Settings]]:
        """Return each row of `inputs` with the settings that it is read by."""
        settings_by_options: dict[str, Settings] = {}
        pairs = []
        for study_input in inputs.values():
            if (key := repr(study_input.options)) not in settings_by_options:
                settings_by_options[key] = self._load_settings(study_input.options)
            pairs += [(row, settings_by_options[key]) for row in study_input.rows]
        return pairs

    def retain_inputs(
        self,
        provided: dict[str, StudyInput],
        entries: list[SampleSheetRow],
        fingerprints: FingerprintCache,
        contents: dict[Path, str],
    ) -> dict[str, StudyInput]:
        """Return the earlier inputs that are not `provided` again, less the slides that their `entries` replace.

        `contents` has the content hash of each file of the last run.
        """
        names = [name for name in self.earlier.inputs if name not in provided and not self._is_demo(name)]
        if self.is_only or not names:
            return {}
        is_in_sheet = [
            Path(name).suffix.lower() in TABLE_SUFFIXES
            for name, study_input in provided.items()
            for _ in study_input.rows
        ]
        named_ids = {entry.slide_id for entry, is_named in zip(entries, is_in_sheet, strict=True) if is_named}
        listing = _Listing({entry.slide_id: entry for entry in entries}, named_ids, fingerprints)
        listed_contents = {(fingerprints.try_compute_content_hash(entry.path), entry.marker) for entry in entries}
        retained = {}
        for name in names:
            rows = []
            for row, settings in self.pair_rows({name: self.earlier.inputs[name]}):
                entry = parse_sample_row(row, settings)
                is_listed = (contents.get(entry.path, ""), entry.marker) in listed_contents
                if not listing.supersedes(entry, has_moved=is_listed and not entry.path.exists()):
                    rows.append(row)
            if rows:
                retained[name] = replace(self.earlier.inputs[name], rows=rows)
        return retained

    def describe_settings(self, input_name: str) -> list[str]:
        """Return a line for the settings of `input_name` that this call changes, and one for those that it inherits."""
        options = self._get_options(input_name)
        # A new input's options apply to it alone, so they change nothing.
        stored_options = self.earlier.inputs[input_name].options if input_name in self.earlier.inputs else options
        before = _format_items(self.earlier.settings | stored_options)
        after = _format_items(self.shared_config | options)
        provided_items = _format_items(self.config)
        changes = [
            f"{key} from {before.get(key, 'the default')} to {after.get(key, 'the default')}"
            for key in before | after
            if before.get(key) != after.get(key)
        ]
        inherited = [f"{key}={value}" for key, value in after.items() if key not in provided_items]
        lines = [f"Changed {', '.join(changes)}."] if changes and self.earlier.inputs else []
        return lines + ([f"From earlier runs: {', '.join(inherited)}."] if inherited else [])

    def describe_retained_inputs(self, retained: dict[str, StudyInput]) -> str:
        """Return a line that names the `retained` inputs, each with the options that it keeps."""
        names = []
        for name, study_input in retained.items():
            options = " ".join(f"{key}={value}" for key, value in _format_items(study_input.options).items())
            names.append(f"{name} ({options or 'no options'})")
        slide_count = format_count(sum(len(study_input.rows) for study_input in retained.values()), "slide")
        return f"Also in the cohort, with their own options: {slide_count} of {format_list(names)}. --only drops them."
