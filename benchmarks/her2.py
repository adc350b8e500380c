"""Fit HER2's five constants, leaving each graded field out in turn: python benchmarks/her2.py SHARED [MODEL]"""

import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from countihc.clinical.scores import compute_her2_grade, is_ultralow
from countihc.config.scoring import QUPATH_BOUNDS
from countihc.config.settings import load_settings
from countihc.detection import intensity, stain_measurement
from countihc.detection.counting import count_cells
from countihc.detection.detector import Detector
from countihc.detection.tissue_detection import detect_tissue
from countihc.evaluation.agreement import compute_confusion_matrix, compute_kappa
from countihc.models.card import find_model
from countihc.records.slide_record import Counts
from countihc.slides.reader import open_slide

RIDGE_DABS, COMPLETE_FRACTIONS, INTENSE_DABS = (
    (0.06, 0.08, 0.1, 0.13, 0.16, 0.2, 0.25),
    (0.55, 0.65, 0.75, 0.85, 0.9, 1),
    (0.7, 0.8, 0.9, 1, 1.1, 1.2),
)
MODERATE_CONTRASTS, SHORT_ARC_CONTRASTS = (0.4, 0.45, 0.5, 0.6), (0.5, 0.6, 0.7)
DEFAULT_CONSTANTS = (
    stain_measurement.RIDGE_DAB,
    intensity.COMPLETE_RING,
    intensity.INTENSE_RING_DAB,
    intensity.MODERATE_CONTRAST,
    intensity.SHORT_ARC_CONTRAST,
)
image_directory = Path(sys.argv[1]) / "data/unlabelled"
model, marker = Detector(find_model(sys.argv[2] if sys.argv[2:] else "membrane")), load_settings({}).markers["her2"]
fields = pd.read_csv(image_directory / "images.csv").dropna().query("note.str.startswith('HER2')")
reference_grades = fields.note.str[5].astype(int).to_numpy()
candidates = [
    DEFAULT_CONSTANTS,
    *product(RIDGE_DABS, COMPLETE_FRACTIONS, INTENSE_DABS, MODERATE_CONTRASTS, SHORT_ARC_CONTRASTS),
]

grades, scores = np.zeros((len(candidates), len(fields)), int), np.zeros((len(candidates), len(fields)))
for column, row in enumerate(fields.itertuples()):
    slide = open_slide(image_directory / row.image, mpp=row.mpp)
    cells = model.detect_ungraded(slide).cells
    detection = detect_tissue(slide, model.card, pattern="membrane")
    view, background_rgb = detection.get_model_view(slide, model.card), detection.background_rgb
    pixels = view.read_patch(-64, -64, view.width + 128, view.height + 128)[0]
    x, y = cells.x / view.downsample + 64, cells.y / view.downsample + 64
    for ridge in {candidate[0] for candidate in candidates}:
        rings = stain_measurement.measure_membranes(
            pixels, x, y, mpp=view.mpp, background_rgb=background_rgb, ridge_dab=ridge
        )
        graded = intensity.grade_nuclei(replace(cells, measures=rings), threshold=None, bounds=QUPATH_BOUNDS)
        for index, (candidate_ridge, complete, intense, moderate, short_arc) in enumerate(candidates):
            if candidate_ridge != ridge:
                continue
            complete_count, intense_count = intensity.count_rings(
                graded, min_completeness=complete, intense_dab=intense
            )
            counts = Counts(
                cells=len(graded),
                positive=graded.positive.sum(),
                complete_rings=complete_count,
                intense_rings=intense_count,
                moderate_membranes=intensity.count_moderate_membranes(
                    graded, moderate_contrast=moderate, short_arc_contrast=short_arc
                ),
            )
            grades[index, column], scores[index, column] = compute_her2_grade(counts), counts.score or 0

# Ties between candidates are broken by the fewest positive cells in the fields graded 0.
errors = (grades - reference_grades) ** 2 + (reference_grades == 0) * scores / 1000
held_out_indices = 1 + (errors.sum(axis=1, keepdims=True) - errors)[1:].argmin(axis=0)
columns = np.arange(len(fields))
result_columns = {"grade": grades[0], "positive %": scores[0].round(1), "left out": grades[held_out_indices, columns]}
print(
    fields[["image", "note"]]
    .assign(**result_columns, left_out_positive=scores[held_out_indices, columns].round(1))
    .to_string(index=False)
)
print("Best on all the fields:", candidates[1 + errors[1:].sum(axis=1).argmin()], "Shipped:", DEFAULT_CONSTANTS)
for name in ("grade", "left out"):
    print(
        f"Quadratic kappa, {name}: "
        f"{compute_kappa(compute_confusion_matrix(result_columns[name], reference_grades, marker)):.2f}"
    )

# A tile has about 50 cells, so the tiles of each reference grade are pooled.
tile_directory = Path(sys.argv[1]) / "data/her2-breast"
tiles = pd.read_csv(tile_directory / "images.csv").query("split == 'val'")
for reference, group in tiles.groupby("reference"):
    slides = (open_slide(tile_directory / tile.image, mpp=tile.mpp) for tile in group.itertuples())
    counts = Counts.from_parts([count_cells(nuclei) for slide in slides if len(nuclei := model.detect(slide))])
    grade = marker.categories[compute_her2_grade(counts)].name + " (ultralow)" * is_ultralow(counts)
    print(f"{len(group)} tiles graded {reference}, pooled: {grade}, {counts.score:.1f}% of {counts.cells} cells")
