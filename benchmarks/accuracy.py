"""Print the accuracy metrics that `countihc evaluate` omits: python benchmarks/accuracy.py SHARED WORK [MODEL]"""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from countihc import api
from countihc.datasets.field import Field, PointKind
from countihc.datasets.fields import read_fields
from countihc.datasets.points import read_points
from countihc.datasets.sheet import LabelSheetRow, read_labels
from countihc.detection.detector import Detector
from countihc.detection.nuclei import Nuclei
from countihc.evaluation.accuracy import count_matches
from countihc.models.card import find_model
from countihc.preprocessing.stains import DAB, compute_optical_density, convert_to_rgb, make_stain_basis, unmix_stains
from countihc.slides.backends.pillow import ArrayBackend
from countihc.slides.reader import Slide, open_slide
from countihc.training.augment import paint
from countihc.training.augment.brushes import compute_nuclear_masks
from countihc.training.augment.crop import EOSIN, Crop

KI67_SETS = ("ki67-breast", "ki67-glioma", "ki67-bcdata", "ki67-other-lab", "ki67-prostate")
UNLABELLED_IMAGES = ("lymphocytes1", "lymphocytes2", "lymphocytes3", "kidney3", "kidney-core5")
shared_directory, working_directory = (Path(name).absolute() for name in sys.argv[1:3])
model_directory = find_model(sys.argv[3] if sys.argv[3:] else "nuclear")
model, rng = Detector(model_directory), np.random.default_rng(0)


def read_val_rows(name: str) -> list[LabelSheetRow]:
    return [row for row in read_labels(shared_directory / f"data/{name}/labels.csv") if row.split == "val"]


def detect_nuclei(pixels: np.ndarray, mpp: float) -> Nuclei:
    return model.detect(Slide(ArrayBackend(pixels), mpp=mpp), allow_he=True)


def get_tumour_calls(nuclei: Nuclei, xy: np.ndarray, *, mpp: float) -> np.ndarray:
    """Return, for each point of `xy`, the tumour call (1 or 0) of the nearest of `nuclei`, or NaN if none is near."""
    distance, nearest = KDTree(np.stack([nuclei.x, nuclei.y], axis=1)).query(xy)
    return np.where(distance * mpp < 4, nuclei.counted[nearest], np.nan)


def render_negative_and_positive(field: Field) -> tuple[np.ndarray, np.ndarray]:
    """Return the top-left square of `field` twice: without DAB, and with synthetic DAB on every detected nucleus."""
    side_px = min(field.annotated_mask.shape)
    basis = make_stain_basis(dab=EOSIN) if field.is_he else field.stain_matrix
    stains = unmix_stains(compute_optical_density(field.pixels[:side_px, :side_px], field.background_rgb), basis)
    crop = Crop(stains, basis, field.mpp, field.annotated_mask, np.zeros((0, 2)), np.zeros(0), np.zeros(0))
    (paint.remove_eosin if field.is_he else paint.remove_dab)(crop, rng)
    density = cv2.transform(crop.stains, crop.basis)
    negative = convert_to_rgb(density, (240, 240, 240))
    detections = detect_nuclei(negative, field.mpp)
    nuclear_mask = compute_nuclear_masks(crop, np.stack([detections.x, detections.y], axis=1), rng)[2]
    return negative, convert_to_rgb(density + np.float32(0.6) * nuclear_mask[..., None] * DAB, (240, 240, 240))


def print_statuses() -> None:
    """Score the real images with the command's default settings, and print their statuses."""
    rows = [
        {"path": row.image, "slide_id": f"{name}/{row.image.stem}", "mpp": row.mpp, "points": row.points}
        for name in KI67_SETS
        for row in read_val_rows(name)
    ]
    mpp_by_image = pd.read_csv(shared_directory / "data/unlabelled/images.csv").set_index("image").mpp
    rows += [
        {"path": shared_directory / f"data/unlabelled/{name}.jpg", "slide_id": name, "mpp": mpp_by_image[f"{name}.jpg"]}
        for name in UNLABELLED_IMAGES
    ]
    core = shared_directory / "data/unlabelled/kidney-core5.jpg"
    rows += [{"path": core, "slide_id": f"kidney-core5 at {mpp}", "mpp": mpp} for mpp in (0.37, 0.55)]
    rows += [{"path": path, "slide_id": path.name} for path in sorted(shared_directory.glob("slides/ki67-*.ome.tif"))]
    working_directory.mkdir(exist_ok=True)
    pd.DataFrame(rows).to_csv(working_directory / "accuracy.csv", index=False)
    sheets = (working_directory / "accuracy.csv", shared_directory / "data/ki67-cores/slides.csv")
    options = ("--marker", "ki67", "--model", model_directory, "--out", working_directory / "accuracy")
    subprocess.run([sys.executable, "-m", "countihc", "score", *sheets, *options], check=True, capture_output=True)
    results = api.load_results(working_directory / "accuracy")
    slides = results.slides.set_index("slide_id").assign(index=lambda frame: 100 * frame.positive / frame.cells)
    labelled, unlabelled = slides[slides.points.fillna("") != ""], slides[slides.points.fillna("") == ""]
    undercounted = []
    for slide_id, row in labelled.iterrows():
        points, cells = read_points(Path(row.points)), results.cells(slide_id)[["x", "y"]].to_numpy()
        tumour = points.xy[points.kinds <= PointKind.TUMOUR]
        undercounted += (
            [f"{slide_id} ({row.status})"] if count_matches(cells, tumour, radius=6 / row.mpp) < len(tumour) / 2 else []
        )
    print("Statuses of the val images:", labelled.status.value_counts().to_dict())
    print("Sent to review:", labelled.reason[labelled.status == "needs_review"].str[:50].to_dict())
    print("With half their tumour cells lost:", undercounted)
    print(unlabelled[["status", "cells", "nuclei", "index", "reference"]].round(1).to_string())


def print_stain_sensitivity() -> None:
    call_changes, lymphocyte_calls = [], {"H&E": [], "negative": [], "brown": []}
    for row in (*read_val_rows("he-breast"), *read_val_rows("ki67-breast"), *read_val_rows("ki67-prostate")):
        is_he = "he-breast" in row.image.parts
        (field,) = read_fields(row, mpp=1, is_he=is_he)
        negative, positive = (detect_nuclei(pixels, field.mpp) for pixels in render_negative_and_positive(field))
        changed = (
            get_tumour_calls(positive, np.stack([negative.x, negative.y], axis=1), mpp=field.mpp) - negative.counted
        )
        call_changes.append(changed[~np.isnan(changed)])
        if is_he:
            xy = pd.read_csv(row.points).query("`class` == 'lymphocyte'")[["x", "y"]].to_numpy() * row.mpp / field.mpp
            for calls, nuclei in zip(
                lymphocyte_calls.values(), (detect_nuclei(field.pixels, field.mpp), negative, positive), strict=True
            ):
                calls.append(get_tumour_calls(nuclei, xy, mpp=field.mpp))
    percentages = {name: f"{np.nanmean(np.concatenate(calls)):.1%}" for name, calls in lymphocyte_calls.items()}
    changes = np.concatenate(call_changes)
    print("Lymphocytes called tumour:", percentages)
    print(
        f"Painted brown, {(changes > 0).mean():.1%} of nuclei become tumour and {(changes < 0).mean():.1%} cease to be."
    )


def print_mpp_and_precision_sensitivity() -> None:
    float_model, deviations, differences = Detector(model_directory, device="torch-cpu"), [], []
    for row in (row for name in KI67_SETS for row in read_val_rows(name)):
        detections = [model.detect(open_slide(row.image, mpp=row.mpp * factor)) for factor in (1, 0.8, 1.2)]
        deviations += [
            [len(nuclei.cells) / len(detections[0].cells) - 1, len(nuclei) / len(detections[0]) - 1]
            for nuclei in detections[1:]
        ]
        if "ki67-breast" in row.image.parts:
            int8_cells, float_cells = detections[0].cells, float_model.detect(open_slide(row.image, mpp=row.mpp)).cells
            differences.append(
                [int8_cells.positive.mean() - float_cells.positive.mean(), len(int8_cells) / len(float_cells) - 1]
            )
    for name, values in zip(("tumour cells", "nuclei"), np.abs(deviations).T, strict=True):
        summary = (
            f"{np.median(values):.0%} (median), {values.max():.0%} (worst), over a quarter in {(values > 0.25).sum()}"
        )
        print(f"A pixel size 20% off moves the {name} by {summary} of {len(values)}.")
    print(
        "int8 against float32 at worst, index points and percent of cells:",
        (100 * np.abs(differences)).max(axis=0).round(2),
    )


def print_background_sensitivity() -> None:
    """Cut each field into strips of 250 µm separated by background, and compare the cells within the strips."""
    deviations = []
    for row in (*read_val_rows("ki67-breast"), *read_val_rows("ki67-glioma")):
        (field,) = read_fields(row, mpp=1)
        depth_um = np.arange(len(field.pixels)) % 400
        strips = field.pixels.copy()
        strips[(depth_um < 50) | (depth_um >= 300)] = field.background_rgb
        detections = [detect_nuclei(pixels, field.mpp).cells for pixels in (field.pixels, strips)]
        original_calls, strip_calls = (cells.positive[np.abs(cells.y % 400 - 175) < 115] for cells in detections)
        deviations.append([len(strip_calls) / len(original_calls) - 1, strip_calls.mean() - original_calls.mean()])
    print(
        "Cut into strips, at worst, percent of cells and index points:", (100 * np.abs(deviations)).max(axis=0).round(1)
    )


print_statuses()
print_background_sensitivity()
print_stain_sensitivity()
print_mpp_and_precision_sensitivity()
