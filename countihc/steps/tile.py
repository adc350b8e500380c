"""Rule `tile`: check that a slide can be counted, detect its tissue, and plan its tiles."""

from pathlib import Path

import cv2
import numpy as np

from countihc.config.scoring import StainPattern
from countihc.detection.tissue_detection import (
    TissueDetection,
    detect_tissue,
    get_image_metadata,
    validate_metadata_mpp,
)
from countihc.errors import SlideError
from countihc.io.files import cache_by_directory_state, write_bytes, write_parquet
from countihc.io.manifest import JobSignature
from countihc.io.tables.reader import escape_surrogates
from countihc.models.card import compute_model_hash, read_card
from countihc.preprocessing.tissue import MASK_MPP, Mask
from countihc.preprocessing.white_balance import make_balanced_view
from countihc.records.slide_record import (
    OVERVIEW_FILENAME,
    TILES_FILENAME,
    TISSUE_MASK_FILENAME,
    ModelMetadata,
    SlideRecord,
    TissueMetadata,
    write_record,
)
from countihc.slides.fingerprint import verify_slide_unchanged
from countihc.slides.reader import Slide, open_slide

OVERVIEW_PX = 640
TILE_COLUMNS = ("x", "y", "width", "height")
_compute_cached_model_hash = cache_by_directory_state(compute_model_hash)


def _render_overview(slide: Slide, detection: TissueDetection) -> tuple[bytes, list[float]]:
    """Return the tissue's bounding box as a small JPEG, and that box in level-0 pixels."""
    x, y, width, height = cv2.boundingRect(detection.mask.labels)
    box = [value * detection.mask.downsample for value in (x, y, width, height)]
    zoom, pixels = OVERVIEW_PX / max(width, height), detection.overview[y : y + height, x : x + width]
    if zoom > 2:
        view = make_balanced_view(slide, max(slide.mpp, MASK_MPP / zoom), detection.gains)
        pixels = view.read(*(round(value / view.downsample) for value in box))
    elif zoom < 1:
        size = (max(1, round(width * zoom)), max(1, round(height * zoom)))
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 75])[1].tobytes(), box


def run_tile(
    *,
    slide: Path,
    mpp: float | None,
    mpp_from_sheet: bool,
    fingerprint: str | None,
    content_hash: str | None,
    model: Path | None,
    model_error: str | None,
    pattern: StainPattern,
    tile_px: int,
    directory: Path,
    threads: int,
    job: JobSignature,
) -> None:
    """Write the tile table, the mask and the overview of `slide` to `directory`; empty ones if it cannot be counted.

    `fingerprint` identifies the slide in its record, and `content_hash` detects a change during the job.
    `model_error` is the reason why `model` is None.
    """
    cv2.setNumThreads(0)
    record = SlideRecord(path=escape_surrogates(slide), fingerprint=fingerprint)
    tiles, mask, overview_jpeg = np.zeros((0, 4)), Mask(np.zeros((1, 1), np.uint8), 1), b""
    try:
        if model is None:
            raise SlideError("no_model", model_error or "")
        card = read_card(model)
        name = f"{card.name}@{_compute_cached_model_hash(model)}"
        model_info = ModelMetadata(
            name=name, validated_for=card.get_validated_marker(pattern), index_error=card.index_error
        )
        record = record.with_parts(model=model_info)
        with verify_slide_unchanged(slide, content_hash), open_slide(slide, mpp=mpp) as reader:
            if not mpp_from_sheet:
                validate_metadata_mpp(reader)
            record = record.with_parts(image=get_image_metadata(reader))
            detection = detect_tissue(reader, card, pattern=pattern, tile_px=tile_px, threads=threads)
            overview_jpeg, box = _render_overview(reader, detection)
            tiles, mask = detection.tiles * float(reader.view(card.student.mpp).downsample), detection.mask
        tissue = TissueMetadata(
            mask_downsample=mask.downsample,
            box=tuple(box),
            hues=detection.hues,
            glass=detection.background_rgb,
            gains=detection.gains,
        )
        record = record.with_parts(tissue=tissue)
    except SlideError as error:
        record = record.with_error(error)
    write_parquet(directory / TILES_FILENAME, dict(zip(TILE_COLUMNS, tiles.T, strict=True)))
    mask.save(directory / TISSUE_MASK_FILENAME)
    write_bytes(directory / OVERVIEW_FILENAME, overview_jpeg)
    write_record(record, directory, step="tile", job=job)
