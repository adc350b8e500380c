"""Loading a scored slide and its reference as a calibration sample."""

from pathlib import Path

import numpy as np
import shapely

from countihc.cohort.references import Reference
from countihc.datasets.field import PointKind
from countihc.datasets.fields import read_annotated_points
from countihc.datasets.sheet import LabelSheetRow
from countihc.detection.nuclei import Nuclei, read_nuclei
from countihc.errors import InputError
from countihc.evaluation.calibration import CalibrationSample, make_sample
from countihc.io.output_directory import get_slide_directory
from countihc.qc import findings
from countihc.records.slide_record import NUCLEI_FILENAME
from countihc.scoring.regions import select_cells_in
from countihc.scoring.results import SlideResult
from countihc.slides.reader import open_slide

MIN_CELLS = 20
# The findings that a calibration resolves or tolerates. Any other finding excludes the slide.
TOLERATED_FINDINGS = (
    findings.UnvalidatedFallbackModel,
    findings.CalibrationMismatch,
    findings.UnreviewedFindings,  # It only accompanies other findings, which decide.
    findings.TooFewCells,
    findings.UncertainTumourCalls,
    findings.ExcludedDenseRegions,
    findings.NoCoreMap,
)
# These only select the counted area. Any other correction would let a reviewer's work validate the model.
AREA_CORRECTIONS = {"outlines", "cores", "is_tma"}
CORRECTED_SLIDE_MESSAGE = (
    "A person changed its cells, thresholds or population, so its score is not the model's: undo that in "
    "`countihc view`, or calibrate into another folder."
)


def _compute_mean_reference(slide: SlideResult) -> Reference | None:
    """Return the mean of the readers' scores of `slide`, or of the bounds of their ranges."""
    references = [reference for reference in slide.request.entry.references.values() if reference]
    if len(references) < 2:
        return next(iter(references), None)
    low = float(np.mean([reference.low for reference in references]))
    high = float(np.mean([reference.high for reference in references]))
    return Reference(low, high)


def _read_point_reference(slide: SlideResult, nuclei: Nuclei) -> tuple[Nuclei, Reference | None, int]:
    """Return the `nuclei` in the annotated area of `slide`, and the score and the number of its annotated cells."""
    entry = slide.request.entry
    regions_path = Path(entry.extra["marked"]) if entry.extra.get("marked") else None
    sheet_row = LabelSheetRow(
        entry.path, Path(entry.extra["points"]), regions_path, entry.case_id, entry.mpp, "", False, {}
    )
    with open_slide(entry.path, mpp=entry.mpp) as image:
        points = read_annotated_points(sheet_row, image)
    positive_count = int((points.kinds == PointKind.POSITIVE).sum())
    cell_count = positive_count + int((points.kinds == PointKind.NEGATIVE).sum())
    has_classes = cell_count and not np.isin(points.kinds, [PointKind.TUMOUR, PointKind.NUCLEUS]).any()
    score = 100 * positive_count / max(1, cell_count)
    reference = Reference(score, score) if has_classes else None
    return select_cells_in(nuclei, points.annotated_area or shapely.Polygon()), reference, cell_count


def load_sample(slide: SlideResult, output_directory: Path) -> CalibrationSample | list[findings.StatusReason]:
    """Return `slide`, whose files are under `output_directory`, as a sample; or the findings that exclude it."""
    entry, scored = slide.request.entry, slide.record.scored
    # Point annotations are compared by position, so with them a TMA is usable.
    if "points" not in entry.extra and scored and (slide.has_map or scored.lacks_map):
        return [findings.MultiplePatients()]
    blocking_findings: list[findings.StatusReason] = [
        finding for finding in slide.outcome.reasons if not isinstance(finding, TOLERATED_FINDINGS)
    ]
    if blocking_findings or not scored:
        return blocking_findings
    if set(slide.corrections) - AREA_CORRECTIONS:
        return [findings.StepFailure(CORRECTED_SLIDE_MESSAGE)]
    slide_directory = get_slide_directory(output_directory, entry.slug)
    slide.record.verify_outputs(slide_directory, NUCLEI_FILENAME)
    nuclei = read_nuclei(slide_directory / NUCLEI_FILENAME)
    reference, annotated_count = _compute_mean_reference(slide), None
    if "points" in entry.extra:
        try:
            nuclei, reference, annotated_count = _read_point_reference(slide, nuclei)
        except InputError as error:
            return [findings.StepFailure(str(error))]
    elif slide.marker.category_from == "hotspot" and (hotspot := scored.hotspot):
        nuclei = select_cells_in(nuclei, shapely.Point(hotspot.x, hotspot.y).buffer(hotspot.radius, quad_segs=64))
    if reference is None:
        return [findings.NoReference()]
    if (cell_count := int(nuclei.counted.sum())) < MIN_CELLS:
        return [findings.TooFewCells(cell_count, MIN_CELLS)]
    return make_sample(entry.slide_id, entry.case_id, nuclei, reference, annotated_count)
