"""CPU time and peak memory of reading annotations and sheets, from typical sizes up to the documented limits.

usage: python benchmarks/limits.py [CASE...]

Each measurement runs in a separate process, after its input is written. Linux only.
"""

import csv
import json
import math
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from countihc.annotations.regions import read_regions
from countihc.cohort.sample_sheet import list_rows, read_cohort
from countihc.config.scoring import RegionRules
from countihc.config.settings import load_settings
from countihc.detection.nuclei import Nuclei
from countihc.errors import InputError
from countihc.preprocessing.tissue import Mask
from countihc.scoring.regions import partition_by_annotations

STEP_PX, DOWNSAMPLE, CELLS_PER_ANNOTATION = 800, 32, 100


def make_circle(index: int, count: int, vertex_count: int) -> list[list[float]]:
    """Return the vertices of circle `index` in a square grid of `count` overlapping circles."""
    row, column = divmod(index, math.isqrt(count - 1) + 1)
    angles = np.linspace(0, 2 * np.pi, vertex_count)
    points = (np.stack([np.cos(angles), np.sin(angles)], axis=1) * 0.55 + (column + 0.5, row + 0.5)) * STEP_PX
    return points.round(2).tolist()


def format_feature(points: list[list[float]], **properties: object) -> str:
    geometry = {"type": "Polygon", "coordinates": [points]}
    return json.dumps({"type": "Feature", "geometry": geometry, "properties": properties})


def write_collection(path: Path, features: Iterable[str]) -> None:
    path.write_text('{"type":"FeatureCollection","features":[' + ",".join(features) + "]}")


def write_annotations(path: Path, count: int) -> None:
    classes = ["Tumor", "Tumor", "Tumor", "Necrosis"]
    write_collection(
        path,
        (format_feature(make_circle(index, count, 99), classification=classes[index % 4]) for index in range(count)),
    )


def write_aperio(path: Path, count: int) -> None:
    with path.open("w") as stream:
        stream.write('<Annotations><Annotation Name="Tumor"><Regions>')
        for index in range(count):
            vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in make_circle(index, count, 99))
            stream.write(f'<Region NegativeROA="{int(index % 4 == 3)}"><Vertices>{vertices}</Vertices></Region>')
        stream.write("</Regions></Annotation></Annotations>")


def write_detections(path: Path, size_mb: int) -> None:
    cell = format_feature(
        make_circle(0, 1, 40),
        objectType="detection",
        measurements={f"Measure {index}": index / 7 for index in range(10)},
    )
    write_collection(path, [format_feature(make_circle(0, 1, 99)), *[cell] * (size_mb * 10**6 // len(cell))])


def write_one_polygon(path: Path, size_mb: int) -> None:
    write_collection(path, [format_feature([[1000.25, 2000.25]] * (size_mb * 10**6 // 20))])


def write_sheet(path: Path, count: int) -> None:
    rows = [("path", "slide_id", "case_id", "marker", "mpp", "reference")]
    rows += [
        (f"scans/{index}.svs", f"s{index}", f"P{index // 3}", "MIB-1", 0.25, index % 100) for index in range(count)
    ]
    if path.suffix == ".csv":
        with path.open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)
        return
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    worksheet = book.create_sheet()
    for row in rows:
        worksheet.append(row)
    book.save(path)


def read_annotations(path: Path, _: int) -> None:
    read_regions(path, RegionRules(), bounds_origin=(0, 0))


def partition_cells(path: Path, count: int) -> None:
    """Read the `count` annotations at `path`, and assign to them the cells of a slide of proportional area."""
    side_px = (math.isqrt(count - 1) + 1) * STEP_PX
    x, y = np.random.default_rng(0).random((2, count * CELLS_PER_ANNOTATION), np.float32) * side_px
    mask = Mask(np.ones((side_px // DOWNSAMPLE,) * 2, np.uint8), DOWNSAMPLE)
    regions = read_regions(path, RegionRules(), bounds_origin=(0, 0))
    partition_by_annotations(Nuclei.from_positions(x, np.sort(y), x < side_px / 5), mask, regions, mpp=0.25)


def read_sheet(path: Path, _: int) -> None:
    settings = load_settings({})
    read_cohort([(row, settings) for row in list_rows(str(path))])


type Step = Callable[[Path, int], None]
# By the input's file name: its writer, the measured step, and the sizes.
CASES: dict[str, tuple[Step, Step, tuple[int, ...]]] = {
    "outlines.geojson": (write_annotations, partition_cells, (2_000, 8_000, 20_000)),
    "aperio.xml": (write_aperio, read_annotations, (2_000, 20_000)),
    "detections.geojson": (write_detections, read_annotations, (19, 186)),
    "one-polygon.geojson": (write_one_polygon, read_annotations, (19, 186)),
    "sheet.csv": (write_sheet, read_sheet, (1_000, 10_000, 100_000)),
    "sheet.xlsx": (write_sheet, read_sheet, (1_000, 10_000, 100_000)),
}


def read_peak_memory_mb() -> float:
    """Return this process's peak resident memory. `getrusage` would include the parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def measure_step(step: Step, path: Path, size: int) -> str:
    start_s, start_mb, outcome = time.process_time(), read_peak_memory_mb(), "read"
    try:
        step(path, size)
    except InputError as error:
        outcome = f"refused: {error}"
    cpu_s, growth_mb = time.process_time() - start_s, read_peak_memory_mb() - start_mb
    return f"{cpu_s:.2f} s of CPU, {growth_mb:.0f} MB more at the peak, {outcome}"


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in sys.argv[1:] or CASES:
            write_input, step, sizes = CASES[name]
            path = Path(directory, name)
            for size in sizes:
                write_input(path, size)
                result = pool.submit(measure_step, step, path, size).result()
                print(f"{name}, {size:,} ({path.stat().st_size / 1e6:.1f} MB): {result}", flush=True)


if __name__ == "__main__":
    main()
