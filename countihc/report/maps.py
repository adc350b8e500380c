"""The overlays of a slide's overview: its tissue mask, and its heat map of the percent positive."""

import math

import cv2
import numpy as np

from countihc.detection.nuclei import Nuclei
from countihc.preprocessing.tissue import ARTEFACTS, Label, Mask
from countihc.records.slide_record import TissueMetadata
from countihc.report.images import ImageLayer, encode_image
from countihc.scoring.hotspot import count_grid_cells

MASK_PX = 600
ARTEFACT_BGRA, TISSUE_BORDER_BGRA = (167, 121, 204, 170), (115, 158, 0, 255)
MAX_HEAT_MAP_PX, MIN_HEAT_PIXEL_UM = 200, 6
HEAT_SIGMA_UM = 60  # The Gaussian then averages over about 200 tumour cells.
HEAT_FADE_CELLS = (10, 40)  # The cell counts at which a pixel is transparent and opaque.
HEAT_MAX_PERCENTS = (20, 40, 60, 80, 100)  # The possible upper limits of the colour scale.


def render_mask(mask: Mask, tissue: TissueMetadata) -> ImageLayer:
    """Return the border of the counted tissue in green and the artefacts in pink, of `mask` in the box of `tissue`."""
    x, y, width, height = (round(value / mask.downsample) for value in tissue.box)
    scale = MASK_PX / max(width, height)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    labels = cv2.resize(mask.labels[y : y + height, x : x + width], size, interpolation=cv2.INTER_NEAREST_EXACT)
    image = np.zeros((*labels.shape, 4), np.uint8)
    image[np.isin(labels, ARTEFACTS)] = ARTEFACT_BGRA
    is_tissue = (labels == Label.TISSUE.value).view(np.uint8)
    image[cv2.morphologyEx(is_tissue, cv2.MORPH_GRADIENT, np.ones((2, 2))) > 0] = TISSUE_BORDER_BGRA
    return {"box": tissue.box, "image": encode_image(image, "png")}


def _compute_local_scores(
    cells: Nuclei, tissue: TissueMetadata, *, mpp: float
) -> tuple[np.ndarray, np.ndarray, list[float]]:
    """Return a grid of the smoothed percent positive of `cells`, its effective cell counts, and its box."""
    x, y, width, height = tissue.box
    side_px = max(MIN_HEAT_PIXEL_UM / mpp, max(width, height) / MAX_HEAT_MAP_PX)
    left, top = int(x / side_px), int(y / side_px)
    right, bottom = math.ceil((x + width) / side_px), math.ceil((y + height) / side_px)
    sigma = max(1, HEAT_SIGMA_UM / mpp / side_px)

    def smooth_counts(counts: np.ndarray) -> np.ndarray:
        padded = np.pad(counts, ((0, max(0, bottom - counts.shape[0])), (0, max(0, right - counts.shape[1]))))
        return cv2.GaussianBlur(padded[top:bottom, left:right], (0, 0), sigma, borderType=cv2.BORDER_CONSTANT)

    positive, total = map(smooth_counts, count_grid_cells(cells, side_px=side_px))
    box = [side_px * value for value in (left, top, right - left, bottom - top)]
    return 100 * positive / total.clip(1e-9), total * 4 * math.pi * sigma**2, box


def render_heat_map(cells: Nuclei, mask: Mask, tissue: TissueMetadata, *, mpp: float) -> ImageLayer:
    """Return the local scores of `cells` in colour, over the box of `tissue` on a slide of `mpp`.

    The image is transparent where cells are few, and outside `mask`. Its key `top` is the scale's upper limit.
    """
    scores, cell_counts, box = _compute_local_scores(cells, tissue, mpp=mpp)
    row_count, column_count = scores.shape
    side_px = box[2] / column_count
    labels = mask.sample_grid(round(box[0] / side_px), round(box[1] / side_px), column_count, row_count, side_px)
    tissue_weights = cv2.GaussianBlur((labels == Label.TISSUE.value).astype(np.float32), (0, 0), 1)
    alpha = np.interp(cell_counts, HEAT_FADE_CELLS, (0, 1)) * tissue_weights
    max_score = scores[alpha > 0.5].max(initial=0)
    max_percent = next((percent for percent in HEAT_MAX_PERCENTS if max_score <= percent), 100)
    colours = cv2.applyColorMap(np.rint(255 * (scores / max_percent).clip(0, 1)).astype(np.uint8), cv2.COLORMAP_VIRIDIS)
    image = np.dstack([colours, np.rint(255 * alpha).astype(np.uint8)])
    return {"box": box, "image": encode_image(image, "webp", quality=90), "top": max_percent}
