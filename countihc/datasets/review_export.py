"""The areas that reviewers have fully checked, as a label sheet for `train` and `evaluate`."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
import tifffile

from countihc.detection.nuclei import Nuclei
from countihc.detection.region_mask import find_cell_indices
from countihc.errors import InputError, SlideError
from countihc.io.files import compute_digest, write_atomically
from countihc.io.tables.writer import format_csv
from countihc.review.cell_edits import CELL_CLASSES, get_class_indices, get_edit_area
from countihc.review.corrections import Review
from countihc.review.event_log import REVIEW_DIRECTORY
from countihc.scoring.regions import clip_to_scored_area
from countihc.scoring.scorer import SlideCounts
from countihc.slides.reader import Slide
from countihc.study.reviews import Reviews
from countihc.study.run_plan import RunPlan, SlideJob

COLUMNS = ("image", "points", "regions", "case", "mpp", "stain", "labelled_by")
SOURCE_COLUMNS = ("source_image", "source_fingerprint", "source_x", "source_y")
LABELLED_BY = "a model, then checked by a reviewer"
MARGIN_UM = 200  # Context for the network, and for estimating the stains.
TILE_PX = 512


@dataclass(frozen=True)
class LabelSource:
    """A slide's review and counts, and a function that opens its file if that is still the one that was counted."""

    review: Review
    counts: SlideCounts | None
    open_file: Callable[[], Slide | None]


@dataclass(frozen=True)
class LabelExport:
    """The paths of the label sheets, and a sentence for each slide whose checked areas are not all in them."""

    sheets: list[Path]
    omissions: list[str]


@dataclass(frozen=True)
class Crop:
    """A rectangle (left, top, right, bottom) of a slide, with the text of its label files by name, and its row."""

    open_file: Callable[[], Slide | None]
    image_name: str
    bounds: tuple[int, int, int, int]
    files: dict[str, str]
    row: tuple[object, ...]


def _format_points(nuclei: Nuclei, corner: np.ndarray, *, is_he: bool) -> str:
    names = ["nucleus"] * len(nuclei) if is_he else np.array(CELL_CLASSES)[get_class_indices(nuclei)].tolist()
    x, y = (np.stack([nuclei.x, nuclei.y]) - corner[:, None]).round(3).tolist()
    return format_csv([("x", "y", "class"), *zip(x, y, names, strict=True)])


def _format_area(area: shapely.Geometry, corner: np.ndarray) -> str:
    geometry = json.loads(shapely.to_geojson(shapely.transform(area, lambda points: points - corner)))
    properties = {"objectType": "annotation", "classification": {"name": "Fully marked", "color": [0, 158, 115]}}
    return json.dumps({"type": "Feature", "geometry": geometry, "properties": properties})


def _group_polygons(area: shapely.MultiPolygon, *, margin_px: float) -> list[shapely.MultiPolygon]:
    """Group the polygons of `area` whose margins overlap, so that each group shares one image."""
    polygons = shapely.get_parts(area)
    neighbourhoods = shapely.get_parts(shapely.union_all(shapely.buffer(shapely.envelope(polygons), margin_px)))
    return [shapely.MultiPolygon(list(polygons[shapely.intersects(polygons, part)])) for part in neighbourhoods]


def _make_crops(request: SlideJob, source: LabelSource, *, pattern: str) -> list[Crop]:
    """Return the crops of the checked parts of a slide's scored area. Raises `InputError` if there are none."""
    if not source.counts:
        raise InputError("the slide has no counts now. Open it to see why")
    if not (slide := source.open_file()):
        raise InputError("its file is away, or has changed since it was counted")
    with slide:
        size, mpp = np.array([slide.width, slide.height]), slide.mpp
    checked = shapely.union_all([get_edit_area(area) for area in source.review.corrections.checked_areas])
    area = clip_to_scored_area(checked & shapely.box(0, 0, *size), source.counts.layout.list_regions())
    if area.is_empty:
        raise InputError("they lie outside the scored area")
    entry, margin_px, crops = request.entry, MARGIN_UM / mpp, []
    for number, group in enumerate(_group_polygons(area, margin_px=margin_px), start=1):
        corner = np.floor(np.array(group.bounds[:2]) - margin_px).clip(0, size).astype(int)
        right, bottom = np.ceil(np.array(group.bounds[2:]) + margin_px).clip(0, size).astype(int).tolist()
        left, top = corner.tolist()
        nuclei, stem = source.counts.nuclei[find_cell_indices(source.counts.nuclei, group)], f"{entry.slug}-{number}"
        files = {
            f"{stem}.points.csv": _format_points(nuclei, corner, is_he=pattern == "he"),
            f"{stem}.geojson": _format_area(group, corner),
        }
        origin = (str(entry.path), request.params["tile"]["fingerprint"], left, top)
        row = (f"{stem}.tif", *files, entry.case_id, mpp, pattern, LABELLED_BY, *origin)
        crops.append(Crop(source.open_file, f"{stem}.tif", (left, top, right, bottom), files, row))
    return crops


def _write_image(path: Path, crop: Crop) -> None:
    """Write the level-0 pixels of `crop` as a lossless TIFF, a tile at a time."""
    if not (slide := crop.open_file()):
        raise SlideError("unreadable", f"The slide of {crop.image_name} changed during the export: export again.")
    left, top, right, bottom = crop.bounds
    with slide:
        view = slide.view(slide.mpp)
        corners = ((x, y) for y in range(top, bottom, TILE_PX) for x in range(left, right, TILE_PX))
        tifffile.imwrite(
            path,
            (view.read(x, y, TILE_PX, TILE_PX) for x, y in corners),
            shape=(bottom - top, right - left, 3),
            dtype=np.uint8,
            tile=(TILE_PX, TILE_PX),
            photometric="rgb",
            compression="zlib",
            predictor=True,
            resolution=(1e4 / slide.mpp, 1e4 / slide.mpp),
            resolutionunit="CENTIMETER",
            metadata=None,
        )


def _write_label_set(output_directory: Path, marker: str, crops: list[Crop]) -> Path:
    """Write a directory that is named by its content and holds copies of its images, so that it is immutable."""
    files = {name: text for crop in crops for name, text in crop.files.items()}
    files["labels.csv"] = format_csv([(*COLUMNS, *SOURCE_COLUMNS), *(crop.row for crop in crops)])
    marker_slug = "".join(character for character in marker if character.isalnum())
    directory = output_directory / REVIEW_DIRECTORY / "labels" / f"{marker_slug}-{compute_digest(files)[:8]}"
    if not directory.exists():
        with write_atomically(directory) as temporary_path:
            temporary_path.mkdir()
            for name, text in files.items():
                (temporary_path / name).write_text(text, encoding="utf-8", errors="surrogateescape")
            for crop in crops:
                _write_image(temporary_path / crop.image_name, crop)
    return directory / "labels.csv"


def export_labels(output_directory: Path, run: RunPlan, *, get_source: Callable[[str], LabelSource]) -> LabelExport:
    """Write a label sheet into `output_directory` for each marker with checked areas.

    `get_source` takes the slug of a slide of `run`.
    """
    reviews, omissions = Reviews(output_directory), list[str]()
    crops_by_marker: dict[str, list[Crop]] = defaultdict(list)
    for slug, request in run.slides.items():
        entry, review = request.entry, reviews.get_review(request)
        if review.damage:
            omissions.append(f"{entry.slide_id}: any checked areas are left out. {review.damage}")
        if review.stale_areas:
            omissions.append(
                f"{entry.slide_id}: left out {', '.join(review.stale_areas)}, since the slide's file, outlines or map "
                "have changed. Open it, and keep the earlier corrections or check the areas again."
            )
        if names := ", ".join(area.name or "" for area in review.corrections.checked_areas):
            try:
                crops = _make_crops(request, get_source(slug), pattern=run.settings.markers[entry.marker].pattern)
            except InputError as error:
                omissions.append(f"{entry.slide_id}: left out {names}, since {error}.")
            else:
                crops_by_marker[entry.marker] += crops
    if not crops_by_marker:
        no_areas_message = "No area is marked as fully checked yet. Draw one on a slide with the Checked tool."
        raise InputError(" ".join(["Nothing was exported.", *omissions]) if omissions else no_areas_message)
    return LabelExport(
        [_write_label_set(output_directory, marker, crops) for marker, crops in crops_by_marker.items()], omissions
    )
