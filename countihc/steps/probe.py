"""Rule `probe`: fit a counting head to a frozen teacher."""

from pathlib import Path

from countihc.config.training import Schedule
from countihc.training.distil.probe import probe_teacher


def run_probe(*, schedule: Schedule, crops: Path, statistics: Path, anchors: Path, curve: Path, output: Path) -> None:
    """Train the head by `schedule`, and write its loss history to `curve` and its counts of `crops` to `output`."""
    probe_teacher(
        schedule=schedule,
        crops_directory=crops,
        statistics_path=statistics,
        anchors_path=anchors,
        loss_history_path=curve,
        output_path=output,
    )
