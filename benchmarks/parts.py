"""Run a scored slide's steps again, and print each one's serial and parallel CPU time: `python parts.py RESULTS`.

A step does all its parallel work in thread pools, so the main thread's time is its serial part.
"""

import importlib
import inspect
import json
import sys
import time
from pathlib import Path

from countihc.orchestration.scoring_plan import ScoringPlan
from countihc.orchestration.worker_pool import preload_steps
from countihc.records.slide_record import STEPS
from countihc.steps.options import format_arguments
from countihc.steps.runner import run_command
from countihc.study.run_plan import read_run_plan


def build_arguments(plan: ScoringPlan, step: str, slug: str) -> list[str]:
    """Return the command of `step` for the slide `slug` of `plan`, with two threads."""
    function = getattr(importlib.import_module(f"countihc.steps.{step}"), f"run_{step}")
    arguments = [step]
    for name in inspect.signature(function).parameters:
        value = 2 if name == "threads" else plan.get_option(step, slug, name)
        arguments += [f"--{name.replace('_', '-')}", *format_arguments(value)]
    return arguments


def measure_cpu_times(arguments: list[str]) -> tuple[float, float]:
    """Run the step of `arguments`, and return the CPU seconds of this thread and of all the others."""
    thread_start, process_start = time.thread_time(), time.process_time()
    run_command(arguments)
    serial_s = time.thread_time() - thread_start
    return serial_s, time.process_time() - process_start - serial_s


if __name__ == "__main__":
    results = Path(sys.argv[1])
    plan = ScoringPlan(read_run_plan(results), results)
    (slug,) = plan.run.slides
    preload_steps(STEPS)
    print(json.dumps({step: measure_cpu_times(build_arguments(plan, step, slug)) for step in STEPS}))
