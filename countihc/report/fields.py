"""Rule `fields`: a slide's preview images for the report, and its GeoJSON for QuPath."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2

from countihc.detection.nuclei import read_nuclei
from countihc.errors import SlideError
from countihc.io.files import write_text
from countihc.io.manifest import JobSignature
from countihc.preprocessing.tissue import Mask
from countihc.records.slide_record import (
    FOCUSED_MASK_FILENAME,
    NUCLEI_FILENAME,
    OVERVIEW_FILENAME,
    read_record,
    write_record,
)
from countihc.report.images import ImageLayer, make_data_url
from countihc.report.maps import render_heat_map, render_mask
from countihc.report.preview import crop_fields, crop_tma, render_thumbnail, serialise_shapes, write_preview
from countihc.report.qupath import write_geojson
from countihc.slides.fingerprint import verify_slide_unchanged
from countihc.slides.reader import open_slide

EMPTY_GEOJSON = '{"type":"FeatureCollection","features":[]}\n'


def write_slide_exports(
    *,
    path: Path | None,
    mpp: float | None,
    fingerprint: str | None,
    origin: str,
    qupath_cells: str,
    export_name: str,
    slide_directory: Path,
    job: JobSignature,
    threads: int = 1,
) -> None:
    """Write `preview.js`, the QuPath file `export_name` and the record of `job` into `slide_directory`.

    `path` is the slide, which is opened at `mpp` and must match `fingerprint`. If `path` is None, the slide is
    unavailable and the preview has no fields. `origin` and `qupath_cells` are the settings of the QuPath file, which is
    empty for a slide that was not counted. With two `threads`, the fields are read while that file is written.
    """
    cv2.setNumThreads(0)
    record = read_record(slide_directory, "score")
    record.verify_outputs(slide_directory, OVERVIEW_FILENAME, NUCLEI_FILENAME, FOCUSED_MASK_FILENAME)
    image, tissue, inference, scored = record.image, record.tissue, record.inference, record.scored
    thumbnail_part, maps_part, fields_part = (dict[str, Any]() for _ in range(3))
    if tissue:
        overview_jpeg = (slide_directory / OVERVIEW_FILENAME).read_bytes()
        thumbnail_part["overview"] = render_thumbnail(overview_jpeg, tissue)
        maps_part["overview"] = {"box": tissue.box, "image": make_data_url(overview_jpeg, "jpeg")}
    if image and tissue and inference and scored:
        nuclei = read_nuclei(slide_directory / NUCLEI_FILENAME)
        mask = Mask.load(slide_directory / FOCUSED_MASK_FILENAME, tissue.mask_downsample)
        cells = nuclei.cells
        thumbnail_part["counts"] = [scored.counts.cells, scored.counts.positive]
        maps_part |= {"mask": render_mask(mask, tissue)} | serialise_shapes(scored)
        if len(inference.classes) == 2:
            maps_part["heat"] = render_heat_map(cells, mask, tissue, mpp=image.mpp)

        def read_crops(slide_path: Path) -> tuple[list[ImageLayer], ImageLayer | None]:
            with verify_slide_unchanged(slide_path, fingerprint), open_slide(slide_path, mpp=mpp) as slide:
                if (slide.width, slide.height) != (image.width, image.height):
                    return [], None  # An earlier release laid out the file's scenes differently.
                return crop_fields(slide, nuclei, scored.hotspot, tissue), crop_tma(slide, scored, tissue)

        with ThreadPoolExecutor(threads) as pool:
            crops_future = pool.submit(read_crops, path) if path else None
            pool.submit(
                write_geojson,
                slide_directory / export_name,
                cells,
                inference.classes,
                mask,
                scored,
                origin=image.origin if origin == "bounds" else (0, 0),
                as_detections=qupath_cells == "detections",
            ).result()
        if crops_future:
            try:
                field_layers, tma_layer = crops_future.result()
            except SlideError as error:
                record = record.with_error(error).with_parts(scored=None)
            else:
                maps_part["fields"] = field_layers[:1]
                fields_part = {"fields": field_layers[1:], "array": tma_layer}
                record = record.with_parts(has_fields=True)
    else:
        write_text(slide_directory / export_name, EMPTY_GEOJSON)
    write_preview(slide_directory, [thumbnail_part, maps_part, fields_part])
    write_record(record, slide_directory, step="fields", job=job, undeclared=(export_name,))
