"""Rule `calibrate`: fit each marker to a lab's reference scores, and write its settings and a page."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from countihc.errors import InputError
from countihc.evaluation.calibration import CalibrationSample
from countihc.evaluation.marker_calibration import calibrate_marker, format_settings_file
from countihc.evaluation.samples import load_sample
from countihc.io.files import write_text
from countihc.io.tables.writer import write_table
from countihc.qc.messages import format_reasons
from countihc.report.build import read_slide_results
from countihc.report.calibration_page import describe_calibration, write_calibration_page
from countihc.scoring.results import SlideResult
from countihc.study.run_plan import read_run_plan

COLUMNS = ["slide_id", "case_id", "marker", "reference", "before", "after", "not_used"]


def calibrate_markers(*, run_key: str, results: Path) -> None:
    """Write `settings.yaml`, `calibration.html`, `calibration.txt` and the table `calibration` into `results`.

    `run_key` identifies the run plan that lists the slides.
    """
    run = read_run_plan(results, key=run_key)
    slides = read_slide_results(results, run)
    slides_by_marker: dict[str, list[SlideResult]] = defaultdict(list)
    samples_by_marker: dict[str, list[CalibrationSample]] = defaultdict(list)
    rows: dict[str, dict[str, Any]] = {}
    for slide in slides:
        entry = slide.request.entry
        rows[entry.slide_id] = {"slide_id": entry.slide_id, "case_id": entry.case_id, "marker": entry.marker}
        if slide.marker.pattern == "he":
            rows[entry.slide_id]["not_used"] = "H&E has no score."
        elif isinstance(sample := load_sample(slide, results), CalibrationSample):
            slides_by_marker[entry.marker].append(slide)
            samples_by_marker[entry.marker].append(sample)
        else:
            rows[entry.slide_id]["not_used"] = format_reasons(sample)
    if not samples_by_marker:
        first_row = next(iter(rows.values()))
        raise InputError(f"No slide can be calibrated on. {first_row['slide_id']}: {first_row['not_used']}")

    calibrations = [
        calibrate_marker(name, slides_by_marker[name], samples) for name, samples in samples_by_marker.items()
    ]
    for calibration in calibrations:
        fit = calibration.fit
        for sample, before, after in zip(calibration.samples, fit.before, fit.after, strict=True):
            rows[sample.slide_id] |= {"reference": str(sample.reference), "before": before, "after": after}
    table = pd.DataFrame(rows.values()).reindex(columns=COLUMNS)
    notes = [f"{calibration.marker_name}: {describe_calibration(calibration)}" for calibration in calibrations]
    if excluded_count := table.not_used.notna().sum():
        notes.append(f"{excluded_count} of {len(table)} slides were left out; the table of slides says why.")

    settings_path = results / "settings.yaml"
    write_text(settings_path, format_settings_file(run.settings, calibrations, previous_path=settings_path))
    write_text(results / "calibration.txt", "\n".join(notes) + "\n")
    write_table(results / "calibration", pa.Table.from_pandas(table, preserve_index=False), {})
    write_calibration_page(results, calibrations, [slide.request.entry for slide in slides], rows)
