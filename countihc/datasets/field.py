"""A labelled field in memory."""

from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np


class PointKind(IntEnum):
    """The class of a point annotation. `TUMOUR` and `OTHER` have no stain class, and `NUCLEUS` is any cell type."""

    POSITIVE = 0
    NEGATIVE = 1
    TUMOUR = 2
    OTHER = 3
    NUCLEUS = 4


@dataclass(frozen=True)
class Field:
    """An image with its points (n, 2) in pixels, the mask of its annotated area, and its estimated stains."""

    pixels: np.ndarray
    mpp: float
    xy: np.ndarray
    kinds: np.ndarray
    annotated_mask: np.ndarray
    background_rgb: tuple[float, ...]
    stain_matrix: np.ndarray
    image: Path = Path()
    is_he: bool = False
    has_membranes: bool = False
    has_every_nucleus_annotated: bool = False  # If not, only the tumour cells are certain to be annotated.


def split_points_by_class(xy: np.ndarray, kinds: np.ndarray, class_count: int) -> list[np.ndarray]:
    """Return the tumour cells among `xy`, by `kinds`, for each class; or every nucleus if `class_count` is 1."""
    return [xy] if class_count == 1 else [xy[kinds == PointKind.POSITIVE], xy[kinds == PointKind.NEGATIVE]]
