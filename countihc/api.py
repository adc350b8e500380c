"""The Python API: open a slide, count an array, load results."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import zarr

from countihc.detection.density import open_density
from countihc.detection.detector import Detector
from countihc.detection.intensity import make_cells_table
from countihc.errors import DamagedError, InputError, SlideError
from countihc.io.files import read_parquet
from countihc.io.transaction import locate_file
from countihc.legacy.slide_outputs import validate_density_total, validate_nuclei_stored
from countihc.models.card import compute_model_hash, find_model, get_class_names
from countihc.records.slide_record import (
    CELLS_FILENAME,
    DENSITY_DIRECTORY_NAME,
    DENSITY_STORE_NAME,
    NUCLEI_FILENAME,
    SlideRecord,
    read_optional_record,
)
from countihc.slides.backends.pillow import ArrayBackend
from countihc.slides.reader import Slide, open_slide

__all__ = ["DamagedError", "InputError", "Results", "Slide", "SlideError", "count", "load_results", "open_slide"]


@lru_cache(maxsize=4)
def _load_model(model_directory: Path, content_hash: str) -> Detector:
    """Load the model in `model_directory`. `content_hash` invalidates the cache when its files change."""
    return Detector(model_directory)


def count(image: np.ndarray | Slide, *, model: str | Path, mpp: float | None = None, threads: int = 1) -> pd.DataFrame:
    """Return the cells of `image`: an open slide, or 8-bit RGB pixels (height, width, 3) with the pixel size `mpp`.

    `model` is a model's name or directory, and runs on `threads` threads. The cells are those of `cells.parquet`,
    before annotations and review are applied. Raise `SlideError` if the image cannot be counted.
    """
    if isinstance(image, np.ndarray):
        if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8 or not image.size:
            raise InputError(f"Pixels must be uint8 (height, width, 3), and these are {image.dtype} {image.shape}.")
        if mpp is None:
            raise InputError("An array has no pixel size: give mpp.")
        image = Slide(ArrayBackend(np.ascontiguousarray(image)), mpp=mpp)
    elif mpp is not None:
        raise InputError("An open slide has its pixel size already: give mpp to open_slide.")
    model_directory = find_model(str(model))
    loaded_model = _load_model(model_directory, compute_model_hash(model_directory))
    cells = loaded_model.detect(image, threads=threads).cells
    return make_cells_table(cells, get_class_names(loaded_model.pattern)).to_pandas()


def _read_result_table(path: Path) -> Any:
    try:
        return read_parquet(path)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is missing or damaged ({error}): score the cohort again to rebuild it.") from None


@dataclass(frozen=True)
class Results:
    """The tables of an output directory, with access to each slide's cells and density maps."""

    folder: Path
    slides: pd.DataFrame
    cases: pd.DataFrame
    regions: pd.DataFrame
    provenance: dict[str, Any]

    def _locate_output(self, slide_id: str, name: str) -> tuple[Path, SlideRecord]:
        """Return the verified path of the output `name` of `slide_id`, and the slide's record."""
        rows = self.slides[self.slides.slide_id == slide_id]
        if rows.empty:
            raise InputError(f"There is no slide with the ID {slide_id!r}.")
        if pd.isna((row := rows.iloc[0]).cells):
            raise SlideError(row.status, row.reason)
        slide_directory = self.folder / row.folder
        record = read_optional_record(slide_directory, "score")
        if not (record and record.scored and record.scored.counts.cells == row.cells):
            raise DamagedError(f"{slide_directory} does not hold the counts of the tables: score the cohort again.")
        record.verify_outputs(slide_directory, name)
        return slide_directory / name, record

    def cells(self, slide_id: str) -> pd.DataFrame:
        """Return the cells that were counted in the slide `slide_id`."""
        return _read_result_table(self._locate_output(slide_id, CELLS_FILENAME)[0]).to_pandas()

    def nuclei(self, slide_id: str) -> pd.DataFrame:
        """Return every nucleus in the scored area of `slide_id`, with its tumour probability and `counted` flag."""
        path, record = self._locate_output(slide_id, NUCLEI_FILENAME)
        validate_nuclei_stored(record.steps, slide_id)
        return _read_result_table(path).to_pandas()

    def density(self, slide_id: str) -> zarr.Array:
        """Return the counted cells per block (classes, rows, columns) over all the tissue of `slide_id`."""
        path, record = self._locate_output(slide_id, DENSITY_DIRECTORY_NAME)
        maps = open_density(path / DENSITY_STORE_NAME)
        if not record.steps and record.scored:
            validate_density_total(maps, record.scored.counts.cells, path / DENSITY_STORE_NAME)
        return maps


def load_results(folder: str | Path) -> Results:
    """Read the results in `folder`, the directory that was passed as `--out`."""
    paths = [locate_file(Path(folder), f"{name}.parquet") for name in ("slides", "cases", "regions")]
    if not paths[0].is_file():
        raise InputError(f"{folder} holds no slides.parquet.")
    slides, cases, regions = map(_read_result_table, paths)
    provenance = json.loads(slides.schema.metadata[b"countihc"])
    return Results(Path(folder), slides.to_pandas(), cases.to_pandas(), regions.to_pandas(), provenance)
