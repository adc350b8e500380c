"""The viewer's times in Chromium, and its memory: `python benchmarks/viewer.py RESULTS`.

RESULTS holds one large slide, and is copied first. The browser shares the CPU with the server, and with the
workflow that updates the tables after each change.
"""

import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import Page, sync_playwright
from report import make_linked_cohort, score_one_slide

from countihc.io.manifest import JobSignature
from countihc.records.slide_record import read_record
from countihc.report.build import write_report
from countihc.study.run_plan import read_run_plan

WORKLIST_SLIDE_COUNT = 10_000
TILES_LOADED_SCRIPT = """() => document.querySelector(".leaflet-image-pane .leaflet-tile")
    && !document.querySelector(".leaflet-tile:not(.leaflet-tile-loaded), .leaflet-zoom-anim")"""
MAP_CENTRE = (500, 430)


@contextmanager
def serve_viewer(output_directory: Path) -> Iterator[tuple[str, int]]:
    """Yield the URL and PID of a viewer of `output_directory`. On exit, kill it and its child processes."""
    command = [sys.executable, "-m", "countihc", "view", str(output_directory), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1], process.pid
        finally:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()


def time_call(action: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start_time


def print_row(title: str, *times: float) -> None:
    worst_case = f", and {max(times):.2f} s at worst of {len(times)}" if len(times) > 1 else ""
    print(f"| {title} | {statistics.median(times):.2f} s{worst_case} |", flush=True)


def navigate_to_view(page: Page, url_fragment: str) -> None:
    """Set the location of `page` to `url_fragment`, and wait until every tile of every layer has loaded."""
    page.evaluate("(hash) => new Promise((done) => { onhashchange = done; location.hash = hash; })", url_fragment)
    page.wait_for_function(TILES_LOADED_SCRIPT)


def time_score_update(page: Page, action: Callable[[], object]) -> float:
    """Return the seconds from calling `action` until `page` shows a new score."""
    page.wait_for_selector("#panel[aria-busy=false]")
    start_time, previous_text = time.perf_counter(), page.locator("#result dl").inner_text()
    action()
    page.wait_for_function("(before) => document.querySelector('#result dl').innerText !== before", arg=previous_text)
    return time.perf_counter() - start_time


def time_annotation(page: Page, tool: str, *, radius: float) -> float:
    page.keyboard.press(tool)
    for step in range(60):
        angle, radius_factor = step * math.tau / 60, 1 + 0.08 * (step % 2)
        page.mouse.move(
            MAP_CENTRE[0] + radius * radius_factor * math.cos(angle),
            MAP_CENTRE[1] + radius * radius_factor * math.sin(angle),
        )
        if not step:
            page.mouse.down()
    return time_score_update(page, page.mouse.up)


def time_threshold_change(page: Page, value: float) -> float:
    page.get_by_label("DAB threshold", exact=True).click(click_count=3)
    page.keyboard.type(str(value))
    return time_score_update(page, lambda: page.keyboard.press("Enter"))


def time_slide(page: Page, output_directory: Path) -> None:
    (slug,) = read_run_plan(output_directory).slides
    record = read_record(output_directory / "slides" / slug, "score")
    left, top, width, height = record.tissue.box
    size = f"{record.scored.counts.tissue_mm2:,.0f} mm² and {record.scored.counts.nuclei:,} nuclei"
    with serve_viewer(output_directory) as (url, pid):
        page.goto(url)
        page.wait_for_selector("tbody tr")
        time.sleep(1)  # The time that a user takes to choose a slide.
        start_time = time.perf_counter()
        page.keyboard.press("Enter")
        page.wait_for_selector(".leaflet-heat-pane img")
        page.wait_for_function(TILES_LOADED_SCRIPT)
        print_row(f"First view of {size}, with its score and heat map", time.perf_counter() - start_time)
        page.wait_for_selector("#panel[aria-busy=false]")
        views = [
            f"#/?slide={slug}&x={left + width * (0.15 + 0.04 * index)}"
            f"&y={top + height * (0.3 + 0.02 * index)}&zoom={zoom}"
            for index, zoom in enumerate([-6, -5, -4, -3, -2, -1, 0, 1] * 2)
        ]
        print_row(
            "A jump to a new place and zoom, filled", *(time_call(navigate_to_view, page, view) for view in views)
        )
        page.keyboard.press("w")
        threshold_times = [time_threshold_change(page, 0.3)]
        annotation_times = [
            time_annotation(page, "t", radius=280),
            time_annotation(page, "x", radius=40),
            time_annotation(page, "c", radius=90),
        ]
        threshold_times += [time_threshold_change(page, value) for value in (0.2, 0.4)]
        print_row("A new outline, scored", *annotation_times)
        print_row("A new threshold, scored", *threshold_times)
        page.wait_for_selector("#panel[aria-busy=false]")
        peak_line = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "VmHWM" in line)
        print(f"| The server's peak memory | {int(peak_line.split()[1]) / 1024:,.0f} MB |", flush=True)


def time_worklist(page: Page, working_directory: Path) -> None:
    output_directory = make_linked_cohort(score_one_slide(working_directory), slide_count=WORKLIST_SLIDE_COUNT)
    write_report(
        run_key=read_run_plan(output_directory).key, results=output_directory, job=JobSignature(key="", code="")
    )
    with serve_viewer(output_directory) as (url, _):
        start_time = time.perf_counter()
        page.goto(url)
        page.wait_for_selector("tbody tr")
        print_row(f"A worklist of {WORKLIST_SLIDE_COUNT:,} slides", time.perf_counter() - start_time)


def main(output_directory: Path) -> None:
    """Print a Markdown table."""
    print("| In the viewer | Time |\n| --- | --- |")
    with tempfile.TemporaryDirectory(dir=output_directory.parent) as working_directory, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        time_slide(page, Path(shutil.copytree(output_directory, Path(working_directory, "large"))))
        time_worklist(page, Path(working_directory))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
