"""The report's CPU time and size for large cohorts: `python benchmarks/report.py WORK`.

One simulated section is scored, and then linked as every slide of the cohort, each with a separate case.
"""

import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from countihc.io.manifest import JobSignature
from countihc.report.build import write_report
from countihc.simulation import TissueDisc, simulate_slide, write_slide
from countihc.study.run_plan import read_run_plan, write_run_plan

COHORT_SIZES = (10, 1000, 10_000)


def score_one_slide(working_directory: Path) -> Path:
    """Score a simulated section of 2.5 mm² in `working_directory`, and return the output directory."""
    working_directory.mkdir(parents=True, exist_ok=True)
    if not (path := working_directory / "one.svs").exists():
        simulation = simulate_slide((2000, 2000), [TissueDisc(1000, 1000, 900, 0.25)])
        write_slide(path, simulation.pixels, simulation.mpp)
    command = [sys.executable, "-m", "countihc", "score", path, "--marker", "ki67", "--out", working_directory / "one"]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return working_directory / "one"


def make_linked_cohort(source_directory: Path, *, slide_count: int) -> Path:
    """Return an output directory of `slide_count` slides, all symbolic links to the one in `source_directory`."""
    output_directory, run = source_directory.with_name(f"cohort-{slide_count}"), read_run_plan(source_directory)
    shutil.rmtree(output_directory, ignore_errors=True)
    (output_directory / "slides").mkdir(parents=True)
    slide_job, slide_jobs = run.slides["one"], {}
    for name in (f"slide-{index}" for index in range(slide_count)):
        slide_jobs[name] = slide_job.model_copy(update={"entry": replace(slide_job.entry, slide_id=name, case_id=name)})
        (output_directory / "slides" / name).symlink_to(source_directory / "slides/one")
    write_run_plan(run.model_copy(update={"slides": slide_jobs}), output_directory)
    return output_directory


def measure_load_time(browser: Browser, path: Path) -> float:
    """Return the CPU seconds that the main thread of `browser` takes to show the first cells of the report `path`."""
    with browser.new_page() as page:
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})
        page.goto(path.as_uri())
        page.wait_for_selector(".field")
        metrics = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
    return metrics["ThreadTime"]


def main(working_directory: Path) -> None:
    """Print a Markdown table."""
    source_directory = score_one_slide(working_directory)
    print("| Slides | Building the tables and page | Size | Opening it in Chromium |\n| --- | --- | --- | --- |")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for slide_count in COHORT_SIZES:
            output_directory = make_linked_cohort(source_directory, slide_count=slide_count)
            start_time = time.process_time()
            write_report(
                run_key=read_run_plan(source_directory).key, results=output_directory, job=JobSignature(key="", code="")
            )
            build_s = time.process_time() - start_time
            load_s = measure_load_time(browser, output_directory / "report.html")
            size_mb = (output_directory / "report.html").stat().st_size / 1e6
            print(f"| {slide_count:,} | {build_s:.2f} s | {size_mb:.1f} MB | {load_s:.1f} s |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
