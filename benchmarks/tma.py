"""Dearray simulated tissue microarrays, and compare with their truth: python benchmarks/tma.py [PART...]"""

import argparse
import os
import time
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import support_path  # noqa: F401
from tma_simulation import (
    MPP,
    NON_ARRAY_KINDS,
    Design,
    evaluate_grid,
    remove_map_line,
    sample_design,
    simulate_array,
    simulate_non_array,
)

from countihc.errors import InputError
from countihc.preprocessing.tissue import MASK_MPP, Mask, segment_tissue
from countihc.tma.grid import detect_tma, fit_grid
from countihc.tma.orientation import ORIENTATIONS

COLUMNS = ("Arrays", "Orientation", "Number", "`ok`", "Cores in those", "Found", "Wrong case", "Mixed")


def count_outcome(array, orientation):
    try:
        grid = fit_grid(array.mask, mpp=MPP, core_map=array.core_map, orientation=orientation)
    except InputError:
        return Counter(arrays=1)
    return Counter(arrays=1) if grid.findings else Counter(arrays=1, ok=1, **asdict(evaluate_grid(array, grid)))


class OutcomeTotals:
    """The outcomes of a set of arrays, each fitted with its true orientation provided, and with none."""

    def __init__(self):
        self.counts = {"Stated": Counter(), "Not stated": Counter()}

    def add_array(self, array, orientation):
        self.counts["Stated"] += count_outcome(array, orientation)
        self.counts["Not stated"] += count_outcome(array, None)

    def print_rows(self, name):
        for label, total in self.counts.items():
            detection_rate = f"{total['detected'] / total['present']:.2%}" if total["present"] else ""
            print_row(
                name,
                label,
                total["arrays"],
                total["ok"],
                total["present"],
                detection_rate,
                total["wrong"],
                total["mixed"],
            )


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def evaluate_correct_maps(name, seeds, **size):
    """Print the rows `name` for the arrays of `seeds`. Every fourth mask is detected in a rendered overview."""
    totals, tma_counts = OutcomeTotals(), Counter()
    for seed in seeds:
        design = sample_design(seed, **size)
        array = simulate_array(design, seed=seed, is_rendered=seed % 4 == 0)
        totals.add_array(array, design.orientation)
        tma_counts[detect_tma(array.mask, mpp=MPP) is not None] += 1
    totals.print_rows(name)
    return f"{name}: {tma_counts[True]} of {tma_counts.total()} are taken for a TMA when they have no map."


def evaluate_large_arrays(seeds):
    return evaluate_correct_maps("Up to 20 by 30", seeds)


def evaluate_small_arrays(seeds):
    return evaluate_correct_maps("Up to 5 by 6", seeds, max_shape=(5, 6))


def evaluate_rotated_arrays(seeds):
    totals = {False: OutcomeTotals(), True: OutcomeTotals()}
    for seed in seeds[: len(seeds) // 2]:
        design = replace(sample_design(seed, max_shape=(12, 16)), orientation=ORIENTATIONS[1 + seed % 7])
        array = simulate_array(design, seed=seed)
        totals[array.fits_as_mapped(design.orientation)].add_array(array, design.orientation)
    totals[False].print_rows("Turned or flipped: the blanks can tell")
    totals[True].print_rows("Turned or flipped: the map fits either way")


def evaluate_offset_maps(seeds):
    missing_line_totals, unmapped_line_totals = OutcomeTotals(), OutcomeTotals()
    for seed in seeds[: len(seeds) // 2]:
        design = sample_design(seed, max_shape=(12, 16))
        design = replace(design, rows=max(3, design.rows), orientation="as_mapped", lost_rows=(), lost_columns=())
        axis, is_first = seed // 4 % 2, seed % 4 < 2
        if seed % 2:
            array = remove_map_line(simulate_array(design, seed=seed), axis=axis, is_first=is_first)
            unmapped_line_totals.add_array(array, design.orientation)
        else:
            line = 0 if is_first else (design.rows, design.columns)[axis] - 1
            design = replace(design, **{("lost_rows", "lost_columns")[axis]: (line,)})
            missing_line_totals.add_array(simulate_array(design, seed=seed), design.orientation)
    missing_line_totals.print_rows("An outer row or column is lost")
    unmapped_line_totals.print_rows("The map lacks an outer row or column")


def evaluate_non_arrays(seeds):
    lines = []
    for kind in NON_ARRAY_KINDS:
        is_tma = [detect_tma(simulate_non_array(kind, seed=seed), mpp=MPP) is not None for seed in seeds[::8]]
        lines.append(f"{kind.capitalize()}: {sum(is_tma)} of {len(is_tma)} are taken for a TMA.")
    return "\n".join(lines)


def evaluate_real_arrays(seeds):
    """Classify the real thumbnails in COUNTIHC_SHARED, whole and in groups of four neighbouring cores."""
    if "COUNTIHC_SHARED" not in os.environ:
        return None
    directory = Path(os.environ["COUNTIHC_SHARED"]) / "data/tma-overviews"
    rng, arrays, groups = np.random.default_rng(seeds[0]), [], []
    for row in pd.read_csv(directory / "images.csv").itertuples():
        scale = row.mpp / MASK_MPP
        overview = cv2.resize(cv2.imread(directory / row.image, cv2.IMREAD_COLOR_RGB), None, fx=scale, fy=scale)
        labels = segment_tissue(overview)
        arrays.append(detect_tma(Mask(labels, MASK_MPP), mpp=1) is not None)
        centres = pd.read_csv(directory / row.cores)[["x", "y"]].to_numpy() * scale
        for centre in rng.choice(centres, 10, replace=False):
            nearest = centres[np.argsort(np.hypot(*(centres - centre).T))[:4]]
            radius_px = int(0.6 * np.hypot(*(nearest[1] - centre)))
            is_retained = np.zeros_like(labels)
            for x, y in nearest.astype(int).tolist():
                cv2.circle(is_retained, (x, y), radius_px, 1, cv2.FILLED)
            groups.append(detect_tma(Mask(labels * is_retained, MASK_MPP), mpp=1) is not None)
    return f"Real: {sum(arrays)} of {len(arrays)} arrays and {sum(groups)} of {len(groups)} groups are taken for a TMA."


def time_grid_fitting(seeds):
    lines = []
    for rows, columns, diameter_um in ((15, 20, 600), (15, 20, 1500), (20, 30, 600)):
        design = Design(rows, columns, diameter_um, pitch=1.3, turn_degrees=5, lost=0.03, damaged=0.2)
        array = simulate_array(design, seed=seeds[0])
        start_time = time.process_time()
        fit_grid(array.mask, mpp=MPP, core_map=array.core_map)
        lines.append(
            f"{rows * columns} cores of {diameter_um} µm: {time.process_time() - start_time:.2f} s of CPU time."
        )
    return "\n".join(lines)


if __name__ == "__main__":
    parts = {
        "speed": time_grid_fitting,
        "large": evaluate_large_arrays,
        "small": evaluate_small_arrays,
        "turned": evaluate_rotated_arrays,
        "offset": evaluate_offset_maps,
        "others": evaluate_non_arrays,
        "real": evaluate_real_arrays,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--arrays", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=40_000, help="The rules were tuned on lower seeds")
    args = parser.parse_args()
    cv2.setNumThreads(0)
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    seeds = range(args.first_seed, args.first_seed + args.arrays)
    notes = [parts[name](seeds) for name in args.parts or parts]
    print("", *filter(None, notes), sep="\n")
