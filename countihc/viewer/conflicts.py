"""Detecting an edit's effects on other reviewers' work, which need confirmation before it is stored."""

from collections import Counter

from countihc.errors import InputError
from countihc.io.files import compute_digest
from countihc.report.build import build_slide_result, read_last_record
from countihc.review import edits
from countihc.review.corrections import Review, get_overrides
from countihc.review.decisions import compute_annotations_key
from countihc.review.edits import AnyEdit, ReviewEvent
from countihc.review.parameters import ScoringParameters
from countihc.study.reviews import Reviews
from countihc.study.run_plan import SlideJob
from countihc.viewer.cohort import Cohort
from countihc.viewer.session import SlideSession, Snapshot
from countihc.viewer.timeline import Timeline, do_edits_overlap

MAX_LISTED_EVENTS = 5


class ConflictError(InputError):
    """An edit conflicts with other events and was not stored. It may be resent with `confirmation`, if set."""

    def __init__(self, message: str, *, confirmation: str | None = None) -> None:
        super().__init__(message)
        self.confirmation = confirmation


def _format_events(events: list[ReviewEvent], timeline: Timeline) -> str:
    lines = [f"{event.reviewer}: {timeline.describe_edit(event.change)}" for event in events[-MAX_LISTED_EVENTS:]]
    hidden_count = len(events) - len(lines)
    return "\n".join([*([f"({hidden_count} earlier)"] if hidden_count else []), *lines])


def find_unseen_events(timeline: Timeline, seen_ids: list[str] | None, *, reviewer: str) -> list[ReviewEvent]:
    """Return the active events of `timeline` that are not in `seen_ids`, or with None not by `reviewer`."""
    active_events = [event for event in timeline.events if event.id in timeline.active_ids]
    if seen_ids is None:
        return [event for event in active_events if event.reviewer != reviewer]
    seen_id_set = set(seen_ids)
    return [event for event in active_events if event.id not in seen_id_set]


def validate_view(edit: AnyEdit, unseen_events: list[ReviewEvent], timeline: Timeline) -> None:
    """Raise `ConflictError` if `unseen_events` of `timeline` may have altered the cores or nuclei in `edit`."""
    altering_types: tuple[type, ...] = ()
    if isinstance(edit, edits.CoreEdit):
        altering_types = (edits.SetOrientation, edits.LegacySetOrientation, edits.RenameCore)
    elif isinstance(edit, edits.FreezeArea):
        altering_types = (
            edits.SetOverride,
            edits.RelabelCells,
            edits.ReplaceCells,
            edits.SetAnnotation,
            edits.DeleteAnnotation,
        )
    altering_events = [
        event for event in unseen_events if isinstance(timeline.get_root_edit(event.change), altering_types)
    ]
    if altering_events:
        listing = _format_events(altering_events, timeline)
        raise ConflictError(f"The slide has just changed: look at it, then do that again.\n{listing}")


def _get_verdict(cohort: Cohort, slug: str, job: SlideJob, review: Review) -> str | None:
    """Return the valid verdict of the slide `slug` under `review`. Nuclei are read only if its record is stale."""
    run = cohort.run
    record = read_last_record(cohort.output_directory, slug, job)
    if not record.scored:
        return None
    stored_result = build_slide_result(job.model_copy(update={"review": review}), record, run.settings)
    parameters = ScoringParameters.from_row(job.entry, run.settings).apply_overrides(review.corrections.choices)
    current_key = compute_annotations_key(job.params["score"]["hashes"], parameters, review.corrections.signed_key)
    if record.scored.outlines_key == current_key:
        return stored_result.review
    session = cohort.get_session(slug)
    return session.build_result(session.read_snapshot(), finish=False).review


def _get_reopened_verdict(session: SlideSession, before: Snapshot, after: Snapshot) -> str | None:
    verdict = session.build_result(before, finish=False).review
    return verdict if verdict and not session.build_result(after, finish=False).review else None


def _count_reopened_verdicts(
    edit: AnyEdit, after: Snapshot, *, cohort: Cohort, session: SlideSession, timeline: Timeline
) -> Counter[str | None]:
    """Count, by verdict, the decisions that a marker's `edit` would invalidate. `after` is its preview."""
    marker, before = session.job.entry.marker, timeline.snapshot
    old, new = (get_overrides(snapshot.cohort_events, marker=marker) for snapshot in (before, after))
    changed_settings = {setting for setting in old | new if old.get(setting) != new.get(setting)}
    reviews, verdicts = Reviews(cohort.output_directory), Counter([_get_reopened_verdict(session, before, after)])
    for slug, job in cohort.run.slides.items():
        if slug == session.slug or job.entry.marker != marker:
            continue
        review = reviews.get_review(job)
        if review.damage or not (review.signature or job.decision):
            continue
        if job.input_hash == timeline.get_origin_input_hash(edit):  # The edit may replace this slide's override.
            origin = cohort.get_session(slug)
            snapshot = origin.read_snapshot()
            verdicts[_get_reopened_verdict(origin, snapshot, origin.preview_edit(snapshot, edit, reviewer="-"))] += 1
        elif changed_settings - set(review.slide_settings):
            verdicts[_get_verdict(cohort, slug, job, review)] += 1
    del verdicts[None]
    return verdicts


def _describe_reopening(verdicts: Counter[str | None], *, marker: str) -> str:
    if not (total := verdicts.total()):
        return ""
    return (
        f"This reopens {total:,} signed {'result' if total == 1 else 'results'} of {marker}: "
        f"{verdicts['accept']:,} accepted and {verdicts['reject']:,} rejected. Each will need a new decision."
    )


def _describe_invalidated_decision(session: SlideSession, before: Snapshot, after: Snapshot, *, reviewer: str) -> str:
    """Return a warning if a decision not by `reviewer` is valid `before` and not `after`, or else an empty string."""
    old, new = (session.build_result(snapshot, finish=False).decision_status for snapshot in (before, after))
    if not old.verdict:
        return ""
    if not (signature := old.signature):
        return "" if new.verdict == old.verdict else f"This ends the `{old.verdict}` in the slide sheet."
    if signature.reviewer == reviewer or new.signature == signature:
        return ""
    note = f" Their note: {signature.note}" if signature.note else ""
    return f"{signature.reviewer} has {old.verdict}ed this result, and this ends that decision.{note}"


def _describe_discarded_core_edits(edit: AnyEdit, before: Snapshot, after: Snapshot) -> str:
    discarded_count = len(before.review.corrections.cores) - len(after.review.corrections.cores)
    if not (isinstance(edit, edits.SetOrientation) and discarded_count > 0):
        return ""
    return f"{discarded_count} of the changes to single cores, such as a rename, will not apply in that orientation."


def require_confirmation(
    edit: AnyEdit,
    after: Snapshot,
    *,
    cohort: Cohort,
    session: SlideSession,
    timeline: Timeline,
    unseen_events: list[ReviewEvent],
    reviewer: str,
    confirmation: str | None,
) -> None:
    """Raise `ConflictError` if `edit` affects other work, unless `confirmation` is the digest of that warning.

    `after` is the preview of `edit` on `session`, and `unseen_events` are those of `timeline` that `reviewer` has not
    seen.
    """
    before, root_edit = timeline.snapshot, timeline.get_root_edit(edit)
    if before.is_for_cohort(edit):
        verdicts = _count_reopened_verdicts(edit, after, cohort=cohort, session=session, timeline=timeline)
        warnings = [_describe_reopening(verdicts, marker=session.job.entry.marker)]
    else:
        warnings = [_describe_invalidated_decision(session, before, after, reviewer=reviewer)]
    overridden_events = [
        event for event in unseen_events if do_edits_overlap(root_edit, timeline.get_root_edit(event.change))
    ]
    if overridden_events and not (isinstance(root_edit, edits.SignDecision) and warnings[0]):
        warnings.append(f"This overrides what you had not seen yet.\n{_format_events(overridden_events, timeline)}")
    dependents = [timeline.events_by_id[event_id] for event_id in getattr(edit, "dependents", [])]
    if other_reviewers_events := [event for event in dependents if event.reviewer != reviewer]:
        warnings.append(f"This also undoes later work.\n{_format_events(other_reviewers_events, timeline)}")
    warnings.append(_describe_discarded_core_edits(edit, before, after))
    if message := "\n\n".join(filter(None, warnings)):
        expected = compute_digest([message, [event.id for event in overridden_events]])
        if confirmation != expected:
            raise ConflictError(message, confirmation=expected)
