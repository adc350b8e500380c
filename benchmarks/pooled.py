"""Compare models on the `val` images of every real set, pooled: python benchmarks/pooled.py FOLDER MODEL..."""

import sys
from pathlib import Path

import cv2
import pandas as pd

from countihc.config.training import LabelSet
from countihc.detection.detector import Detector
from countihc.evaluation.measure import compute_metrics, measure_images
from countihc.models.card import find_model

KI67_SETS = ("ki67-breast", "ki67-glioma", "ki67-bcdata", "ki67-other-lab", "ki67-prostate")
HE_SETS = ("he-breast", "he-monuseg", "he-tnbc")
DETECTION_ONLY_SET = "er-pr-endometrium"


def format_metrics(images: pd.DataFrame) -> str:
    values = compute_metrics(images)
    index_mae = f"{values['index_mae']:.2f}" if values.get("index_mae", -1) >= 0 else ""
    return f"{len(images)} | {index_mae} | {values['count_error']:.1f}% | {values['f1']:.3f}"


def main(data_directory: str, *model_names: str) -> None:
    """Print a row for each of `model_names` and each set in `data_directory`, and one for all its sets."""
    cv2.setNumThreads(0)
    print("| Model | `val` images of | Images | Index MAE | Count error | F1 |\n" + "| --- " * 6 + "|")
    for model_name in model_names:
        model = Detector(find_model(model_name))
        label_sets = [
            LabelSet(
                path=str(Path(data_directory, set_name, "labels.csv")),
                marks="detection" if set_name == DETECTION_ONLY_SET else "tumour",
            )
            for set_name in (HE_SETS if model.pattern == "he" else (*KI67_SETS, DETECTION_ONLY_SET, *HE_SETS))
        ]
        images = measure_images(model, label_sets, split="val")
        for title, set_images in (*images.groupby("set", sort=False), ("all", images)):
            print(f"| `{model.card.name}` | `{title}` | {format_metrics(set_images)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
