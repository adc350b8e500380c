"""Reading each slide's review from `review/`, where a directory belongs to one content and marker."""

from functools import cache
from pathlib import Path

from countihc.errors import DamagedError, NewerFormatError
from countihc.io.files import read_json
from countihc.io.manifest import FrozenModel
from countihc.review.corrections import UNREVIEWED, Review, replay_events
from countihc.review.edits import ReviewEvent, SetOverride, SignDecision, Undo
from countihc.review.event_log import REVIEW_DIRECTORY, EventLog
from countihc.study.run_plan import SlideJob

OWNER_FILENAME = "slide.json"
COHORT_PREFIX = "cohort/"


class ReviewOwner(FrozenModel):
    """The slide that a review directory belongs to. `variant` distinguishes the rows that share a file and a marker."""

    slide_id: str
    marker: str
    fingerprint: str | None
    content_hash: str | None
    variant: str
    predecessors: list[str] = []
    signed_finding_keys: list[str] | None = None  # For signatures of release 0.7.0, which recorded none.


def get_owner_path(results: Path, directory_name: str) -> Path:
    """Return the file that names the owner of `review/slides/<directory_name>`."""
    return results / REVIEW_DIRECTORY / "slides" / directory_name / OWNER_FILENAME


def read_owner(results: Path, directory_name: str) -> ReviewOwner | None:
    """Return the owner of a review directory, or None if its file is missing or damaged."""
    try:
        return ReviewOwner.model_validate(read_json(get_owner_path(results, directory_name)))
    except NewerFormatError:
        raise
    except FileNotFoundError, NotADirectoryError, ValueError:
        return None


def list_review_directories(results: Path) -> set[str]:
    """Return the names of the directories in `review/slides/`."""
    return {path.name for path in (results / REVIEW_DIRECTORY / "slides").glob("*") if path.is_dir()}


def _replace_decision_fields(action: ReviewEvent, **fields: object) -> ReviewEvent:
    return action.model_copy(update={"change": action.change.model_copy(update=fields)})


def _invalidate_action(action: ReviewEvent) -> ReviewEvent:
    """Return an action that was made on another file or marker, so that it holds for no result of this slide."""
    action = action.model_copy(update={"basis": ""})
    return _replace_decision_fields(action, code="-") if isinstance(action.change, SignDecision) else action


class SlideHistory(EventLog):
    """A slide's actions, after the stale ones of its predecessors, whose corrections a reviewer may choose to keep."""

    def __init__(self, results: Path, request: SlideJob) -> None:
        super().__init__(results, request.review_name)
        self.results, self.directory_name = results, request.review_name
        self.predecessors = [EventLog(results, name) for name in request.predecessors]

    def read_events(self) -> list[ReviewEvent]:
        """Return the actions, oldest first."""
        inherited = [action for history in self.predecessors for action in history.read_events()]
        stale = [_invalidate_action(action) for action in inherited if not isinstance(action.change, SetOverride)]
        return stale + [self._fill_signed_finding_keys(action) for action in super().read_events()]

    def _fill_signed_finding_keys(self, action: ReviewEvent) -> ReviewEvent:
        if not (isinstance(action.change, SignDecision) and action.change.doubts is None):
            return action
        owner = read_owner(self.results, self.directory_name)
        return _replace_decision_fields(action, doubts=owner and owner.signed_finding_keys)


def list_marker_action_ids(cohort_actions: list[ReviewEvent], marker: str) -> list[str]:
    """Return the prefixed IDs of the `cohort_actions` that apply to `marker`."""
    ids: list[str] = []
    for action in cohort_actions:
        change = action.change
        is_choice = isinstance(change, SetOverride) and change.marker == marker
        if is_choice or (isinstance(change, Undo) and change.target in ids):
            ids.append(action.id)
    return [COHORT_PREFIX + action_id for action_id in ids]


def find_missing_actions(request: SlideJob, slide_ids: list[str], cohort_actions: list[ReviewEvent]) -> list[str]:
    """Return the IDs that `request` lists and that are missing, and the other gaps in the numbers of `slide_ids`."""
    present = {*slide_ids, *(COHORT_PREFIX + action.id for action in cohort_actions)}
    missing = [action_id for action_id in request.action_ids if action_id not in present]
    known_ids = [action_id for action_id in (*slide_ids, *missing) if not action_id.startswith(COHORT_PREFIX)]
    numbers = {int(action_id.partition("-")[0]) for action_id in known_ids}
    gaps = [f"{number:06}" for number in range(1, len(numbers) + 1) if number not in numbers]
    return sorted(missing + gaps)


def compile_review(
    request: SlideJob, actions: list[ReviewEvent], cohort_actions: list[ReviewEvent], *, stored_ids: list[str]
) -> Review:
    """Return the review of `request` from its `actions` and the `cohort_actions`. Its directory has `stored_ids`."""
    review = replay_events(actions, cohort_actions, marker=request.entry.marker, input_hash=request.input_hash)
    return review.model_copy(update={"missing_actions": find_missing_actions(request, stored_ids, cohort_actions)})


class Reviews:
    """The reviews of a cohort's slides, as `review/` holds them now."""

    def __init__(self, results: Path) -> None:
        self.results = results
        self.directory_names = list_review_directories(results)
        self.cohort_actions = EventLog(results).read_events()
        self.list_marker_action_ids = cache(lambda marker: list_marker_action_ids(self.cohort_actions, marker))

    def list_action_ids(self, request: SlideJob) -> list[str]:
        """Return the IDs of the stored actions that apply to `request`."""
        has_directory = request.review_name in self.directory_names
        slide_ids = EventLog(self.results, request.review_name).list_ids() if has_directory else []
        return slide_ids + self.list_marker_action_ids(request.entry.marker)

    def get_review(self, request: SlideJob) -> Review:
        """Return the review of the slide of `request`."""
        has_directory = request.review_name in self.directory_names
        if not (has_directory or request.predecessors or request.action_ids or self.cohort_actions):
            return UNREVIEWED
        history = SlideHistory(self.results, request)
        try:
            return compile_review(request, history.read_events(), self.cohort_actions, stored_ids=history.list_ids())
        except DamagedError as error:
            return Review(damage=str(error))
