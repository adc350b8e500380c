"""Time every feature through each interface, on an idle machine: `python benchmarks/speed.py SHARED WORK [GROUP...]`.

It generates any input that WORK lacks, and then prints Markdown tables, each row as it finishes.
"""

import json
import math
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import pandas as pd
from inputs import BenchmarkInputs, compute_section_mm2
from timing import Measurement, measure_decode_time, pin_to_two_cores, run_python

from countihc.orchestration.context import MAX_THREADS, SLIDES_PER_CORE

BENCHMARK_DIRECTORY = Path(__file__).absolute().parent
GROUPS = ("sections", "formats", "fields", "tools", "planning", "scaling", "viewer")
HEADER = "| Input | `countihc` | `snakemake` | `api.count` |\n| --- | --- | --- | --- |"
FIELD_MPP = 0.4
# Arguments: the model, the pixel size, and the slides. Several slides share the two cores, and one takes both.
COUNTING_SCRIPT = """
import sys
from concurrent.futures import ThreadPoolExecutor
from countihc import api

model, mpp, *paths = sys.argv[1:]

def count_cells(path):
    with api.open_slide(path, mpp=float(mpp) or None) as slide:
        return len(api.count(slide, model=model, threads=1 if paths[1:] else 2))

with ThreadPoolExecutor(2) as pool:
    assert all(pool.map(count_cells, paths))
"""


def _list_slides(source: Path) -> list[Path]:
    if source.suffix == ".csv":
        return [source.parent / path for path in pd.read_csv(source).path]
    return sorted(source.iterdir()) if source.is_dir() else [source]


def _print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


class Benchmarks:
    """The benchmarks: a method `time_<group>` for each of `GROUPS`."""

    def __init__(self, inputs: BenchmarkInputs) -> None:
        self.inputs, self.output_root = inputs, inputs.working_directory / "results"
        self.command_measurements: dict[str, Measurement] = {}

    @cached_property
    def decode_s_per_mm2(self) -> float:
        return measure_decode_time(self.inputs.make_pyramid("s100"))

    def _get_output_directory(self, name: str, *, is_fresh: bool) -> Path:
        if is_fresh:
            shutil.rmtree(self.output_root / name, ignore_errors=True)
        return self.output_root / name

    def _time_command(
        self, name: str, source: Path, *extra_arguments: str, is_fresh: bool = True, **config: object
    ) -> Measurement:
        options = [token for key, value in ({"marker": "ki67"} | config).items() for token in (f"--{key}", value)]
        output_directory = self._get_output_directory(name, is_fresh=is_fresh)
        measurement = run_python(
            "-m", "countihc", "score", source, "--out", output_directory, *options, "--", *extra_arguments
        )
        if is_fresh:
            self.command_measurements[name] = measurement
        return measurement

    def _time_snakemake(
        self, name: str, source: Path, *extra_arguments: str, is_fresh: bool = True, **config: object
    ) -> Measurement:
        settings = [f"{key}={value}" for key, value in ({"marker": "ki67", "slides": source} | config).items()]
        path_options = (
            "-s",
            BENCHMARK_DIRECTORY.parent / "Snakefile",
            "-d",
            self._get_output_directory(f"{name}-snakemake", is_fresh=is_fresh),
        )
        return run_python("-m", "snakemake", *extra_arguments, *path_options, "-c2", "--config", *settings)

    def _time_api(self, source: Path, *, marker: str = "ki67", mpp: float = 0) -> Measurement:
        return run_python(
            "-c", COUNTING_SCRIPT, "membrane" if marker == "pdl1" else "nuclear", mpp, *_list_slides(source)
        )

    def _read_counted_mm2(self, name: str) -> float:
        """Return the tissue area of the run `name`. Raise `RuntimeError` if any slide has no cells."""
        slides = pd.read_parquet(self.output_root / name / "slides.parquet")
        if not (slides.cells.fillna(0) > 0).all():
            raise RuntimeError(f"Not every slide was counted: {slides.reason.dropna().iloc[0]}")
        return slides.tissue_mm2.sum()

    def _print_timings(self, title: str, *measurements: Measurement | None, mm2: float | None = None) -> None:
        def format_cell(measurement: Measurement) -> str:
            ratio = f" = **{measurement.seconds / self.decode_s_per_mm2 / mm2:.2f}**" if mm2 else ""
            return f"{measurement.seconds:.1f} s{ratio}, {measurement.memory_mb:,.0f} MB"

        _print_row(
            title, *(format_cell(measurement) if measurement else "" for measurement in (*measurements, None, None)[:3])
        )

    def _time_all_interfaces(
        self, title: str, name: str, source: Path, *, mm2: float | None = None, **config: object
    ) -> None:
        command, counted_mm2 = self._time_command(name, source, **config), self._read_counted_mm2(name)
        other_measurements = self._time_snakemake(name, source, **config), self._time_api(source, **config)
        self._print_timings(title, command, *other_measurements, mm2=mm2 or counted_mm2)

    def time_sections(self) -> None:
        path, mm2 = self.inputs.make_pyramid("s100"), compute_section_mm2("s100")
        self._time_all_interfaces("100 mm², 40x", "s100", path, mm2=mm2)
        reruns = [
            time_interface("s100", path, is_fresh=False, threshold=0.3)
            for time_interface in (self._time_command, self._time_snakemake)
        ]
        self._print_timings("The same with a new threshold", *reruns, mm2=mm2)
        self._time_all_interfaces("The same as a membrane marker", "membrane", path, mm2=mm2, marker="pdl1")
        path, mm2 = self.inputs.make_pyramid("s1000"), compute_section_mm2("s1000")
        command = self._time_command("s1000", path)
        self._read_counted_mm2("s1000")
        self._print_timings("1,000 mm², 40x", command, mm2=mm2)
        self._print_timings(
            "The same with a new threshold", self._time_command("s1000", path, is_fresh=False, threshold=0.3), mm2=mm2
        )

    def time_formats(self) -> None:
        self._time_all_interfaces(
            "100 mm², 40x, no pyramid", "flat", self.inputs.make_pyramid("flat100"), mm2=compute_section_mm2("flat100")
        )
        self._time_all_interfaces(
            "10 mm², 20x, JPEG 2000", "jpeg2000", self.inputs.make_jpeg2000_slide(), mm2=compute_section_mm2("s10-20x")
        )
        self._time_all_interfaces(
            "Biopsies of 12 mm² on 300 mm² of glass, 10x", "biopsy", self.inputs.make_biopsy_slide()
        )
        self._time_all_interfaces("A TMA of 77 cores and its map, 10x", "tma", self.inputs.make_tma_sheet())

    def time_fields(self) -> None:
        self._time_all_interfaces("One camera field", "fields1", self.inputs.make_field_directory(1), mpp=FIELD_MPP)
        self._time_all_interfaces(
            "100 camera fields", "fields100", self.inputs.make_field_directory(100), mpp=FIELD_MPP
        )
        command = self._time_command(
            "fields1000", field_directory := self.inputs.make_field_directory(1000), mpp=FIELD_MPP
        )
        mm2 = self._read_counted_mm2("fields1000")
        self._print_timings(
            "1,000 camera fields", command, None, self._time_api(field_directory, mpp=FIELD_MPP), mm2=mm2
        )

    def time_tools(self) -> None:
        def time_check(*arguments: object) -> Measurement:
            return run_python("-m", "countihc", "check", *arguments, "--marker", "ki67")

        self._print_timings(
            "`check` of 1,000 mm²", time_check(self.inputs.make_pyramid("s1000")), mm2=compute_section_mm2("s1000")
        )
        self._print_timings(
            "`check` of 100 camera fields", time_check(self.inputs.make_field_directory(100), "--mpp", FIELD_MPP)
        )
        labels, output_directory = (
            self.inputs.shared_directory / "data/ki67-bcdata/labels.csv",
            self._get_output_directory("calibrate", is_fresh=True),
        )
        command = run_python("-m", "countihc", "calibrate", labels, "--out", output_directory)
        direct = self._time_snakemake("calibrate", labels, "calibrate", calibrate=True)
        self._print_timings("`calibrate` on 13 labelled tiles", command, direct)

    def time_planning(self) -> None:
        sheet = self.inputs.make_long_sheet(10_000)
        self._print_timings("A dry run of 10,000 slides", self._time_command("planning", sheet, "-n", mpp=FIELD_MPP))
        self._print_timings(
            "The same with `-q`", None, self._time_snakemake("planning", sheet, "-q", "-n", mpp=FIELD_MPP)
        )

    def _get_or_time_command(self, name: str, source: Path, **config: object) -> Measurement:
        return self.command_measurements.get(name) or self._time_command(name, source, **config)

    def time_scaling(self) -> None:
        """Project, by Amdahl's law, from each step's serial and parallel CPU time on the 100 mm² slide."""
        start_up_s = self._get_or_time_command("fields1", self.inputs.make_field_directory(1), mpp=FIELD_MPP).seconds
        cohort = self._get_or_time_command("fields100", self.inputs.make_field_directory(100), mpp=FIELD_MPP)
        scheduling_s = (cohort.child_cpu_s - self.command_measurements["fields1"].child_cpu_s) / 99
        self._get_or_time_command("s100", self.inputs.make_pyramid("s100"))
        step_times = json.loads(
            subprocess.check_output([sys.executable, BENCHMARK_DIRECTORY / "parts.py", self.output_root / "s100"])
        )
        print("\n| CPU seconds for 100 mm² | Serial | Parallel | Most threads |\n| --- | --- | --- | --- |")
        for step, (serial_s, parallel_s) in step_times.items():
            _print_row(f"`{step}`", f"{serial_s:.2f}", f"{parallel_s:.2f}", str(MAX_THREADS[step]))
        _print_row("Snakemake, for each slide", f"{scheduling_s:.2f}", "", "1")
        _print_row("Start-up, as the time for one field", f"{start_up_s:.2f}", "", "1")

        def project_slide_s(threads: int) -> float:
            return sum(
                serial + parallel / min(threads, MAX_THREADS[step]) for step, (serial, parallel) in step_times.items()
            )

        def project_cohort_s(cores: int, slide_count: int = 1000) -> float:
            """Assume that slides run concurrently in batches, and that Snakemake's scheduling blocks them all."""
            threads = math.ceil(SLIDES_PER_CORE * cores / slide_count)
            return (
                start_up_s
                + slide_count * scheduling_s
                + math.ceil(slide_count * threads / cores) * project_slide_s(threads)
            )

        projections = {
            "One slide of 100 mm²": lambda cores: start_up_s + project_slide_s(cores),
            "One slide of 1,000 mm²": lambda cores: start_up_s + 10 * project_slide_s(cores),
            "1,000 slides of 100 mm²": project_cohort_s,
        }
        print("\n| Projected, with the speed-up | 1 core | 2 cores | 8 cores | 32 cores |\n|" + " --- |" * 5)
        for title, project_s in projections.items():
            _print_row(
                title,
                *(f"{project_s(cores):,.1f} s, {project_s(1) / project_s(cores):.1f}x" for cores in (1, 2, 8, 32)),
            )

    def time_viewer(self) -> None:
        self._time_command("s1000", self.inputs.make_pyramid("s1000"), is_fresh=False)
        print(flush=True)
        subprocess.run([sys.executable, BENCHMARK_DIRECTORY / "viewer.py", self.output_root / "s1000"], check=True)


def main(shared_directory: str, working_directory: str, *selected_groups: str) -> int:
    if unknown := set(selected_groups) - set(GROUPS):
        sys.exit(f"There is no group {unknown.pop()}. The groups are: {' '.join(GROUPS)}")
    inputs, failure_count = BenchmarkInputs(Path(shared_directory).absolute(), Path(working_directory).absolute()), 0
    inputs.working_directory.mkdir(exist_ok=True)
    inputs.make_all()
    pin_to_two_cores()
    benchmarks, groups = Benchmarks(inputs), [group for group in GROUPS if group in (selected_groups or GROUPS)]
    if set(groups) - {"planning", "scaling", "viewer"}:
        print(f"Decode time: {benchmarks.decode_s_per_mm2:.3f} s per mm².\n")
    if set(groups) - {"scaling", "viewer"}:
        print(HEADER, flush=True)
    for group in groups:
        try:
            getattr(benchmarks, f"time_{group}")()
        except (RuntimeError, subprocess.CalledProcessError) as error:
            failure_count += 1
            print(f"The group {group} failed: {error}", file=sys.stderr)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
