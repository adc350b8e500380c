"""Rule `demo`: simulate a small cohort with known counts."""

from pathlib import Path

from countihc.io.manifest import JobSignature
from countihc.simulation import simulate_cohort
from countihc.steps.runner import write_job_manifest


def run_demo(*, output: Path, job: JobSignature, manifest: Path) -> None:
    """Write the slides and their sheet to the directory `output`, and record `job` in `manifest`."""
    simulate_cohort(output_directory=output)
    # No file is listed, so that a user's edits to the cohort do not cause a new simulation.
    write_job_manifest(manifest, job, [])
