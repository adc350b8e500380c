"""The summary of a cohort's results that `countihc score` prints."""

import csv
import shlex
from collections import Counter
from pathlib import Path

MAX_LISTED_SLIDES = 20


def describe_slide(row: dict[str, str]) -> str:
    """Return the line for a `row` of `slides.csv`. A category follows the value that it was derived from."""
    flags = f" [{row['flags']}]" if row["flags"] else ""
    if row["reason"]:
        return f"{row['slide_id']}: {row['status']}. {row['reason']}{flags}"
    text = f"{float(row['score']):.1f}% of " if row["score"] else ""
    text += f"{int(row['cells']):,} cells"
    if row.get("category_from") == "hotspot":
        text += f"; hotspot {float(row['hotspot_score']):.1f}% of {int(row['hotspot_cells']):,} cells"
    text += f" ({row['category']})" if row["category"] else ""
    text += ", unvalidated" if row["validated"] == "False" else ""
    return f"{row['slide_id']}: {text}{flags}"


def summarize_results(results: Path) -> list[str]:
    """Return a line for each of the first slides in `results`, those that need attention first, and the files."""
    with (results / "slides.csv").open(encoding="utf-8", newline="") as stream:
        rows = sorted(csv.DictReader(stream), key=lambda row: row["status"] == "ok")
    lines = [describe_slide(row) for row in rows[:MAX_LISTED_SLIDES]]
    status_counts = ", ".join(
        f"{count} {status}" for status, count in Counter(row["status"] for row in rows).most_common()
    )
    lines += [
        f"Slides: {status_counts}.",
        f"Table:  {results / 'slides.parquet'}",
        f"Report: {results / 'report.html'}",
    ]
    if any("pooled_cores" in row["flags"] for row in rows):
        lines.append(f"Cases:  {results / 'cases.parquet'}, which has each TMA patient's score")
    return [*lines, f"Review: countihc view {shlex.quote(str(results))}"]
