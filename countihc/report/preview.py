"""A slide's `preview.js`: its images for the report.

The file has up to three lines, each a call that adds images to the previous ones: a thumbnail; the maps and the first
field; and the remainder. The report inlines as many lines of each slide as its size budget allows.
"""

import json
import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely

from countihc.detection.nuclei import Nuclei
from countihc.io.files import write_text
from countihc.preprocessing.white_balance import make_balanced_view
from countihc.records.slide_record import PREVIEW_FILENAME, CoreLocation, Hotspot, ScoreMetadata, TissueMetadata
from countihc.report.images import ImageLayer, crop_view, encode_image
from countihc.slides.reader import Slide

FIELD_UM, FIELD_PX = 240, 480
MAX_SAMPLED_FIELDS = 3
THUMBNAIL_PX = 180
MAX_CORE_PX, MAX_TMA_PX = 200, 3200  # Across one core, and across all cores.


def render_thumbnail(overview_jpeg: bytes, tissue: TissueMetadata) -> ImageLayer:
    """Return a thumbnail of `overview_jpeg`, which covers the box of `tissue`."""
    pixels = cv2.imdecode(np.frombuffer(overview_jpeg, np.uint8), cv2.IMREAD_COLOR)
    scale = min(1, THUMBNAIL_PX / max(pixels.shape))
    size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    thumbnail = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return {"box": tissue.box, "image": encode_image(thumbnail, "webp", quality=30)}


def _crop_field(slide: Slide, nuclei: Nuclei, title: str, centre: tuple[float, float], side_um: float) -> ImageLayer:
    layer = crop_view(slide.view(max(slide.mpp, side_um / FIELD_PX)), centre, [side_um / slide.mpp] * 2)
    x, y, width, height = layer["box"]
    field_nuclei = nuclei.select_within(x, y, x + width, y + height)
    points = np.rint([field_nuclei.x, field_nuclei.y, field_nuclei.positive]).astype(int).T
    cells = {"cells": points[field_nuclei.counted].tolist(), "left_out": points[~field_nuclei.counted].tolist()}
    return {"title": title} | layer | cells


def _sample_centres(nuclei: Nuclei, indices: np.ndarray, *, mpp: float, max_count: int) -> list[tuple[float, float]]:
    """Return the positions of up to `max_count` random `nuclei` among `indices` that are over `FIELD_UM` apart."""
    sampled = indices[np.random.default_rng(0).integers(len(indices), size=30)] if len(indices) else indices
    centres: list[tuple[float, float]] = []
    for centre in zip(nuclei.x[sampled].tolist(), nuclei.y[sampled].tolist(), strict=True):
        if len(centres) < max_count and all(math.dist(centre, other) * mpp > FIELD_UM for other in centres):
            centres.append(centre)
    return centres


def crop_fields(slide: Slide, nuclei: Nuclei, hotspot: Hotspot | None, tissue: TissueMetadata) -> list[ImageLayer]:
    """Return fields of `slide`: the `hotspot`, some of the counted `nuclei`, and one of an excluded nucleus.

    With no counted nucleus, a field shows the centre of `tissue`.
    """
    fields = []
    if hotspot:
        side_um = max(FIELD_UM, 2.1 * hotspot.radius * slide.mpp)
        fields.append(_crop_field(slide, nuclei, "Hotspot", (hotspot.x, hotspot.y), side_um))
    x, y, width, height = tissue.box
    centres = _sample_centres(nuclei, np.flatnonzero(nuclei.counted), mpp=slide.mpp, max_count=MAX_SAMPLED_FIELDS)
    centres = centres or [(x + width / 2, y + height / 2)]
    for number, centre in enumerate(centres, start=1):
        fields.append(_crop_field(slide, nuclei, f"Field {number}", centre, FIELD_UM))
    for centre in _sample_centres(nuclei, np.flatnonzero(~nuclei.counted), mpp=slide.mpp, max_count=1):
        if all(math.dist(centre, other) * slide.mpp > FIELD_UM / 2 for other in centres):
            fields.append(_crop_field(slide, nuclei, "Around a nucleus that was left out", centre, FIELD_UM))
    return fields


def _list_located_cores(scored: ScoreMetadata) -> list[CoreLocation]:
    """Return the cores of `scored` that have a position. A core that was drawn with no area has none."""
    return [core for core in scored.cores if core.radius]


def crop_tma(slide: Slide, scored: ScoreMetadata, tissue: TissueMetadata) -> ImageLayer | None:
    """Return one image of all the cores of `scored` on `slide`, white-balanced for `tissue`; or None with no cores.

    The page crops each core's thumbnail from it.
    """
    if not (cores := _list_located_cores(scored)):
        return None
    centres, radii = np.array([[core.x, core.y] for core in cores]), np.array([[core.radius] for core in cores])
    min_xy, max_xy = (centres - 1.3 * radii).min(axis=0), (centres + 1.3 * radii).max(axis=0)
    downsample = max(1, 2 * np.median(radii) / MAX_CORE_PX, (max_xy - min_xy).max() / MAX_TMA_PX)
    view = make_balanced_view(slide, downsample * slide.mpp, tissue.gains)
    return crop_view(view, (min_xy + max_xy) / 2, max_xy - min_xy)


def serialise_shapes(scored: ScoreMetadata) -> dict[str, Any]:
    """Return the hotspot and the cores of `scored`, and its other annotations as SVG paths."""
    core_names = {core.name for core in scored.cores}
    annotations = []
    for name, kind, wkt in scored.outlines:
        if name not in core_names:
            rings = shapely.get_rings(shapely.get_parts(shapely.from_wkt(wkt)))
            path = "".join("M" + " ".join(f"{x:.0f},{y:.0f}" for x, y in ring.coords) + "Z" for ring in rings)
            annotations.append({"name": name, "kind": kind, "path": path})
    cell_counts = {region.region_id: region.cells for region in scored.regions}
    return {
        "hotspot": scored.hotspot and scored.hotspot.model_dump(),
        "outlines": annotations,
        "cores": [core.model_dump() | {"cells": cell_counts.get(core.name)} for core in _list_located_cores(scored)],
        "is_grid_in_doubt": bool(scored.grid_doubts),
    }


def write_preview(slide_directory: Path, parts: list[dict[str, Any]]) -> None:
    """Write `preview.js` into `slide_directory`, with a line for each of `parts` that has a value."""
    contents = [{"folder": f"slides/{slide_directory.name}"} | part for part in parts if any(part.values())]
    # The lines are inlined in a <script> element, which "</script>" in a name would close.
    lines = [json.dumps(content, separators=(",", ":")).replace("<", "\\u003c") for content in contents]
    write_text(slide_directory / PREVIEW_FILENAME, "".join(f"showPreview({line})\n" for line in lines))
