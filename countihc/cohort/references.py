"""Parsing of reference scores: `20`, `<5`, `10-20%` or a category's name."""

import math
import re
from dataclasses import dataclass, replace

from countihc.config.scoring import Marker
from countihc.errors import InputError
from countihc.io.tables.reader import Row, normalize_name

NOT_SCORED = {"nd", "ne", "notdone", "notscored", "notevaluable", "notassessed", "unknown", "missing", "pending"}
NUMBER_PATTERN = r"(\d+(?:[.,]\d+)?|[.,]\d+)\s*%?"
RANGE_PATTERN = re.compile(rf"{NUMBER_PATTERN}\s*(?:[-‐‑–—−~]|to)\s*{NUMBER_PATTERN}")
BOUND_PATTERN = re.compile(rf"([<>]=?)\s*{NUMBER_PATTERN}")
APPROXIMATION_PATTERN = re.compile(r"^(~|≈|about|around|approx(imately|\.)?|ca?\.|ca\b)\s*")
OPERATOR_SPELLINGS = {
    "<=": "≤|⩽|=<|up to|at most",
    ">=": "≥|⩾|=>|at least",
    "<": "＜|less than|under|below",
    ">": "＞|more than|greater than|over|above",
}


@dataclass(frozen=True)
class Reference:
    """A score in percent from `low` to `high`, which are equal for a single number. An open end is not included."""

    low: float
    high: float
    low_is_open: bool = False
    high_is_open: bool = False

    @property
    def value(self) -> float | None:
        """The score if it is a single number, and None for a range, whose midpoint was not reported."""
        return self.low if self.low == self.high else None

    def get_grade(self, marker: Marker) -> int | None:
        """Return the index of the category of `marker` that contains the range, or None if it spans a cut-off."""
        lowest = math.nextafter(self.low, math.inf) if self.low_is_open else self.low
        highest = math.nextafter(self.high, -math.inf) if self.high_is_open else self.high
        grade = marker.get_grade(lowest)
        return grade if grade == marker.get_grade(highest) else None

    def __str__(self) -> str:
        if self.value is not None:
            return f"{self.value:g}"
        if self.low == 0 and not self.low_is_open:
            return f"{'<' if self.high_is_open else '≤'}{self.high:g}"
        if self.high == 100 and not self.high_is_open:
            return f"{'>' if self.low_is_open else '≥'}{self.low:g}"
        return f"{self.low:g}-{self.high:g}"


def read_reference(row: Row, column: str, marker: Marker) -> Reference | None:
    """Return the reference score for `marker` in `column` of `row`, or None if the cell is blank or not scored."""
    raw_value = row.get_nonblank_text(column)
    if raw_value in ("", "?") or normalize_name(raw_value) in NOT_SCORED:
        return None
    if marker.category_from == "rings":
        if not (grade := re.fullmatch(r"([0-3])\s*\+?", raw_value)):
            raise InputError(f"{row.source_location}: {column} is {raw_value!r}, and must be a grade: 0, 1+, 2+ or 3+.")
        return Reference(int(grade[1]), int(grade[1]))
    text = APPROXIMATION_PATTERN.sub("", raw_value.casefold())
    reference = _parse_range(text) or _parse_category(text, marker) or _parse_number(row, column, text)
    is_empty = reference.value is not None and (reference.low_is_open or reference.high_is_open)
    if is_empty or not 0 <= reference.low <= reference.high <= 100:
        raise InputError(
            f"{row.source_location}: {column} is {raw_value}, and must be a percentage or a rising range from 0 to 100."
        )
    return reference


def _parse_range(text: str) -> Reference | None:
    for operator, spellings in OPERATOR_SPELLINGS.items():
        text = re.sub(f"^({spellings})", operator, text)
    if match := RANGE_PATTERN.fullmatch(text):
        low, high = (float(number.replace(",", ".")) for number in match.groups())
        # Bins such as 10-20 and 20-30 share endpoints, so a range that ends on a cut-off does not span it.
        return Reference(low, high, low_is_open=low != high, high_is_open=low != high)
    if match := BOUND_PATTERN.fullmatch(text):
        operator, bound = match[1], float(match[2].replace(",", "."))
        if operator.startswith("<"):
            return Reference(0, bound, high_is_open=operator == "<")
        return Reference(bound, 100, low_is_open=operator == ">")
    return None


def _parse_category(text: str, marker: Marker) -> Reference | None:
    names = [category.name.casefold() for category in marker.categories]
    if text not in names:
        return None
    index = names.index(text)
    endpoints = [0, *marker.cut_offs, 100]
    return Reference(
        endpoints[index],
        endpoints[index + 1],
        low_is_open=index > 0 and marker.categories[index - 1].below is None,
        high_is_open=marker.categories[index].below is not None,
    )


def _parse_number(row: Row, column: str, text: str) -> Reference:
    try:
        value = replace(row, cells={column: text}).parse_number(column, unit="%")
    except InputError:
        value = None
    if value is None:
        raise InputError(
            f"{row.source_location}: {column} is {row.get_text(column)!r}, "
            "which is not a number (20), a range (<5, 10-20) or a "
            "category of the marker. If a spreadsheet has turned a range into a date, format the column as text."
        )
    return Reference(value, value)
