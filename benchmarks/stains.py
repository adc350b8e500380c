"""How often the checks for a missing counterstain, and for a stain unlike a calibration's, send an image to review.

usage: stains.py SHARED

Rows whose `split` is `test` are not read. No network is run.
"""

import argparse
import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from countihc.detection.tissue_detection import detect_tissue
from countihc.errors import SlideError
from countihc.evaluation.calibration import MIN_VALIDATION_CASES
from countihc.models.card import find_model, read_card
from countihc.models.readme import format_markdown_table
from countihc.preprocessing.stain_metrics import measure_stain_metrics
from countihc.preprocessing.stains import compute_optical_density, convert_to_rgb, estimate_stains, unmix_stains
from countihc.qc.counterstain import check_counterstain
from countihc.qc.stain_metrics import StainMetrics
from countihc.qc.stain_profile import compute_stain_profile, find_stain_differences
from countihc.slides.backends.pillow import ArrayBackend
from countihc.slides.reader import Slide, open_slide

CARD = read_card(find_model("nuclear"))
LAB_BY_SET = {
    "ki67-bcdata": "BCData",
    "ki67-bcdata-train": "BCData",
    "ki67-other-lab": "BCData",
    "ki67-breast": "Breast",
    "ki67-prostate": "Prostate",
    "ki67-cores": "Prostate",
    "er-pr-endometrium": "Endometrium",
    "ki67-glioma": "Glioma",
}
OTHER_SETS = ("unlabelled", "her2-breast", "ihc-lung-cores", "cd3-cd8-tiles")
DRAW_COUNT = 50
type Stain = dict[str, float]


@dataclass(frozen=True)
class MeasuredImage:
    """An image's stain, and that of a copy without haematoxylin, which is None if the copy is rejected."""

    set_name: str
    case: str
    stain: Stain
    stain_without_haematoxylin: Stain | None


def measure_slide(slide: Slide) -> Stain:
    """Return the measures of the stain that the record of `slide` would hold."""
    detection = detect_tissue(slide, CARD, pattern="nuclear")
    return measure_stain_metrics(detection.get_model_view(slide, CARD), detection.mask)


def measure_without_haematoxylin(slide: Slide) -> Stain | None:
    """Return the measures of a JPEG copy of `slide` that has only its DAB, or None if that copy is rejected."""
    view = slide.view(0.5)
    pixels = view.read_full_image()
    background, basis = estimate_stains(pixels)
    dab = unmix_stains(compute_optical_density(pixels, background), basis)[..., 1:2].clip(0)
    _, encoded = cv2.imencode(
        ".jpg", convert_to_rgb(dab * basis[:, 1], background)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85]
    )
    try:
        return measure_slide(Slide(ArrayBackend(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)), mpp=view.mpp))
    except SlideError:
        return None


def measure_set(directory: Path) -> Iterator[MeasuredImage]:
    """Yield each image of the set in `directory`."""
    (sheet,) = directory.glob("*.csv")
    for row in csv.DictReader(sheet.read_text(encoding="utf-8").splitlines()):
        if row.get("split") != "test":
            name = row.get("image") or row["path"]
            with open_slide(directory / name, mpp=float(row["mpp"])) as slide:
                stains = measure_slide(slide), measure_without_haematoxylin(slide)
            yield MeasuredImage(directory.name, row.get("case", name), *stains)


def print_counterstain_table(images: list[MeasuredImage]) -> None:
    """Print, by set, how many images are flagged for no counterstain, unchanged and with it removed."""
    rows = []
    for set_name in (*LAB_BY_SET, *OTHER_SETS, "all"):
        members = [image for image in images if set_name in (image.set_name, "all")]
        flagged_count = sum(bool(check_counterstain(StainMetrics.from_dict(image.stain))) for image in members)
        copies = [image.stain_without_haematoxylin for image in members]
        detected_count = sum(
            bool(stain is None or check_counterstain(StainMetrics.from_dict(stain))) for stain in copies
        )
        rows.append((set_name, len(members), flagged_count, detected_count))
    print(format_markdown_table(("Set", "Images", "Held as they are", "Held or refused without haematoxylin"), rows))


def compute_flagged_fractions(calibration: list[MeasuredImage], images: list[MeasuredImage]) -> list[float]:
    """Return, for each lab, the fraction of its `images` of other cases that are unlike those of `calibration`."""
    profile = compute_stain_profile([image.stain for image in calibration])
    used_cases = {(image.set_name, image.case) for image in calibration}
    is_flagged: dict[str, list[bool]] = {lab: [] for lab in LAB_BY_SET.values()}
    for image in images:
        if (image.set_name, image.case) not in used_cases:
            differences = find_stain_differences(StainMetrics.from_dict(image.stain), profile)
            is_flagged[LAB_BY_SET[image.set_name]].append(bool(differences))
    return [float(np.mean(flags)) for flags in is_flagged.values()]


def print_profile_table(images: list[MeasuredImage]) -> None:
    """Print the fraction of each lab flagged by the profile of `ki67-bcdata`, and by profiles of random draws."""
    labs = list(dict.fromkeys(LAB_BY_SET.values()))
    bcdata = [image for image in images if image.set_name == "ki67-bcdata"]
    fractions = {f"ki67-bcdata, all {len(bcdata)}": compute_flagged_fractions(bcdata, images)}
    rng = np.random.default_rng(0)
    for lab in labs:
        members = [image for image in images if LAB_BY_SET[image.set_name] == lab]
        if len(members) > MIN_VALIDATION_CASES:
            draws = (rng.choice(len(members), MIN_VALIDATION_CASES, replace=False) for _ in range(DRAW_COUNT))
            draw_fractions = [compute_flagged_fractions([members[index] for index in draw], images) for draw in draws]
            fractions[f"{lab}, {MIN_VALIDATION_CASES} at random"] = np.mean(draw_fractions, axis=0).tolist()
    header = [f"{lab} ({sum(LAB_BY_SET[image.set_name] == lab for image in images)})" for lab in labs]
    rows = [(name, *(f"{fraction:.0%}" for fraction in values)) for name, values in fractions.items()]
    print(format_markdown_table(("Calibration's images", *header), rows))


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    data_directory = parser.parse_args().shared / "data"
    cv2.setNumThreads(0)
    images = [image for name in (*LAB_BY_SET, *OTHER_SETS) for image in measure_set(data_directory / name)]
    print_counterstain_table(images)
    print()
    print_profile_table([image for image in images if image.set_name in LAB_BY_SET])


if __name__ == "__main__":
    main()
