"""Format the messages that a run prints."""

import logging
from collections.abc import Iterable, Sequence

STUDY_PREFIX = "Study: "
MAX_LISTED_NAMES = 5

logger = logging.getLogger(__name__)


def format_count(number: int, noun: str) -> str:
    """Return `number` with `noun`, in the plural unless it is 1."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_list(names: Sequence[str]) -> str:
    """Return the first few `names`, and the number of the others."""
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def log_study_notices(lines: Iterable[str]) -> None:
    """Log `lines` about what a run retains and changes in the study, each on one line with `STUDY_PREFIX`."""
    for line in lines:
        logger.info("%s%s", STUDY_PREFIX, " ".join(line.splitlines()))


def format_error(error: float, *, is_graded: bool) -> str:
    """Return `error` with its unit: grades if `is_graded`, and otherwise points."""
    return f"{error:g} grade{'s' * (error != 1)}" if is_graded else f"{error:.1f} points"


def format_worst_error(worst_error: float, *, is_graded: bool = False) -> str:
    """Return the sentence that states `worst_error`, which is in grades if `is_graded` and otherwise in points."""
    return f"The worst error is {format_error(worst_error, is_graded=is_graded)}."
