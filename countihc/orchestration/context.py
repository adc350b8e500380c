"""The Snakefile's state: it plans the jobs, detects stale results, and guards the results directory."""

import logging
import math
import subprocess
import sys
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from countihc.config.settings import load_settings
from countihc.errors import TRAIN_EXTRA_MESSAGE, InputError
from countihc.io.files import compute_digest, compute_file_hash
from countihc.io.manifest import JobSignature, read_manifest
from countihc.io.output_directory import (
    COHORT_TABLES,
    HISTORY_DIRECTORY,
    MANIFEST_DIRECTORY,
    STATE_DIRECTORY,
    STUDY_FILENAME,
    lock_output_directory,
    register_outputs,
    validate_output_directory,
)
from countihc.io.transaction import finish_transaction
from countihc.orchestration import worker_pool
from countihc.orchestration.planner import Planner, read_last_run
from countihc.orchestration.scoring_plan import ScoringPlan
from countihc.orchestration.training_plan import TrainingPlan
from countihc.records.slide_record import get_record_path
from countihc.step_versions import get_version_tag
from countihc.steps.runner import RULES, SCORING_RULES, SCRIPT_PATH, TORCH_RULES
from countihc.study.call import StudyCall
from countihc.study.exports import clear_export
from countihc.study.legacy.recovery import recover_study
from countihc.study.run_plan import read_run_plan
from countihc.study.state import read_study
from countihc.text import log_study_notices

MAX_THREADS = {"tile": 8, "infer": 8, "score": 4, "fields": 2}
SLIDES_PER_CORE = 4  # With this many slides per core, few cores are idle while the last slides finish.

logger = logging.getLogger(__name__)


def make_job(step: str, **params: Any) -> JobSignature:
    """Return the key and version that the manifest of a job of `step` with `params` must have."""
    version = get_version_tag(step)
    return JobSignature(key=compute_digest(params | {"code": version}), code=version)


class WorkflowContext:
    """One Snakemake process. Only the main one reads the user's files; a cluster job reads the written run plan."""

    def __init__(
        self, config: Mapping[str, Any], *, is_main: bool, settings_files: Iterable[str] = (), is_dry_run: bool = False
    ) -> None:
        self.settings = load_settings(config)
        self.results, self.is_main, self.is_dry_run = Path(self.settings.results), is_main, is_dry_run
        self.has_cohort = True  # If not, the demo cohort is scored.
        self._has_started = False
        self._lock: IO[bytes] | None = None
        self._is_busy = False
        self._planner: Planner | None = None
        self._plan: ScoringPlan | None = None
        if is_main:
            validate_output_directory(self.results, slide_directories=self._list_slide_inputs())
            # The stored results must not change between planning and running.
            if (self.results / STATE_DIRECTORY).is_dir():
                self._acquire_lock()
            if not self._is_busy:
                finish_transaction(self.results)
            self._last_run = read_last_run(self.results)
            study = read_study(self.results) or recover_study(self.results, self._last_run)
            self._study_call = StudyCall(study, config, [Path(name) for name in settings_files])
            self.settings, self.has_cohort = self._study_call.settings, bool(self._study_call.input_names)
        self.training = TrainingPlan(self.settings)
        if self.settings.slides and is_main:
            self.get_scoring_plan()

    def _list_slide_inputs(self) -> list[Path]:
        return [Path(self.settings.root, name) for name in self.settings.slides]

    def _acquire_lock(self) -> None:
        if not (self._lock or self._is_busy or self.settings.launched):
            self._lock = lock_output_directory(self.results, wait=False)
            self._is_busy = self._lock is None

    def get_scoring_plan(self, demo_sheet: str | None = None) -> ScoringPlan:
        """Return the plan of the cohort, or of `demo_sheet`. The first call builds it."""
        if self._plan:
            return self._plan
        if not self.is_main:
            self._plan = ScoringPlan(read_run_plan(self.results), self.results)
            return self._plan
        self._planner = Planner(
            self._study_call,
            self._last_run,
            demo_sheet=demo_sheet,
            trained=self.training.list_trained_models(),
            may_move_results=not (self.is_dry_run or self._is_busy),
        )
        self._plan = self._planner.plan
        log_study_notices(self._planner.notices)
        if self._has_started:
            self._planner.write_plan()
        return self._plan

    def start_run(self, rules: set[str], outputs: Iterable[str], *, uses_conda: bool) -> None:
        """Lock the results directory, register the `outputs` of the pending jobs of `rules`, and write the plan."""
        if rules & set(TORCH_RULES) and not uses_conda and not all(map(find_spec, ("torch", "timm", "onnxscript"))):
            raise InputError(f"Training {TRAIN_EXTRA_MESSAGE}")
        self._acquire_lock()
        if self._is_busy:
            raise InputError(f"Another run is using {self.results}. Run the same command when it has finished.")
        paths = [self.results / "logs", *map(Path, outputs)]
        if "demo" in rules:  # The jobs after this checkpoint are not known yet.
            tables = [f"{name}.{suffix}" for name in COHORT_TABLES for suffix in ("csv", "parquet")]
            paths += [self.results / name for name in ("slides", "report.html", *tables)]
        if "demo" in rules or self._planner:
            paths += [self.results / STUDY_FILENAME, self.results / HISTORY_DIRECTORY]
        register_outputs(self.results, paths, inputs=[*self._list_slide_inputs(), *self.training.list_label_sheets()])
        self._has_started = True
        if self._planner:
            self._planner.write_plan()

    def clear_exports(self, slugs: Iterable[str]) -> None:
        """Remove or back up the QuPath files of the slides `slugs`, whose `fields` jobs are about to run."""
        for slug in slugs:
            assert self._plan
            clear_export(self._plan.get_directory(slug), self._plan.run.slides[slug].export_name)

    def start_worker_pool(self, rules: set[str]) -> None:
        """Send the jobs of `rules` to the worker pool, except those that would use CUDA, which cannot be forked."""
        pooled_rules = rules & set(RULES)
        if "demo" in rules:
            pooled_rules |= set(SCORING_RULES)
        if pooled_rules & set(TORCH_RULES):
            from countihc.models.device import has_cuda

            if self.settings.gpus or has_cuda():
                pooled_rules -= set(TORCH_RULES)
        if pooled_rules:
            worker_pool.enable_pool(pooled_rules)

    def compute_thread_count(self, step: str, *, cores: int | None) -> int:
        """Return the threads of a large slide's job of `step`, on a machine with `cores`, or None on a cluster.

        Many slides finish sooner in parallel with few threads each than in sequence with many.
        """
        if not cores:
            return MAX_THREADS[step]
        assert self._plan
        large = [slug for slug, request in self._plan.run.slides.items() if not request.is_small]
        unfinished = [slug for slug in large if not get_record_path(self._plan.get_directory(slug), step).exists()]
        return min(MAX_THREADS[step], cores, math.ceil(SLIDES_PER_CORE * cores / max(1, len(unfinished or large))))

    def get_manifest_path(self, name: str) -> Path:
        """Return the path of the manifest `name`, for a job that has no slide record."""
        return self.results / MANIFEST_DIRECTORY / f"{name}.json"

    def is_stale(self, name: str, job: JobSignature, output: Path) -> bool:
        """Return whether the result with the manifest `name` is corrupt, or has another key than `job`.

        An `output` that exists without a manifest is stale too, as is a report whose run plan cannot be read.
        """
        path = self.get_manifest_path(name)
        if not (path.exists() or output.exists()):
            return False
        if name == "report" and self._last_run is None:
            return True
        manifest = read_manifest(path)
        return not manifest or manifest.key != job.key or bool(manifest.find_corrupt_files(self.results))

    def make_report_job(self) -> JobSignature:
        """Return the job of the rule `report`."""
        assert self._plan
        return make_job("report", run_key=self._plan.run.key)

    def make_calibration_job(self) -> JobSignature:
        """Return the job of the rule `calibrate`."""
        assert self._plan
        if not self.settings.calibrate:
            raise InputError("To calibrate, set `calibrate` to true, and give the sheet as `slides`.")
        rows = [request.entry.extra for request in self._plan.run.slides.values()]
        label_hashes = [
            compute_file_hash(Path(row[name])) for row in rows for name in ("points", "marked") if row.get(name)
        ]
        return make_job("calibrate", run_key=self._plan.run.key, depends_on=compute_digest(label_hashes))

    def make_comparison_job(self, rule: str) -> JobSignature:
        """Return the job of `rule`, which is `compare` or `crossvalidate`."""
        return make_job("compare", sets=self.settings.compare.sets, depends_on=self.training.compared[rule])

    def write_partial_report(self) -> None:
        """Write the tables after a job has failed, with a `failed` row for each unfinished slide."""
        if self._plan:
            options = ["--results", str(self.results), "--run-key", self._plan.run.key]
            options += ["--job", self.make_report_job().model_dump_json()]
            subprocess.run([sys.executable, "-P", SCRIPT_PATH, "report", *options], check=False)


def remove_empty_logs(logs: Iterable[str]) -> None:
    """Remove the empty files among `logs`. Four for each slide would count against a cluster's file quota."""
    for log in map(Path, logs):
        if log.is_file() and not log.stat().st_size:
            log.unlink()
