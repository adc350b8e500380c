"""Rule `compare`: tabulate the results of the recipe's variants."""

from pathlib import Path

from countihc.evaluation.compare import compare_models
from countihc.io.manifest import JobSignature
from countihc.steps.runner import write_job_manifest


def run_compare(
    *, images: list[Path], sets: list[str], scores: Path, table: Path, job: JobSignature, manifest: Path
) -> None:
    """Write each variant's metrics on the label `sets`, from its `images` tables, to `scores` and `table`."""
    compare_models(pooled=False, images=images, sets=sets, scores_csv=scores, markdown_path=table)
    write_job_manifest(manifest, job, [scores, table])
