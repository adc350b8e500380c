"""The QC findings of a slide that need no inference."""

from countihc.config.scoring import Marker, Scoring
from countihc.detection.tissue_detection import TissueDetection
from countihc.models.card import ModelCard
from countihc.preprocessing.stain_metrics import measure_stain_metrics
from countihc.preprocessing.tissue import Label
from countihc.qc.artefacts import check_artefacts
from countihc.qc.checks import run_image_checks
from countihc.qc.findings import QcFinding
from countihc.scoring.regions import get_artefact_areas, measure_label_areas
from countihc.slides.reader import Slide


def run_preflight_qc(
    detection: TissueDetection,
    slide: Slide,
    card: ModelCard,
    marker: Marker,
    scoring: Scoring,
    *,
    has_annotations: bool = False,
) -> list[QcFinding]:
    """Return the findings of `slide`, from its tissue `detection` and a few of its patches.

    Artefacts may lie outside a slide's annotations, so they are not checked if `has_annotations`.
    """
    stain = measure_stain_metrics(detection.get_model_view(slide, card), detection.mask) | detection.hues
    findings: list[QcFinding] = [*run_image_checks(stain, marker)]
    area_mm2 = measure_label_areas(detection.mask, None, slide.mpp)
    if not has_annotations and (
        artefact_finding := check_artefacts(get_artefact_areas(area_mm2), area_mm2[Label.TISSUE], scoring)
    ):
        findings.append(artefact_finding)
    return findings
