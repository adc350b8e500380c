"""Rule `admit`: check that a teacher's cache fits on the disk."""

from pathlib import Path

from countihc.config.training import Student, Teacher
from countihc.training.distil.embed import estimate_cache_size


def run_admit(*, teacher: Teacher, network: Student | None, crop_count: int, output: Path) -> None:
    """Write the size of `crop_count` crops' tokens to `output`. `network` is that of a fine-tuned `teacher`."""
    estimate_cache_size(teacher=teacher, network=network, crop_count=crop_count, output_path=output)
