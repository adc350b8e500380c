"""Rule `report`: the cohort's tables and page, from the records that the slides' jobs have written."""

from collections import defaultdict
from pathlib import Path

from countihc.cohort.sample_sheet import SampleSheetRow
from countihc.config.settings import Settings
from countihc.io.files import write_json, write_text
from countihc.io.manifest import JobSignature, make_manifest
from countihc.io.output_directory import MANIFEST_DIRECTORY, get_slide_directory
from countihc.io.tables.writer import build_table, write_table
from countihc.io.transaction import replace_files_together
from countihc.records.slide_record import PIXEL_STEPS, STEPS, SlideRecord, get_record_path, read_optional_record
from countihc.report.columns import COLUMNS
from countihc.report.history import record_changes
from countihc.report.methods import describe_methods
from countihc.report.page import write_cohort_page
from countihc.report.privacy import redact_provenance, redact_row
from countihc.report.provenance import build_provenance
from countihc.report.rows import (
    Row,
    build_agreement_rows,
    build_case_row,
    build_region_rows,
    build_slide_row,
    get_case_sheet_cells,
    get_compared_value,
    get_slide_sheet_cells,
)
from countihc.scoring.cases import CaseResult, group_cases
from countihc.scoring.legacy.rules import LegacyCaseResult, LegacySlideResult, apply_legacy_rules, is_legacy_record
from countihc.scoring.results import SlideResult
from countihc.study.run_plan import RunPlan, SlideJob, read_run_plan
from countihc.text import format_count, format_list, log_study_notices


def _make_failure_record(output_directory: Path, slug: str, step: str) -> SlideRecord:
    log_path = output_directory / "logs" / step / f"{slug}.log"
    lines = log_path.read_text(encoding="utf-8", errors="replace").strip().splitlines() if log_path.exists() else []
    description = f"ended with “{lines[-1][:300]}”" if lines else "was killed or never started"
    return SlideRecord(status="failed", reason=f"The {step} job {description}: run the same command again to retry it.")


def read_last_record(output_directory: Path, slug: str, request: SlideJob) -> SlideRecord:
    """Return the record of the slide `slug` in `output_directory` that satisfies `request`, or one with the error."""
    slide_directory = get_slide_directory(output_directory, slug)
    if request.has_earliest_counts:
        return read_optional_record(slide_directory, "score") or _make_failure_record(output_directory, slug, "score")
    if request.away and not (request.steps or request.retained_steps):
        status, reason = request.away
        record = read_optional_record(slide_directory, "score") if status == "unreadable" else None
        return (
            record
            if record and record.fingerprint == request.fingerprint
            else SlideRecord(status=status, reason=reason)
        )
    steps = list(STEPS[2:] if request.away else STEPS)
    # The last step's record includes all the others, so they are read only to find which step failed.
    record = read_optional_record(slide_directory, steps[-1])
    if (
        record
        and request.is_met_by(record, steps)
        and all(get_record_path(slide_directory, step).exists() for step in steps)
    ):
        return record
    for step_count, step in enumerate(steps, start=1):
        if not request.is_met_by(record := read_optional_record(slide_directory, step), steps[:step_count]):
            return _make_failure_record(output_directory, slug, step)
    assert record
    return record


def build_slide_result(
    request: SlideJob, record: SlideRecord, settings: Settings, *, is_live: bool = False
) -> SlideResult:
    """Return the result of `request` with `record` and `settings`. If `is_live`, it was scored in-process."""
    is_current = request.has_earliest_counts or request.is_met_by(record, PIXEL_STEPS if is_live else STEPS[:3])
    result_class = LegacySlideResult if is_legacy_record(record) and not is_live else SlideResult
    marker = settings.markers[request.entry.marker]
    return result_class(request, record, marker, settings.scoring, is_out_of_date=not (is_current and record.path))


def read_slide_results(output_directory: Path, run: RunPlan) -> list[SlideResult]:
    """Return the result in `output_directory` of every slide of `run`, in the cohort's order."""
    return [
        build_slide_result(request, read_last_record(output_directory, slug, request), run.settings)
        for slug, request in run.slides.items()
    ]


def _pool_cases(slides: list[SlideResult]) -> list[CaseResult]:
    return [apply_legacy_rules(case) for case in group_cases(slides)]


def _describe_faults(slides: list[SlideResult], cases: list[CaseResult]) -> list[str]:
    """Return a line for each fault, since fixed, that affects the retained results of an earlier release."""
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for slide in slides:
        for fault in slide.faults if isinstance(slide, LegacySlideResult) else ():
            names[fault, "slide"].append(slide.request.entry.slide_id)
    for case in cases:
        for fault in case.faults if isinstance(case, LegacyCaseResult) else ():
            names[fault, "case"].append(case.case_id)
    return [
        f"A fault that was since fixed may affect {format_count(len(affected), noun)} ({format_list(affected)}): "
        f"{fault}. Give --recount to correct it."
        for (fault, noun), affected in names.items()
    ]


def _write_map_templates(output_directory: Path, slides: list[SlideResult]) -> None:
    """Write an empty core map for each TMA that has none. The user edits it, so it is never overwritten."""
    for slide in slides:
        text = slide.record.scored and slide.record.scored.map_template
        if text and slide.map_template and not (output_directory / slide.map_template).exists():
            write_text(output_directory / slide.map_template, text)


def _build_rows(run: RunPlan, slides: list[SlideResult], cases: list[CaseResult]) -> dict[str, list[Row]]:
    """Return the rows of each table, without the columns from the sample sheet."""
    uncorrected = {(case.case_id, case.marker): case for case in _pool_cases([slide.uncorrected for slide in slides])}
    return {
        "regions": [row for slide in slides for row in build_region_rows(slide)],
        "cases": [
            build_case_row(
                case, run.settings.markers[case.marker], uncorrected=uncorrected.get((case.case_id, case.marker))
            )
            for case in cases
        ],
        "agreement": build_agreement_rows(slides),
        "slides": [build_slide_row(slide) | {"compared_value": get_compared_value(slide)} for slide in slides],
    }


def _redact_rows(
    rows: dict[str, list[Row]], slides: list[SlideResult], cases: list[CaseResult]
) -> dict[str, list[Row]]:
    """Return the `rows` for the page, with no directory in a reason."""
    entries = {slide.request.entry.slide_id: slide.request.entry for slide in slides}

    def list_paths(*row_entries: SampleSheetRow) -> list[Path | None]:
        files = [path for entry in row_entries for path in (entry.path, entry.regions, entry.core_map)]
        return files + [Path(entry.model) for entry in row_entries if entry.model]

    redacted = {
        table: [redact_row(row, list_paths(entries[row["slide_id"]])) for row in rows[table]]
        for table in ("slides", "regions")
    }
    case_rows = zip(rows["cases"], cases, strict=True)
    return rows | redacted | {"cases": [redact_row(row, list_paths(*case.entries)) for row, case in case_rows]}


def write_report(*, run_key: str, results: Path, job: JobSignature) -> None:
    """Write the tables, the page and the manifest of `job` into `results`, in one transaction.

    `run_key` identifies the run plan. The stored tables are backed up first if a result changes.
    """
    run = read_run_plan(results, key=run_key)
    slides, markers = read_slide_results(results, run), run.settings.markers
    cases = _pool_cases(slides)
    _write_map_templates(results, slides)
    rows = _build_rows(run, slides, cases)
    entries = [request.entry for request in run.slides.values()]
    columns = {table: dict(types) for table, types in COLUMNS.items()}
    sheet_cells = {"slides": map(get_slide_sheet_cells, entries), "cases": map(get_case_sheet_cells, cases)}
    for table, cells_by_row in sheet_cells.items():
        for row, cells in zip(rows[table], cells_by_row, strict=True):
            for name, (value, type_name) in cells.items():
                row[name], columns[table][name] = value, type_name
    tables = {name: build_table(table_rows, columns[name]) for name, table_rows in rows.items()}
    provenance = build_provenance(run.settings, [slide.record for slide in slides], report_code=job.code)
    provenance["unmatched_reviews"] = len(run.unmatched_reviews)
    page_content = {
        "markers": {entry.marker: markers[entry.marker].model_dump(exclude={"model", "starter"}) for entry in entries},
        "methods": describe_methods(run.settings.scoring, slides),
        "provenance": redact_provenance(provenance),
        "simulated": any(entry.extra.get("simulated") == "true" for entry in entries),
    }
    with replace_files_together(results) as staging_directory:
        for name in tables:
            write_table(staging_directory / name, tables[name], provenance)
        page_rows = _redact_rows(rows, slides, cases)
        write_cohort_page(staging_directory / "report.html", page_rows | page_content, output_directory=results)
        manifest = make_manifest(job, staging_directory, [staging_directory])
        write_json(staging_directory / MANIFEST_DIRECTORY / "report.json", manifest.model_dump())
        notices = record_changes(results, tables, is_update=run.is_update)
    log_study_notices(notices + _describe_faults(slides, cases))
