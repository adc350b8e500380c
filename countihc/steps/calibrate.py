"""Rule `calibrate`: fit each marker's threshold to the cohort's references."""

from pathlib import Path

from countihc.io.manifest import JobSignature
from countihc.report.calibrate import calibrate_markers
from countihc.steps.runner import write_job_manifest


def run_calibrate(*, results: Path, run_key: str, job: JobSignature, manifest: Path, outputs: list[Path]) -> None:
    """Calibrate the run `run_key` in `results`, and record `job` and its `outputs` in `manifest`."""
    calibrate_markers(results=results, run_key=run_key)
    write_job_manifest(manifest, job, outputs)
