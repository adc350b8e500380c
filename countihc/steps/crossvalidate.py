"""Rule `crossvalidate`: pool the results of the folds."""

from pathlib import Path

from countihc.evaluation.compare import compare_models
from countihc.io.manifest import JobSignature
from countihc.steps.runner import write_job_manifest


def run_crossvalidate(
    *, images: list[Path], sets: list[str], scores: Path, table: Path, job: JobSignature, manifest: Path
) -> None:
    """Write the metrics of all folds' `images` tables on the label `sets` to `scores` and `table`."""
    compare_models(pooled=True, images=images, sets=sets, scores_csv=scores, markdown_path=table)
    write_job_manifest(manifest, job, [scores, table])
