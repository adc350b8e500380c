"""Compare scoring on a GPU with scoring on the CPU.

python benchmarks/gpu.py SLIDE [MODEL [THREADS...]]              Time `tile` and `infer` in one process.
python benchmarks/gpu.py LABELS.csv [MODEL]                      Compare the cells of the `val` images.
python benchmarks/gpu.py --command INPUT [MODEL [THREADS...]]    Time the whole `countihc score`, on Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from countihc.detection.detector import Detector
from countihc.detection.nuclei import Nuclei
from countihc.detection.tissue_detection import detect_tissue
from countihc.evaluation.accuracy import count_matches
from countihc.io.memory import reuse_freed_memory
from countihc.models.card import find_model
from countihc.preprocessing.tissue import Label
from countihc.slides.reader import open_slide

DEVICES = ("cpu", "cuda")
MATCH_RADIUS_UM = 2
REPEAT_COUNT = 2


def print_row(*values: object) -> None:
    print("| " + " | ".join(map(str, values)) + " |", flush=True)


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def load_models(model_name: str) -> dict[str, Detector]:
    """Return the model on each of `DEVICES`, and print its load time, which includes the imports."""
    models = {}
    for device in DEVICES:
        start_time = time.perf_counter()
        models[device] = Detector(find_model(model_name), device=device)
        print(f"Loading {models[device].runner.name} took {time.perf_counter() - start_time:.1f} s.")
    return models


def print_agreement(rows: dict[str, tuple[Nuclei, Nuclei, float]]) -> None:
    """Print a table of `rows`, which maps an image's name to its CPU cells, its GPU cells and its mpp."""
    print_header("Image", "Cells, CPU", "Cells, GPU", "Score, CPU", "Score, GPU", "CPU cells matched")
    for name, (cpu_cells, gpu_cells, mpp) in rows.items():
        cells_by_device = (cpu_cells, gpu_cells)
        positions = [np.stack([cells.x, cells.y], axis=1) for cells in cells_by_device]
        matched_fraction = count_matches(*positions, radius=MATCH_RADIUS_UM / mpp) / len(cpu_cells)
        counts = [f"{len(cells):,}" for cells in cells_by_device]
        scores = [f"{100 * cells.positive.mean():.2f}" for cells in cells_by_device]
        print_row(name, *counts, *scores, f"{matched_fraction:.1%}")


def compare_fields(labels_path: Path, model_name: str) -> None:
    """Print both devices' cells in each `val` image of `labels_path`."""
    models, rows = load_models(model_name), {}
    for row in pd.read_csv(labels_path).query("split == 'val'").itertuples():
        with open_slide(labels_path.parent / row.image, mpp=row.mpp) as slide:
            rows[row.case] = (*(models[device].detect(slide).cells for device in DEVICES), row.mpp)
    print_agreement(rows)


def time_inference(slide_path: Path, model_name: str, thread_counts: list[int]) -> None:
    """Print the best of `REPEAT_COUNT` times for each device and thread count, with the model already loaded."""
    models, cells = load_models(model_name), {}
    with open_slide(slide_path) as slide:
        mask, mpp = detect_tissue(slide, models["cpu"].card, pattern="nuclear").mask, slide.mpp
    tissue_mm2 = np.count_nonzero(mask.labels == Label.TISSUE.value) * (mask.downsample * mpp / 1000) ** 2
    print(f"The slide has {tissue_mm2:.1f} mm² of tissue.")

    print_header("Device", "Threads", "First time", "Best time", "s per mm²", "Cells")
    for device, model in models.items():
        for thread_count in thread_counts:
            times_s = []
            for _ in range(REPEAT_COUNT):
                start_time = time.perf_counter()
                with open_slide(slide_path) as slide:
                    cells[device] = model.detect(slide, threads=thread_count).cells
                times_s.append(time.perf_counter() - start_time)
            timings = (f"{times_s[0]:.2f} s", f"{min(times_s):.2f} s", f"{min(times_s) / tissue_mm2:.4f}")
            print_row(device, thread_count, *timings, f"{len(cells[device]):,}")
    print_agreement({slide_path.name: (cells["cpu"], cells["cuda"], mpp)})


def time_commands(input_path: Path, model_name: str, core_counts: list[int]) -> None:
    """Print the time of one `countihc score` for each device, pinned to each of `core_counts` cores."""
    available_cores = sorted(os.sched_getaffinity(0))
    print_header("Device", "Cores", "Time", "Cells", "Runtime")
    for core_count in core_counts:
        os.sched_setaffinity(0, available_cores[:core_count])
        for device in DEVICES:
            with tempfile.TemporaryDirectory() as directory:
                settings_path, output_directory = Path(directory, "settings.yaml"), Path(directory, "results")
                settings_path.write_text(f"inference: {{device: {device}}}\n")
                command = [sys.executable, "-m", "countihc", "score", input_path, "--marker", "ki67"]
                command += ["--model", model_name, "--settings", settings_path, "--out", output_directory]
                start_time = time.perf_counter()
                subprocess.run([*command, "--cores", str(core_count)], check=True, stdout=subprocess.DEVNULL)
                elapsed_s = time.perf_counter() - start_time
                slides = pd.read_parquet(output_directory / "slides.parquet")
            runtimes = ", ".join(slides.runtime.dropna().unique())
            print_row(device, core_count, f"{elapsed_s:.1f} s", f"{slides.cells.sum():,.0f}", runtimes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--command", action="store_true")
    parser.add_argument("input", type=Path)
    parser.add_argument("model", nargs="?", default="nuclear")
    parser.add_argument("threads", nargs="*", type=int, default=[2, 8, 16])
    args = parser.parse_args()
    cv2.setNumThreads(0)
    reuse_freed_memory()
    if args.command:
        time_commands(args.input, args.model, args.threads)
    elif args.input.suffix == ".csv":
        compare_fields(args.input, args.model)
    else:
        time_inference(args.input, args.model, args.threads)


if __name__ == "__main__":
    main()
