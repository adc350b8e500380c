"""The names of cores: the row's label, a hyphen and the column's label, as in QuPath."""

import re


def format_row_label(row: int) -> str:
    """Return the letters of `row`, from 0. QuPath's ranges end at Z, so later rows follow a spreadsheet: AA, AB."""
    quotient, remainder = divmod(row, 26)
    return (format_row_label(quotient - 1) if quotient else "") + chr(ord("A") + remainder)


def format_position_name(row: int, column: int) -> str:
    """Return the name of the position at `row` and `column`, from 0, in a grid without labels."""
    return f"{format_row_label(row)}-{column + 1}"


def parse_label_number(label: str) -> int | None:
    """Return the number of a row's or column's `label`, in which A is 1, or None for other text."""
    if re.fullmatch(r"[0-9]{1,3}", label):
        return int(label)
    if re.fullmatch(r"[A-Za-z]{1,2}", label):
        return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(label.upper()[::-1]))
    return None


def compute_core_key(name: str) -> tuple[str, ...]:
    """Return the words and numbers of `name`: `A-1`, `a1` and `A01` are one core, but 1-11 is not 11-1."""
    return tuple(part.lstrip("0") or "0" for part in re.findall(r"\d+|[^\W\d_]+", name.casefold()))
