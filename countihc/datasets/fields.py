"""Reading labelled images, or the fully annotated parts of slides, into memory."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from countihc.annotations.geojson import read_features
from countihc.config.training import LabelSet
from countihc.datasets.field import Field, PointKind
from countihc.datasets.points import Points, merge_annotated_areas, read_points
from countihc.datasets.sheet import LabelSheetRow, read_labels
from countihc.errors import InputError, SlideError
from countihc.preprocessing.stain_metrics import measure_hue_fractions
from countihc.preprocessing.stains import WHITE, estimate_stains
from countihc.preprocessing.tissue import sample_tissue_pixels
from countihc.slides.reader import Slide, open_slide

MAX_WHOLE_IMAGE_MM2 = 6  # A larger image must declare its annotated area.
MAX_FIELD_MM2 = 100
CONTEXT_UM = 32
MIN_HE_EOSIN_FRACTION = 0.1


def read_annotated_points(row: LabelSheetRow, slide: Slide) -> Points:
    """Return the points of `row` in its annotated area on `slide`. By default a small image is annotated in full."""
    points = read_points(row.points, origin=slide.source.origin)
    image_box = shapely.box(0, 0, slide.width, slide.height)
    area = points.annotated_area
    if row.regions:
        area = merge_annotated_areas(read_features(row.regions, origin=slide.source.origin), any_class=True)
        if area is None:
            raise InputError(f"{row.regions} has no outline.")
    if area is None and image_box.area * slide.mpp**2 > MAX_WHOLE_IMAGE_MM2 * 1e6:
        raise InputError(
            f"{row.image} is over {MAX_WHOLE_IMAGE_MM2} mm², so its unmarked cells would be learned as background. "
            "Outline the parts where every cell is marked, with the class `Fully marked`."
        )
    if (is_outside := ~shapely.intersects_xy(image_box.buffer(8), *points.xy.T)).any():
        x, y = points.xy[is_outside][0]
        raise InputError(f"{row.points}: the point ({x:g}, {y:g}) lies outside {row.image.name}. Is it in its pixels?")
    area = image_box if area is None else area & image_box
    if not area.area:
        raise InputError(f"{row.image}: the fully marked outline lies outside the image.")
    is_inside = shapely.intersects_xy(area, *points.xy.T)
    return Points(points.xy[is_inside], points.kinds[is_inside], area)


def open_image(path: Path, mpp: float | None) -> Slide:
    """Open the training image at `path` with `mpp`. Raises `InputError` if it cannot be read."""
    try:
        return open_slide(path, mpp=mpp)
    except SlideError as error:
        raise InputError(f"{path}: {error.reason}") from None


def _rasterise_shape(shape: shapely.Geometry, x: int, y: int, right: int, bottom: int, downsample: float) -> np.ndarray:
    columns, rows = (np.arange(x, right) + 0.5)[None], (np.arange(y, bottom) + 0.5)[:, None]
    return shapely.intersects_xy(shape, columns * downsample, rows * downsample).view(np.uint8)


def _is_eosin_stained(pixels: np.ndarray, mask: np.ndarray, background_rgb: tuple[float, ...]) -> bool:
    return (
        measure_hue_fractions(sample_tissue_pixels(pixels, mask > 0), background_rgb)["eosin"] > MIN_HE_EOSIN_FRACTION
    )


def read_fields(row: LabelSheetRow, *, mpp: float, is_he: bool = False) -> list[Field]:
    """Return a field for each annotated area of `row`, at `mpp` or the image's if coarser. `is_he` forces H&E."""
    with open_image(row.image, row.mpp) as slide:
        points, view = read_annotated_points(row, slide), slide.view(max(mpp, slide.mpp))
        fields = []
        for part in shapely.get_parts(points.annotated_area):
            if not part.area:
                continue
            bounds = np.array(part.bounds) / view.downsample + np.array([-1, -1, 1, 1]) * CONTEXT_UM / view.mpp
            x, y, right, bottom = bounds.clip(0, [view.width, view.height] * 2).astype(int).tolist()
            if (right - x) * (bottom - y) * view.mpp**2 > MAX_FIELD_MM2 * 1e6:
                raise InputError(f"{row.image}: a fully marked outline is over the limit of {MAX_FIELD_MM2} mm².")
            pixels = view.read(x, y, right - x, bottom - y)
            annotated_mask = _rasterise_shape(part, x, y, right, bottom, view.downsample)
            is_inside = shapely.intersects_xy(part, *points.xy.T)
            xy = points.xy[is_inside] / view.downsample - (x, y)
            kinds = points.kinds[is_inside]
            background_rgb, stain_matrix = estimate_stains(pixels)
            is_he = is_he or _is_eosin_stained(pixels, annotated_mask, background_rgb)
            field = Field(
                pixels,
                view.mpp,
                xy,
                kinds,
                annotated_mask,
                WHITE if is_he else background_rgb,  # H&E seldom shows any background.
                stain_matrix,
                image=row.image,
                is_he=is_he,
                has_membranes=row.columns.get("stain") == "membrane",
                has_every_nucleus_annotated=bool((kinds == PointKind.NUCLEUS).any()),
            )
            fields.append(field)
        return fields


def read_label_set(label_set: LabelSet, *, split: str, mpp: float, fold: tuple[int, int] | None = None) -> list[Field]:
    """Read the fields of the `split` of `label_set` at `mpp`. `fold` is as in `read_labels`."""
    rows = [row for row in read_labels(Path(label_set.path), fold=fold) if row.split == split]
    fields = [field for row in rows for field in read_fields(row, mpp=mpp, is_he=label_set.he)]
    if label_set.marks == "detection":
        fields = [replace(field, kinds=np.full_like(field.kinds, PointKind.NUCLEUS)) for field in fields]
    if label_set.marks != "tumour":
        fields = [replace(field, has_every_nucleus_annotated=True) for field in fields]
    return fields
