"""Rule `embed`: cache one shard of one teacher's tokens."""

from pathlib import Path

from countihc.config.training import Sampling, Student, Teacher
from countihc.training.distil.embed import embed_shard


def run_embed(
    *,
    teacher: Teacher,
    network: Student | None,
    sampling: Sampling,
    shard: int,
    crops: Path,
    counter: Path | None,
    output: Path,
) -> None:
    """Write the tokens of `shard` of `crops` to `output`. A fine-tuned `teacher` has a `network` and a `counter`."""
    embed_shard(
        teacher=teacher,
        network=network,
        sampling=sampling,
        shard_index=shard,
        crops_directory=crops,
        weights_path=counter,
        output_directory=output,
    )
