"""Read the user's files and the study, once, into the plan of a run."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from countihc.cohort.sample_sheet import SampleSheetRow, read_cohort
from countihc.datasets.calibration_cohort import read_calibration_rows
from countihc.errors import DamagedError
from countihc.io.files import compute_digest, read_json, write_json
from countihc.io.output_directory import STATE_DIRECTORY
from countihc.orchestration.model_selection import ModelSelector, SelectedModel
from countihc.orchestration.requests import RequestBuilder
from countihc.orchestration.scoring_plan import ScoringPlan, hash_input_file
from countihc.records.slide_record import read_optional_record
from countihc.slides.fingerprint import FingerprintCache
from countihc.study.call import StudyCall
from countihc.study.identity import SlideIdentifier, SlideIdentity
from countihc.study.matching import Match, ReviewMatcher
from countihc.study.notices import describe_plan
from countihc.study.run_plan import RunPlan, SlideJob, read_run_plan
from countihc.study.state import Study, write_study
from countihc.study.stored_results import move_slide_directories
from countihc.text import format_list

FINGERPRINTS_PATH = f"{STATE_DIRECTORY}/fingerprints.json"


def read_last_run(results: Path) -> RunPlan | None:
    """Return the last run in `results`, or None if there is none that can be read."""
    try:
        return read_run_plan(results)
    except DamagedError:
        return None


def _mark_mixed_models(requests: dict[str, SlideJob]) -> dict[str, SlideJob]:
    keys = defaultdict(set)
    for request in requests.values():
        keys[request.entry.marker].add(request.model_key)
    mixed_markers = {marker for marker, model_keys in keys.items() if len(model_keys - {None}) > 1}
    return {
        slug: request.model_copy(update={"has_mixed_models": True})
        if request.entry.marker in mixed_markers
        else request
        for slug, request in requests.items()
    }


class Planner:
    """Plans a `study_call` on a study. For an `update`, it reads only the `last_run` and `review/`."""

    def __init__(
        self,
        study_call: StudyCall,
        last_run: RunPlan | None,
        *,
        demo_sheet: str | None = None,
        trained: Mapping[str, SelectedModel] | None = None,
        may_move_results: bool = False,
    ) -> None:
        self.study_call, self.results, self.is_update = study_call, study_call.results, study_call.settings.update
        self.last_run = (last_run or read_run_plan(self.results)) if self.is_update else last_run
        self.settings = study_call.settings
        if self.is_update and self.last_run:
            self.settings = self.last_run.settings.model_copy(update={"recount": False})
        self.fingerprints = FingerprintCache()
        with suppress(FileNotFoundError, ValueError):
            self.fingerprints = FingerprintCache(read_json(self.results / FINGERPRINTS_PATH))
        self.matcher = ReviewMatcher(self.results, self.last_run)
        self.builder = RequestBuilder(self.results, self.settings, self.last_run, self.matcher)
        self.study, self.notices = study_call.earlier, list[str]()
        self.models: ModelSelector | None = None
        if self.is_update and self.last_run:
            requests = self.builder.update_requests(self.fingerprints)
        else:
            pinned = {} if self.settings.recount else study_call.earlier.models
            self.models = ModelSelector(self.settings, trained, pinned=pinned)
            input_names = [str(Path(demo_sheet).absolute())] if demo_sheet else study_call.input_names
            requests = self._plan_requests(input_names, self.models, may_move_results=may_move_results)
            self.study = replace(self.study, models=self.models.pinned)
        run = self._build_run(requests)
        self.plan = ScoringPlan(run, self.results, modified_slugs=self.builder.modified_slugs)
        if self.models:
            bundled_keys = {name: model.key for name, model in self.models.bundled.items()}
            self.notices += describe_plan(run, self.study.models, bundled_keys, self.matcher)

    def _read_entries(self, input_names: list[str], identifier: SlideIdentifier) -> list[SampleSheetRow]:
        """Return the entries of the call's inputs and of the study's other ones, and note those inputs in the study."""
        study_call, settings = self.study_call, self.settings
        if settings.calibrate:
            rows = [
                row for name in input_names for row in read_calibration_rows(name, marker=settings.marker or "ki67")
            ]
            return read_cohort([(row, settings) for row in rows])
        provided = study_call.read_inputs(input_names)
        entries = read_cohort(study_call.pair_rows(provided))
        retained = study_call.retain_inputs(provided, entries, self.fingerprints, identifier.contents_by_path)
        self.study = Study(study_call.shared_config, retained | provided, settings_files=study_call.settings_files)
        self.notices += dict.fromkeys(line for name in input_names for line in study_call.describe_settings(name))
        if not retained:
            return entries
        self.notices.append(study_call.describe_retained_inputs(retained))
        return read_cohort(study_call.pair_rows(self.study.inputs))

    def _plan_requests(
        self, input_names: list[str], models: ModelSelector, *, may_move_results: bool
    ) -> dict[str, SlideJob]:
        owners = list(self.matcher.stored_owners.values())
        identifier = SlideIdentifier(self.results, self.fingerprints, self.last_run, owners)
        hash_file = cache(hash_input_file)
        slides = [
            identifier.identify_slide(
                entry, {"regions": hash_file(entry.regions), "core_map": hash_file(entry.core_map)}
            )
            for entry in self._read_entries(input_names, identifier)
        ]
        matches = self.matcher.match_slides(slides)
        annotation_paths = {path.resolve() for slide in slides if (path := slide.entry.regions)}
        # The result that a decision refers to has to be read before its directory moves.
        presentations = self.builder.read_presentations(slides, matches)
        if may_move_results:
            self._move_renamed_results(slides, matches, annotation_paths)
        requests = {
            (slug := slide.entry.slug): self.builder.build_request(
                slide, matches[slug], models, presentations.get(slug), annotation_paths
            )
            for slide in slides
        }
        return _mark_mixed_models(requests)

    def _move_renamed_results(
        self, slides: list[SlideIdentity], matches: dict[str, Match], annotation_paths: set[Path]
    ) -> None:
        """Give each slide whose ID has changed its stored results, unless that would move an annotation file."""
        slides_directory, sources = self.results / "slides", dict[str, str]()
        input_directories, renames = {path.parent for path in annotation_paths}, list[str]()
        for slide in slides:
            slug, previous = slide.entry.slug, matches[slide.entry.slug].known
            if not (previous and previous.request) or (source := previous.request.entry.slug) == slug:
                continue
            directories = [slides_directory / name for name in (source, slug)]
            record = read_optional_record(directories[0], "tile")
            is_stored = record is not None and record.fingerprint == slide.fingerprint
            if is_stored and not input_directories & {directory.resolve() for directory in directories}:
                sources[slug] = source
                renames.append(f"{previous.request.entry.slide_id} to {slide.entry.slide_id}")
        move_slide_directories(slides_directory, sources)
        if renames:
            self.notices.append(
                f"Renamed {format_list(renames)}. Results and review follow the file, "
                "while the lists of changes compare rows by ID."
            )

    def _build_run(self, requests: dict[str, SlideJob]) -> RunPlan:
        unmatched = self.matcher.list_unmatched_directories(list(requests.values()))
        reported = self.settings.model_dump(mode="json", include={"markers", "scoring", "regions", "inference"})
        slide_keys = [
            [repr(request.entry), request.params, request.away, request.review.key, request.action_ids]
            for request in requests.values()
        ]
        # Nothing is stored unless a job runs, so all of the study's persistent state is part of the key.
        options = {name: study_input.options for name, study_input in self.study.inputs.items()}
        study_state = [self.study.settings, options, self.study.models, self.study.settings_files]
        file_states = [[request.timed_hash, request.export_name] for request in requests.values()]
        key = compute_digest([reported, slide_keys, study_state, file_states, unmatched])
        return RunPlan(
            key=key, settings=self.settings, slides=requests, unmatched_reviews=unmatched, is_update=self.is_update
        )

    def write_plan(self) -> None:
        """Write the run plan, and the state that the next run needs."""
        self.builder.store_reviews(self.plan.run.slides)
        if self.models:
            self.models.copy_bundled_models()
            write_json(self.results / FINGERPRINTS_PATH, self.fingerprints.used_hashes)
        write_study(self.study, self.results)
        self.plan.write_plan()
