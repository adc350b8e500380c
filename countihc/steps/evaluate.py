"""Rule `evaluate`: evaluate a new model, and add the results to its card."""

from pathlib import Path

from countihc.config.scoring import Marker
from countihc.config.training import LabelSet
from countihc.io.manifest import JobSignature
from countihc.report.evaluate import evaluate_model
from countihc.steps.runner import write_job_manifest


def run_evaluate(
    *,
    model: Path,
    labels: list[LabelSet],
    split: str,
    fold: tuple[int, int] | None,
    marker: Marker,
    parent: Path | None,
    curves: list[Path],
    statistics: list[Path],
    crops: Path | None,
    ranks: Path | None,
    model_directory: Path,
    page: Path,
    threads: int,
    job: JobSignature,
    manifest: Path,
    outputs: list[Path],
) -> None:
    """Evaluate `model` and its `parent` on `split` of `labels`, write `page`, and copy it to `model_directory`."""
    evaluate_model(
        model=model,
        labels=labels,
        split=split,
        fold=fold,
        by=[],
        marker=marker,
        base_model=parent,
        curves=curves,
        statistics=statistics,
        crops=crops,
        ranks=ranks,
        final_directory=model_directory,
        page_path=page,
        threads=threads,
    )
    write_job_manifest(manifest, job, outputs)
