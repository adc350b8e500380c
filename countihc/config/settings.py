"""The top-level configuration, as passed by Snakemake."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, ValidationError

from countihc.config.base import ConfigSection
from countihc.config.marker_names import resolve_marker_alias
from countihc.config.scoring import (
    MARKERS,
    Inference,
    IntensityBounds,
    Marker,
    OpticalDensity,
    Population,
    RegionRules,
    Scoring,
)
from countihc.config.training import Comparison, Evaluation, Recipe
from countihc.errors import InputError
from countihc.io.tables.reader import normalize_name


def merge_config(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` recursively updated with `overrides`."""
    result = dict(base)
    for key, value in overrides.items():
        are_mappings = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merge_config(result[key], value) if are_mappings else value
    return result


def normalize_marker_keys(markers: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the `markers` setting with each built-in marker under its canonical name."""
    canonical_names = {normalize_name(name): name for name in MARKERS}
    return {canonical_names.get(normalize_name(str(name)), str(name)): rule for name, rule in markers.items()}


def _merge_built_in_markers(markers: Any) -> Any:
    return merge_config(MARKERS, normalize_marker_keys(markers)) if isinstance(markers, Mapping) else markers


def normalize_population(raw_value: Any) -> Any:
    """Return the canonical name of the population `raw_value`, in any case or spelling."""
    return normalize_name(raw_value).replace("tumor", "tumour") if isinstance(raw_value, str) else raw_value


def _coerce_to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


class Settings(ConfigSection):
    """The top level of the configuration."""

    slides: Annotated[list[str], BeforeValidator(_coerce_to_list)] = []
    results: Annotated[str, BeforeValidator(str)] = "results"
    marker: str | None = None
    mpp: PositiveFloat | None = None
    model: str | None = None
    population: Annotated[Population | None, BeforeValidator(normalize_population)] = None
    threshold: OpticalDensity | None = None
    intensity_bounds: IntensityBounds | None = None
    qupath_cells: Literal["points", "detections"] = "points"
    markers: Annotated[dict[str, Marker], BeforeValidator(_merge_built_in_markers)] = {}
    inference: Inference = Inference()
    regions: RegionRules = RegionRules()
    scoring: Scoring = Scoring()
    calibrate: bool = False  # Whether `slides` are for a calibration, and so may be label sheets.
    update: bool = False  # Whether to reuse the last run's cohort and nuclei, and only reapply `review/`.
    recount: bool = False  # Whether to replace the results of an earlier release or bundled model.
    reset: bool = False  # Whether to discard the settings and options that the study stores.
    only: bool = False  # Whether to drop the study's slides that `slides` does not list.
    gpus: NonNegativeInt = 0
    root: str = "."
    launched: bool = False  # Whether the `countihc` command started the run, and holds its lock.
    data: str = "."
    train: Recipe = Recipe()
    compare: Comparison = Comparison()
    evaluate: Evaluation = Evaluation()

    def resolve_marker_name(self, raw_name: str) -> str:
        """Return the name of the marker that `raw_name` denotes, or raise `InputError`."""
        names_by_normalized = {normalize_name(name): name for name in self.markers}
        if name := names_by_normalized.get(normalize_name(raw_name)) or names_by_normalized.get(
            resolve_marker_alias(raw_name)
        ):
            return name
        raise InputError(
            f"{raw_name!r} is not a marker. Use one of {', '.join(self.markers)}, or define it in `markers`."
        )


def _iterate_setting_names(section_type: type[ConfigSection], prefix: str = "") -> Iterator[str]:
    """Yield the dotted name, after `prefix`, of every setting in `section_type` and its subsections."""
    for name, field in section_type.model_fields.items():
        yield prefix + name
        if isinstance(field.default, ConfigSection):
            yield from _iterate_setting_names(type(field.default), f"{prefix}{name}.")


def validate_section[S: ConfigSection](
    section_type: type[S], values: Mapping[str, Any], *, key_prefix: tuple[object, ...] = ()
) -> S:
    """Return `values` as a `section_type`, or raise `InputError` with each invalid key, after `key_prefix`."""
    try:
        return section_type.model_validate(values)
    except ValidationError as error:
        lines = []
        for detail in error.errors():
            message = detail["msg"].removeprefix("Value error, ")
            if detail["type"] == "extra_forbidden":
                unknown_key = str(detail["loc"][-1])
                sections = section_type.model_json_schema().get("$defs", {}).values()
                keys = {
                    *section_type.model_fields,
                    *(key for section in sections for key in section.get("properties", ())),
                }
                suggestions = difflib.get_close_matches(unknown_key, keys - {unknown_key}, n=1)
                suggestions = [
                    name for name in _iterate_setting_names(section_type) if name.rpartition(".")[2] == unknown_key
                ] or suggestions
                hint = f"; did you mean {' or '.join(suggestions)}?" if suggestions else ""
                message = f"there is no such setting here{hint}"
            lines.append(f"Setting {'.'.join(map(str, (*key_prefix, *detail['loc'])))}: {message}")
        raise InputError("\n".join(lines)) from None


def load_settings(config: Mapping[str, Any]) -> Settings:
    """Validate `config`, and return it as `Settings`."""
    settings = validate_section(Settings, {"markers": {}, **config})
    if set(settings.results) & set("{}"):
        raise InputError("Snakemake reads braces in `results` as wildcards: use `countihc score --out`, or rename it.")
    return settings
