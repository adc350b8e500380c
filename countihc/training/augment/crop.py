"""A training crop, and its extraction from a labelled field."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from countihc.datasets.field import Field, PointKind
from countihc.preprocessing.stains import HAEMATOXYLIN, compute_optical_density, make_stain_basis, unmix_stains

HAEMATOXYLIN_CHANNEL, DAB_CHANNEL, RESIDUAL_CHANNEL = 0, 1, 2  # The channels of `Crop.stains`.
NO, YES, UNKNOWN = 0, 1, -1  # The values of `Crop.positive` and `Crop.tumour`.
EOSIN = np.array([0.09, 0.93, 0.35], np.float32)
# Whether a nucleus is positive, and whether it is tumour, by the kind of its point.
_LABELS_BY_KIND = {
    PointKind.POSITIVE: (YES, YES),
    PointKind.NEGATIVE: (NO, YES),
    PointKind.TUMOUR: (UNKNOWN, YES),
    PointKind.OTHER: (UNKNOWN, NO),
    PointKind.NUCLEUS: (UNKNOWN, UNKNOWN),
}
_LABEL_TABLE = np.array([_LABELS_BY_KIND[kind] for kind in PointKind], np.int8)


@dataclass
class Crop:
    """A square at the model's scale, as the amounts (side, side, 3) of each stain in `basis`, with its nuclei."""

    stains: np.ndarray
    basis: np.ndarray
    mpp: float
    annotation_mask: np.ndarray
    xy: np.ndarray
    positive: np.ndarray
    tumour: np.ndarray
    background_mask: np.ndarray | None = None  # The pixels whose tissue was replaced by background.

    def copy(self) -> Self:
        """Return a crop whose stains and stain labels can be modified without changing this one."""
        return replace(self, stains=self.stains.copy(), positive=self.positive.copy())


def extract_random_crop(
    field: Field,
    rng: np.random.Generator,
    *,
    side_px: int,
    mpp: float,
    stretch: float = 1,
    near_xy: np.ndarray | None = None,
) -> Crop:
    """Extract a randomly rotated and mirrored square of `side_px` at `mpp` from `field`.

    It is centred near the point `near_xy`, or anywhere if that is None. One axis is scaled by `stretch`, and the other
    by its inverse.
    """
    field_size = np.array(field.annotated_mask.shape[::-1])
    source_side_px = max(side_px, round(side_px * mpp / field.mpp))
    centre = rng.random(2) * field_size if near_xy is None else near_xy + rng.normal(0, source_side_px / 6, 2)
    margin = np.minimum(0.45 * side_px * mpp / field.mpp, field_size / 2)
    centre = centre.clip(margin, field_size - margin).round()
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.5 else rng.integers(4) * np.pi / 2
    transform = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [rng.choice([1, -1]), 1]
    transform = np.diag([stretch, 1 / stretch]) @ transform * max(1, source_side_px * field.mpp / (side_px * mpp))
    # OpenCV has a pixel's centre at its index, half a pixel from the points' convention.
    matrix = np.column_stack([transform, source_side_px // 2 - 0.5 - transform @ (centre - 0.5)])
    pixels = cv2.warpAffine(field.pixels, matrix, (source_side_px, source_side_px), borderMode=cv2.BORDER_REFLECT)
    pixels = cv2.resize(pixels, (side_px, side_px), interpolation=cv2.INTER_AREA)
    annotation_mask = cv2.resize(
        cv2.warpAffine(field.annotated_mask, matrix, (source_side_px, source_side_px), flags=cv2.INTER_NEAREST),
        (side_px, side_px),
    )
    xy = ((field.xy - centre) @ transform.T + source_side_px // 2) * side_px / source_side_px
    is_inside = ((xy >= 0) & (xy < side_px)).all(axis=1)
    positive, tumour = _LABEL_TABLE[field.kinds[is_inside]].T
    basis = make_stain_basis(HAEMATOXYLIN, EOSIN) if field.is_he else field.stain_matrix
    stains = unmix_stains(compute_optical_density(pixels, field.background_rgb), basis)
    return Crop(stains, basis, mpp, annotation_mask, xy[is_inside], positive, tumour)


def pad_points(points: list[list[np.ndarray]]) -> np.ndarray:
    """Return `points`, listed by crop and group, as one array (crops, groups, n, 2) that is padded with NaN."""
    max_point_count = max(1, *(len(xy) for crop_points in points for xy in crop_points))
    padded = np.full((len(points), len(points[0]), max_point_count, 2), np.nan, np.float32)
    for crop_points, groups in zip(padded, points, strict=True):
        for group_points, xy in zip(crop_points, groups, strict=True):
            group_points[: len(xy)] = xy
    return padded
