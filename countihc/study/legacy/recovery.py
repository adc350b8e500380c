"""The study of a results directory that has no `study.json`, as releases before 0.8.0 left it."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from countihc.cohort.sample_sheet import SampleSheetRow, list_rows, parse_sample_row
from countihc.config.settings import Settings, load_settings
from countihc.errors import InputError, NewerFormatError
from countihc.io.files import read_parquet
from countihc.io.tables.reader import TABLE_SUFFIXES, Row
from countihc.models.card import list_bundled_models
from countihc.study.run_plan import RunPlan
from countihc.study.state import (
    OPTION_KEYS,
    SECTION_KEYS,
    SETTING_KEYS,
    Config,
    Study,
    StudyInput,
    get_relative_path,
    resolve_model_paths,
    select_config,
)


def _subtract_defaults(values: dict[str, Any], defaults: dict[str, Any]) -> Config:
    return {key: value for key, value in values.items() if key not in defaults or defaults[key] != value}


def _extract_config(settings: Settings) -> Config:
    """Return the settings and options that differ from the defaults."""
    values, defaults = (source.model_dump(mode="json") for source in (settings, load_settings({})))
    config = _subtract_defaults(values, defaults)
    for name in config.keys() & SECTION_KEYS:
        config[name] = _subtract_defaults(values[name], defaults[name])
    for name, marker in config.get("markers", {}).items():
        config["markers"][name] = _subtract_defaults(marker, defaults["markers"].get(name, {}))
    return resolve_model_paths(config, Path(settings.root))


def _rebuild_row(entry: SampleSheetRow, settings: Settings, input_name: str) -> Row:
    """Return a row that gives `entry` under `settings`, with no cell for what the settings supply."""
    cells: dict[str, Any] = {name: getattr(entry, name) for name in ("path", "slide_id", "case_id", "marker")}
    cells |= {name: getattr(entry, name) for name in ("regions", "review", "orientation", "first_core")}
    cells |= {"core_map": "no" if entry.is_tma is False else entry.core_map, "mpp": entry.mpp_from_sheet and entry.mpp}
    references = {name: str(reference or "") for name, reference in entry.references.items()}
    row = Row(
        {name: str(value) for name, value in cells.items() if value} | references | entry.extra, input_name, Path()
    )
    implied = asdict(parse_sample_row(row, settings))
    for name in ("model", "population", "threshold", "intensity_bounds"):
        if (value := getattr(entry, name)) != implied[name] and value:
            row.cells[name] = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return row


def _list_rows_by_input(settings: Settings, last_run: RunPlan | None) -> dict[str, list[Row]]:
    rows: dict[str, list[Row]] = {str(Path(settings.root, name).absolute()): [] for name in settings.slides}
    if not (last_run and rows):
        for name in rows:
            with suppress(InputError):
                rows[name] = list_rows(name)
        return rows
    sheet_name = next((name for name in rows if Path(name).suffix.lower() in TABLE_SUFFIXES), next(iter(rows)))
    for request in last_run.slides.values():
        path = request.entry.path
        name = next((str(candidate) for candidate in (path, *path.parents) if str(candidate) in rows), sheet_name)
        rows[name].append(_rebuild_row(request.entry, settings, name))
    return rows


def recover_study(results: Path, last_run: RunPlan | None) -> Study:
    """Return the study that `last_run`, or else the table of slides in `results`, describes."""
    try:
        table = read_parquet(results / "slides.parquet")
        model_keys = [key for key in table["model"].to_pylist() if key]
        stored_config = json.loads(table.schema.metadata[b"countihc"])["settings"]
    except NewerFormatError:
        raise
    except OSError, ValueError, KeyError, TypeError:
        model_keys, stored_config = [], {}
    models = {name: key for key in model_keys if (name := key.partition("@")[0]) in list_bundled_models()}
    settings = last_run.settings if last_run else load_settings(stored_config)
    if settings.calibrate:
        return Study(models=models)
    config = _extract_config(settings)
    options = select_config(config, OPTION_KEYS, base={})
    inputs = {
        name: StudyInput(get_relative_path(name, results), options, rows)
        for name, rows in _list_rows_by_input(settings, last_run).items()
    }
    return Study(select_config(config, SETTING_KEYS, base={}), inputs, models)
