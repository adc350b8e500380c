"""Build each slide's request: the params of its steps, which of them may run, and its review."""

from functools import cache
from pathlib import Path
from typing import Any

from countihc.config.settings import Settings
from countihc.errors import InputError
from countihc.io.files import read_json, write_json
from countihc.io.output_directory import get_slide_directory
from countihc.io.tables.reader import escape_surrogates
from countihc.orchestration.model_selection import ModelSelector, SelectedModel
from countihc.records.slide_record import PIXEL_STEPS, RESCORING_STEPS, STEPS, read_optional_record
from countihc.report.build import build_slide_result
from countihc.review.decisions import (
    Decision,
    PresentedResult,
    bind_decision,
    compute_annotations_key,
    compute_scoring_hash,
)
from countihc.review.event_log import REVIEW_DIRECTORY
from countihc.review.parameters import ScoringParameters
from countihc.slides.fingerprint import FingerprintCache
from countihc.slides.formats import list_companion_files
from countihc.step_versions import get_version_tag
from countihc.study.exports import choose_export_name
from countihc.study.identity import SlideIdentity
from countihc.study.legacy.counts import has_earliest_counts, will_move_scenes
from countihc.study.matching import Match, ReviewMatcher
from countihc.study.reviews import COHORT_PREFIX, Reviews
from countihc.study.run_plan import RunPlan, SlideJob
from countihc.study.stored_results import Params, adopt_stored_versions, read_valid_record
from countihc.tma.core_map import read_core_map

MAX_SMALL_SLIDE_BYTES = 8_000_000
DECISIONS_PATH = f"{REVIEW_DIRECTORY}/sheet.json"


def _is_small(path: Path) -> bool:
    """Return whether the slide at `path` is too small to benefit from several threads."""
    try:
        return path.stat().st_size < MAX_SMALL_SLIDE_BYTES and not list_companion_files(path)
    except OSError:
        return True


def _read_core_cases(path: Path | None) -> dict[str, str]:
    """Return the case of each core of a map. One that cannot be read has none here: its slide's job says why."""
    try:
        return read_core_map(path).case_ids if path else {}
    except InputError:
        return {}


def _has_nuclei(directory: Path) -> bool:
    return all(read_valid_record(directory, step) for step in PIXEL_STEPS)


def _has_planned_nuclei(request: SlideJob, directory: Path) -> bool:
    """Return whether `directory` holds valid nuclei that were detected with the params of `request`."""
    return request.is_met_by(read_optional_record(directory, "infer"), PIXEL_STEPS) and _has_nuclei(directory)


def _add_versions(**params: dict[str, Any]) -> Params:
    return {step: step_params | {"code": get_version_tag(step)} for step, step_params in params.items()}


def _read_decisions(results: Path) -> dict[str, Decision]:
    path = results / DECISIONS_PATH
    try:
        return {slug: Decision.model_validate(decision) for slug, decision in read_json(path)["slides"].items()}
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Remove it to tie each `review` cell to the result that is stored now."
        ) from None


class RequestBuilder:
    """Builds the requests of one run under `settings`, from what `results` holds of the `last_run`."""

    def __init__(self, results: Path, settings: Settings, last_run: RunPlan | None, matcher: ReviewMatcher) -> None:
        self.results, self.settings, self.last_run, self.matcher = results, settings, last_run, matcher
        self.decisions, self.reviews = _read_decisions(results), Reviews(results)
        self.read_core_cases = cache(_read_core_cases)
        self.modified_slugs: set[str] = set()
        self._copied_reviews: dict[str, str] = {}  # The source of each review directory that starts as a copy.
        self._signed_findings = {
            request.review_name: presentation.finding_keys
            for request in (last_run.slides.values() if last_run else ())
            if (signature := request.review.signature) and signature.doubts is None
            if (presentation := self._read_presentation(request))
        }

    def _get_directory(self, slug: str) -> Path:
        return get_slide_directory(self.results, slug)

    def _read_presentation(self, request: SlideJob) -> PresentedResult | None:
        """Return the stored result of a `request` of the last run, as that run presented it."""
        record = read_optional_record(self._get_directory(request.entry.slug), "score")
        if not (record and self.last_run and record.fingerprint == request.fingerprint):
            return None
        return build_slide_result(request, record, self.last_run.settings).presentation

    def read_presentations(self, slides: list[SlideIdentity], matches: dict[str, Match]) -> dict[str, PresentedResult]:
        """Return, by slug, the stored result of each of the `slides` that has a `review` cell."""
        presentations = {}
        for slug in (slide.entry.slug for slide in slides if slide.entry.review):
            previous = matches[slug].known
            last = (previous and previous.request) or (self.last_run.slides.get(slug) if self.last_run else None)
            if last and (presentation := self._read_presentation(last)):
                presentations[slug] = presentation
        return presentations

    def _build_pixel_params(
        self, slide: SlideIdentity, model_key: str | None, no_model: str | None, *, is_absent: bool
    ) -> Params:
        """Return the params of the steps that read the slide's pixels and find its nuclei."""
        entry, inference = slide.entry, self.settings.inference
        pattern = self.settings.markers[entry.marker].pattern
        image: dict[str, Any] = {"fingerprint": slide.fingerprint, "mpp": entry.mpp}
        # The reason why a file cannot be read names its path.
        absent = {"absent": escape_surrogates(entry.path)} if is_absent else {}
        tiling_params = {"mpp_from_sheet": entry.mpp_from_sheet, "tile_px": inference.tile_px, "pattern": pattern}
        return _add_versions(
            tile=image | tiling_params | {"no_model": no_model, "depends_on": {"model": model_key, **absent}},
            infer=image | {"device": inference.device, "pattern": pattern},
        )

    def _list_action_ids(self, request: SlideJob, last: SlideJob | None) -> list[str]:
        """Return the IDs of the actions that are stored now, or that the `last` request had seen."""
        stored_ids, seen_ids = set(self.reviews.list_action_ids(request)), set(last.action_ids if last else ())
        # A marker's choice that is made after its file was reported lost replaces that file.
        if last and any(action_id.startswith(COHORT_PREFIX) for action_id in stored_ids - seen_ids):
            seen_ids -= {action_id for action_id in last.review.missing_actions if action_id.startswith(COHORT_PREFIX)}
        return sorted(stored_ids | seen_ids)

    def _add_review(self, request: SlideJob, last: SlideJob | None, stored: PresentedResult | None) -> SlideJob:
        """Return `request` with its review and decision, and with the params and kept steps that follow from them."""
        entry, hashes = request.entry, request.params["score"]["hashes"]
        source_name = self._copied_reviews.get(request.review_name, request.review_name)
        source = request.model_copy(update={"review_directory": source_name})
        action_ids = self._list_action_ids(source, last)
        review = self.reviews.get_review(source.model_copy(update={"action_ids": action_ids}))
        if review.signature and review.signature.doubts is None:
            signature = review.signature.model_copy(update={"doubts": self._signed_findings.get(source_name)})
            review = review.model_copy(update={"signature": signature})
        method, corrections = ScoringParameters.from_row(entry, self.settings), review.corrections
        export_params = {"origin": self.settings.regions.origin, "qupath_cells": self.settings.qupath_cells}
        params = {step: request.params[step] for step in PIXEL_STEPS} | _add_versions(
            score={"hashes": hashes, "method": method.model_dump(mode="json"), "depends_on": corrections.key},
            fields={"fingerprint": request.fingerprint, "mpp": entry.mpp} | export_params,
        )
        is_recount = self.settings.recount and not request.away
        params, retained_steps = adopt_stored_versions(params, self._get_directory(entry.slug), is_recount=is_recount)
        decision = None
        if entry.review:
            scored_by = compute_annotations_key(
                hashes, method.apply_overrides(corrections.choices), corrections.signed_key
            )
            planned = compute_scoring_hash(
                fingerprint=request.fingerprint, model=request.model_key, outlines_key=scored_by
            )
            earlier = self.decisions.get(last.entry.slug if last else entry.slug)
            decision = bind_decision(
                entry.review, previous=earlier, stored=stored, planned_hash=planned, marker=entry.marker
            )
        fields = {"params": params, "retained_steps": retained_steps, "review": review, "decision": decision}
        return request.model_copy(update=fields | {"action_ids": action_ids})

    def build_request(
        self,
        slide: SlideIdentity,
        match: Match,
        models: ModelSelector,
        stored: PresentedResult | None,
        annotation_paths: set[Path],
    ) -> SlideJob:
        """Return the request for `slide`. `stored` is its last result, and `annotation_paths` are the cohort's."""
        entry, directory = slide.entry, self._get_directory(slide.entry.slug)
        model, no_model = None, None
        try:
            model = models.select_model(entry)
        except InputError as error:
            no_model = str(error)
        if match.copied_from:
            self._copied_reviews[match.directory_name] = match.copied_from.directory_name
        last = match.known.request if match.known else None
        problem = ("no_model", no_model) if no_model else slide.read_error and ("unreadable", slide.read_error)
        inferred = read_optional_record(directory, "infer") if problem else None
        # A job would first delete what is stored, so none that needs the missing file or model may run.
        unavailable = problem if problem and inferred and inferred.inference else None
        is_absent = bool(slide.read_error and not unavailable)
        pixel_params = self._build_pixel_params(slide, model.key if model else None, no_model, is_absent=is_absent)
        has_new_scene_layout = bool(last and last.has_new_scene_layout) or (
            not unavailable and will_move_scenes(directory, pixel_params["tile"], is_recount=self.settings.recount)
        )
        request = SlideJob(
            entry=entry,
            model=model.directory if model else None,
            awaits_training=bool(model and model.awaits_training),
            is_small=_is_small(entry.path),
            params=pixel_params | {"score": {"hashes": slide.hashes}},
            steps=[],
            away=unavailable,
            decision=None,
            core_cases=self.read_core_cases(entry.core_map),
            content_hash=None if is_absent else slide.content_hash,
            timed_hash=slide.timed_hash,
            export_name=choose_export_name(directory, annotation_paths),
            review_directory=match.directory_name,
            predecessors=match.predecessors,
            has_new_scene_layout=has_new_scene_layout,
        )
        request = self._select_steps(self._add_review(request, last, stored), slide, model)
        is_same_file = last and last.entry.path == entry.path and last.timed_hash
        if last and is_same_file and last.timed_hash != slide.timed_hash and "tile" in request.steps:
            self.modified_slugs.add(entry.slug)
        return request

    def _select_steps(self, request: SlideJob, slide: SlideIdentity, model: SelectedModel | None) -> SlideJob:
        """Return `request` with the steps that may run. The others' stored results stay as they are."""
        directory = self._get_directory(request.entry.slug)
        is_recount = self.settings.recount and not request.away
        if not (is_recount or request.retained_steps or request.review.corrections.key):
            record, method = (
                read_optional_record(directory, "score"),
                ScoringParameters.from_row(request.entry, self.settings),
            )
            if has_earliest_counts(record, slide, method, request.model_key):
                return request.model_copy(update={"has_earliest_counts": True, "retained_steps": list(STEPS)})
        steps: tuple[str, ...] = STEPS
        if model and model.unavailable_reason:
            if not _has_planned_nuclei(request, directory):
                return request.model_copy(update={"away": ("no_model", model.unavailable_reason), "retained_steps": []})
            request = request.model_copy(
                update={"retained_steps": list(dict.fromkeys([*PIXEL_STEPS, *request.retained_steps]))}
            )
        elif request.away:
            inferred = read_optional_record(directory, "infer")
            # What is stored may be another slide's. It stays, in case the row is corrected.
            if not (model and inferred and inferred.fingerprint == request.fingerprint and _has_nuclei(directory)):
                return request.model_copy(update={"retained_steps": []})
            steps = RESCORING_STEPS
        return request.model_copy(update={"steps": [step for step in steps if step not in request.retained_steps]})

    def update_requests(self, fingerprints: FingerprintCache) -> dict[str, SlideJob]:
        """Return the last run's requests with each review as it is now. A slide may be scored again, and no more."""
        assert self.last_run
        return {slug: self._update_request(last, fingerprints) for slug, last in self.last_run.slides.items()}

    def _update_request(self, last: SlideJob, fingerprints: FingerprintCache) -> SlideJob:
        entry, directory = last.entry, self._get_directory(last.entry.slug)
        request = self._add_review(last, last, self._read_presentation(last) if entry.review else None)
        if last.has_earliest_counts or (last.away and not (last.steps or last.retained_steps)):
            return request.model_copy(update={"retained_steps": last.retained_steps})
        steps = [step for step in RESCORING_STEPS if step not in request.retained_steps]
        if last.away:
            return request.model_copy(update={"steps": steps})
        is_current = request.is_met_by(read_optional_record(directory, "fields"), STEPS)
        if is_current or not _has_planned_nuclei(request, directory):
            return request.model_copy(update={"steps": []})
        content_hash = request.find_content_hash(fingerprints)
        is_unavailable = last.fingerprint and not content_hash
        unavailable = (
            ("unreadable", f"{escape_surrogates(entry.path)} is away, or has changed since it was counted.")
            if is_unavailable
            else None
        )
        return request.model_copy(
            update={"steps": steps, "away": unavailable, "content_hash": content_hash or last.content_hash}
        )

    def store_reviews(self, requests: dict[str, SlideJob]) -> None:
        """Store each review directory's owner, and the result that each `review` cell of `requests` refers to."""
        for target_name, source_name in self._copied_reviews.items():
            self.matcher.copy_directory(source_name, target_name)
            if source_name in self._signed_findings:
                self._signed_findings[target_name] = self._signed_findings[source_name]
        self.matcher.write_owners(list(requests.values()), self._signed_findings)
        # A slide that is left out of one run keeps its decision.
        decisions = {slug: decision for slug, decision in self.decisions.items() if slug not in requests}
        decisions |= {slug: request.decision for slug, request in requests.items() if request.decision}
        if decisions != self.decisions:
            content = {slug: decision.model_dump(mode="json") for slug, decision in decisions.items()}
            write_json(self.results / DECISIONS_PATH, {"slides": content})
