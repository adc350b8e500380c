"""Recognition of an output directory from release 0.5.0, which stored no list of its files."""

from pathlib import Path

# A match of each glob pattern shows that the release wrote the outputs listed with it.
LEGACY_OUTPUT_PATTERNS = {
    ".report.html.key": ["report.html"],
    ".evaluation.html.key": ["evaluation.html", "summary.txt"],
    "history/*/slides.parquet": ["history"],
    "slides/*/tile.json": ["slides"],
    ".countihc/call.json": ["logs"],
    "logs/demo.log": ["simulated-cohort"],
    "logs/compare.log": ["compare.md", "compare.csv"],
    "logs/crossvalidate.log": ["crossvalidate.md", "crossvalidate.csv"],
    "training/*/" + "[0-9a-f]" * 12: ["training"],
    "evaluation/*/evaluation.html": ["evaluation"],
}
TABLE_STEMS = ("slides", "cases", "regions", "agreement", "images", "metrics")
MAX_FOOTER_BYTES = 1_000_000


def _has_countihc_metadata(table_path: Path) -> bool:
    """Return whether the footer of the Parquet file `table_path` has CountIHC's format version."""
    with table_path.open("rb") as stream:
        stream.seek(max(0, table_path.stat().st_size - MAX_FOOTER_BYTES))
        return b'{"format_version": ' in stream.read()


def find_legacy_outputs(output_directory: Path) -> set[str]:
    """Return the names of the files and subdirectories of `output_directory` that release 0.5.0 would have written."""
    names: set[str] = set()
    for pattern, output_names in LEGACY_OUTPUT_PATTERNS.items():
        if any(output_directory.glob(pattern)):
            names.update(output_names)
    for stem in TABLE_STEMS:
        table_path = output_directory / f"{stem}.parquet"
        if table_path.is_file() and _has_countihc_metadata(table_path):
            names |= {table_path.name, f"{stem}.csv"}
    if "slides.parquet" in names:
        names.add("report.html")
    if names:
        names.add("logs")
    return names | {f"models/{page.parent.name}" for page in output_directory.glob("evaluation/*/evaluation.html")}
