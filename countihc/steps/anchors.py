"""Rule `anchors`: encode the count prompts."""

from pathlib import Path

from countihc.config.training import Anchors
from countihc.training.distil.embed import write_anchors


def run_anchors(*, pattern: str, settings: Anchors, output: Path) -> None:
    """Write the anchors of the stain `pattern`, encoded with `settings`, to `output`."""
    write_anchors(pattern=pattern, settings=settings, output_path=output)
