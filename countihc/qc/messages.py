"""Formatting status reasons for the tables, and adapting their advice to the viewer."""

import re
from collections.abc import Iterable
from typing import Any

from countihc.qc.base import OR_ACCEPT, StatusReason

# The viewer's replacement for each pattern of advice in the tables. The worklist has only the stored text.
VIEWER_ADVICE = {
    re.escape(OR_ACCEPT): "or press Accept if the result is right.",
    r"decide again in `countihc view`, or set `review` to `accept \w+` or `reject \w+`": "press Accept or Reject again",
    r"undo that in `countihc view` to score it": "to score it, press Accept, or undo the rejection in History",
    r"in `countihc view`, keep them or accept the slide without them": (
        "press Keep the earlier corrections, or Accept the slide without them"
    ),
    r"check that in `countihc view` and accept the slide": "check them on the image and press Accept",
    r"`countihc view` shows the grid, and can correct or accept it": "The slide's panel can confirm or correct it",
    r"set `orientation` to": "choose",
    r"set `first_core` to": "set First core to",
    r"set both `orientation` and `first_core`": "set both Orientation and First core",
    r"the `orientation` or `first_core` that was set": "the orientation or first core that was set",
    r"outline the tumour and set `population` to all": "draw a Tumour outline and set Population to All nuclei",
    r"outline it as `Control`, or outline the tumour alone": "draw a Control or a Tumour outline",
    r"fill in \S+ in the results folder": "download the Empty map and fill it in",
    r"one patient's, set `core_map` to no": "one patient's, press It is one patient's",
    r"empty its `review` cell to score it": "to score it, empty its `review` cell in the slide sheet, and score again",
    r"run the same command again": "run `countihc score` again",
    r"undo that change": "undo that change in History",
    r" in `countihc view`": " here",
}


def format_reasons(status_reasons: Iterable[StatusReason]) -> str | None:
    """Return the messages of `status_reasons` as one text, or None if there are none."""
    return " ".join(status_reason.format_message() for status_reason in status_reasons) or None


def adapt_reason_to_viewer(text: str) -> str:
    """Return the reason `text` with the advice that applies in the viewer."""
    for pattern, advice in VIEWER_ADVICE.items():
        text = re.sub(pattern, advice, text)
    return text


def adapt_error_to_viewer(text: str) -> str:
    """Return `text`, an error about a slide's annotations, as the message for an invalid one that was just drawn."""
    return re.sub(r": check [^:]*regions\.origin\.$", ": draw it over the tissue, and leave some to score.", text)


def adapt_row_to_viewer(row: dict[str, Any]) -> dict[str, Any]:
    """Return a table's `row` with the viewer's advice in its reasons."""
    return row | {name: adapt_reason_to_viewer(row[name]) for name in ("reason", "accepted_despite") if row.get(name)}
