"""Rule `report`: write the cohort's tables and page."""

from pathlib import Path

from countihc.io.manifest import JobSignature
from countihc.report.build import write_report


def run_report(*, results: Path, run_key: str, job: JobSignature) -> None:
    """Write the tables, the page and the manifest of `job` to `results`, whose run plan must have `run_key`."""
    write_report(results=results, run_key=run_key, job=job)
