"""The methods paragraph of a cohort, for a paper."""

from countihc.clinical.validation import get_applicable_calibration
from countihc.config.scoring import Scoring
from countihc.records.slide_record import ScoreMetadata
from countihc.report.provenance import collect_software_versions
from countihc.scoring.results import SlideResult
from countihc.text import format_count, format_worst_error


def _describe_hotspot(scoring: Scoring, score_metadata: list[ScoreMetadata]) -> str:
    size = f"{scoring.hotspot_mm2:g} mm²" if scoring.hotspot_mm2 else f"{scoring.hotspot_cells} cells"
    widening = "" if scoring.hotspot_mm2 else ", widened where that was no hotter than chance explains"
    sentence = f"The hotspot is a plain count in the hottest circle of {size}{widening}."
    if estimate_count := sum(bool(scored.hotspot and scored.hotspot.estimate is not None) for scored in score_metadata):
        sentence += (
            f" On {format_count(estimate_count, 'slide')} of an earlier release it was not widened, and was scored on "
            "cells that had no part in choosing it."
        )
    return sentence


def _describe_model(marker_name: str, model_name: str, slide: SlideResult) -> list[str]:
    """Return sentences on the validation, calibration and categories of the model that counted `slide`."""
    marker = slide.marker
    is_graded = marker.category_from == "rings"
    validation = "has results" if slide.validation.marker else "has not been validated"
    sentences = [f"For {marker_name} the model was {model_name}, which {validation} on real labels for this marker."]
    if calibration := get_applicable_calibration(slide.record, marker):
        sentences.append(f"It was calibrated at this site on {calibration.cases} cases ({calibration.id}).")
        if calibration.worst_error is not None:
            sentences.append(format_worst_error(calibration.worst_error, is_graded=is_graded))
    if is_graded:
        sentences.append("Its grade follows ASCO/CAP's rule, on each cell's measured ring.")
    elif slide.validation.stain and marker.categories:
        cut_offs = " and ".join(f"{limit:g}%" for limit in marker.cut_offs)
        sentences.append(f"Its categories were cut at {cut_offs} of the unrounded {marker.category_from} score.")
    return sentences


def _describe_counting(score_metadata: list[ScoreMetadata]) -> list[str]:
    """Return sentences on the thresholds, annotations and populations in `score_metadata`."""
    sentences = []
    if thresholds := sorted({scored.threshold for scored in score_metadata if scored.threshold}):
        thresholded_count = sum(scored.threshold is not None for scored in score_metadata)
        sentences.append(
            f"On {format_count(thresholded_count, 'slide')} a cell was positive from a DAB optical "
            f"density of {', '.join(f'{threshold:g}' for threshold in thresholds)}, and not by the network's class."
        )
    annotated_count = sum(bool(scored.outlines) for scored in score_metadata)
    all_nuclei_count = sum(scored.population == "all" for scored in score_metadata)
    tumour_count = len(score_metadata) - all_nuclei_count
    return [
        *sentences,
        f"Outlines or TMA cores limited the count on {format_count(annotated_count, 'slide')}, and all tissue was "
        f"counted on {len(score_metadata) - annotated_count}.",
        f"The nuclei that the network called tumour were counted on {format_count(tumour_count, 'slide')}, "
        f"and all nuclei on {all_nuclei_count}.",
    ]


def describe_methods(scoring: Scoring, slides: list[SlideResult]) -> str:
    """Return a paragraph on only those methods that were applied to `slides`, under the settings `scoring`."""
    counted_slides = [slide for slide in slides if slide.record.scored]
    score_metadata = [slide.record.scored for slide in slides if slide.record.scored]
    release = collect_software_versions([slide.record for slide in counted_slides]).get("countihc", "")
    sentences = [
        f"Of {len(slides)} slides, {len(counted_slides)} were counted with {f'CountIHC {release}'.strip()}, a "
        "reimplementation of Huang et al. (arXiv 2511.12588). Tissue was found against each slide's own background, "
        "and pen, pigment, folds and blur were left out where detected. A network predicted a density map for each "
        "class of nucleus, in which the nuclei were then found."
    ]
    slide_by_model = {
        (slide.request.entry.marker, slide.record.model.name): slide for slide in counted_slides if slide.record.model
    }
    for (marker_name, model_name), slide in sorted(slide_by_model.items()):
        sentences += _describe_model(marker_name, model_name, slide)
    sentences += _describe_counting(score_metadata)
    if corrected_slides := [slide for slide in counted_slides if slide.corrections]:
        kinds = sorted({kind.replace("_", " ") for slide in corrected_slides for kind in slide.corrections})
        sentences.append(f"A reviewer corrected {format_count(len(corrected_slides), 'slide')} ({', '.join(kinds)}).")
    if any(slide.marker.pattern != "he" for slide in counted_slides):
        sentences.append(
            f"The score is the percentage of counted cells that are positive, given for {scoring.min_cells} cells or "
            f"more. {_describe_hotspot(scoring, score_metadata)} Cases were pooled by counts. "
            "Intervals of 95% combine sampling error with the model's error on its validation images."
        )
    return " ".join(sentences)
