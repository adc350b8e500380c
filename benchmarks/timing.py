"""Timing a command on two cores, and the decode time to which it is compared."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import openslide
import psutil
from inputs import PATCH_UM, compute_section_mm2, get_section_patch_indices

CORE_COUNT = 2
SAMPLE_INTERVAL_S = 0.25


@dataclass
class Measurement:
    """A command's wall time, the peak total memory of its processes, and the CPU time of its first child."""

    seconds: float = 0
    memory_mb: float = 0
    child_cpu_s: float = 0


def pin_to_two_cores() -> None:
    """Set the CPU affinity of this process, which its children inherit."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORE_COUNT])


def _monitor_resources(root_process: psutil.Process, measurement: Measurement, has_ended: threading.Event) -> None:
    """Update `measurement` until `has_ended`. PSS counts shared pages once, but is slow, so it is read as RSS grows."""
    max_rss = 0
    while not has_ended.wait(SAMPLE_INTERVAL_S):
        with suppress(psutil.Error):
            processes = [root_process, *root_process.children(recursive=True)]
            if processes[1:]:
                measurement.child_cpu_s = sum(processes[1].cpu_times()[:2])
            if (rss := sum(process.memory_info().rss for process in processes)) > 1.02 * max_rss:
                total_pss_mb = sum(process.memory_full_info().pss for process in processes) / 1e6
                max_rss, measurement.memory_mb = rss, max(measurement.memory_mb, total_pss_mb)


def run_python(*arguments: object, expected_statuses: tuple[int, ...] = (0,)) -> Measurement:
    """Measure Python with `arguments`. Raise `RuntimeError` unless it exits with one of `expected_statuses`."""
    measurement, has_ended = Measurement(), threading.Event()
    with tempfile.TemporaryFile() as output_file:
        start_time = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdout=output_file, stderr=output_file
        ) as process:
            monitor = threading.Thread(
                target=_monitor_resources, args=(psutil.Process(process.pid), measurement, has_ended)
            )
            monitor.start()
            _, status, usage = os.wait4(process.pid, 0)
            measurement.seconds = time.perf_counter() - start_time
            has_ended.set()
            monitor.join()
        if os.waitstatus_to_exitcode(status) not in expected_statuses:
            output_file.seek(0)
            raise RuntimeError(output_file.read().decode(errors="replace")[-2000:])
    # The kernel records the largest process's peak, which sampling may miss.
    measurement.memory_mb = max(measurement.memory_mb, usage.ru_maxrss * 1024 / 1e6)
    return measurement


def measure_decode_time(path: Path) -> float:
    """Return the seconds per mm² that OpenSlide takes, in two threads, to read level 0 of `s100` at `path`."""
    side_px = 4 * PATCH_UM
    corners = [
        (side_px * column, side_px * row) for row, column in product(get_section_patch_indices("s100"), repeat=2)
    ]
    with openslide.OpenSlide(path) as slide, ThreadPoolExecutor(CORE_COUNT) as pool:
        start_time = time.perf_counter()
        list(pool.map(lambda corner: slide.read_region(corner, 0, (side_px, side_px)).size, corners))
        return (time.perf_counter() - start_time) / compute_section_mm2("s100")
