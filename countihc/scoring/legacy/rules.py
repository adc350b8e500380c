"""The rules by which results of release 0.7.0 and earlier were reported. They apply until a recount."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

from countihc.clinical.validation import Validation, get_model_validation
from countihc.qc import findings
from countihc.records.slide_record import Counts, SlideRecord
from countihc.scoring.cases import CasePart, CaseResult
from countihc.scoring.results import Outcome, SlideResult

RECOUNT_FLAG = "recount_advised"
FIRST_CURRENT_SCORE_VERSION = 2


def is_legacy_record(record: SlideRecord) -> bool:
    """Return whether `record` holds counts of release 0.7.0 or earlier."""
    return record.scored is not None and record.score_version < FIRST_CURRENT_SCORE_VERSION


@dataclass(frozen=True)
class LegacySlideResult(SlideResult):
    """A slide that keeps the numbers which an earlier release gave it."""

    def _filter_findings(self, qc_findings: list[findings.QcFinding], counts: Counts) -> list[findings.QcFinding]:
        return [
            finding
            for finding in qc_findings
            if not isinstance(finding, findings.NoCounterstain | findings.CalibrationMismatch)
        ]

    @cached_property
    def validation(self) -> Validation:
        """The model's validation, whatever the thresholds."""
        return get_model_validation(self.record, self.request.entry.marker, self.marker)

    @property
    def has_allred(self) -> bool:
        """Every marker had an Allred score."""
        return True

    @property
    def compared_outcome(self) -> Outcome:
        """The corrected result was compared with the pathologists' scores."""
        return self.outcome

    @cached_property
    def uncorrected(self) -> SlideResult:
        """Only a corrected slide had a result of the model's own."""
        return replace(super().uncorrected, has_unconfirmed_grid=False) if self.corrections else self

    @cached_property
    def faults(self) -> list[str]:
        """Each fault, since fixed, that affects or may affect this slide's status, score or category."""
        scored, image = self.record.scored, self.record.image
        if not (scored and image) or self.skip_qc:
            return []
        current = SlideResult(**{field.name: getattr(self, field.name) for field in fields(self)})
        is_uncounterstained = findings.NoCounterstain() in current.measured_findings
        graded_by = self.marker.category_from
        is_affected = {
            "lymphocytes near bare glass were counted as tumour": self.record.score_version == 0,
            "a slide with no counterstain was scored": is_uncounterstained,
            "a threshold that no calibration chose counted as validated": current.validation != self.validation,
            "a TMA's orientation was assumed": scored.is_orientation_assumed,
            "a file's scenes were not placed by their stage positions": image.unpositioned_scene_count,
            "the hotspot's grade was an estimate, and not a count": graded_by == "hotspot" and scored.hotspot,
            "two of HER2's 2+ patterns, and ultralow, were missed": graded_by == "rings" and scored.counts.positive,
        }
        return [fault for fault, applies in is_affected.items() if applies]

    def _list_flags(self, stain: dict[str, float]) -> list[str]:
        return super()._list_flags(stain) + ([RECOUNT_FLAG] if self.faults else [])


@dataclass(frozen=True)
class LegacyCaseResult(CaseResult):
    """A case whose counted slides all keep an earlier release's numbers."""

    @cached_property
    def distinct_parts(self) -> list[CasePart]:
        """A file that was listed twice was pooled twice."""
        return self.parts

    @cached_property
    def blocking_reasons(self) -> list[findings.StatusReason]:
        """A case waited only if none of its parts was usable."""
        held_parts = [part for part in self.parts if part.outcome.status == "needs_review"]
        return held_parts[0].outcome.reasons if held_parts and not any(part.is_usable for part in self.parts) else []

    def _get_core_score(self, core: CasePart) -> float | None:
        return core.outcome.score.score

    @cached_property
    def faults(self) -> list[str]:
        """Each fault, since fixed, that affects how this case is pooled."""
        current = CaseResult(self.case_id, self.marker, self.parts)
        is_affected = {
            "a case was scored while one of its slides was in doubt": current.blocking_reasons and self.pooled_parts,
            "a file that a case lists twice was counted twice": len(current.distinct_parts) < len(self.parts),
        }
        return [fault for fault, applies in is_affected.items() if applies]

    def _list_slide_flags(self) -> list[str]:
        return super()._list_slide_flags() + ([RECOUNT_FLAG] if self.faults else [])


def apply_legacy_rules(case: CaseResult) -> CaseResult:
    """Return `case` under the earlier rules if all its counted slides keep an earlier release's numbers."""
    counted = [part.slide for part in case.parts if part.slide.record.scored]
    is_legacy = counted and all(isinstance(slide, LegacySlideResult) for slide in counted)
    return LegacyCaseResult(case.case_id, case.marker, case.parts) if is_legacy else case
