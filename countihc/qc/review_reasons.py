"""The reasons that follow from a slide's review: its decisions, corrections and event log."""

from dataclasses import dataclass

from countihc.qc.base import OR_ACCEPT, QcFinding, StatusReason


def _format_decision_advice(result_id: str) -> str:
    return f"decide again in `countihc view`, or set `review` to `accept {result_id}` or `reject {result_id}`."


@dataclass(frozen=True)
class Rejected(StatusReason):
    """The slide was rejected: by `reviewer` in the viewer, or in the sample sheet if that is None."""

    reviewer: str | None = None

    def format_message(self) -> str:
        if self.reviewer:
            return f"{self.reviewer} rejected the slide: undo that in `countihc view` to score it."
        return "A reviewer rejected the slide: empty its `review` cell to score it."


@dataclass(frozen=True)
class ExcludedCore(StatusReason):
    """`reviewer` excluded a TMA core."""

    reviewer: str

    def format_message(self) -> str:
        return f"{self.reviewer} left the core out."


@dataclass(frozen=True)
class StaleDecision(StatusReason):
    """`verdict` was signed for another result than the current `result_id`."""

    verdict: str
    result_id: str

    def format_message(self) -> str:
        advice = _format_decision_advice(self.result_id)
        return f"The slide was {self.verdict}ed on another result, and that decision has lapsed: {advice}"


@dataclass(frozen=True)
class UnreviewedFindings(StatusReason):
    """The slide was accepted before its open findings arose. `result_id` identifies the result with them."""

    result_id: str

    def format_message(self) -> str:
        return f"The slide was accepted before that doubt arose: {_format_decision_advice(self.result_id)}"


@dataclass(frozen=True)
class UnreviewedParts(StatusReason):
    """A case's slides or cores with these `names` need review."""

    names: list[str]

    def format_message(self) -> str:
        return f"The case has no score until these are accepted or rejected: {', '.join(self.names)}."


@dataclass(frozen=True)
class StaleCorrections(QcFinding):
    """`correction_count` corrections were made on other inputs, and are not applied."""

    key = "CorrectionsLapsed"

    correction_count: int

    def format_message(self) -> str:
        return (
            "The slide's file, marker, outlines or map have changed since it was corrected, so "
            f"{self.correction_count} of its corrections are not applied: in `countihc view`, keep them or accept "
            "the slide without them."
        )


@dataclass(frozen=True)
class CorruptEventLog(QcFinding):
    """A slide's event log cannot be read, so none of its corrections and decisions are applied."""

    key = "DamagedReview"

    error_message: str

    def format_message(self) -> str:
        return self.error_message


@dataclass(frozen=True)
class MissingEvents(QcFinding):
    """The files of the events with these `names`, which are IDs or numbers, are missing from `review/`."""

    key = "MissingActions"

    names: list[str]

    def get_keys(self) -> list[str]:
        return [f"{self.key}:{name}" for name in self.names]

    def format_message(self) -> str:
        return (
            f"These actions are missing from `review/`, and are not applied: {', '.join(self.names)}. Restore their "
            f"files from a backup, {OR_ACCEPT}"
        )
