"""One state of a run's inputs. It is written as the run starts, and every job reads it in place of the user's files."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from countihc.cohort.sample_sheet import SampleSheetRow
from countihc.config.settings import Settings
from countihc.errors import DamagedError, InputError, NewerFormatError
from countihc.io.files import compute_digest, read_json, write_json
from countihc.io.manifest import FrozenModel
from countihc.io.output_directory import RUN_PLAN_PATH, STATE_DIRECTORY
from countihc.records.slide_record import GEOJSON_FILENAME, SlideRecord
from countihc.review.corrections import Review
from countihc.review.decisions import Decision
from countihc.slides.fingerprint import FingerprintCache

INPUT_COPY_DIRECTORY = f"{STATE_DIRECTORY}/outlines"


def compute_input_hash(fingerprint: str | None, hashes: dict[str, str | None]) -> str:
    """Return a hash of a slide's `fingerprint`, and the `hashes` of its annotations and map."""
    return compute_digest([fingerprint, hashes])


class SlideJob(FrozenModel):
    """A row of the cohort, and the jobs that the run plans for it."""

    entry: SampleSheetRow
    model: Path | None
    awaits_training: bool
    is_small: bool
    params: dict[str, dict[str, Any]]  # By step.
    steps: list[str]  # Those that may run. The others' stored results are kept as they are.
    away: tuple[str, str] | None  # The status and reason of a counted slide whose file or model cannot be read now.
    decision: Decision | None
    review: Review = Review()
    core_cases: dict[str, str] = {}  # From its map, so that a TMA's cases have their rows even if it is not counted.
    content_hash: str | None = None  # The fingerprint differs from this only for a large file that 0.7.0 counted.
    timed_hash: str | None = None  # The same with the time of a large file.
    retained_steps: list[str] = []  # Those whose stored results are an earlier release's or model's, until a recount.
    has_earliest_counts: bool = False  # Whether it keeps the counts of a release before 0.7.0, for which no job runs.
    has_mixed_models: bool = False  # Whether other slides of its marker have another model.
    has_new_scene_layout: bool = False  # Whether its scenes may have moved since release 0.7.0 counted it.
    export_name: str = GEOJSON_FILENAME
    review_directory: str | None = None  # In `review/slides/`. Release 0.7.0 used the slug.
    predecessors: list[str] = []  # The review directories of other files or markers that had this slide's ID.
    action_ids: list[str] = []  # Of every action that a run has seen, so that a lost file shows.

    @property
    def fingerprint(self) -> str | None:
        """The identity of the slide's content, to which its results and signatures refer."""
        fingerprint: str | None = self.params["tile"]["fingerprint"]
        return fingerprint

    @property
    def model_key(self) -> str | None:
        """The name and hash of the slide's model."""
        key: str | None = self.params["tile"]["depends_on"]["model"]
        return key

    def find_content_hash(self, fingerprints: FingerprintCache) -> str | None:
        """Return the content hash of the slide's file, or None if it is unavailable or not the planned one."""
        with suppress(OSError):
            content_hash = fingerprints.compute_content_hash(self.entry.path)
            if (
                content_hash == self.content_hash
                or fingerprints.compute_content_hash(self.entry.path, include_mtime=True) == self.fingerprint
            ):
                return content_hash
        return None

    @property
    def review_name(self) -> str:
        """The name of the slide's directory in `review/slides/`."""
        return self.review_directory or self.entry.slug

    def compute_step_key(self, step: str) -> str:
        """Return the digest of the params of `step`."""
        return compute_digest(self.params[step])

    def is_met_by(self, record: SlideRecord | None, steps: Sequence[str]) -> bool:
        """Return whether `record` holds the results of `steps`, with the planned params."""
        return record is not None and all(
            step in record.steps and record.steps[step].key == self.compute_step_key(step) for step in steps
        )

    @property
    def input_hash(self) -> str:
        """A hash of the slide's file, annotations and map, to which a reviewer's corrections refer."""
        layout = {"scenes": "positioned"} if self.has_new_scene_layout else {}
        return compute_input_hash(self.fingerprint, self.params["score"]["hashes"] | layout)

    def get_copy_paths(self, results: Path) -> dict[str, Path]:
        """Return the paths in `results` of the run's copies of the slide's readable `regions` and `core_map`."""
        named, hashes = {"regions": self.entry.regions, "core_map": self.entry.core_map}, self.params["score"]["hashes"]
        return {
            name: results / INPUT_COPY_DIRECTORY / hashes[name] / path.name
            for name, path in named.items()
            if path and not hashes[name].startswith("unreadable")
        }


class RunPlan(FrozenModel):
    """The settings, and the slides by slug. `key` is a digest of all that the tables depend on."""

    key: str
    settings: Settings
    slides: dict[str, SlideJob]
    unmatched_reviews: list[str] = []  # The directories of `review/slides/` that belong to no row.
    is_update: bool = False


def write_run_plan(run: RunPlan, results: Path) -> None:
    """Write `run` into `results`."""
    write_json(results / RUN_PLAN_PATH, run.model_dump(mode="json"), indent=None)


def read_run_plan(results: Path, *, key: str | None = None) -> RunPlan:
    """Read the latest run plan in `results`, which must have `key` if that is not None."""
    try:
        run = RunPlan.model_validate(read_json(results / RUN_PLAN_PATH))
    except NewerFormatError:
        raise
    except FileNotFoundError, ValueError:
        raise DamagedError(
            f"{results / RUN_PLAN_PATH} is missing or damaged. "
            "Run `countihc score` into this directory again: that rebuilds "
            "the file, and keeps every result and review."
        ) from None
    if key not in (None, run.key):
        raise InputError(f"{results} holds another run's plan. Snakemake must be run with its hooks.")
    return run
