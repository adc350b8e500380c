"""Run the network over the tiles, and detect the nuclei."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby

import cv2
import numpy as np

from countihc.config.scoring import StainPattern
from countihc.detection.nuclei import Nuclei
from countihc.detection.peaks import detect_nuclei
from countihc.detection.stain_measurement import measure_stain
from countihc.errors import SlideError
from countihc.legacy.density_models import locate_cells
from countihc.models.card import ModelCard
from countihc.models.runner import Runner
from countihc.preprocessing.stain_metrics import FOCUS_PX, measure_sharpness
from countihc.preprocessing.tissue import Label, Mask
from countihc.slides.backends.base import Patch
from countihc.slides.reader import View, mirror_scanned_region

MIN_SHARPNESS = 0.15  # Scans in focus gave 0.23 or more, and the same blurred by 3 µm gave 0.11 or less.
type Tile = list[int]  # x, y, width and height, in a view's pixels.


def _batch_tiles(tiles: np.ndarray, batch_px: int) -> list[list[Tile]]:
    """Group consecutive `tiles` of one shape into batches of up to `batch_px` pixels, or of one tile."""
    batches = []
    for (width, height), group in groupby(tiles.tolist(), key=lambda tile: tile[2:]):
        group_tiles, batch_size = list(group), max(1, batch_px // (width * height))
        batches += [group_tiles[start : start + batch_size] for start in range(0, len(group_tiles), batch_size)]
    return batches


def _read_patch(view: View, mask: Mask, x: int, y: int, width: int, height: int) -> Patch:
    """Return the network's input for a rectangle of `view`, and a mask of its unscanned pixels."""
    pixels, unscanned = view.read_patch(x, y, width, height)
    if unscanned is not None:
        missing_tissue = unscanned & (mask.sample_grid(x, y, width, height, view.downsample) == Label.TISSUE.value)
        kernel = np.ones((round(40 / view.mpp),) * 2, np.uint8)  # The mask may overhang the scan's edge by less.
        if cv2.erode(missing_tissue.view(np.uint8), kernel, borderValue=0).any():
            raise SlideError("unreadable", "A tile within the tissue is missing: copy or scan the slide again.")
        pixels = mirror_scanned_region(pixels, unscanned)
    return pixels, unscanned


def _detect_in_tile(
    maps: np.ndarray,
    patch: Patch,
    tile: Tile,
    view: View,
    card: ModelCard,
    *,
    pattern: StainPattern,
    background_rgb: tuple[float, ...],
) -> Nuclei:
    """Return the nuclei whose centres lie in `tile` and not in its halo, in level-0 pixels, with their stain."""
    pixels, unscanned = patch
    left, top, width, height = tile
    block_px, halo_px = card.student.block_px, card.halo_px
    if card.density_only:
        nuclei = Nuclei.from_positions(*locate_cells(maps, gains=card.density_only.gain, floor=card.density_only.floor))
    else:
        nuclei = detect_nuclei(maps, threshold=card.detection_threshold)
    x, y = nuclei.x * block_px - halo_px, nuclei.y * block_px - halo_px
    inside = (x >= 0) & (y >= 0) & (x < min(width, view.width - left)) & (y < min(height, view.height - top))
    if unscanned is not None:
        inside[inside] = ~unscanned[y[inside].astype(int) + halo_px, x[inside].astype(int) + halo_px]
    nuclei, x, y = nuclei[inside], x[inside], y[inside]
    measures = measure_stain(
        pixels, x + halo_px, y + halo_px, pattern=pattern, mpp=view.mpp, background_rgb=background_rgb
    )
    if pattern == "he":
        nuclei = replace(nuclei, positive=np.zeros(len(nuclei), bool))
    scale = np.float32(view.downsample)
    return replace(nuclei, x=(x + left) * scale, y=(y + top) * scale, measures=measures)


def find_nuclei(
    view: View,
    mask: Mask,
    tiles: np.ndarray,
    *,
    card: ModelCard,
    runner: Runner,
    pattern: StainPattern,
    background_rgb: tuple[float, ...],
    threads: int = 1,
) -> Nuclei:
    """Return the nuclei in the `tiles` of `view` that lie in tissue, and label the blurred tissue in `mask`.

    `runner` runs the model of `card` on `threads` workers. `pattern` and `background_rgb` are for `measure_stain`.
    """
    halo = card.halo_px
    grid_shape = [size // FOCUS_PX + 4 for size in (view.height, view.width)]
    blurred = Mask(np.zeros(grid_shape, bool), FOCUS_PX * view.downsample)

    def detect_batch(batch: list[Tile]) -> Nuclei:
        patches = [
            _read_patch(view, mask, x - halo, y - halo, width + 2 * halo, height + 2 * halo)
            for x, y, width, height in batch
        ]
        images = [image for image, _ in patches]
        pixels = np.stack(images) if len(images) > 1 else np.ascontiguousarray(images[0])[None]
        for (x, y, _, _), image in zip(batch, pixels, strict=True):
            is_blurred = measure_sharpness(image[halo:-halo, halo:-halo], view.mpp) < MIN_SHARPNESS
            blurred.labels[y // FOCUS_PX :, x // FOCUS_PX :][: is_blurred.shape[0], : is_blurred.shape[1]] = is_blurred
        outputs = zip(runner(pixels), patches, batch, strict=True)
        parts = [
            _detect_in_tile(*output, view, card, pattern=pattern, background_rgb=background_rgb) for output in outputs
        ]
        return _select_in_tissue(Nuclei.join(parts), mask)

    with ThreadPoolExecutor(threads) as pool:
        nuclei = Nuclei.join(list(pool.map(detect_batch, _batch_tiles(tiles, runner.batch_px))))
    if not blurred.labels.any():
        return nuclei
    is_blurred = blurred.sample_grid(0, 0, mask.labels.shape[1], mask.labels.shape[0], mask.downsample)
    mask.labels[is_blurred & (mask.labels == Label.TISSUE.value)] = Label.BLUR
    return _select_in_tissue(nuclei, mask)


def _select_in_tissue(nuclei: Nuclei, mask: Mask) -> Nuclei:
    rows, columns = (
        (values / np.float32(mask.downsample)).astype(np.int32).clip(max=size - 1)
        for values, size in zip((nuclei.y, nuclei.x), mask.labels.shape, strict=True)
    )
    return nuclei[mask.labels[rows, columns] == Label.TISSUE.value]
