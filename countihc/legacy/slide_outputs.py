"""Checks of a slide's outputs under a version 1 record, which lists no steps and has no checksums."""

from collections.abc import Sized
from pathlib import Path
from typing import Any

import numpy as np

from countihc.errors import DamagedError, InputError

ROWS_PER_READ = 256


def validate_nuclei_stored(steps: Sized, slide_id: str) -> None:
    """Raise `InputError` if the record of `slide_id` has no `steps`: its release stored only the counted cells."""
    if not steps:
        raise InputError(f"{slide_id!r} was scored by a release that kept only its cells: score it again.")


def validate_density_total(maps: Any, cell_count: int, path: Path) -> None:
    """Raise `DamagedError` if `maps` (classes, rows, columns), read from `path`, sum to less than `cell_count`.

    A missing shard reads as zeros, so without checksums only the total reveals it.
    """
    first_rows = range(0, maps.shape[1], ROWS_PER_READ)
    total = sum(float(np.asarray(maps[:, row : row + ROWS_PER_READ]).sum()) for row in first_rows)
    if total < 0.99 * cell_count - 5:
        raise DamagedError(f"{path} has lost part of its maps: score the cohort again.")
