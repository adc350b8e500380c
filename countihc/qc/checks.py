"""Running the checks on a slide. `stain` is the dictionary of metrics that its record stores."""

from collections.abc import Mapping

from countihc.config.scoring import Calibration, Marker, Scoring
from countihc.qc.artefacts import check_artefacts
from countihc.qc.base import QcFinding
from countihc.qc.controls import check_adjacent_controls, check_distant_controls
from countihc.qc.cores import UncertainGrid
from countihc.qc.counterstain import check_counterstain, has_faint_counterstain
from countihc.qc.pigment import check_pigment
from countihc.qc.scale import check_scale
from countihc.qc.stain_colour import SwappedChannels, check_stain_colour
from countihc.qc.stain_metrics import StainMetrics
from countihc.qc.stain_pattern import check_stain_pattern, has_heavy_background, is_dab_outside_nuclei
from countihc.qc.stain_profile import check_stain_profile
from countihc.qc.tumour_calls import check_tumour_calls
from countihc.records.slide_record import Counts, ScoreMetadata, TumourCalls


def _drop_none(*findings: QcFinding | None) -> list[QcFinding]:
    return [finding for finding in findings if finding]


def get_stain_flags(stain: Mapping[str, float], marker: Marker) -> list[str]:
    """Return the flags that `stain` raises for `marker`. Unlike a finding, a flag does not hold the score."""
    metrics = StainMetrics.from_dict(stain)
    flags = ["faint_counterstain"] if has_faint_counterstain(metrics) else []
    if has_heavy_background(metrics, marker.pattern):
        flags.append("heavy_background")
    return flags


def run_image_checks(stain: Mapping[str, float], marker: Marker) -> list[QcFinding]:
    """Return the findings that `stain` raises for `marker`. They need no counts."""
    metrics, pattern = StainMetrics.from_dict(stain), marker.pattern
    counterstain_finding = check_counterstain(metrics) if pattern != "he" else None
    # With the wrong colours, the other metrics are not of DAB and would give false findings.
    if pattern != "he" and (colour_finding := check_stain_colour(metrics)):
        # A swapped counterstain lies in the nuclei. A brown stain elsewhere, with no haematoxylin, is DAB alone.
        may_be_dab_alone = isinstance(colour_finding, SwappedChannels) and is_dab_outside_nuclei(metrics)
        return _drop_none(counterstain_finding if may_be_dab_alone else None, colour_finding)
    return _drop_none(
        counterstain_finding,
        check_stain_pattern(metrics, pattern),
        # A membrane stain is itself granular, and hides the size of the nuclei.
        check_pigment(metrics) if pattern == "nuclear" else None,
        check_scale(metrics) if pattern != "membrane" else None,
    )


def run_count_checks(
    counts: Counts, artefact_areas_mm2: Mapping[str, float], calls: TumourCalls | None, marker: Marker, scoring: Scoring
) -> list[QcFinding]:
    """Return the findings about the `counts`, `artefact_areas_mm2` and tumour `calls` of a section or a TMA core.

    `marker` and `scoring` supply the limits.
    """
    return _drop_none(
        check_artefacts(artefact_areas_mm2, counts.tissue_mm2, scoring),
        check_tumour_calls(counts, calls, marker) if calls else None,
    )


def run_slide_checks(
    scored: ScoreMetadata,
    stain: Mapping[str, float],
    marker: Marker,
    scoring: Scoring,
    *,
    calibration: Calibration | None = None,
) -> list[QcFinding]:
    """Return the findings about a slide's `scored` counts and `stain`, under the limits of `marker` and `scoring`.

    `calibration` is the marker's, if it applies to the slide. The caller checks a TMA's counts core by core.
    """
    findings = _drop_none(
        *run_image_checks(stain, marker),
        *map(UncertainGrid, scored.grid_doubts),
        check_stain_profile(StainMetrics.from_dict(stain), calibration),
        check_distant_controls(scored.islands, marker) or check_adjacent_controls(scored.pieces, marker),
    )
    if not scored.cores:
        findings += run_count_checks(scored.counts, scored.lost_mm2, scored.tumour_calls, marker, scoring)
    return findings
