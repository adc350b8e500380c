"""Selecting the nuclei that count as cells, and counting them."""

from dataclasses import replace
from typing import Any

import numpy as np

from countihc.detection.intensity import count_moderate_membranes, count_rings
from countihc.detection.nuclei import Nuclei
from countihc.records.slide_record import Counts

RING_MEASURES = ("completeness", "membrane_dab", "cytoplasm_dab")


def select_tumour_cells(nuclei: Nuclei, *, threshold: float) -> Nuclei:
    """Return `nuclei`, with `counted` set where the tumour probability is at least `threshold`."""
    return replace(nuclei, counted=nuclei.tumour >= threshold)


def _select_measures(nuclei: Nuclei, names: tuple[str, ...]) -> Nuclei:
    """Return `nuclei` with only the measures in `names`, so that indexing copies no others."""
    return replace(nuclei, measures={name: nuclei.measures[name] for name in names if name in nuclei.measures})


def count_cells(nuclei: Nuclei, selection: np.ndarray | slice = slice(None), *, tissue_mm2: float = 0) -> Counts:
    """Return the counts of `nuclei[selection]`, which cover `tissue_mm2`.

    `Counts.nuclei` is None if the model detects only the cells that it counts.
    """
    is_counted, is_stained = nuclei.counted[selection], nuclei.positive[selection]
    is_positive = is_counted & is_stained
    counts: dict[str, Any] = {"cells": np.count_nonzero(is_counted), "positive": np.count_nonzero(is_positive)}
    if not (len(is_counted) and np.isnan(nuclei.tumour[0])):
        counts |= {"nuclei": len(is_counted), "positive_nuclei": np.count_nonzero(is_stained)}
    if "intensity" in nuclei.measures:
        counts["intensity_sum"] = (nuclei.measures["intensity"][selection] * is_positive).sum()
    if "completeness" in nuclei.measures:
        cells = _select_measures(nuclei, RING_MEASURES)[selection].cells
        counts["complete_rings"], counts["intense_rings"] = count_rings(cells)
        counts["moderate_membranes"] = count_moderate_membranes(cells)
    return Counts.model_validate(counts | {"tissue_mm2": tissue_mm2})
