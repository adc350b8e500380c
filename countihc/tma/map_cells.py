"""Classification of the text in one cell of a core map."""

import re
from typing import Literal

from countihc.io.tables.reader import FORMULA_ERROR_PATTERN, PLACEHOLDERS, normalize_name

PositionKind = Literal["case", "control", "blank"]

UNFILLED_TEXT, NO_CORE_TEXT = "FILL IN", "no core"
BLANK_TEXTS = {
    *("", "x", "xx", "xxx", "0", "blank", "empty", "gap", "space", "spacer", "void", "hole", "skip", "unused", "free"),
    *("nocore", "notissue", "nosample", "none", "nil", "null", "nan", "na", "notapplicable", "missing", "lost"),
    *("paraffin", "wax", "leer", "vide", "vacant", "notused", "blankcore", "emptycore", "missingcore"),
}
CONTROL_WORDS = {"control", "controls", "ctrl", "ctl", "cntrl", "kontrolle", "marker", "orientation", "landmark"}
# With a number these are still controls. Other organs with a number may be cases, as in `Liver 12`.
CONTROL_TISSUES = {"tonsil", "tonsils", "placenta", "appendix"}
ORGANS = {
    *("liver", "kidney", "spleen", "colon", "lung", "skin", "testis", "muscle", "brain", "heart", "pancreas", "breast"),
    *("prostate", "thyroid", "stomach", "ovary", "uterus", "bladder", "thymus", "adrenal", "lymph", "node", "ln"),
    *(
        "normal",
        "benign",
        "human",
        "tissue",
        "core",
        "cell",
        "line",
        "positive",
        "negative",
        "pos",
        "neg",
        "ink",
        "dye",
    ),
}
NOTE_WORDS = {
    *("tma", "map", "layout", "array", "microarray", "block", "legend", "key", "note", "notes", "comment", "comments"),
    *("date", "study", "project", "cohort", "total", "sector", "diameter", "mm", "by", "remarks", "exported"),
}


def split_words(text: str) -> list[str]:
    """Return the runs of letters in `text`, in lower case."""
    return re.findall(r"[^\W\d_]+", text.casefold())


def classify_cell(text: str) -> PositionKind:
    """Return the kind of the cell `text`. A placeholder such as `?` or `unknown` is a case that has no ID."""
    if normalize_name(text) in BLANK_TEXTS and "?" not in text and not FORMULA_ERROR_PATTERN.fullmatch(text):
        return "blank"
    cell_words = set(split_words(text))
    if cell_words & CONTROL_WORDS:
        return "control"
    digits = "".join(re.findall(r"\d", text))
    is_tissue = cell_words and cell_words <= ORGANS | CONTROL_TISSUES
    return "control" if is_tissue and len(digits) <= (2 if cell_words & CONTROL_TISSUES else 0) else "case"


def is_id(text: str) -> bool:
    """Return whether `text` is a case ID, as opposed to a blank, a control or a placeholder."""
    return (
        classify_cell(text) == "case"
        and normalize_name(text) not in PLACEHOLDERS
        and not FORMULA_ERROR_PATTERN.fullmatch(text)
    )


def get_id_pattern(text: str) -> str:
    """Return the pattern that `text` has in common with the IDs of its series: `S21-0042` gives `a9-9`."""
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d_]+", "a", text))


def is_note_text(text: str) -> bool:
    """Return whether `text` has the words or the punctuation of a title or a legend."""
    cell_words = split_words(text)
    if (
        text.startswith("#")
        and not FORMULA_ERROR_PATTERN.fullmatch(text)
        and cell_words
        and normalize_name(text) != "na"
    ):
        return True
    is_sentence = len(text.split()) > 3 or (bool(cell_words) and bool(re.search(r"[=:]", text)))
    return is_sentence or (is_id(text) and bool(NOTE_WORDS & set(cell_words)))
