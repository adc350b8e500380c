"""Rule `infer`: run the network over the tiles, and detect the nuclei."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from countihc.config.scoring import StainPattern
from countihc.detection.inference import find_nuclei
from countihc.detection.nuclei import Nuclei, make_nuclei_table, write_nuclei
from countihc.errors import SlideError
from countihc.io.files import cache_by_directory_state, read_parquet
from countihc.io.manifest import JobSignature
from countihc.models.card import get_class_names, read_card
from countihc.models.device import load_runner
from countihc.models.runner import Runner
from countihc.preprocessing.stain_metrics import measure_stain_metrics
from countihc.preprocessing.stains import WHITE
from countihc.preprocessing.tissue import Mask
from countihc.preprocessing.white_balance import make_balanced_view
from countihc.records.slide_record import (
    DETECTIONS_FILENAME,
    FOCUSED_MASK_FILENAME,
    TILES_FILENAME,
    TISSUE_MASK_FILENAME,
    InferenceMetadata,
    read_record,
    write_record,
)
from countihc.slides.fingerprint import verify_slide_unchanged
from countihc.slides.reader import open_slide


@cache_by_directory_state
def _load_cached_runner(model: Path, device: str) -> Runner:
    """Load `model` once for each worker: that takes longer than inference on a camera field."""
    return load_runner(model, read_card(model), device=device)


def run_infer(
    *,
    slide: Path,
    mpp: float | None,
    content_hash: str | None,
    model: Path | None,
    pattern: StainPattern,
    device: str,
    directory: Path,
    threads: int,
    job: JobSignature,
) -> None:
    """Write the nuclei of `slide` and the mask after the focus check to `directory`; empty ones after an error."""
    cv2.setNumThreads(0)
    record, nuclei, classes = read_record(directory, "tile"), Nuclei.join([]), get_class_names(pattern)
    record.verify_outputs(directory, TILES_FILENAME, TISSUE_MASK_FILENAME)
    mask = Mask.load(directory / TISSUE_MASK_FILENAME, record.tissue.mask_downsample if record.tissue else 1)
    if model and record.tissue:
        card = read_card(model)
        runner = _load_cached_runner(model, device)
        tiles = np.stack([column.to_numpy() for column in read_parquet(directory / TILES_FILENAME).columns], axis=1)
        try:
            with (
                verify_slide_unchanged(slide, content_hash),
                open_slide(slide, mpp=mpp) as reader,
                ThreadPoolExecutor(1) as executor,
            ):
                view = make_balanced_view(reader, card.student.mpp, record.tissue.gains)
                # The copy is needed because nucleus detection modifies the mask.
                stain = executor.submit(measure_stain_metrics, view, replace(mask, labels=mask.labels.copy()))
                tiles = np.rint(tiles / view.downsample).astype(int)
                nuclei = find_nuclei(
                    view,
                    mask,
                    tiles,
                    card=card,
                    runner=runner,
                    pattern=pattern,
                    background_rgb=record.tissue.glass or WHITE,
                    threads=threads,
                )
            inference = InferenceMetadata(
                runtime=runner.name,
                classes=classes,
                block_px=card.student.block_px * view.downsample,
                stain=stain.result() | record.tissue.hues,
                tumour_threshold=None if card.density_only else card.tumour_threshold,
            )
            record = record.with_parts(inference=inference)
        except SlideError as error:
            record = record.with_error(error)
    write_nuclei(directory / DETECTIONS_FILENAME, nuclei, lambda chunk: make_nuclei_table(chunk, classes))
    mask.save(directory / FOCUSED_MASK_FILENAME)
    write_record(record, directory, step="infer", job=job)
