"""Accept and reject decisions, each bound to the result that the reviewer saw."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from countihc.cohort.sample_sheet import REVIEW_CELL_PATTERN
from countihc.io.files import compute_digest
from countihc.io.manifest import FrozenModel
from countihc.qc.findings import StaleDecision
from countihc.records.slide_record import SlideRecord
from countihc.review.corrections import Signature
from countihc.review.parameters import ScoringParameters


def compute_annotations_key(
    hashes: dict[str, str | None], parameters: ScoringParameters, corrections_key: str | None
) -> str:
    """Return a digest of a slide's annotation and core map `hashes`, its `parameters` and its `corrections_key`."""
    optional_parts = [part for part in (parameters.orientation, parameters.first_core, corrections_key) if part]
    return compute_digest([hashes, parameters.population, parameters.threshold, *optional_parts])


def compute_scoring_hash(*, fingerprint: str | None, model: str | None, outlines_key: str | None) -> str:
    """Return a digest of a result's inputs: the file's `fingerprint`, the `model` name and the `outlines_key`."""
    return compute_digest([fingerprint, model, outlines_key])


class Result(FrozenModel):
    """The identity of a result. `subject` is its scoring hash, and `counts` is None before the slide is counted."""

    subject: str
    counts: tuple[int, int] | None = None
    cores: str | None = None  # A digest of core positions: another grid can reassign cases at equal counts.

    @classmethod
    def from_record(cls, record: SlideRecord | None) -> Self | None:
        """Return the result in `record`, or None if it has no counts."""
        if not (record and record.scored and record.model):
            return None
        scoring_hash = compute_scoring_hash(
            fingerprint=record.fingerprint, model=record.model.name, outlines_key=record.scored.outlines_key
        )
        counts = record.scored.counts
        core_positions = [[core.name, round(core.x), round(core.y)] for core in record.scored.cores]
        return cls(
            subject=scoring_hash,
            counts=(counts.positive, counts.cells),
            cores=compute_digest(core_positions) if core_positions else None,
        )

    @property
    def code(self) -> str:
        """The result ID that a `Signature` stores."""
        return compute_digest([self.subject, self.counts, *([self.cores] if self.cores else [])])[:8]


@dataclass(frozen=True)
class PresentedResult:
    """A result as displayed to a reviewer: with its marker and the keys of its QC findings."""

    result: Result
    marker: str
    finding_keys: list[str]

    @property
    def code(self) -> str:
        """The ID that follows `accept` or `reject` in the sample sheet to bind the decision to this result."""
        return compute_digest([self.result.code, self.marker, self.finding_keys])[:8]


class Decision(FrozenModel):
    """The `text` of a sample sheet's `review` cell, and the result that was stored when a run first read it.

    `doubts` has the keys of the QC findings, or None until the slide is counted. `marker` is None in a decision that
    release 0.7.0 stored.
    """

    text: str
    seen: Result
    marker: str | None = None
    doubts: list[str] | None = None

    @property
    def verdict(self) -> Literal["accept", "reject"]:
        """Whether the slide was accepted or rejected."""
        return "accept" if self.text.startswith("accept") else "reject"

    @property
    def code(self) -> str | None:
        """The result ID in `text`, if it has one."""
        return cell_match["result"] if (cell_match := REVIEW_CELL_PATTERN.fullmatch(self.text)) else None

    def matches_result(self, current: PresentedResult) -> bool:
        """Return whether the decision applies to the `current` result and marker."""
        result = current.result
        if self.code == current.code:
            return True
        if self.marker not in (None, current.marker):
            return False
        if self.code:  # Release 0.7.0 displayed `Result.code`, without the marker and findings.
            return self.code == result.code
        return self.seen == result or (self.seen.counts is None and self.seen.subject == result.subject)


def bind_decision(
    text: str, *, previous: Decision | None, stored: PresentedResult | None, planned_hash: str, marker: str
) -> Decision:
    """Bind the `text` of a `review` cell to a result.

    That is the result of the `previous` decision if its text is the same, else the `stored` one, else the future result
    with `planned_hash` and `marker`.
    """
    stored_decision = stored and Decision(
        text=text, seen=stored.result, marker=stored.marker, doubts=stored.finding_keys
    )
    if not (previous and previous.text == text):
        return stored_decision or Decision(text=text, seen=Result(subject=planned_hash), marker=marker)
    if stored_decision and stored and previous.doubts is None and previous.matches_result(stored):
        return stored_decision
    return previous


@dataclass(frozen=True)
class DecisionStatus:
    """The valid verdict for a result and its signature, if any; or else the stale decision."""

    verdict: str | None = None
    signature: Signature | None = None
    has_result_code: bool = False  # A bare `accept` may predate the result.
    stale_decision: StaleDecision | None = None
    reviewed_finding_keys: frozenset[str] = frozenset()  # The QC findings that the verdict covers.


def get_decision_status(
    current: PresentedResult | None, sheet_decision: Decision | None, signature: Signature | None
) -> DecisionStatus:
    """Return the status of `sheet_decision` and `signature` for the `current` result.

    If both are valid, a rejection takes precedence.
    """
    if current is None:
        return DecisionStatus(sheet_decision.verdict if sheet_decision else None)

    def get_reviewed_keys(keys: list[str] | None) -> frozenset[str]:
        return frozenset(current.finding_keys if keys is None else keys)

    valid, stale = list[DecisionStatus](), list[DecisionStatus]()
    if signature:
        signature_status = DecisionStatus(
            signature.verdict,
            signature,
            has_result_code=True,
            reviewed_finding_keys=get_reviewed_keys(signature.doubts),
        )
        (valid if signature.code == current.result.code else stale).append(signature_status)
    if sheet_decision:
        reviewed_keys = get_reviewed_keys(None if sheet_decision.code == current.code else sheet_decision.doubts)
        sheet_status = DecisionStatus(
            sheet_decision.verdict, has_result_code=bool(sheet_decision.code), reviewed_finding_keys=reviewed_keys
        )
        (valid if sheet_decision.matches_result(current) else stale).append(sheet_status)
    if not (valid or stale):
        return DecisionStatus()
    prevailing = max(valid or stale, key=lambda status: status.verdict == "reject")
    if not valid:
        return DecisionStatus(stale_decision=StaleDecision(prevailing.verdict or "", current.code))
    return replace(
        prevailing, reviewed_finding_keys=frozenset().union(*(status.reviewed_finding_keys for status in valid))
    )
