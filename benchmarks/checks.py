"""Print the false alarm rate of the quality checks, and their results on the hard cases.

usage: checks.py SHARED [HARD_CASES]

HARD_CASES is the output directory of SHARED/tools/hard_cases.py. Findings about tumour calls are omitted.
"""

import argparse
import csv
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from countihc.cli.preflight import run_preflight_qc
from countihc.config.settings import load_settings
from countihc.detection.counting import select_tumour_cells
from countihc.detection.detector import Detector
from countihc.detection.inference import find_nuclei
from countihc.detection.tissue_detection import detect_tissue
from countihc.errors import SlideError
from countihc.models.card import find_model
from countihc.preprocessing.stain_metrics import measure_stain_metrics
from countihc.qc.checks import run_slide_checks
from countihc.records.slide_record import Counts
from countihc.scoring.regions import partition_by_components
from countihc.slides.backends.pillow import ArrayBackend
from countihc.slides.reader import Slide, open_slide

HARD_CASES = (
    "control_block",
    "pixel_size_doubled",
    "colour_cast",
    "intensity_scale",
    "glass_margin",
    "pigment",
    "other_stains",
    "red_blue_swapped",
    "pen_ring",
)
SETTINGS = load_settings({})


@dataclass(frozen=True)
class QcOutcome:
    """The checks that an image failed, and its counts unless it was rejected."""

    failed_checks: list[str]
    counts: Counts | None = None


def check_image(model: Detector, path: Path, mpp: float) -> QcOutcome:
    """Count the image at `path` as Ki67 with `model`, at `mpp`, and apply the checks."""
    card = model.card
    try:
        with open_slide(path, mpp=mpp) as slide:
            detection = detect_tissue(slide, card, pattern="nuclear")
            view = detection.get_model_view(slide, card)
            stain = measure_stain_metrics(view, detection.mask) | detection.hues
            nuclei = find_nuclei(
                view,
                detection.mask,
                detection.tiles,
                card=card,
                runner=model.runner,
                pattern="nuclear",
                background_rgb=detection.background_rgb,
            )
    except SlideError as error:
        return QcOutcome([error.status])
    partition = partition_by_components(
        select_tumour_cells(nuclei, threshold=card.tumour_threshold), detection.mask, mpp=mpp
    )
    scored = partition.to_metadata()
    findings = run_slide_checks(scored, stain, SETTINGS.markers["ki67"], SETTINGS.scoring)
    return QcOutcome([finding.key for finding in findings], scored.counts)


def _read_rows(sheet: Path) -> list[dict[str, str]]:
    with sheet.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def iterate_clean_images(data_directory: Path) -> Iterator[tuple[str, Path, float]]:
    """Yield the set name, path and mpp of every image of a nuclear stain in `data_directory`."""
    label_sheets = [*sorted(data_directory.glob("ki67-*/labels.csv")), data_directory / "er-pr-endometrium/labels.csv"]
    for sheet in (*label_sheets, data_directory / "ki67-cores/slides.csv", data_directory / "unlabelled/images.csv"):
        for row in _read_rows(sheet):
            if row.get("stain", "nuclear") == "nuclear":
                yield sheet.parent.name, sheet.parent / (row.get("image") or row["path"]), float(row["mpp"])


def print_false_alarms(model: Detector, data_directory: Path) -> None:
    """Print how many clean images fail any check, and each check, by set."""
    outcomes: dict[str, list[QcOutcome]] = defaultdict(list)
    for name, path, mpp in iterate_clean_images(data_directory):
        outcomes[name].append(check_image(model, path, mpp))
    outcomes["all"] = [outcome for set_outcomes in outcomes.values() for outcome in set_outcomes]
    print("| Set | Images | Sent to review or refused | By check |\n| --- | --- | --- | --- |")
    for name, set_outcomes in outcomes.items():
        alarm_count = sum(bool(outcome.failed_checks) for outcome in set_outcomes)
        failure_counts = Counter(check for outcome in set_outcomes for check in outcome.failed_checks)
        by_check = ", ".join(f"{check} {count}" for check, count in failure_counts.most_common())
        print(f"| {name} | {len(set_outcomes)} | {alarm_count} ({alarm_count / len(set_outcomes):.1%}) | {by_check} |")


def _fails_preflight(model: Detector, pixels: np.ndarray, mpp: float) -> bool:
    try:
        slide = Slide(ArrayBackend(pixels), mpp=mpp)
        detection = detect_tissue(slide, model.card, pattern="nuclear")
        return bool(run_preflight_qc(detection, slide, model.card, SETTINGS.markers["ki67"], SETTINGS.scoring))
    except SlideError:
        return True


def print_fault_detection(model: Detector, data_directory: Path) -> None:
    """Print how many corrupted copies of the clean images fail a check, omitting the endometrium's small tiles."""
    is_detected: dict[str, list[bool]] = defaultdict(list)
    for name, path, mpp in iterate_clean_images(data_directory):
        if name == "er-pr-endometrium":
            continue
        with open_slide(path, mpp=mpp) as slide:
            view = slide.view(0.65)
            pixels = view.read_full_image()
        is_detected["Red and blue swapped"].append(_fails_preflight(model, pixels[..., ::-1].copy(), view.mpp))
        is_detected["Pixel size doubled"].append(_fails_preflight(model, pixels, view.mpp * 2))
        is_detected["Pixel size halved"].append(_fails_preflight(model, pixels, view.mpp / 2))
    print("\n| Fault | Sent to review or refused |\n| --- | --- |")
    for fault, flags in is_detected.items():
        print(f"| {fault} | {sum(flags)} of {len(flags)} |")


def print_hard_cases(model: Detector, cases_directory: Path) -> None:
    """Print the counts of each hard case's images, and the checks that they fail."""
    print("\n| Case | Image | Nuclei | Positive | Cells | Score | Checks failed |\n|" + " --- |" * 7)
    for case in HARD_CASES:
        for row in _read_rows(cases_directory / case / "sheet.csv"):
            outcome = check_image(model, cases_directory / case / row["path"], float(row["mpp"]))
            counts = outcome.counts or Counts(cells=0, positive=0)
            values = (counts.nuclei, counts.positive_nuclei, counts.cells, f"{counts.score or 0:.1f}")
            print("|", " | ".join(map(str, (case, row["slide_id"], *values, ", ".join(outcome.failed_checks)))), "|")


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("hard_cases", type=Path, nargs="?")
    args = parser.parse_args()
    cv2.setNumThreads(0)
    model = Detector(find_model("nuclear"), device="cpu")
    print_false_alarms(model, args.shared / "data")
    print_fault_detection(model, args.shared / "data")
    if args.hard_cases:
        print_hard_cases(model, args.hard_cases)


if __name__ == "__main__":
    main()
