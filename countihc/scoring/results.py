"""The status and score of each slide and region."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from countihc.clinical.scores import Score, compute_clinical_score
from countihc.clinical.validation import (
    Validation,
    get_applicable_calibration,
    get_model_validation,
    has_uncalibrated_threshold,
)
from countihc.config.scoring import Marker, Scoring
from countihc.io.files import compute_digest
from countihc.qc import findings
from countihc.qc.checks import get_stain_flags, run_count_checks, run_slide_checks
from countihc.records.slide_record import Counts, Hotspot, RegionCounts, SlideRecord
from countihc.review.decisions import DecisionStatus, PresentedResult, Result, get_decision_status
from countihc.study.run_plan import SlideJob

TEMPLATE_DIRECTORY = "core_maps"


@dataclass(frozen=True)
class Outcome:
    """A status with its reasons, the counts if there are any, and a score only if the status is `ok`."""

    status: str
    reasons: list[findings.StatusReason] = field(default_factory=list)
    counts: Counts | None = None
    score: Score = field(default_factory=Score)

    def with_flags(self, flags: list[str]) -> Outcome:
        """Return the outcome with `flags` added."""
        return replace(self, score=replace(self.score, flags=self.score.flags + flags))

    def without_category(self) -> Outcome:
        """Return the outcome without a category, for tissue that is not one patient's tumour."""
        flags = [flag for flag in self.score.flags if flag not in ("near_cut_off", "ultralow")]
        return replace(self, score=replace(self.score, category=None, flags=flags))


@dataclass(frozen=True)
class RegionResult:
    """A region, the case that it belongs to, and its outcome."""

    region: RegionCounts
    case_id: str | None
    outcome: Outcome


@dataclass(frozen=True)
class SlideResult:
    """A slide's request, its last record, and the rules that it is scored by."""

    request: SlideJob
    record: SlideRecord
    marker: Marker
    scoring: Scoring
    is_out_of_date: bool = False
    skip_qc: bool = False  # No finding or decision withholds its score.
    has_unconfirmed_grid: bool = False  # Its cores may be other patients', so even then they have no score.

    @cached_property
    def measured_findings(self) -> list[findings.QcFinding]:
        """The findings that the slide's stain and counts raise."""
        scored, inference = self.record.scored, self.record.inference
        if not (scored and inference):
            return []
        calibration = get_applicable_calibration(self.record, self.marker)
        qc_findings = run_slide_checks(scored, inference.stain, self.marker, self.scoring, calibration=calibration)
        return self._filter_findings(qc_findings, scored.counts)

    def _filter_findings(self, qc_findings: list[findings.QcFinding], counts: Counts) -> list[findings.QcFinding]:
        """Return the `qc_findings` about `counts` that hold a slide or a core."""
        return [finding for finding in qc_findings if finding.can_change_result(counts, self.marker)]

    @property
    def _has_calibration_mismatch(self) -> bool:
        return any(isinstance(finding, findings.CalibrationMismatch) for finding in self.measured_findings)

    @cached_property
    def validation(self) -> Validation:
        """How far the slide's model is validated for its marker, with its thresholds and on its stain."""
        if self._has_calibration_mismatch or has_uncalibrated_threshold(self.record, self.marker):
            return Validation()
        return get_model_validation(self.record, self.request.entry.marker, self.marker)

    @property
    def has_allred(self) -> bool:
        """Whether an Allred score applies. It is for nuclear receptors, and Ki67 is scored at any intensity."""
        return self.marker.pattern == "nuclear" and "ki67" not in (self.request.entry.marker, self.marker.stain)

    @property
    def compared_outcome(self) -> Outcome:
        """What is compared with the pathologists' scores: the model's own result, if the slide has a score."""
        return self.uncorrected.outcome if self.outcome.status == "ok" else self.outcome

    @property
    def corrections(self) -> list[str]:
        """What a reviewer has changed in this result."""
        return self.record.scored.corrections if self.record.scored else []

    @cached_property
    def uncorrected(self) -> SlideResult:
        """The result as the model alone gives it, whatever the findings, the corrections and the decision."""
        if not self.record.scored or self.skip_qc:
            return self
        if not self.corrections:
            grid_findings = map(findings.UncertainGrid, self.record.scored.grid_doubts)
            is_unconfirmed = not all(map(self._is_overridden, grid_findings))
            return replace(self, skip_qc=True, has_unconfirmed_grid=is_unconfirmed)
        model_metadata = self.record.scored.uncorrected
        record = self.record.with_parts(
            scored=model_metadata, status=self.record.status if model_metadata else "bad_regions"
        )
        return replace(
            self,
            record=record,
            skip_qc=True,
            has_unconfirmed_grid=bool(model_metadata and model_metadata.grid_doubts),
        )

    @property
    def map_template(self) -> str | None:
        """The path in the results directory of an empty map of the slide's cores, if it needs one."""
        text = self.record.scored and self.record.scored.map_template
        return f"{TEMPLATE_DIRECTORY}/{self.request.entry.slug}-{compute_digest(text)[:4]}.csv" if text else None

    @cached_property
    def qc_findings(self) -> list[findings.QcFinding]:
        """Each reason why a person should look before the score is used."""
        scored, inference = self.record.scored, self.record.inference
        if not (scored and inference) or self.skip_qc:
            return []
        entry, qc_findings = self.request.entry, list[findings.QcFinding]()
        if scored.lacks_map:
            qc_findings.append(findings.NoCoreMap(sum(not core.missing for core in scored.cores), self.map_template))
        qc_findings += self.measured_findings
        if entry.regions and self.record.image and self.record.image.scenes > 1:
            qc_findings.append(findings.MultiSceneAnnotations(self.record.image.scenes))
        if entry.has_starter and not (self.validation.marker or self._has_calibration_mismatch):
            qc_findings.append(findings.UnvalidatedFallbackModel(entry.marker, entry.model or ""))
        if self.is_out_of_date and self.request.away:
            qc_findings.append(findings.StaleCounts(self.request.away[1]))
        if self.request.review.damage:
            qc_findings.append(findings.CorruptEventLog(self.request.review.damage))
        if self.request.review.missing_actions:
            qc_findings.append(findings.MissingEvents(self.request.review.missing_actions))
        if self.request.review.lapsed:
            qc_findings.append(findings.StaleCorrections(self.request.review.lapsed))
        return qc_findings

    @cached_property
    def presentation(self) -> PresentedResult | None:
        """What a person decides on, or None if the slide has no counts."""
        result = Result.from_record(self.record)
        return PresentedResult(result, self.request.entry.marker, self.finding_keys) if result else None

    @cached_property
    def decision_status(self) -> DecisionStatus:
        """Whether the sheet's decision, and the viewer's, are about this result."""
        if self.skip_qc or not (self.request.decision or self.request.review.signature):
            return DecisionStatus()
        return get_decision_status(self.presentation, self.request.decision, self.request.review.signature)

    @property
    def review(self) -> str | None:
        """The decision that holds for this result."""
        return self.decision_status.verdict

    def _is_unseen(self, finding: findings.QcFinding) -> bool:
        """Return whether the slide was accepted before `finding` arose."""
        return self.review == "accept" and not self.decision_status.reviewed_finding_keys.issuperset(finding.get_keys())

    def _is_overridden(self, finding: findings.QcFinding) -> bool:
        """Return whether an acceptance overrides `finding`. It must have been seen, and none can replace a core map."""
        if self.review != "accept" or self._is_unseen(finding):
            return False
        if isinstance(finding, findings.UncertainGrid):
            return self.decision_status.has_result_code
        return not isinstance(finding, findings.NoCoreMap | findings.CorruptEventLog)

    @cached_property
    def open_core_names(self) -> list[str]:
        """The names of the TMA cores whose findings no decision has overridden."""
        return [name for name in self.core_findings if not self._is_overridden(findings.UncertainCores([name]))]

    @property
    def overridden_findings(self) -> list[findings.QcFinding]:
        """The findings, about the slide or its cores, that the slide was accepted despite."""
        core_names = [name for name in self.core_findings if name not in self.open_core_names]
        cores = [findings.UncertainCores(core_names)] if core_names else []
        return [finding for finding in (*self.qc_findings, *cores) if self._is_overridden(finding)]

    @property
    def finding_keys(self) -> list[str]:
        """The keys of the findings about the slide and its cores, which a signature records."""
        qc_findings = (*self.qc_findings, findings.UncertainCores(list(self.core_findings)))
        return sorted({key for finding in qc_findings for key in finding.get_keys()})

    def score_counts(self, counts: Counts, hotspot: Hotspot | None = None) -> Outcome:
        """Return the outcome of `counts` and `hotspot`, given that no finding holds them."""
        if self.marker.pattern == "he":
            return Outcome("ok", counts=counts)
        if counts.cells < self.scoring.min_cells:
            return Outcome("too_few_cells", [findings.TooFewCells(counts.cells, self.scoring.min_cells)], counts)
        score = compute_clinical_score(counts, hotspot, self.marker, self.validation)
        return Outcome("ok", counts=counts, score=score if self.has_allred else replace(score, allred=None))

    @cached_property
    def core_findings(self) -> dict[str, list[findings.QcFinding]]:
        """The findings about each TMA core that has any. They affect that core alone."""
        scored = self.record.scored
        if not (scored and scored.cores) or self.skip_qc:
            return {}
        cores = (region for region in scored.regions if region.kind == "core" and not region.missing)
        findings_by_core = {}
        for core in cores:
            qc_findings = run_count_checks(core, core.lost_mm2, core.tumour_calls, self.marker, self.scoring)
            if qc_findings := self._filter_findings(qc_findings, core):
                findings_by_core[core.region_id] = qc_findings
        return findings_by_core

    def _list_flags(self, stain: dict[str, float]) -> list[str]:
        conditions = {
            "review_lapsed": self.decision_status.stale_decision,
            "not_as_calibrated": self.marker.calibration and not get_applicable_calibration(self.record, self.marker),
            "file_away": self.request.away,
            "corrected": self.corrections,
            "corrections_lapsed": self.request.review.lapsed,
            "orientation_assumed": self.record.scored and self.record.scored.is_orientation_assumed,
            "doubtful_cores": self.open_core_names,
            "mixed_models": self.request.has_mixed_models,
        }
        return get_stain_flags(stain, self.marker) + [flag for flag, is_raised in conditions.items() if is_raised]

    @cached_property
    def outcome(self) -> Outcome:
        """The slide's own outcome, whatever happened to it."""
        scored, inference = self.record.scored, self.record.inference
        if not (scored and inference):
            return Outcome(self.record.status, [findings.StepFailure(self.record.reason or "")])
        open_reasons: list[findings.StatusReason] = [
            finding for finding in self.qc_findings if not self._is_overridden(finding)
        ]
        if (stale_decision := self.decision_status.stale_decision) and (
            open_reasons or stale_decision.verdict == "reject"
        ):
            open_reasons.append(stale_decision)
        if any(map(self._is_unseen, self.qc_findings)) and self.presentation:
            open_reasons.append(findings.UnreviewedFindings(self.presentation.code))
        if self.review == "reject":
            signature = self.decision_status.signature
            outcome = Outcome("rejected", [findings.Rejected(signature.reviewer if signature else None)], scored.counts)
        elif open_reasons:
            outcome = Outcome("needs_review", open_reasons, scored.counts)
        else:
            outcome = self.score_counts(scored.counts, scored.hotspot)
        flags = self._list_flags(inference.stain)
        if any(region.kind == "core" for region in scored.regions):
            return outcome.without_category().with_flags([*flags, "pooled_cores"])
        return outcome.with_flags(flags)

    def _get_region_outcome(self, region: RegionCounts) -> Outcome:
        """Return the outcome of `region`. A possible control, or a missing core map, leaves it its own score."""
        if region.missing and (reviewer := self.request.review.dropped_by.get(region.region_id)):
            return Outcome("rejected", [findings.ExcludedCore(reviewer)])
        if self.has_unconfirmed_grid:
            return Outcome("needs_review", [findings.UnreviewedParts([region.region_id])])
        slide = self.outcome
        non_blocking_types = findings.PossibleControl | findings.TooFewCells | findings.NoCoreMap
        if not all(isinstance(status_reason, non_blocking_types) for status_reason in slide.reasons):
            return Outcome(slide.status, slide.reasons, None if region.missing else region)
        if region.missing:
            return Outcome("no_tissue", [findings.MissingCore()])
        if region.region_id in self.open_core_names:
            return Outcome("needs_review", [*self.core_findings[region.region_id]], region)
        outcome = self.score_counts(region)
        if region.kind == "control":
            return replace(outcome, score=replace(outcome.score, category=None, flags=[]))
        return outcome

    @cached_property
    def regions(self) -> list[RegionResult]:
        """Each outline, core, control or piece. A TMA that was not counted has the cores of its map."""
        if not (scored := self.record.scored):
            return [
                RegionResult(RegionCounts(region_id=name, kind="core", cells=0, positive=0), case_id, self.outcome)
                for name, case_id in self.request.core_cases.items()
            ]
        is_one_case = scored.core_cases is None and not scored.lacks_map
        return [
            RegionResult(
                region,
                self.request.entry.case_id if is_one_case else (scored.core_cases or {}).get(region.region_id) or None,
                self._get_region_outcome(region),
            )
            for region in scored.regions
        ]

    @property
    def has_map(self) -> bool:
        """Whether the slide's cores, and not the slide, belong to cases."""
        scored = self.record.scored
        return scored.core_cases is not None if scored else bool(self.request.core_cases)
