"""The cohort: sample sheets, directories and files, as one list of slides."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from countihc.cohort.references import Reference, read_reference
from countihc.config.scoring import QUPATH_BOUNDS, IntensityBounds, OpticalDensity, Population
from countihc.config.settings import Settings, normalize_population
from countihc.errors import InputError
from countihc.io.files import compute_digest
from countihc.io.output_directory import list_managed_outputs
from countihc.io.tables.reader import BLANKS, TABLE_SUFFIXES, Row, escape_surrogates, normalize_name, read_table
from countihc.legacy.slide_record import COUNTED_MASK_FILENAME
from countihc.models.card import list_bundled_models
from countihc.records.slide_record import FOCUSED_MASK_FILENAME, OVERVIEW_FILENAME, TISSUE_MASK_FILENAME
from countihc.slides.dicom import DICOM_SUFFIXES
from countihc.slides.discovery import find_slides
from countihc.slides.formats import SLIDE_SUFFIXES, get_slide_name
from countihc.tma.orientation import Orientation, parse_orientation

REVIEW_CELL_PATTERN = re.compile(r"(?P<verdict>accept|reject)(?:\s+(?P<result>[0-9a-f]{8}))?")
MAX_SLIDES = 100_000
COLUMNS = (
    "slide_id",
    "case_id",
    "marker",
    "model",
    "mpp",
    "regions",
    "core_map",
    "orientation",
    "first_core",
    "review",
    "population",
    "threshold",
    "intensity_bounds",
)
TMA_COLUMNS = ("orientation", "first_core")  # In a sheet without `core_map`, these are ordinary extra columns.
UNAVAILABLE_INPUT_HINT = "If its files are away on another disk, mount that: stored results are kept."
MPP_UNIT_PATTERN = r"[uµμ]m(\s*/\s*(px|pixel))?"
_THRESHOLDS_ADAPTER: TypeAdapter[Any] = TypeAdapter(tuple[OpticalDensity | None, IntensityBounds | None])


@dataclass(frozen=True)
class SampleSheetRow:
    """One slide of the cohort. `mpp` is from its row if `mpp_from_sheet`, and otherwise from the settings."""

    path: Path
    slide_id: str
    case_id: str
    marker: str
    model: str | None = None
    mpp: float | None = None
    regions: Path | None = None
    core_map: Path | None = None
    review: str | None = None
    population: Population = "tumour"
    threshold: float | None = None
    intensity_bounds: tuple[float, float, float] = QUPATH_BOUNDS
    has_starter: bool = False  # No model was chosen, so it uses the marker's fallback model.
    references: dict[str, Reference | None] = field(default_factory=dict)
    extra: dict[str, str] = field(default_factory=dict)
    mpp_from_sheet: bool = False
    is_tma: bool | None = None  # False if the sheet declares that the slide is not a TMA.
    orientation: Orientation | None = None
    first_core: str | None = None

    @property
    def slug(self) -> str:
        """A directory name that is unique to the ID, and safe in a shell, under Slurm and on any file system."""
        if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", self.slide_id):
            return self.slide_id
        safe_name = re.sub(r"[^A-Za-z0-9_]+", "-", self.slide_id).strip("-")[:40]
        return f"{safe_name or 'slide'}.{compute_digest(self.slide_id)[:8]}"


def _is_managed_output(path: Path) -> bool:
    """Return whether `path` is an output of CountIHC. Outputs and slides may share a directory."""
    if path.name in ("training", "simulated-cohort"):
        return path.name in list_managed_outputs(path.parent)
    if path.name in (TISSUE_MASK_FILENAME, OVERVIEW_FILENAME, FOCUSED_MASK_FILENAME, COUNTED_MASK_FILENAME):
        return any(
            parent.name == "slides" and "slides" in list_managed_outputs(parent.parent) for parent in path.parents[1:3]
        )
    return False


def _make_slide_cells(file: Path, root_directory: Path) -> dict[str, str]:
    """Return the cells for the slide `file`, discovered in `root_directory`.

    Scanners reuse file names across DICOM series, so a series' ID includes its directory.
    """
    is_series = file.suffix.lower() in (*DICOM_SUFFIXES, "") and root_directory in file.parent.parents
    cells = {"path": str(file)}
    if is_series:
        cells["slide_id"] = escape_surrogates(f"{file.parent.name}-{get_slide_name(file)}")
    return cells


def list_rows(name: str) -> list[Row]:
    """Return the rows of the input `name`: a sheet's rows, one row per slide of a directory, or one for a file."""
    path = Path(name).absolute()
    if path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir():
        rows = read_table(path, required=["path"], optional=COLUMNS)
    elif path.exists() or path.suffix.lower() in SLIDE_SUFFIXES:
        files = find_slides(path, skip=_is_managed_output) if path.is_dir() else [path]
        rows = [Row(_make_slide_cells(file, path), escape_surrogates(file), file.parent) for file in files]
    else:
        raise InputError(f"There is no sheet, folder or slide at {name}. {UNAVAILABLE_INPUT_HINT}")
    if not rows:
        raise InputError(f"{name} holds no slides. {UNAVAILABLE_INPUT_HINT}")
    return rows


def _parse_population(row: Row, settings: Settings, marker: str) -> Population:
    if row.get_text("population").casefold() in BLANKS:
        return settings.population or ("all" if settings.markers[marker].pattern == "he" else "tumour")
    if (population := normalize_population(row.get_text("population"))) not in ("tumour", "all"):
        raise InputError(
            f"{row.source_location}: population is {row.get_text('population')!r}, and must be tumour, all or empty."
        )
    return population


def _parse_thresholds(row: Row, settings: Settings, marker: str) -> tuple[float | None, tuple[float, float, float]]:
    """Return the threshold and intensity bounds of `row`, else of `settings`, else of `marker`.

    The first bound is the default threshold.
    """
    raw_bounds = row.get_nonblank_text("intensity_bounds")
    numbers = [part.strip(",").replace(",", ".") for part in re.split(r"\s*[;/|]\s*|,?\s+|,(?=\d*\.)", raw_bounds)]
    try:
        row_values = _THRESHOLDS_ADAPTER.validate_python(
            (row.parse_number("threshold", unit="od"), numbers if raw_bounds else None)
        )
    except ValidationError as error:
        column = ("threshold", "intensity_bounds")[int(error.errors()[0]["loc"][0])]
        expected = (
            "an optical density, such as 0.2" if column == "threshold" else "three rising ones, as in 0.2 0.4 0.6"
        )
        raise InputError(
            f"{row.source_location}: {column} is {row.get_text(column)!r}, and must be {expected}."
        ) from None
    rule = settings.markers[marker]
    levels = [row_values, (settings.threshold, settings.intensity_bounds), (rule.threshold, rule.intensity_bounds)]
    thresholds = (threshold or (bounds[0] if bounds else None) for threshold, bounds in levels)
    threshold = next(filter(None, thresholds), None)
    return threshold, next((bounds for _, bounds in levels if bounds), QUPATH_BOUNDS)


def _is_annotation_file(column: str, text: str) -> bool:
    """Return whether `text` names an annotation file. For generic suffixes such as XML, `column` decides."""
    if re.search(r"\.geojson(\.gz|\.zip)?$", text, flags=re.IGNORECASE):
        return True
    is_annotation_column = re.search("region|outline|annot|roi|xml", column, flags=re.IGNORECASE)
    return bool(is_annotation_column) and text.lower().endswith((".xml", ".json", ".gz", ".zip"))


def _parse_tma_fields(row: Row) -> dict[str, Any]:
    """Return the TMA fields of `row`."""
    if normalize_name(row.get_text("core_map")) in ("no", "notatma"):
        return {"is_tma": False}
    if not (core_map := row.get_path("core_map")):
        return {}
    try:
        orientation = (
            parse_orientation(row.get_nonblank_text("orientation")) if row.get_nonblank_text("orientation") else None
        )
    except InputError as error:
        raise InputError(f"{row.source_location}: {error}") from None
    return {"core_map": core_map, "orientation": orientation, "first_core": row.get_nonblank_text("first_core") or None}


def parse_sample_row(row: Row, settings: Settings) -> SampleSheetRow:
    """Parse `row`, with defaults from `settings` for its empty cells. Raise `InputError` if it is invalid."""
    path, raw_marker = row.get_path("path"), row.get_nonblank_text("marker") or settings.marker
    if path is None:
        raise InputError(f"{row.source_location}: the path is empty.")
    if not raw_marker:
        raise InputError(
            f"{row.source_location}: no marker is given. Add a `marker` column, --marker, or the `marker` setting."
        )
    try:
        marker = settings.resolve_marker_name(raw_marker)
    except InputError as error:
        raise InputError(f"{row.source_location}: {error}") from None
    if (mpp := row.parse_number("mpp", unit=MPP_UNIT_PATTERN)) is not None and mpp <= 0:
        raise InputError(f"{row.source_location}: mpp is {mpp:g}, and must be above 0.")
    if (review := row.get_text("review").casefold()) not in BLANKS and not REVIEW_CELL_PATTERN.fullmatch(review):
        raise InputError(
            f"{row.source_location}: review is {row.get_text('review')!r}, and must be accept, reject or empty."
        )
    references, extra = {}, {}
    for column, text in row.cells.items():
        if re.fullmatch(r"reference([ _-].+)?", column, flags=re.IGNORECASE):
            references[re.sub(r"[ -]+", "_", column.casefold())] = read_reference(row, column, settings.markers[marker])
        elif column not in ("path", *COLUMNS) or (column in TMA_COLUMNS and "core_map" not in row.cells):
            # As an extra column, one named `region` would be ignored, and the whole slide scored.
            if _is_annotation_file(column, text) and "regions" not in row.cells:
                raise InputError(
                    f"{row.source_location}: the column {column!r} names outlines. Rename it `regions` to use them."
                )
            extra[column] = text
    model = row.get_nonblank_text("model")
    if model and model not in list_bundled_models() and (model_directory := row.directory / model).is_dir():
        model = str(model_directory)
    # Slide IDs are unique, so a word such as `none` is a valid ID.
    has_id = normalize_name(row.get_text("slide_id")) not in ("", "na")
    slide_id = row.get_text("slide_id") if has_id else escape_surrogates(get_slide_name(path))
    chosen_model = model or settings.model or settings.markers[marker].model
    threshold, bounds = _parse_thresholds(row, settings, marker)
    return SampleSheetRow(
        path=path,
        slide_id=slide_id,
        case_id=row.get_identifier("case_id") or slide_id,
        marker=marker,
        model=chosen_model or settings.markers[marker].starter,
        has_starter=not chosen_model,
        threshold=threshold,
        intensity_bounds=bounds,
        mpp=mpp or settings.mpp,
        regions=row.get_path("regions"),
        review=None if review in BLANKS else review,
        population=_parse_population(row, settings, marker),
        references=references,
        extra=extra,
        mpp_from_sheet=mpp is not None,
        **_parse_tma_fields(row),
    )


def inspect_rows(rows: list[tuple[Row, Settings]]) -> tuple[list[SampleSheetRow], list[str]]:
    """Return the entries of the valid `rows`, each under its own settings, and a message for each invalid row."""
    if len(rows) > MAX_SLIDES:
        raise InputError(f"The cohort has {len(rows):,} slides, past the limit of {MAX_SLIDES:,}: split it.")
    entries, problems, locations_by_id = [], [], dict[str, str]()
    case_ids, ids_without_case = set[str](), set[str]()
    for row, settings in rows:
        try:
            entry = parse_sample_row(row, settings)
        except InputError as error:
            problems.append(str(error))
            continue
        if entry.slide_id in locations_by_id:
            problems.append(
                f"{row.source_location}: the ID {entry.slide_id!r} is also that of {locations_by_id[entry.slide_id]}. "
                "Give each its own `slide_id` in a sheet."
            )
        else:
            locations_by_id[entry.slide_id] = row.source_location
            entries.append(entry)
            if row.get_identifier("case_id"):
                case_ids.add(entry.case_id)
            else:
                ids_without_case.add(entry.slide_id)
    conflicting_ids = ids_without_case & case_ids
    problems += [
        f"{locations_by_id[slide_id]}: the slide has no case_id, and its ID {slide_id!r} is the case_id of another, "
        "with which it would be pooled. Give it a `case_id`."
        for slide_id in sorted(conflicting_ids)
    ]
    return [entry for entry in entries if entry.slide_id not in conflicting_ids], problems


def read_cohort(rows: list[tuple[Row, Settings]]) -> list[SampleSheetRow]:
    """Return the entry of each of `rows`, or raise `InputError` listing the invalid rows."""
    entries, problems = inspect_rows(rows)
    if problems:
        truncation_note = (
            [f"... and {len(problems) - 10} more: `countihc check` lists them all."] if len(problems) > 10 else []
        )
        raise InputError("\n".join(problems[:10] + truncation_note))
    return entries
