"""Which nuclei are positive under a lab's threshold, and how strongly."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from countihc.config.scoring import IntensityBounds
from countihc.detection.nuclei import Nuclei, make_nuclei_table

PARTIAL_RING = 0.25  # With less of a ring, the DAB is a neighbour's membrane or a granule.
COMPLETE_RING = 0.85
INTENSE_RING_DAB = 0.8
# A membrane's contrast is its DAB minus the cytoplasm's. Granular cytoplasm in 1+ tumours gives short arcs of moderate
# contrast, so an arc under `HALF_RING` needs `SHORT_ARC_CONTRAST`.
HALF_RING = 0.5
MODERATE_CONTRAST = 0.45
SHORT_ARC_CONTRAST = 0.6


def get_marker_dab(nuclei: Nuclei) -> NDArray[np.float32]:
    """Return the DAB of `nuclei` that a threshold applies to: the membrane's if measured, and else the nucleus's."""
    measures = nuclei.measures
    if "membrane_dab" in measures:
        return measures["membrane_dab"] * (measures["completeness"] >= PARTIAL_RING)
    return measures["dab"]


def grade_nuclei(nuclei: Nuclei, *, threshold: float | None, bounds: IntensityBounds) -> Nuclei:
    """Return `nuclei` with an `intensity` from 0 to 3 by `bounds`. A `threshold` overrides the model's classes."""
    dab = get_marker_dab(nuclei)
    positive = nuclei.positive if threshold is None else dab >= threshold
    if "completeness" in nuclei.measures:  # Cytoplasmic DAB is not positive, whatever the model's class.
        positive = positive & (nuclei.measures["completeness"] >= PARTIAL_RING)
    intensity = positive * (1 + (dab >= bounds[1]).astype(np.int8) + (dab >= bounds[2]))
    return replace(nuclei, positive=positive, measures=nuclei.measures | {"intensity": intensity.astype(np.int8)})


def make_cells_table(cells: Nuclei, classes: list[str]) -> pa.Table:
    """Return `cells` as the table of `cells.parquet`, with class names from `classes`. H&E has no DAB."""
    is_graded = "intensity" in cells.measures
    dab = get_marker_dab(cells) if is_graded else pa.nulls(len(cells), pa.float32())
    intensity = cells.measures["intensity"] if is_graded else pa.nulls(len(cells), pa.int8())
    table = make_nuclei_table(cells, classes).select(["x", "y", "class"])
    return table.append_column("dab", pa.array(dab)).append_column("intensity", pa.array(intensity))


def count_rings(
    cells: Nuclei, *, min_completeness: float = COMPLETE_RING, intense_dab: float = INTENSE_RING_DAB
) -> tuple[int, int]:
    """Count the positive `cells` with a ring of `min_completeness`, and those of them with `intense_dab`."""
    is_complete = cells.positive & (cells.measures["completeness"] >= min_completeness)
    is_intense = is_complete & (cells.measures["membrane_dab"] >= intense_dab)
    return int(is_complete.sum()), int(is_intense.sum())


def count_moderate_membranes(
    cells: Nuclei, *, moderate_contrast: float = MODERATE_CONTRAST, short_arc_contrast: float = SHORT_ARC_CONTRAST
) -> int:
    """Return the number of positive `cells` with a moderate or intense membrane, complete or not.

    A membrane needs `moderate_contrast`, or `short_arc_contrast` if it is shorter than `HALF_RING`.
    """
    measures = cells.measures
    contrast = measures["membrane_dab"] - measures.get("cytoplasm_dab", 0)
    min_contrast = np.where(measures["completeness"] >= HALF_RING, moderate_contrast, short_arc_contrast)
    return int(np.count_nonzero(cells.positive & (contrast >= min_contrast)))
