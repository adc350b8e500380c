"""The rows of the cohort's tables."""

from collections import defaultdict
from dataclasses import asdict
from itertools import combinations
from typing import Any

import numpy as np

from countihc.clinical.scores import get_category_value
from countihc.clinical.validation import get_applicable_calibration
from countihc.cohort.references import Reference
from countihc.cohort.sample_sheet import SampleSheetRow
from countihc.config.scoring import Marker
from countihc.evaluation.agreement import compute_confusion_matrix
from countihc.evaluation.intervals import Estimate, estimate_agreement, estimate_kappa
from countihc.io.tables.reader import escape_surrogates
from countihc.qc.messages import format_reasons
from countihc.report.columns import COLUMNS, STATISTICS_WITH_INTERVALS
from countihc.report.provenance import collect_software_versions
from countihc.scoring.cases import CaseResult
from countihc.scoring.results import Outcome, SlideResult

type Row = dict[str, Any]
type TypedCells = dict[str, tuple[float | str | None, str]]  # By column: the value, and its Arrow type.


def _build_outcome_cells(outcome: Outcome, marker: Marker) -> Row:
    row = {"status": outcome.status, "reason": format_reasons(outcome.reasons), **asdict(outcome.score)}
    if counts := outcome.counts:
        row |= {"cells": counts.cells, "nuclei": counts.nuclei, "tissue_mm2": counts.tissue_mm2}
        row["cells_per_mm2"] = counts.cells / counts.tissue_mm2 if counts.tissue_mm2 else None
        if marker.pattern != "he":
            row |= {"positive": counts.positive, "negative": counts.cells - counts.positive}
    return row


def _build_correction_cells(corrections: list[str], model_outcome: Outcome | None) -> Row:
    """Return a reviewer's `corrections`, and the score and cell count of the uncorrected `model_outcome`."""
    row: Row = {"corrections": corrections}
    if model_outcome and model_outcome.counts:
        row |= {"model_score": model_outcome.score.score, "model_cells": model_outcome.counts.cells}
    return row


def build_slide_row(slide: SlideResult) -> Row:
    """Return the row of `slide`, without the columns from the sample sheet."""
    entry, record = slide.request.entry, slide.record
    row: Row = {"slide_id": entry.slide_id, "case_id": entry.case_id, "marker": entry.marker}
    row |= _build_outcome_cells(slide.outcome, slide.marker)
    row |= {
        "path": escape_surrogates(entry.path),
        "folder": f"slides/{entry.slug}",
        "validated": slide.validation.marker,
    }
    row["category_from"] = slide.marker.category_from if row["category"] else None
    row |= {"review": slide.review, "accepted_despite": format_reasons(slide.overridden_findings)}
    row |= _build_correction_cells(slide.corrections, slide.uncorrected.outcome) | {
        "core_map_template": slide.map_template
    }
    if signature := slide.decision_status.signature:
        row |= {"reviewer": signature.reviewer, "reviewed_at": signature.time, "review_note": signature.note or None}
    row |= {"fingerprint": record.fingerprint, "model": record.model and record.model.name}
    row["software"] = [f"{name} {version}" for name, version in collect_software_versions([record]).items()]
    if record.image:
        row |= {"mpp": record.image.mpp, "reader": record.image.reader}
    if record.inference:
        row["runtime"] = record.inference.runtime
    if scored := record.scored:
        row |= scored.lost_mm2 | {"regions_sha256": scored.regions_sha256, "population": scored.population}
        row |= {"threshold": scored.threshold, "tumour_threshold": scored.tumour_threshold}
        row["calibration"] = (
            calibration.id if (calibration := get_applicable_calibration(record, slide.marker)) else None
        )
    if scored and record.image and slide.outcome.status == "ok":
        row["heterogeneity"] = scored.heterogeneity
        if hotspot := scored.hotspot:
            row |= {"hotspot_x": hotspot.x, "hotspot_y": hotspot.y, "hotspot_cells": hotspot.cells}
            row["hotspot_raw_score"] = 100 * hotspot.positive / hotspot.cells
            row["hotspot_radius_um"] = hotspot.radius * record.image.mpp
    return row


def build_region_rows(slide: SlideResult) -> list[Row]:
    """Return a row for each region of `slide`."""
    entry = slide.request.entry
    uncorrected = {region_result.region.region_id: region_result.outcome for region_result in slide.uncorrected.regions}
    return [
        {"slide_id": entry.slide_id, "region_id": region_result.region.region_id, "kind": region_result.region.kind}
        | {"case_id": region_result.case_id, "marker": entry.marker}
        | _build_outcome_cells(region_result.outcome, slide.marker)
        | region_result.region.lost_mm2
        | _build_correction_cells(slide.corrections, uncorrected.get(region_result.region.region_id))
        for region_result in slide.regions
    ]


def build_case_row(case: CaseResult, marker: Marker, *, uncorrected: CaseResult | None) -> Row:
    """Return the row of `case` and `marker`. The model's score is that of `uncorrected`."""
    row: Row = {"case_id": case.case_id, "marker": case.marker, "validated": case.is_validated}
    row |= {"slides": len(case.entries), "slides_pooled": len(case.pooled_parts)}
    row |= _build_outcome_cells(case.outcome, marker)
    row |= asdict(case.cores) if case.cores else {}
    return row | _build_correction_cells(case.corrections, uncorrected.outcome if uncorrected else None)


def _build_agreement_cells(pairs: list[tuple[str, Reference, Reference]], marker: Marker) -> Row:
    """Compare `pairs` of scores, each after its case's ID. A range has only its category, unless it spans a cut-off."""
    numeric_pairs = [
        (case_id, first.value, second.value)
        for case_id, first, second in pairs
        if first.value is not None and second.value is not None
    ]
    row: Row = {"slides": len(pairs), "pairs": [values for _, *values in numeric_pairs]}
    estimates: dict[str, Estimate] = {}
    if len(numeric_pairs) > 1:
        first_scores, second_scores = np.array(row["pairs"], float).T
        estimates = estimate_agreement(first_scores, second_scores, [case_id for case_id, *_ in numeric_pairs])
        estimates["kappa"] = Estimate(np.nan)
    if marker.categories:
        graded_pairs = [
            (case_id, first.get_grade(marker), second.get_grade(marker)) for case_id, first, second in pairs
        ]
        graded_pairs = [pair for pair in graded_pairs if None not in pair]
        grades = np.array([values for _, *values in graded_pairs], int).reshape(-1, 2)
        row["confusion"] = compute_confusion_matrix(grades[:, 0], grades[:, 1], marker).tolist()
        estimates["kappa"] = estimate_kappa(grades, [case_id for case_id, *_ in graded_pairs], marker)
    statistics = {name: estimate.value for name, estimate in estimates.items() if name in COLUMNS["agreement"]}
    for name in estimates.keys() & STATISTICS_WITH_INTERVALS:
        statistics |= {f"{name}_low": estimates[name].low, f"{name}_high": estimates[name].high}
    return row | {name: None if np.isnan(value) else value for name, value in statistics.items()}


def get_compared_value(slide: SlideResult) -> float | None:
    """Return the score, hotspot score or HER2 grade of `slide` that is compared with the readers'."""
    outcome = slide.compared_outcome
    if not outcome.counts or outcome.score.score is None:
        return None
    return get_category_value(outcome.counts, outcome.score.hotspot_score, slide.marker)


def build_agreement_rows(slides: list[SlideResult]) -> list[Row]:
    """Return a row for each marker and pair of the model and the readers, over the `slides` that both scored."""
    scores: dict[str, list[dict[str, Reference | None]]] = defaultdict(list)
    case_ids: dict[str, list[str]] = defaultdict(list)
    markers = {slide.request.entry.marker: slide.marker for slide in slides}
    for slide in slides:
        entry, value = slide.request.entry, get_compared_value(slide)
        scores[entry.marker].append({"model": None if value is None else Reference(value, value), **entry.references})
        case_ids[entry.marker].append(entry.case_id)
    rows = []
    for name, slide_scores in scores.items():
        readers = dict.fromkeys(reader for by_reader in slide_scores for reader in by_reader)
        for first, second in combinations(readers, 2):
            pairs = [
                (case_id, first_score, second_score)
                for case_id, by_reader in zip(case_ids[name], slide_scores, strict=True)
                if (first_score := by_reader.get(first)) and (second_score := by_reader.get(second))
            ]
            if len(pairs) > 1:
                rows.append(
                    {"marker": name, "first": first, "second": second} | _build_agreement_cells(pairs, markers[name])
                )
    return rows


def get_slide_sheet_cells(entry: SampleSheetRow) -> TypedCells:
    """Return the references and the metadata of `entry`. A reference's range has a separate text column."""
    columns: TypedCells = {}
    for name, reference in entry.references.items():
        columns[name] = (reference.value if reference else None, "double")
        if reference and reference.value is None:
            columns[f"{name}_range"] = (str(reference), "string")
    return columns | {_disambiguate_column(name, "slides"): (text, "string") for name, text in entry.extra.items()}


def get_case_sheet_cells(case: CaseResult) -> TypedCells:
    """Return the metadata that is equal in all the sample sheet rows of `case`, such as its site."""
    first, *others = (entry.extra for entry in case.entries)
    shared = {name: text for name, text in first.items() if all(other.get(name) == text for other in others)}
    return {_disambiguate_column(name, "cases"): (text, "string") for name, text in shared.items()}


def _disambiguate_column(name: str, table: str) -> str:
    """Prefix `name` if `table` has that column. A sheet made from earlier results has a `score`, for example."""
    return f"sheet_{name}" if name in COLUMNS[table] else name
