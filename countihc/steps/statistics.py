"""Rule `statistics`: compute the channel statistics of a teacher's cache."""

from pathlib import Path

from countihc.training.distil.cache import write_token_statistics


def run_statistics(*, crops: Path, output: Path) -> None:
    """Write each channel's mean and standard deviation over the training groups of `crops` to `output`."""
    write_token_statistics(crops_directory=crops, output_path=output)
