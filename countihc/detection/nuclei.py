"""Nuclei as points, and the tables that store them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from countihc.io.files import read_parquet, write_parquet_parts

BASE_COLUMNS = ("x", "y", "class", "tumour", "counted")
PART_ROW_COUNT = 2**18


@dataclass(frozen=True)
class Nuclei:
    """Positions in level-0 pixels, in order of y, and each nucleus's attributes."""

    x: np.ndarray
    y: np.ndarray
    positive: np.ndarray
    tumour: np.ndarray  # A probability; NaN from a model that detects only the cells which it counts.
    counted: np.ndarray  # Whether the nucleus is of the population that is scored.
    measures: dict[str, np.ndarray] = field(default_factory=dict)  # Of its stain, by column name.

    @classmethod
    def from_positions(
        cls, x: np.ndarray, y: np.ndarray, positive: np.ndarray, tumour: np.ndarray | None = None
    ) -> Self:
        """Return nuclei at `x`, `y` with their `positive` flags and `tumour` probabilities. All are counted."""
        tumour = np.full(len(x), np.nan) if tumour is None else tumour
        return cls(
            x.astype(np.float32), y.astype(np.float32), positive, tumour.astype(np.float32), np.ones(len(x), bool)
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`, and sort by y."""
        parts = parts or [cls.from_positions(np.zeros(0), np.zeros(0), np.zeros(0, bool))]
        order = np.argsort(np.concatenate([part.y for part in parts]), kind="stable")
        columns = zip(*map(cls._get_base_columns, parts), strict=True)
        x, y, positive, tumour, counted = (np.concatenate(arrays)[order] for arrays in columns)
        measures = {name: np.concatenate([part.measures[name] for part in parts])[order] for name in parts[0].measures}
        return cls(x, y, positive, tumour, counted, measures)

    def _get_base_columns(self) -> tuple[np.ndarray, ...]:
        return self.x, self.y, self.positive, self.tumour, self.counted

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, selection: np.ndarray | slice) -> Self:
        if isinstance(selection, np.ndarray) and selection.dtype == bool:
            selection = np.flatnonzero(selection)  # NumPy would scan the boolean mask again for each column.
        x, y, positive, tumour, counted = (values[selection] for values in self._get_base_columns())
        measures = {name: values[selection] for name, values in self.measures.items()}
        return type(self)(x, y, positive, tumour, counted, measures)

    @property
    def cells(self) -> Self:
        """The nuclei that are counted."""
        return self[self.counted]

    def get_y_slice(self, top: float, bottom: float) -> slice:
        """Return the slice of the nuclei with y from `top` to `bottom`."""
        return slice(int(self.y.searchsorted(np.float32(top))), int(self.y.searchsorted(np.float32(bottom), "right")))

    def find_indices_within(self, left: float, top: float, right: float, bottom: float) -> np.ndarray:
        """Return the sorted indices of the nuclei from `left` to `right` and from `top` to `bottom`."""
        band = self.get_y_slice(top, bottom)
        band_x = self.x[band]
        return band.start + np.flatnonzero((band_x >= left) & (band_x <= right))

    def select_within(self, left: float, top: float, right: float, bottom: float) -> Self:
        """Return the nuclei from `left` to `right` and from `top` to `bottom`."""
        return self[self.find_indices_within(left, top, right, bottom)]


def make_nuclei_table(nuclei: Nuclei, classes: list[str]) -> pa.Table:
    """Return `nuclei` as a table, with class names from `classes`. A single class applies to every nucleus."""
    codes = (~nuclei.positive).astype(np.int8) * (len(classes) - 1)
    tumour = pa.array(nuclei.tumour, mask=np.isnan(nuclei.tumour))
    names = pa.array(classes).take(codes)
    columns = dict(zip(BASE_COLUMNS, (nuclei.x, nuclei.y, names, tumour, nuclei.counted), strict=True))
    return pa.table(columns | nuclei.measures)


def write_nuclei(path: Path, nuclei: Nuclei, make_table: Callable[[Nuclei], pa.Table]) -> None:
    """Write `nuclei` to `path`, converting `PART_ROW_COUNT` of them at a time with `make_table`."""
    schema = make_table(nuclei[:0]).schema
    parts = (make_table(nuclei[start : start + PART_ROW_COUNT]) for start in range(0, len(nuclei), PART_ROW_COUNT))
    # Measured floats do not compress.
    compression = {column.name: "none" if pa.types.is_floating(column.type) else "snappy" for column in schema}
    options: dict[str, Any] = {"use_dictionary": ["class", "intensity"], "write_statistics": ["y"]}
    write_parquet_parts(path, schema, parts, compression=compression, **options)


def read_nuclei(path: Path) -> Nuclei:
    """Read all the nuclei in the Parquet file at `path`."""
    table = read_parquet(path, read_dictionary=["class"])
    classes = table["class"].combine_chunks()
    positive = pc.equal(classes.dictionary, "positive").take(classes.indices).to_numpy(zero_copy_only=False)
    x, y, tumour, counted = (table[name].to_numpy() for name in ("x", "y", "tumour", "counted"))
    measures = {name: table[name].to_numpy() for name in table.column_names if name not in BASE_COLUMNS}
    del table, classes
    pa.default_memory_pool().release_unused()  # Arrow's pool would otherwise double the memory in use.
    return Nuclei(x, y, positive, tumour, counted, measures)
