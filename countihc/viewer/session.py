"""A slide that is open in the viewer: its stored nuclei, scored under its current review."""

import threading
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from countihc.errors import InputError, SlideError
from countihc.io.files import compute_digest
from countihc.io.output_directory import get_slide_directory
from countihc.records.slide_record import PIXEL_STEPS, ScoreMetadata, SlideRecord, read_optional_record
from countihc.report.build import build_slide_result, read_last_record
from countihc.review.corrections import Corrections, Review
from countihc.review.edits import AnyEdit, ReviewEvent, SetOverride, Undo
from countihc.review.event_log import EventLog
from countihc.review.parameters import ScoringParameters
from countihc.scoring.layout import SlideRegions
from countihc.scoring.legacy.rules import is_legacy_record
from countihc.scoring.results import SlideResult
from countihc.scoring.scorer import RegionFiles, Scorer, SlideCounts
from countihc.slides.fingerprint import FingerprintCache
from countihc.slides.reader import Slide, open_slide
from countihc.study.reviews import SlideHistory, compile_review
from countihc.study.run_plan import RunPlan, SlideJob

PENDING_ID = "pending"


@dataclass
class CountOutcome:
    """The outcome of counting under `corrections`: `counts` and later `final_metadata`, or else an `error`."""

    corrections: Corrections
    counts: SlideCounts | None = None
    final_metadata: ScoreMetadata | None = None
    error: SlideError | None = None


@dataclass(frozen=True)
class Snapshot:
    """A slide's events and the cohort's at one time, with the resulting review and counts."""

    events: list[ReviewEvent]
    cohort_events: list[ReviewEvent]
    review: Review
    outcome: CountOutcome

    def is_for_cohort(self, edit: AnyEdit) -> bool:
        """Return whether `edit` belongs in the cohort's event log."""
        if isinstance(edit, Undo):
            return any(event.id == edit.target for event in self.cohort_events)
        return isinstance(edit, SetOverride) and bool(edit.marker)


def _get_scoring_inputs(job: SlideJob) -> tuple[object, ...]:
    """Return the values of `job` that a `SlideSession` depends on."""
    step_params = [job.params[step] for step in PIXEL_STEPS]
    return job.entry, job.input_hash, job.away, job.review_name, job.predecessors, job.retained_steps, step_params


class SlideSession:
    """One slide of a run plan. It is thread-safe."""

    def __init__(self, output_directory: Path, slug: str, run: RunPlan, *, cohort_event_log: EventLog) -> None:
        self.output_directory, self.slug = output_directory, slug
        self.directory = get_slide_directory(output_directory, slug)
        self.job, self.settings = run.slides[slug], run.settings
        self.parameters = ScoringParameters.from_row(self.job.entry, run.settings)
        self.event_log = SlideHistory(output_directory, self.job)
        self.cohort_event_log = cohort_event_log
        infer_record = read_optional_record(self.directory, "infer")
        latest_record = read_last_record(output_directory, slug, self.job)
        if self.job.has_earliest_counts:
            raise InputError("A release before 0.7.0 counted this slide. To review it, score it with --recount.")
        # The directory of an unavailable slide may hold another slide's outputs.
        is_unavailable = self.job.away and latest_record.inference
        self.is_inferred = bool(infer_record and (is_unavailable or self.job.is_met_by(infer_record, PIXEL_STEPS)))
        self.record = infer_record if infer_record and self.is_inferred else latest_record
        # An earlier release's result is displayed as the tables have it, for as long as its corrections are the same.
        self._legacy_record = latest_record if is_legacy_record(latest_record) else None
        self._legacy_corrections = self.job.review.corrections
        # The page rebuilds its map when this digest changes.
        self.identity = compute_digest(
            [self.record.model_dump(mode="json"), self.parameters.model_dump(), self.job.input_hash]
        )
        self.loaded_nucleus_count = 0
        self._outcome: CountOutcome | None = None
        self._lock, self._file_lock = threading.RLock(), threading.Lock()

    def adopt_run(self, run: RunPlan) -> bool:
        """Take the slide's job from `run` if its scoring inputs are equal. Return whether the session can be reused."""
        current_job, new_job = self.job, run.slides[self.slug]
        if new_job is current_job and run.settings is self.settings:
            return self.is_inferred
        if _get_scoring_inputs(current_job) != _get_scoring_inputs(new_job) or run.settings != self.settings:
            return False
        self.job, self.settings = new_job, run.settings
        return self.is_inferred

    def open_file(self) -> Slide | None:
        """Open a new handle to the slide's file, or return None if it is unavailable or its content has changed."""
        entry = self.job.entry
        if not self.record.image or not self.job.find_content_hash(FingerprintCache()):
            return None
        try:
            slide = open_slide(entry.path, mpp=entry.mpp)
        except SlideError:
            return None
        # An earlier release may have laid out the file's scenes otherwise.
        return slide if (slide.width, slide.height) == (self.record.image.width, self.record.image.height) else None

    @cached_property
    def _file(self) -> Slide | None:
        return self.open_file()

    def get_file(self) -> Slide | None:
        """Return the cached result of `open_file`."""
        with self._file_lock:
            return self._file

    @cached_property
    def scorer(self) -> Scorer:
        """The slide's nuclei and mask. Use it only with the lock, or after `read_snapshot`."""
        entry, hashes = self.job.entry, self.job.params["score"]["hashes"]
        paths = {"regions": entry.regions, "core_map": entry.core_map}
        sources = RegionFiles(paths, self.job.get_copy_paths(self.output_directory), hashes)
        scorer = Scorer(self.directory, self.record, self.parameters, sources)
        self.loaded_nucleus_count = len(scorer.detections)
        return scorer

    def list_core_names(self, layout: SlideRegions) -> list[str]:
        """Return the valid core names: those in the core map, then the others in `layout`."""
        core_map = self.scorer.region_builder.core_map
        map_names = [position.name for position in core_map.positions] if core_map else []
        return list(dict.fromkeys([*map_names, *layout.cores]))

    def compute_revision(self) -> str:
        """Return a digest that changes with each event, and with each run that changes the slide."""
        parts = (
            len(self.event_log.list_ids()),
            len(self.cohort_event_log.list_ids()),
            self.identity,
            self.job.decision,
        )
        return compute_digest([str(part) for part in parts])

    def _compute_outcome(self, corrections: Corrections) -> CountOutcome:
        if self._outcome and self._outcome.corrections == corrections:
            return self._outcome
        if not self.record.inference:
            return CountOutcome(corrections)
        try:
            return CountOutcome(corrections, counts=self.scorer.count_slide(corrections))
        except SlideError as error:
            return CountOutcome(corrections, error=error)

    def _make_snapshot(self, events: list[ReviewEvent], cohort_events: list[ReviewEvent]) -> Snapshot:
        review = compile_review(self.job, events, cohort_events, stored_ids=self.event_log.list_ids())
        return Snapshot(events, cohort_events, review, self._compute_outcome(review.corrections))

    def read_snapshot(self) -> Snapshot:
        """Return the snapshot for the events that are currently stored."""
        with self._lock:
            snapshot = self._make_snapshot(self.event_log.read_events(), self.cohort_event_log.read_events())
            self._outcome = snapshot.outcome
            return snapshot

    def preview_edit(self, snapshot: Snapshot, edit: AnyEdit, *, reviewer: str) -> Snapshot:
        """Return `snapshot` with `edit` by `reviewer` applied. Nothing is stored, and tiles are unaffected."""
        pending_event = ReviewEvent(id=PENDING_ID, reviewer=reviewer, time="", basis=self.job.input_hash, change=edit)
        with self._lock:
            if snapshot.is_for_cohort(edit):
                return self._make_snapshot(snapshot.events, [*snapshot.cohort_events, pending_event])
            return self._make_snapshot([*snapshot.events, pending_event], snapshot.cohort_events)

    def store_edit(self, edit: AnyEdit, preview: Snapshot, *, reviewer: str) -> ReviewEvent:
        """Store `edit` by `reviewer`, and cache the counts of its `preview`."""
        event_log = self.cohort_event_log if preview.is_for_cohort(edit) else self.event_log
        with self._lock:
            event = event_log.add(edit, reviewer=reviewer, input_hash=self.job.input_hash)
            self._outcome = preview.outcome
            return event

    def get_latest_outcome(self) -> CountOutcome:
        """Return the cached outcome, without waiting for a count in progress."""
        return self._outcome or self.read_snapshot().outcome

    def build_result(self, snapshot: Snapshot, *, finish: bool) -> SlideResult:
        """Return the result of `snapshot`. Without `finish`, it may lack the hotspot and some QC findings."""
        outcome, job = snapshot.outcome, self.job.model_copy(update={"review": snapshot.review})
        if self._legacy_record and outcome.corrections == self._legacy_corrections:
            outcome.final_metadata = self._legacy_record.scored
            return build_slide_result(job, self._legacy_record, self.settings)
        record: SlideRecord = self.record.with_error(outcome.error) if outcome.error else self.record
        if outcome.counts:
            if finish and not outcome.final_metadata:
                outcome.final_metadata = self.scorer.complete_metadata(outcome.counts)
            record = record.with_parts(scored=outcome.final_metadata or outcome.counts.scored)
        return build_slide_result(job, record, self.settings, is_live=True)
