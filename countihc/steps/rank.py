"""Rule `rank`: choose each crop group's teacher."""

from pathlib import Path

from countihc.training.distil.rats import rank_teachers


def run_rank(*, teachers: list[str], margin: float, counts: list[Path], output: Path) -> None:
    """Rank `teachers` by the ranking loss of their `counts` with `margin`, and write `output`."""
    rank_teachers(teachers=teachers, margin=margin, counts_paths=counts, output_path=output)
