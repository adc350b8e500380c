"""Detect a cohort's problems without running inference, and describe the grid of each TMA."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import shapely

from countihc.annotations.regions import Region, read_regions
from countihc.cli.preflight import run_preflight_qc
from countihc.cohort.sample_sheet import SampleSheetRow, inspect_rows, list_rows
from countihc.config.settings import Settings
from countihc.detection.tissue_detection import (
    TissueDetection,
    detect_tissue,
    get_image_metadata,
    validate_metadata_mpp,
)
from countihc.errors import InputError, SlideError
from countihc.io.files import write_bytes
from countihc.io.tables.reader import Row
from countihc.models.card import read_card
from countihc.orchestration.model_selection import ModelSelector
from countihc.qc.findings import MultiSceneAnnotations, NoCoreMap, QcFinding, UncertainGrid, UnvalidatedFallbackModel
from countihc.records.slide_record import ImageMetadata
from countihc.report.grid_sketch import format_grid, render_grid_image
from countihc.review.corrections import Corrections
from countihc.review.parameters import ScoringParameters
from countihc.scoring.layout import RegionBuilder
from countihc.slides.fingerprint import compute_sampled_hash
from countihc.slides.reader import open_slide
from countihc.tma.core_map import read_core_map

MAX_CONCURRENT_SLIDES = 4  # Each holds a whole overview in memory.


@dataclass
class CheckResult:
    """A line for each problem, and the text of each TMA's grid."""

    problems: list[str] = field(default_factory=list)
    grids: list[str] = field(default_factory=list)


def _check_region_bounds(regions: list[Region], image: ImageMetadata | None) -> Iterator[str]:
    for region in regions:
        if image and not region.missing and not region.shape.intersects(shapely.box(0, 0, image.width, image.height)):
            yield f"bad_regions: The outline {region.region_id!r} lies outside the image."


def _check_files(entry: SampleSheetRow, settings: Settings, image: ImageMetadata | None) -> CheckResult:
    """Read the annotations and the core map of a slide whose tissue is not known."""
    regions = []
    if entry.regions:
        origin, size = (image.origin, image.bounds_size) if image else ((0, 0), None)
        regions = read_regions(entry.regions, settings.regions, bounds_origin=origin, bounds_size=size)
    if entry.core_map:
        read_core_map(entry.core_map)
    return CheckResult(list(_check_region_bounds(regions, image)))


def _check_layout(
    entry: SampleSheetRow,
    settings: Settings,
    image: ImageMetadata,
    detection: TissueDetection,
    grid_directory: Path | None,
) -> CheckResult:
    """Lay out a slide's annotations and cores as scoring does."""
    layouts = RegionBuilder(
        detection.mask,
        image,
        ScoringParameters.from_row(entry, settings),
        regions=entry.regions,
        core_map=entry.core_map,
    )
    layout = layouts(Corrections())
    findings: list[QcFinding] = [*map(UncertainGrid, layout.findings)]
    if layout.lacks_core_map(is_tma=entry.is_tma):
        findings.append(NoCoreMap(sum(not core.missing for core in layout.cores.values()), None))
    problems = [
        *_check_region_bounds(layouts.file_regions, image),
        *(f"needs_review: {finding.format_message()}" for finding in findings),
    ]
    if not layout.grid:
        return CheckResult(problems)
    if grid_directory:
        grid_png = render_grid_image(detection.overview, layout, downsample=detection.mask.downsample)
        write_bytes(grid_directory / f"{entry.slug}.png", grid_png)
    return CheckResult(problems, [format_grid(layout.grid, layouts.core_map)])


def _check_slide(
    entry: SampleSheetRow, *, settings: Settings, models: ModelSelector, grid_directory: Path | None
) -> CheckResult:
    problems, findings = list[str](), list[QcFinding]()
    marker = settings.markers[entry.marker]
    model = image = detection = None
    try:
        model = models.select_model(entry)
    except InputError as error:
        problems.append(f"no_model: {error}")
    if model and entry.has_starter and not (marker.calibration and marker.calibration.validated or entry.review):
        findings.append(UnvalidatedFallbackModel(entry.marker, entry.model or ""))
    try:
        with open_slide(entry.path, mpp=entry.mpp) as slide:
            image = get_image_metadata(slide)
            if entry.regions and slide.source.scenes:
                findings.append(MultiSceneAnnotations(len(slide.source.scenes)))
            if not entry.mpp_from_sheet:
                validate_metadata_mpp(slide)
            if model:
                card = read_card(model.directory)
                detection = detect_tissue(slide, card, pattern=marker.pattern)
                if not entry.review:
                    has_annotations = bool(entry.regions or entry.core_map)
                    findings += run_preflight_qc(
                        detection, slide, card, marker, settings.scoring, has_annotations=has_annotations
                    )
    except SlideError as error:
        problems.append(f"{error.status}: {error.reason}")
    problems += [f"needs_review: {finding.format_message()}" for finding in findings]
    try:
        layout_result = (
            _check_layout(entry, settings, image, detection, grid_directory)
            if image and detection
            else _check_files(entry, settings, image)
        )
    except InputError as error:
        layout_result = CheckResult([f"bad_regions: {error}"])
    return CheckResult(
        *(
            [f"{entry.slide_id}: {line}" for line in lines]
            for lines in (problems + layout_result.problems, layout_result.grids)
        )
    )


def _hash_content(path: Path) -> str | None:
    try:
        return compute_sampled_hash(path) if path.stat().st_size else None
    except OSError:
        return None


def _find_duplicates(entries: list[SampleSheetRow]) -> Iterator[str]:
    """Yield a line for each duplicate. Rows may share a file if their regions, markers, models or `mpp` differ."""
    seen: dict[object, SampleSheetRow] = {}
    for entry in entries:
        if content_hash := _hash_content(entry.path):
            first = seen.setdefault(
                (content_hash, entry.regions, entry.marker, entry.model, entry.mpp, entry.population), entry
            )
            if first is not entry:
                yield f"{entry.slide_id}: duplicate: {entry.path.name} is the same image as that of {first.slide_id}."


def check_cohort(settings: Settings, *, grid_directory: Path | None = None) -> tuple[int, CheckResult]:
    """Return the number of rows, in `settings.slides`, and their problems. Draw TMA grids in `grid_directory`."""
    if grid_directory and grid_directory.exists() and (not grid_directory.is_dir() or any(grid_directory.iterdir())):
        raise InputError(f"{grid_directory} is in use: give a new or empty folder for the pictures.")
    rows: list[Row] = []
    problems = []
    for name in settings.slides:
        try:
            rows += list_rows(name)
        except InputError as error:
            problems.append(str(error))
    entries, row_errors = inspect_rows([(row, settings) for row in rows])
    check_slide = partial(
        _check_slide, settings=settings, models=ModelSelector(settings), grid_directory=grid_directory
    )
    with ThreadPoolExecutor(MAX_CONCURRENT_SLIDES) as pool:
        results = list(pool.map(check_slide, entries))
    problems += [*row_errors, *(line for result in results for line in result.problems), *_find_duplicates(entries)]
    return len(rows), CheckResult(problems, [grid for result in results for grid in result.grids])
