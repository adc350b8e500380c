"""A sample of patches from a slide's tissue, for checks that need nuclear resolution."""

from dataclasses import dataclass

import cv2
import numpy as np

from countihc.preprocessing.morphology import resize_mask
from countihc.preprocessing.tissue import Label, Mask
from countihc.slides.reader import View

PATCH_UM, MAX_PATCH_COUNT = 256, 16


@dataclass(frozen=True)
class Patches:
    """Vertically stacked patches, and their tissue mask."""

    rgb: np.ndarray
    tissue: np.ndarray
    mpp: float

    def resample(self, mpp: float) -> Patches:
        """Return the patches resampled to the pixel size `mpp`."""
        scale = self.mpp / mpp
        shape = tuple(max(1, round(side * scale)) for side in self.tissue.shape)
        rgb = cv2.resize(self.rgb, shape[::-1], interpolation=cv2.INTER_AREA)
        return Patches(rgb, resize_mask(self.tissue, shape), mpp)


def read_patches(view: View, mask: Mask) -> Patches:
    """Read up to `MAX_PATCH_COUNT` squares of `view`, evenly spaced among those with the most tissue in `mask`."""
    side_px = round(PATCH_UM / view.mpp)
    width, height = min(side_px, view.width), min(side_px, view.height)
    step = max(1, round(side_px * view.downsample / mask.downsample))
    shape = (max(1, mask.labels.shape[1] // step), max(1, mask.labels.shape[0] // step))
    is_tissue = mask.labels == Label.TISSUE.value
    coverage = cv2.resize(is_tissue * np.uint8(255), shape, interpolation=cv2.INTER_AREA)
    corners = np.argwhere(coverage >= coverage.max() / 2)[:, ::-1] * (view.width / shape[0], view.height / shape[1])
    selected_corners = (
        corners[np.unique(np.linspace(0, len(corners) - 1, MAX_PATCH_COUNT).astype(int))].astype(int).tolist()
    )
    rgb = np.concatenate([view.read(x, y, width, height) for x, y in selected_corners])
    labels = np.concatenate([mask.sample_grid(x, y, width, height, view.downsample) for x, y in selected_corners])
    tissue = labels == Label.TISSUE.value
    return Patches(rgb, tissue if tissue.any() else ~tissue, view.mpp)
