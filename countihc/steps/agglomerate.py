"""Rule `agglomerate`: distil the teachers into the student."""

from pathlib import Path

from countihc.config.training import Agglomeration, Student
from countihc.steps.runner import restart_with_torchrun
from countihc.training.distil.agglomerate import agglomerate_teachers


def run_agglomerate(
    *,
    student: Student,
    stage: Agglomeration,
    per: str,
    seed: int,
    crops: Path,
    statistics: list[Path],
    ranks: Path,
    curve: Path,
    output: Path,
    gpus: int = 0,
) -> None:
    """Train `student` by `stage` on `gpus` GPUs, and write its weights to `output` and its losses to `curve`."""
    restart_with_torchrun(gpus)
    agglomerate_teachers(
        student=student,
        stage=stage,
        per=per,
        seed=seed,
        crops_directory=crops,
        statistics_paths=statistics,
        ranks_path=ranks,
        loss_history_path=curve,
        output_path=output,
    )
