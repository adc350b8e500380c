"""Rule `export`: write a model's ONNX graph and card."""

from pathlib import Path

from countihc.config.training import Recipe
from countihc.training.export.model import export_model


def run_export(
    *, recipe: Recipe, counter: Path, anchors: Path | None, parent: Path | None, imitated: Path | None, output: Path
) -> None:
    """Write the model of `recipe`, with the weights `counter` and its `anchors`, to the directory `output`."""
    export_model(
        recipe=recipe,
        weights_path=counter,
        anchors_path=anchors,
        base_model_directory=parent,
        teacher_model_directory=imitated,
        output_directory=output,
    )
