"""Run the Snakefile for a command, with the results directory as Snakemake's working directory."""

import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from countihc.errors import InputError
from countihc.io.events import EVENT_FILE_VARIABLE, Event
from countihc.io.files import write_text
from countihc.io.output_directory import (
    STATE_DIRECTORY,
    lock_output_directory,
    register_outputs,
    validate_output_directory,
)

PACKAGE_DIRECTORY = Path(__file__).parents[1]
WHEEL_PIPELINE_DIRECTORY = PACKAGE_DIRECTORY / "pipeline"
PIPELINE_DIRECTORY = WHEEL_PIPELINE_DIRECTORY if WHEEL_PIPELINE_DIRECTORY.is_dir() else PACKAGE_DIRECTORY.parent
DRY_RUN_FLAGS = {"-n", "--dry-run", "--dryrun", "--summary", "--dag", "--rulegraph", "--lint", "--report"}
VERBOSE_FLAGS = DRY_RUN_FLAGS | {"-p", "--verbose"}
NON_LOCAL_FLAGS = {"--profile", "--executor", "--sdm"}
MIN_FREE_BYTES = 2_000_000
POLL_INTERVAL_S = 0.01
LOG_TAIL_LINES = 20

logger = logging.getLogger(__name__)


class _RunMonitor:
    """Shows a run's events on stderr, and collects its input errors."""

    def __init__(self) -> None:
        self.input_errors: list[str] = []
        self.has_started = False
        self._progress_time = 0.0

    def handle_event(self, event: Event) -> None:
        if event.kind == "started":
            self.has_started = True
        elif event.kind == "input_error":
            self.input_errors += event.text.splitlines()
        elif event.kind == "progress":
            self._print_progress(event.text)
        elif not self.input_errors:
            logger.info(event.text)

    def _print_progress(self, text: str) -> None:
        is_terminal = sys.stderr.isatty()
        if time.monotonic() - self._progress_time > (0.2 if is_terminal else 5):
            print(text, end="\r" if is_terminal else "\n", file=sys.stderr, flush=True)
            self._progress_time = time.monotonic()


def _follow_file(path: Path, process: subprocess.Popen[bytes]) -> Iterator[str]:
    """Yield the lines of `path` until `process` exits. On a pipe, Snakemake would hang if this process were killed."""
    with path.open("rb") as stream:
        line, is_running = b"", True
        while is_running:
            is_running = process.poll() is None
            for chunk in stream:
                if (line := line + chunk).endswith(b"\n"):
                    yield line.decode(errors="replace")
                    line = b""
            if is_running:
                time.sleep(POLL_INTERVAL_S)
        if line:
            yield line.decode(errors="replace")


def _follow_events(path: Path, process: subprocess.Popen[bytes]) -> Iterator[Event]:
    for line in _follow_file(path, process):
        with suppress(json.JSONDecodeError):  # A full disk truncates a line.
            yield Event(*json.loads(line))


def _show_log(process: subprocess.Popen[bytes], *, event_path: Path, log_path: Path) -> int:
    """Show the whole log of `process` until it exits. Return its status, or 2 if it has reported an input error."""
    sys.stderr.writelines(_follow_file(log_path, process))
    has_input_error = any(event.kind == "input_error" for event in _follow_events(event_path, process))
    return 2 if has_input_error else process.wait()


def _show_events(process: subprocess.Popen[bytes], *, event_path: Path, log_path: Path) -> int:
    """Show the events of `process` until it exits. Return its status, or raise the `InputError` that it reported."""
    monitor = _RunMonitor()
    for event in _follow_events(event_path, process):
        monitor.handle_event(event)
    if monitor.input_errors:
        raise InputError("\n".join(dict.fromkeys(monitor.input_errors)).strip())
    if process.returncode and not monitor.has_started:
        lines = log_path.read_text(encoding="utf-8", errors="replace").splitlines()
        logger.error("\n".join(lines[-LOG_TAIL_LINES:]))
    return process.wait()


def _terminate_children(*_: object) -> None:
    """Handle SIGTERM. The jobs are terminated too, because Snakemake would wait for them."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal would re-enter the import.
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.terminate()
    raise KeyboardInterrupt


def _resolve_profiles(arguments: list[str]) -> list[str]:
    """Make `--profile slurm` in `arguments` name the bundled profile, unless the working directory has one."""
    if Path("slurm/config.yaml").exists():
        return arguments
    return [
        str(PIPELINE_DIRECTORY / "slurm") if (previous, argument) == ("--profile", "slurm") else argument
        for previous, argument in zip(["", *arguments], arguments, strict=False)
    ]


def _merge_config_files(arguments: list[str], *, first: list[Path], last: Path) -> list[str]:
    """Put the config files of `arguments` between `first` and `last`: Snakemake reads only its last `--configfile`."""
    tokens = [
        token
        for argument in arguments
        for token in (argument.split("=", 1) if argument.startswith("--configfile") else [argument])
    ]
    user_config_files, other_arguments, is_config = list[str](), list[str](), False
    for token in tokens:
        if token.startswith("-"):
            is_config = token in ("--configfile", "--configfiles")
        if not (is_config and token.startswith("-")):
            (user_config_files if is_config else other_arguments).append(token)
    return [*other_arguments, "--configfile", *map(str, first), *user_config_files, str(last)]


def _make_environment(results: Path) -> dict[str, str]:
    """Return Snakemake's environment. It cannot start without a writable cache directory, so `results` may hold it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "snakemake")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError as error:
        logger.warning("Cannot write to %s (%s): check HOME. Caching in %s instead.", cache, error.strerror, results)
        return os.environ | {"XDG_CACHE_HOME": str(results.absolute() / ".snakemake/cache")}
    return dict(os.environ)


def _log_job_errors(results: Path, *, start_time: float) -> None:
    """Log the exceptions in the job logs written after `start_time`. On a full disk, jobs cannot write their logs."""
    logs = [log for log in (results / "logs").rglob("*.log") if log.stat().st_mtime >= start_time]
    texts = (log.read_text(encoding="utf-8", errors="replace") for log in logs)
    last_lines = (line for text in texts for line in text.splitlines()[-1:])
    errors = [line for line in dict.fromkeys(last_lines) if re.search(r"Error: \S|disk is full", line)]
    if shutil.disk_usage(results).free < MIN_FREE_BYTES:
        errors.append(f"The disk is full: there is no space left for {results}.")
    for error in errors[-5:]:
        logger.error(error)
    logger.error("A job failed: see %s. The same command retries what is unfinished.", results / "logs")


def _run_process(command: list[str], *, results: Path, log_path: Path, lock: IO[bytes], is_verbose: bool) -> int:
    """Run `command` with its output in `log_path`, and return its status. `is_verbose` shows the whole log."""
    previous_handler = signal.signal(signal.SIGTERM, _terminate_children)
    try:
        with log_path.open("wb") as log, tempfile.NamedTemporaryFile(prefix="countihc-events-") as event_file:
            environment = _make_environment(results) | {EVENT_FILE_VARIABLE: event_file.name}
            with subprocess.Popen(
                command, stdout=log, stderr=log, pass_fds=[lock.fileno()], env=environment
            ) as process:
                show_output = _show_log if is_verbose else _show_events
                return show_output(process, event_path=Path(event_file.name), log_path=log_path)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def run_workflow(
    target: str,
    config: dict[str, Any],
    *,
    results: Path,
    cores: int | None,
    settings_files: list[Path],
    snakemake_arguments: list[str],
) -> int:
    """Run the rule `target` in `results`, and return the exit status. `config` overrides `settings_files`."""
    validate_output_directory(results, slide_directories=map(Path, config.get("slides", [])))
    lock = lock_output_directory(results, wait=True)
    assert lock
    with lock:
        log_path, options_path = results / "logs/snakemake.log", results.absolute() / STATE_DIRECTORY / "options.json"
        register_outputs(results, [log_path], inputs=[])
        log_path.parent.mkdir(exist_ok=True)
        write_text(options_path, json.dumps(config | {"results": ".", "root": str(Path.cwd()), "launched": True}))
        flags = set(snakemake_arguments)
        command = [sys.executable, "-P", str(Path(__file__).with_name("run_snakemake.py"))]
        # Without this option, `onstart` starts the worker pool if there are local jobs.
        if "slides" in config and not flags & (DRY_RUN_FLAGS | NON_LOCAL_FLAGS):
            command.append("--prefork")
        command += [target, "--snakefile", str(PIPELINE_DIRECTORY / "Snakefile")]
        command += ["--directory", str(results.absolute()), "--cores", str(cores or os.process_cpu_count()), "--nolock"]
        command += _merge_config_files(_resolve_profiles(snakemake_arguments), first=settings_files, last=options_path)
        start_time = time.time()
        status = _run_process(
            command, results=results, log_path=log_path, lock=lock, is_verbose=bool(flags & VERBOSE_FLAGS)
        )
    if status in (0, 2):
        return status
    _log_job_errors(results, start_time=start_time)
    return 1
