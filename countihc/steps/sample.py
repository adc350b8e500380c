"""Rule `sample`: sample nested crop groups from the tissue."""

from pathlib import Path

from countihc.config.training import Sampling
from countihc.training.distil.sample import sample_crop_groups


def run_sample(
    *,
    images: list[tuple[Path, float | None]],
    labels: list[Path],
    held_out_labels: list[Path],
    class_count: int,
    sampling: Sampling,
    output: Path,
) -> None:
    """Write crops of `images` and `labels` to `output`, excluding the held-out images of `held_out_labels`."""
    sample_crop_groups(
        images=images,
        labels=labels,
        held_out_labels=held_out_labels,
        class_count=class_count,
        sampling=sampling,
        output_directory=output,
    )
