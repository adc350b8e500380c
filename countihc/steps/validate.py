"""Rule `validate`: evaluate a finished model on a user's labels."""

from pathlib import Path

from countihc.config.scoring import Marker
from countihc.config.training import LabelSet
from countihc.io.manifest import JobSignature
from countihc.report.evaluate import evaluate_model
from countihc.steps.runner import write_job_manifest


def run_validate(
    *,
    model: Path,
    labels: list[LabelSet],
    split: str | None,
    by: list[str],
    marker: Marker | None,
    page: Path,
    threads: int,
    job: JobSignature,
    manifest: Path,
    outputs: list[Path],
) -> None:
    """Evaluate `model` on `split` of `labels`, grouped by the columns `by`, and write `page` and its tables."""
    evaluate_model(model=model, labels=labels, split=split, by=by, marker=marker, page_path=page, threads=threads)
    write_job_manifest(manifest, job, outputs)
