"""Storing an edit: it is validated against the latest events and written under one inter-process lock."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from countihc.errors import InputError
from countihc.io.output_directory import STATE
from countihc.qc.messages import adapt_refusal_to_viewer
from countihc.review import edits
from countihc.review.edits import AnyEdit
from countihc.viewer.cohort import Cohort
from countihc.viewer.conflicts import find_unseen_events, require_confirmation, validate_view
from countihc.viewer.edit_requests import EditRequest, make_edit
from countihc.viewer.session import SlideSession, Snapshot
from countihc.viewer.timeline import Timeline


@dataclass(frozen=True)
class EditResponse:
    """The ID of a stored event, and a message if its effect may not be visible on the page."""

    event_id: str
    message: str | None


@contextmanager
def hold_lock(output_directory: Path, name: str) -> Iterator[None]:
    """Hold the lock called `name` in `output_directory`, against other threads and other viewer processes."""
    with (output_directory / STATE / f"{name}.lock").open("ab") as lock_file:
        with suppress(OSError):  # Without locks, only events that are concurrent can miss a conflict.
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


def _make_message(edit: AnyEdit, timeline: Timeline, after: Snapshot) -> str | None:
    before, root_edit = timeline.snapshot, timeline.get_root_edit(edit)
    if not (isinstance(edit, edits.Undo) or before.is_for_cohort(edit)):
        return None
    sentences = [f"{timeline.describe_edit(edit)}."]
    if isinstance(edit, edits.Undo) and before.review == after.review:
        sentences.append("This slide's result is the same, since other actions decide it.")
    elif isinstance(root_edit, edits.Choose) and after.review.corrections.checked_areas:
        sentences.append("Checked areas keep their cells.")
    return " ".join(sentences)


def apply_edit_request(edit_request: EditRequest, *, cohort: Cohort, session: SlideSession) -> EditResponse:
    """Store the edit in `edit_request` for `session` of `cohort`. Raises `InputError` or `ConflictError`."""
    reviewer = edit_request.reviewer or cohort.default_reviewer
    with hold_lock(cohort.output_directory, "review"):
        before = session.read_snapshot()
        timeline = Timeline(before, session.job)
        edit = make_edit(edit_request, session, timeline, reviewer=reviewer)
        unseen_events = find_unseen_events(timeline, edit_request.seen_event_ids, reviewer=reviewer)
        if edit_request.seen_event_ids is not None:
            validate_view(edit, unseen_events, timeline)
        after = session.preview_edit(before, edit, reviewer=reviewer)
        # An undo is always accepted, so that every earlier state is reachable.
        if after.outcome.error and not (before.outcome.error or isinstance(edit, edits.Undo)):
            raise InputError(adapt_refusal_to_viewer(after.outcome.error.reason))
        require_confirmation(
            edit,
            after,
            cohort=cohort,
            session=session,
            timeline=timeline,
            unseen_events=unseen_events,
            reviewer=reviewer,
            confirmation=edit_request.confirmation,
        )
        event = session.store_edit(edit, after, reviewer=reviewer)
    return EditResponse(event.id, _make_message(edit, timeline, after))
