"""Rule `simulate`: simulate a small label set."""

from pathlib import Path

from countihc.simulation import simulate_labels


def run_simulate(*, pattern: str, output: Path) -> None:
    """Write labelled images with the stain `pattern` to the directory `output`."""
    simulate_labels(pattern=pattern, output_directory=output)
