"""The names and messages of the evaluation and calibration pages, without directories, which can name patients."""

from dataclasses import replace
from pathlib import Path, PureWindowsPath

import pandas as pd

from countihc.config.training import LabelSet
from countihc.datasets.sheet import get_label_set_name
from countihc.evaluation.measure import COUNT_COLUMNS, Comparison
from countihc.io.tables.reader import normalize_name
from countihc.report.privacy import remove_directories

FILE_COLUMNS = ("image", "points", "regions")
# A label sheet's other columns may hold identifying data.
PAGE_COLUMNS = ("split", "simulated", "status", "reason", "score", "true_score", *COUNT_COLUMNS)


def _is_path(identifier: str, image: Path) -> bool:
    """Return whether `identifier` is an absolute path, or a path to `image`, with either kind of separator."""
    path = PureWindowsPath(identifier)
    return bool(path.root) or path.name == image.name


def get_page_identifier(identifier: str, image: Path) -> str:
    """Return a slide's or case's `identifier`, or the file name of its `image` if the identifier is a path."""
    return image.name if _is_path(identifier, image) else identifier


def anonymise_set_names(label_sets: list[LabelSet]) -> dict[str, str]:
    """Return the page's name for each of `label_sets` that the tables name after its directory."""
    sheets = [Path(label_set.path) for label_set in label_sets]
    names = dict.fromkeys(get_label_set_name(sheet) for sheet in sheets if get_label_set_name(sheet) != sheet.stem)
    return {name: f"Label set {number}" if len(names) > 1 else "Label set" for number, name in enumerate(names, 1)}


def redact_comparisons(comparisons: list[Comparison], set_names: dict[str, str]) -> list[Comparison]:
    """Return `comparisons` with only `PAGE_COLUMNS`, and sets named by `set_names`. Equal file names are numbered."""
    name_counts: dict[tuple[str, str], int] = {}
    case_names: dict[tuple[str, str], str] = {}
    redacted = []
    for comparison in comparisons:
        sheet_row, row = comparison.sheet_row, comparison.row
        key = (row["set"], sheet_row.image.name)
        name_counts[key] = name_counts.get(key, 0) + 1
        image_name = sheet_row.image.name + (f" ({name_counts[key]})" if name_counts[key] > 1 else "")
        # A case defaults to its image's path. The validation counts the cases, so each keeps a distinct name.
        case = image_name if _is_path(row["case"], sheet_row.image) else row["case"]
        case = case_names.setdefault((row["set"], row["case"]), case)
        page_row = {"image": image_name, "set": set_names.get(row["set"], row["set"]), "case": case}
        page_row |= {name: value for name, value in row.items() if name in PAGE_COLUMNS}
        if "reason" in page_row:
            files = [file for file in (sheet_row.image, sheet_row.points, sheet_row.regions) if file]
            page_row["reason"] = remove_directories(page_row["reason"], files)
        redacted.append(replace(comparison, row=page_row))
    return redacted


def redact_summary(summary: pd.DataFrame, set_names: dict[str, str]) -> pd.DataFrame:
    """Return `summary` with its sets named by `set_names`, and with a number for each group whose name is a path."""
    names: dict[tuple[str, str], str] = {}
    for column, groups in summary.groupby("by", sort=False).group:
        for number, group in enumerate(groups.unique(), start=1):
            is_path = normalize_name(str(column)) in FILE_COLUMNS or bool(PureWindowsPath(group).root)
            page_name = f"{column} {number}" if is_path else group
            names[str(column), group] = set_names.get(group, group) if column == "set" else page_name
    return summary.assign(group=[names[key] for key in zip(summary.by, summary.group, strict=True)])
