"""Rule `count`: count the crops with a fine-tuned teacher."""

from pathlib import Path

from countihc.config.training import Sampling, Student
from countihc.training.distil.count import count_crop_groups


def run_count(*, network: Student, input_px: int, sampling: Sampling, counter: Path, crops: Path, output: Path) -> None:
    """Count `crops` at the size `input_px` with the weights `counter` of `network`, and write `output`."""
    count_crop_groups(
        network=network,
        input_px=input_px,
        sampling=sampling,
        weights_path=counter,
        crops_directory=crops,
        output_path=output,
    )
