"""The notices that a run logs, before its jobs, about the study's stored results and review."""

from collections import defaultdict

from countihc.review.event_log import REVIEW_DIRECTORY
from countihc.review.parameters import ScoringParameters
from countihc.study.matching import ReviewMatcher
from countihc.study.run_plan import RunPlan
from countihc.text import format_count, format_list

OVERRIDABLE_SETTINGS = ("threshold", "tumour_threshold")


def _describe_slides(slide_ids: list[str]) -> str:
    return f"{format_count(len(slide_ids), 'slide')} ({format_list(slide_ids)})"


def _describe_overrides(run: RunPlan) -> list[str]:
    """Return a line for each value of the sheet, options or settings that a choice in the viewer overrides."""
    overridden = defaultdict(list)
    for request in run.slides.values():
        choices = request.review.corrections.choices
        for name in (name for name in OVERRIDABLE_SETTINGS if getattr(choices, name) is not None):
            configured, chosen = (
                getattr(ScoringParameters.from_row(request.entry, run.settings), name),
                getattr(choices, name),
            )
            if configured not in (None, chosen):
                overridden[name, configured, chosen].append(request.entry.slide_id)
        is_population_provided = run.settings.population or request.entry.population == "all"
        if is_population_provided and choices.population not in (None, request.entry.population):
            overridden["population", request.entry.population, choices.population].append(request.entry.slide_id)
    return [
        f"The {name} {chosen} that was set in the viewer applies to {_describe_slides(slide_ids)}, "
        f"and not {configured}. Reset it in the viewer to use that."
        for (name, configured, chosen), slide_ids in overridden.items()
    ]


def _describe_models(run: RunPlan, pinned_keys: dict[str, str], bundled_keys: dict[str, str]) -> list[str]:
    lines = [
        f"It keeps the model {pinned_keys[name]}. This release has {key}, which --recount applies."
        for name, key in bundled_keys.items()
        if pinned_keys[name] != key
    ]
    mixed_keys = defaultdict(set)
    for request in run.slides.values():
        if request.has_mixed_models and request.model_key:
            mixed_keys[request.entry.marker].add(request.model_key)
    return lines + [f"It mixes models for {marker}: {', '.join(sorted(keys))}." for marker, keys in mixed_keys.items()]


def _describe_reviews(run: RunPlan, matcher: ReviewMatcher) -> list[str]:
    names = []
    for name in run.unmatched_reviews:
        known = matcher.known.get(name)
        names.append(
            f"{REVIEW_DIRECTORY}/slides/{name}"
            + (f" (of {known.owner.slide_id}, {known.owner.marker})" if known else "")
        )
    lines = (
        [f"This review matches no row's file and marker, and is not applied: {format_list(names)}."] if names else []
    )
    missing = {
        action_id if "/" in action_id else f"slides/{request.review_name}/{action_id}": None
        for request in run.slides.values()
        for action_id in request.review.missing_actions
    }
    return lines + (
        [f"These actions are missing from {REVIEW_DIRECTORY}/: {format_list(list(missing))}."] if missing else []
    )


def _describe_calibrations(run: RunPlan) -> list[str]:
    markers = {request.entry.marker: run.settings.markers[request.entry.marker] for request in run.slides.values()}
    return [
        f"The calibration of {name} is an earlier release's, and cannot tell a slide that is stained unlike its own. "
        "Run `countihc calibrate` again."
        for name, marker in markers.items()
        if marker.calibration and not marker.calibration.stain_profile
    ]


def describe_plan(
    run: RunPlan, pinned_keys: dict[str, str], bundled_keys: dict[str, str], matcher: ReviewMatcher
) -> list[str]:
    """Return the notices for `run`. The keys are of the study's and this release's bundled models."""
    lines = _describe_calibrations(run)
    if retained_ids := [
        request.entry.slide_id for request in run.slides.values() if set(request.retained_steps) - {"fields"}
    ]:
        lines.append(
            f"An earlier release's results are kept for {_describe_slides(retained_ids)}. --recount replaces them, and "
            "the flag `recount_advised` marks those that a fault may affect."
        )
    if unavailable_ids := [request.entry.slide_id for request in run.slides.values() if request.away is not None]:
        lines.append(
            f"Away: no file or no usable model for {_describe_slides(unavailable_ids)}. Stored counts are kept."
        )
    return (
        lines
        + _describe_models(run, pinned_keys, bundled_keys)
        + _describe_overrides(run)
        + _describe_reviews(run, matcher)
    )
