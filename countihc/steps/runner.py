"""Load and run the step of a rule."""

import errno
import importlib
import logging
import os
import shlex
import sys
from functools import cache
from pathlib import Path

from countihc.io.events import configure_logging, exit_on_input_error
from countihc.io.files import write_json
from countihc.io.manifest import JobSignature, make_manifest
from countihc.io.memory import reuse_freed_memory
from countihc.steps.options import Command

SLIDE_RULES = ("tile", "infer", "score", "fields")
SCORING_RULES = (*SLIDE_RULES, "report")
TEACHER_RULES = ("anchors", "admit", "sample", "embed", "statistics", "probe", "count", "rank")
TORCH_RULES = (*TEACHER_RULES, "agglomerate", "finetune", "export")
EVALUATION_RULES = ("calibrate", "evaluate", "validate", "compare", "crossvalidate")
RULES = ("demo", "simulate", *SCORING_RULES, *TORCH_RULES, *EVALUATION_RULES)
SCRIPT_PATH = Path(__file__).with_name("__main__.py")

logger = logging.getLogger(__name__)


def format_step_command(python: str = sys.executable) -> str:
    """Return the start of a rule's shell command, which runs this copy of the package with the interpreter `python`."""
    return shlex.join([python, "-I", "-S", str(SCRIPT_PATH)])


@cache
def load_command(rule: str) -> Command:
    """Import the module of `rule`, and return its command."""
    return Command(rule, getattr(importlib.import_module(f"countihc.steps.{rule}"), f"run_{rule}"))


def run_command(arguments: list[str]) -> int:
    """Run the rule that `arguments` start with, with the options that follow, and return the exit status."""
    rule, *options = arguments or [""]
    # A slide's messages stay in its log: a cohort would repeat each of them for every slide.
    configure_logging(send_events=rule not in SLIDE_RULES)
    if rule not in RULES:
        logger.error("The first argument must be one of these rules: %s.", ", ".join(RULES))
        return 2
    if rule in SCORING_RULES:
        reuse_freed_memory()
    try:
        with exit_on_input_error():
            load_command(rule).run(options)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        logger.error("The disk is full (%s)", os.strerror(error.errno))
        return 1
    return 0


def write_job_manifest(path: Path, job: JobSignature, outputs: list[Path]) -> None:
    """Write the manifest of `job` and its `outputs` to `path`, which is in a results directory's manifest directory."""
    files = [output for output in outputs if output != path]
    write_json(path, make_manifest(job, path.parents[2], files).model_dump())


def restart_with_torchrun(gpus: int) -> None:
    """If `gpus` is above 1, replace this process with torchrun, which runs the same command once for each GPU."""
    if gpus > 1 and "RANK" not in os.environ:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={gpus}"]
        step = [sys.executable, "-P", str(SCRIPT_PATH), *sys.argv[1:]]
        os.execv(sys.executable, [sys.executable, *torchrun, "--no-python", "--", *step])
