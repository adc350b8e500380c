"""The base classes of status reasons and QC findings."""

from abc import ABC, abstractmethod
from typing import ClassVar

from countihc.config.scoring import Marker
from countihc.records.slide_record import Counts

OR_ACCEPT = "or accept the slide in `countihc view` or the `review` column."


class StatusReason(ABC):
    """A reason why a slide, a region or a case has no score."""

    @abstractmethod
    def format_message(self) -> str:
        """Return the text of the `reason` column, which says what to do."""


class QcFinding(StatusReason):
    """A reason that holds a score until a reviewer accepts it."""

    key: ClassVar[str]  # Stored in signatures, so it must never change.

    def get_keys(self) -> list[str]:
        """Return the keys under which a signature records that its reviewer saw this finding."""
        return [self.key]

    def can_change_result(self, counts: Counts, marker: Marker) -> bool:
        """Return whether this finding can change the score or grade of `counts` for `marker`. By default it can."""
        return True
