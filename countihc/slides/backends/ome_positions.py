"""The stage positions of an OME-TIFF's images, which tifffile does not read."""

import math
from xml.etree.ElementTree import Element, fromstring

import tifffile

# A position with no unit is in µm in the older schemas. The pixels are checked against it wherever scenes overlap.
UNIT_UM = {"m": 1e6, "cm": 1e4, "mm": 1e3, "µm": 1, "μm": 1, "um": 1, "nm": 1e-3, "reference frame": 1}


def _read_position_um(element: Element | None, prefix: str) -> tuple[float, float] | None:
    """Return the attributes `prefix`X and `prefix`Y of `element` in µm, or None if either is absent or invalid."""
    if element is None:
        return None
    try:
        x, y = (
            float(element.attrib[f"{prefix}{axis}"]) * UNIT_UM[element.get(f"{prefix}{axis}Unit", "µm")]
            for axis in "XY"
        )
    except KeyError, ValueError:
        return None
    return (x, y) if math.isfinite(x) and math.isfinite(y) else None


def read_ome_positions(tiff: tifffile.TiffFile) -> dict[int, tuple[float, float]]:
    """Return the stage position in µm of each image that has one, by the indices of its pages in `tiff`."""
    root = fromstring(tiff.ome_metadata or "<OME/>")
    positions = {}
    for image in root.iterfind("{*}Image"):
        position = _read_position_um(image.find("{*}Pixels/{*}Plane"), "Position")
        position = position or _read_position_um(image.find("{*}StageLabel"), "")
        for tiff_data in image.iterfind("{*}Pixels/{*}TiffData"):
            uuid = tiff_data.find("{*}UUID")
            is_in_file = uuid is None or uuid.text == root.get("UUID") or uuid.get("FileName") == tiff.filename
            if position and is_in_file:
                positions[int(tiff_data.get("IFD", 0))] = position
    return positions
