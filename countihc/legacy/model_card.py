"""Conversion of model cards of format version 1."""

from typing import Any


def upgrade_card(content: dict[str, Any]) -> dict[str, Any]:
    """Return the parsed `content` of a `card.json` in the current format, unchanged if it is not of version 1.

    The gate's settings are dropped: the gate, which excluded non-tumour cells, is part of the ONNX graph.
    """
    if "floor" not in content:
        return content
    density_only = {name: content[name] for name in ("floor", "gain")}
    student = {name: value for name, value in content["student"].items() if not name.startswith("gate")}
    other_fields = {name: value for name, value in content.items() if name not in density_only}
    return other_fields | {"student": student, "density_only": density_only}
