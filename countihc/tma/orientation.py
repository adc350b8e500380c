"""The eight orientations in which an image can show a core map. Rotations are clockwise."""

import re
from typing import Literal, get_args

import numpy as np

from countihc.errors import InputError

Orientation = Literal[
    "as_mapped",
    "turned_180",
    "flipped_left_right",
    "flipped_top_bottom",
    "turned_90",
    "turned_270",
    "transposed",
    "transposed_turned_180",
]
ORIENTATIONS: tuple[Orientation, ...] = get_args(Orientation)

_SPELLING_PATTERNS: dict[Orientation, str] = {
    "as_mapped": r"asmap(ped)?|asis|same|normal|upright|(turn)?0",
    "turned_180": r"(turn)?(cw|ccw)?-?180(cw|ccw)?|halfturn|turnhalf",
    "flipped_left_right": r"(flip)?(leftright|rightleft|lr|horizontal(ly)?)(flip)?",
    "flipped_top_bottom": r"(flip)?(topbottom|bottomtop|updown|tb|ud|vertical(ly)?)(flip)?",
    "turned_90": r"(turn)?(90|90(cw|right)|(cw|right)90|270ccw|ccw270)|turnright",
    "turned_270": r"(turn)?(270|270cw|cw270|-90|90(ccw|left)|(ccw|left)90)|turnleft",
    "transposed": r"transposed?",
    "transposed_turned_180": r"transposed?(turn)?180",
}
_SYNONYMS = (
    (r"(anti|counter)[- ]?clockwise", "ccw"),
    (r"clockwise", "cw"),
    (r"turned|rotated?|rotation|rot", "turn"),
    (r"flipped|mirror(ed)?", "flip"),
    (r"(?<![a-z])(by|to|and|the)(?![a-z])|degrees?|deg|º", ""),
    # A hyphen is a minus sign only where it joins no words.
    (r"(?<=\w)-|-(?!\d)|[^\w-]|_", ""),
)


def parse_orientation(text: str) -> Orientation:
    """Return the orientation that a user's `text` names, such as `Rotated 180°` or `flip left-right`."""
    normalized_text = text.casefold().replace("−", "-")
    for pattern, replacement in _SYNONYMS:
        normalized_text = re.sub(pattern, replacement, normalized_text)
    for orientation, spelling in _SPELLING_PATTERNS.items():
        if re.fullmatch(spelling, normalized_text):
            return orientation
    raise InputError(f"orientation is {text!r}: use one of {', '.join(ORIENTATIONS)}. Turns are clockwise.")


def apply_orientation(table: np.ndarray, orientation: Orientation) -> np.ndarray:
    """Return `table` (rows, columns, ...), which is indexed as the map is, transformed by `orientation`."""
    if orientation in ("turned_90", "turned_270", "transposed", "transposed_turned_180"):
        table = table.swapaxes(0, 1)
    if orientation in ("turned_180", "flipped_top_bottom", "turned_270", "transposed_turned_180"):
        table = table[::-1]
    if orientation in ("turned_180", "flipped_left_right", "turned_90", "transposed_turned_180"):
        table = table[:, ::-1]
    return table
