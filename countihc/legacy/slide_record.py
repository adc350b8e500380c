"""Reading the slide records and file names of earlier releases."""

from typing import Any

# Up to release 0.7.0, `score` wrote this copy of `focused.png` into `density/`.
COUNTED_MASK_FILENAME = "counted.png"


def convert_version_1_record(content: dict[str, Any]) -> dict[str, Any]:
    """Return the flat `content` of a version 1 record, nested into the parts of version 2."""
    parts: dict[str, Any] = {name: content.get(name) for name in ("status", "reason", "fingerprint")}
    if "model" in content:
        parts["model"] = content | {"name": content["model"]}
    if "mpp" in content:
        parts["image"] = content
    if "tissue_box" in content:
        parts["tissue"] = content | {"box": content["tissue_box"], "hues": {}}
    if "block_px" in content:
        parts["inference"] = content
    if "cells" in content and content["status"] == "ok":
        islands = [{"positive": positive, "cells": cells} for positive, cells in content["islands"]]
        parts["scored"] = content | {"counts": content, "lost_mm2": content["lost"], "islands": islands}
        parts["scored"]["population"] = "all" if content["classes"] == ["nucleus"] else "tumour"
    return parts
