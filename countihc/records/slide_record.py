"""The files that each step writes to a slide's directory. A step's record includes those of the earlier steps."""

from pathlib import Path
from typing import Literal, Self

from pydantic import ConfigDict

from countihc.errors import DamagedError, NewerFormatError, SlideError
from countihc.io.files import read_json, write_json
from countihc.io.manifest import FrozenModel, JobSignature, Manifest, make_manifest
from countihc.io.tables.reader import escape_surrogates
from countihc.legacy.slide_record import convert_version_1_record
from countihc.tma.findings import GridFinding

RECORD_VERSION = 2
TILES_FILENAME = "tiles.parquet"
TISSUE_MASK_FILENAME = "tissue.png"
OVERVIEW_FILENAME = "overview.jpg"
DETECTIONS_FILENAME = "detections.parquet"
FOCUSED_MASK_FILENAME = "focused.png"
NUCLEI_FILENAME = "nuclei.parquet"
CELLS_FILENAME = "cells.parquet"
DENSITY_DIRECTORY_NAME = "density"
DENSITY_STORE_NAME = "maps.ome.zarr"
GEOJSON_FILENAME = "qupath.geojson"
FALLBACK_GEOJSON_FILENAME = "qupath.latest.geojson"
PREVIEW_FILENAME = "preview.js"
OUTPUTS = {
    "tile": (TILES_FILENAME, TISSUE_MASK_FILENAME, OVERVIEW_FILENAME),
    "infer": (DETECTIONS_FILENAME, FOCUSED_MASK_FILENAME),
    "score": (NUCLEI_FILENAME, CELLS_FILENAME, DENSITY_DIRECTORY_NAME),
    "fields": (PREVIEW_FILENAME,),  # Snakemake would delete the QuPath file, which people edit, if it were declared.
}
STEPS = tuple(OUTPUTS)
PIXEL_STEPS, RESCORING_STEPS = STEPS[:2], STEPS[2:]
LIBRARIES = (
    "czifile imagecodecs numpy onnxruntime opencv-python-headless openslide-bin pillow shapely simplejpeg tifffile zarr"
)


class Counts(FrozenModel):
    """An area's cell counts, nucleus counts and tissue. `nuclei` is None if the model detects only counted cells."""

    cells: int
    positive: int
    nuclei: int | None = None
    positive_nuclei: int | None = None
    tissue_mm2: float = 0
    intensity_sum: int | None = None  # Of the cells' intensities, 0 to 3.
    complete_rings: int | None = None
    intense_rings: int | None = None
    # Cells with a moderate or intense membrane, complete or not. None in records up to release 0.7.0.
    moderate_membranes: int | None = None

    @property
    def score(self) -> float | None:
        """The percentage of the counted cells that is positive."""
        return 100 * self.positive / self.cells if self.cells else None

    @property
    def score_all(self) -> float | None:
        """The percentage of all nuclei that is positive."""
        return 100 * (self.positive_nuclei or 0) / self.nuclei if self.nuclei else None

    @classmethod
    def from_parts(cls, parts: list[Self]) -> Self:
        """Return the sum of `parts`. A field that is None in any part is None."""
        columns = {name: [getattr(part, name) for part in parts] for name in cls.model_fields}
        totals = {name: None if None in values else sum(values) for name, values in columns.items()}
        return cls.model_validate(totals)


class DenseRegionCounts(Counts):
    """The counts of the regions with dense nuclei. `uncounted` counts their non-tumour nuclei as if they were cells."""

    model_config = ConfigDict(from_attributes=True)  # A plain `Counts` is valid, with `uncounted` None.

    uncounted: Counts | None = None  # None in records up to release 0.7.0.


class TumourCalls(FrozenModel):
    """The counts under a lenient and a strict tumour threshold, and in `sheets` those of the dense regions."""

    lenient: Counts
    strict: Counts
    sheets: DenseRegionCounts


class RegionCounts(Counts):
    """The counts of an annotation, a TMA core, a control or a tissue component. A core also has QC metrics."""

    region_id: str
    kind: str
    missing: bool = False
    lost_mm2: dict[str, float] = {}
    tumour_calls: TumourCalls | None = None


class CoreLocation(FrozenModel):
    """A TMA core's position in level-0 pixels, which is predicted if it is `missing`. `kind` is core or control."""

    name: str
    kind: str
    x: float
    y: float
    radius: float
    missing: bool = False
    case_id: str | None = None


class Hotspot(FrozenModel):
    """A circle in level-0 pixels, and its counts."""

    x: float
    y: float
    radius: float
    positive: int
    cells: int
    estimate: float | None = None  # The cross-fitted score, which only records up to release 0.7.0 have.

    @property
    def score(self) -> float:
        """The estimate if there is one, and else the percentage of its cells that is positive."""
        return 100 * self.positive / self.cells if self.estimate is None else self.estimate


class ModelMetadata(FrozenModel):
    """A model's name and hash, the marker that it is validated for, and its measured error."""

    name: str
    validated_for: str | None
    index_error: float | None


class ImageMetadata(FrozenModel):
    """A slide's geometry and reader. `origin` is the corner of its scanned bounds."""

    mpp: float
    width: int
    height: int
    origin: tuple[float, float]
    reader: str
    bounds_size: tuple[float, float] | None = None
    scenes: int = 1
    has_unpositioned_scenes: bool | None = None  # None in records of 0.7.0, which positioned only a CZI's scenes.

    @property
    def unpositioned_scene_count(self) -> int:
        """The number of scenes if they lie in the file's order, and not as on the glass; else 0."""
        if self.has_unpositioned_scenes is None:
            return self.scenes if self.scenes > 1 and self.reader != "czifile" else 0
        return self.scenes if self.has_unpositioned_scenes else 0


class TissueMetadata(FrozenModel):
    """The result of `tile`. The downsample and the bounding box are in level-0 pixels."""

    mask_downsample: float
    box: tuple[float, float, float, float]
    hues: dict[str, float]
    glass: tuple[float, ...] | None = None  # The background's RGB after white balance. None in earlier records.
    gains: tuple[float, ...] | None = None  # Each channel's white balance; None if none is applied.


class InferenceMetadata(FrozenModel):
    """How `infer` ran, and the stain's metrics. `block_px` is a density block's side in level-0 pixels."""

    runtime: str
    classes: list[str]
    block_px: float
    stain: dict[str, float]
    tumour_threshold: float | None = None  # None for a model that detects only the cells which it counts.


class ScoreMetadata(FrozenModel):
    """The result of `score`. `islands` are clusters of tissue components, and `lost_mm2` is the area by artefact."""

    counts: Counts
    regions: list[RegionCounts]
    lost_mm2: dict[str, float]
    islands: list[Counts] = []
    pieces: list[Counts] = []  # Each tissue component, whatever its distance from the others.
    population: Literal["tumour", "all"] = "tumour"
    threshold: float | None = None
    tumour_threshold: float | None = None
    tumour_calls: TumourCalls | None = None
    hotspot: Hotspot | None = None
    heterogeneity: float | None = None
    core_cases: dict[str, str] | None = None
    cores: list[CoreLocation] = []
    grid_doubts: list[GridFinding] = []
    is_orientation_assumed: bool = False  # No orientation is set, and another fits the map equally well.
    lacks_map: bool = False  # The slide has cores, and no map assigns them to cases.
    map_template: str | None = None  # An empty map of the detected cores, as CSV.
    outlines: list[tuple[str, str, str]] = []  # Each annotation's name, kind and simplified shape as WKT.
    regions_sha256: str | None = None
    outlines_key: str | None = None
    corrections: list[str] = []  # The kinds of correction that were applied.
    uncorrected: ScoreMetadata | None = None  # The counts without those corrections.


class SlideRecord(FrozenModel):
    """A slide's results up to a step. A part is None if its step has not run, or if an earlier one failed."""

    status: str = "ok"
    reason: str | None = None
    steps: dict[str, Manifest] = {}
    path: str | None = None
    fingerprint: str | None = None
    model: ModelMetadata | None = None
    image: ImageMetadata | None = None
    tissue: TissueMetadata | None = None
    inference: InferenceMetadata | None = None
    scored: ScoreMetadata | None = None
    has_fields: bool = False

    @property
    def score_version(self) -> int:
        """The version of the `score` step that wrote the record, or 0 if it has no `score` manifest."""
        return self.steps["score"].version if "score" in self.steps else 0

    def with_parts(self, **parts: object) -> Self:
        """Return a copy with `parts` replaced."""
        return self.model_copy(update=parts)

    def with_error(self, error: SlideError) -> Self:
        """Return a copy with the status and reason of `error`."""
        return self.with_parts(status=error.status, reason=escape_surrogates(error.reason))

    def verify_outputs(self, slide_directory: Path, *names: str) -> None:
        """Raise `DamagedError` unless the outputs `names` in `slide_directory` match their manifests."""
        for step, manifest in self.steps.items():
            for name in manifest.find_corrupt_files(slide_directory, names=names):
                raise DamagedError(
                    f"{slide_directory / name} is missing or damaged. "
                    f"Score the cohort again, with `--forcerun {step}` if that does not rebuild it."
                )


def get_record_path(slide_directory: Path, step: str) -> Path:
    """Return the path of the record of `step` in `slide_directory`."""
    return slide_directory / f"{step}.json"


def write_record(
    record: SlideRecord, slide_directory: Path, *, step: str, job: JobSignature, undeclared: tuple[str, ...] = ()
) -> None:
    """Write `record` for `step` to `slide_directory`, with a manifest of `job`'s outputs and `undeclared` files."""
    output_paths = [slide_directory / name for name in (*undeclared, *OUTPUTS[step])]
    manifest = make_manifest(job, slide_directory, output_paths, libraries=LIBRARIES)
    content = record.with_parts(steps=record.steps | {step: manifest}).model_dump(mode="json")
    write_json(get_record_path(slide_directory, step), content, version=RECORD_VERSION)


def read_record(slide_directory: Path, step: str) -> SlideRecord:
    """Read the record of `step` in `slide_directory`, written by this release or an earlier one."""
    content = read_json(get_record_path(slide_directory, step), max_version=RECORD_VERSION)
    return SlideRecord.model_validate(content if "steps" in content else convert_version_1_record(content))


def read_optional_record(slide_directory: Path, step: str) -> SlideRecord | None:
    """Read the record of `step` in `slide_directory`, or return None if it is missing or corrupt.

    Raises `NewerFormatError` for a later release's record.
    """
    try:
        return read_record(slide_directory, step)
    except NewerFormatError:
        raise
    except FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError:
        return None
