"""A slide's annotations and TMA cores: the user's, the detected ones, and a reviewer's edits to both."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely

from countihc.annotations.features import make_valid_area
from countihc.annotations.regions import Region, map_drawn_cores_to_cases, read_regions
from countihc.errors import InputError
from countihc.preprocessing.tissue import Mask
from countihc.records.slide_record import CoreLocation, ImageMetadata
from countihc.review.core_sites import format_unnamed_site
from countihc.review.corrections import Corrections
from countihc.review.edits import AnyCoreEdit, ExcludeCore, MoveCore, RenameCore
from countihc.review.parameters import ScoringParameters
from countihc.tma.core_map import CoreMap, read_core_map
from countihc.tma.findings import GridFinding
from countihc.tma.grid import CoreGrid, detect_tma, fit_grid
from countihc.tma.map_template import format_map_template
from countihc.tma.orientation import Orientation

MOVED_MARGIN = 1.1  # A core that is placed by hand is a circle, this much wider than its tissue.
MIN_OUTLINED_CORES = 4


@dataclass(frozen=True)
class Core:
    """A TMA core's area, or its control's, with its centre and radius."""

    shape: shapely.Geometry
    x: float
    y: float
    radius: float
    missing: bool


@dataclass(frozen=True)
class SlideRegions:
    """A slide's outlines other than cores, and its cores by name. `cases` is None if there is no map.

    `grid` is the one that was fitted, before any reviewer's changes to single cores. Drawn cores have none.
    """

    outlines: list[Region]
    cores: dict[str, Core] = field(default_factory=dict)
    controls: set[str] = field(default_factory=set)
    cases: dict[str, str] | None = None
    grid: CoreGrid | None = None
    map_template: str | None = None

    @property
    def findings(self) -> list[GridFinding]:
        """The findings that leave the names of the cores uncertain."""
        return self.grid.findings if self.grid else []

    @property
    def is_fitted(self) -> bool:
        """Whether the cores were found, and named from a map."""
        return self.grid is not None and self.cases is not None

    def lacks_core_map(self, *, is_tma: bool | None) -> bool:
        """Return whether the slide has cores that no map assigns to cases, unless `is_tma` is False."""
        return bool(self.cores) and self.cases is None and is_tma is not False

    def _get_kind(self, name: str) -> str:
        return "control" if name in self.controls and not self.cores[name].missing else "core"

    def list_regions(self) -> list[Region]:
        """Return the annotations, and then the cores."""
        cores = [Region(name, self._get_kind(name), core.shape, core.missing) for name, core in self.cores.items()]
        return [*self.outlines, *cores]

    def list_core_locations(self) -> list[CoreLocation]:
        """Return the cores' locations as a slide's record holds them."""
        return [
            CoreLocation(
                name=name,
                kind=self._get_kind(name),
                x=core.x,
                y=core.y,
                radius=core.radius,
                missing=core.missing,
                case_id=(self.cases or {}).get(name) or None,
            )
            for name, core in self.cores.items()
        ]


def _make_drawn_core(region: Region) -> Core:
    if region.shape.is_empty:
        return Core(region.shape, 0, 0, 0, region.missing)
    centre = region.shape.centroid
    return Core(region.shape, centre.x, centre.y, shapely.minimum_bounding_radius(region.shape), region.missing)


def _make_detected_cores(grid: CoreGrid) -> dict[str, Core]:
    return {core.name: Core(core.shape, core.x, core.y, core.radius_px, not core.is_detected) for core in grid.cores}


def _is_array_annotated(annotations: list[Region], grid: CoreGrid) -> bool:
    """Return whether `annotations` cover most of `grid`. Those around a few cores select one patient's."""
    tumour = shapely.STRtree([region.shape for region in annotations if region.kind == "tumour"])
    core_shapes = [core.shape for core in grid.cores if core.is_detected]
    annotated_count = len(set(tumour.query(core_shapes, predicate="intersects")[0]))
    return not len(tumour) or annotated_count >= max(min(MIN_OUTLINED_CORES, len(core_shapes)), len(core_shapes) / 2)


def _apply_core_edits(cores: dict[str, Core], edits: list[AnyCoreEdit]) -> dict[str, Core]:
    cores = dict(cores)
    for edit in edits:
        if edit.name not in cores:
            raise InputError(f"The review changes the core {edit.name!r}, and there is none: undo that change.")
        core = cores[edit.name]
        if edit.centre and math.dist(edit.centre, (core.x, core.y)) > core.radius:
            raise InputError(
                f"The review changes the core {edit.name!r}, and that name is now other tissue's, as after a new "
                "`orientation` or `first_core` in the sheet: undo that change."
            )
        match edit:
            case ExcludeCore():
                cores[edit.name] = replace(core, missing=True)
            case RenameCore(new_name=new_name):
                cores[edit.name] = cores.get(new_name) or replace(core, missing=True)
                cores[new_name] = core
            case MoveCore(x=x, y=y):
                circle = shapely.Point(x, y).buffer(core.radius * MOVED_MARGIN)
                for name, other in cores.items():
                    if name != edit.name and other.shape.intersects(circle):
                        # A core that is put on another's tissue takes it all, so that no rim goes to the wrong case.
                        is_taken = circle.contains(shapely.Point(other.x, other.y))
                        shape = other.shape if is_taken else other.shape - circle
                        cores[name] = replace(other, shape=shape, missing=other.missing or is_taken)
                cores[edit.name] = Core(circle, x, y, core.radius, missing=False)
    return cores


def match_sites(layout: SlideRegions, *, reference: SlideRegions) -> dict[str, str]:
    """Return the site of each core of `layout`: the name of the `reference` core that lies there, if one does."""
    names = list(reference.cores)
    centres = np.array([(core.x, core.y) for core in reference.cores.values()])
    sites = {}
    for name, core in layout.cores.items():
        distances_px = np.hypot(*(centres - (core.x, core.y)).T)
        is_matched = distances_px.min() < core.radius
        sites[name] = names[distances_px.argmin()] if is_matched else format_unnamed_site(core.x, core.y)
    return sites


class RegionBuilder:
    """Builds the regions of one slide. Its files are read once, and each grid is fitted once."""

    def __init__(
        self,
        mask: Mask,
        image: ImageMetadata,
        method: ScoringParameters,
        *,
        regions: Path | None,
        core_map: Path | None,
    ):
        self.mask, self.image, self.method = mask, image, method
        self.regions_path, self.map_path = regions, core_map
        self._grids: dict[tuple[Orientation | None, str | None], CoreGrid] = {}

    @cached_property
    def file_regions(self) -> list[Region]:
        """The annotations and cores of the user's file."""
        if not self.regions_path:
            return []
        bounds = {"bounds_origin": self.image.origin, "bounds_size": self.image.bounds_size}
        return read_regions(self.regions_path, self.method.rules, **bounds)  # type: ignore[arg-type]

    @cached_property
    def core_map(self) -> CoreMap | None:
        """The TMA's map."""
        return read_core_map(self.map_path) if self.map_path else None

    @cached_property
    def _unmapped_grid(self) -> CoreGrid | None:
        return detect_tma(self.mask, mpp=self.image.mpp)

    def _fit_core_map(self, annotations: list[Region], core_map: CoreMap, corrections: Corrections) -> SlideRegions:
        source = corrections.orientation_override or self.method
        key = (source.orientation, source.first_core)
        if key not in self._grids:
            self._grids[key] = fit_grid(
                self.mask,
                mpp=self.image.mpp,
                core_map=core_map,
                orientation=key[0],
                first_core=key[1],
                unpositioned_scene_count=self.image.unpositioned_scene_count,
            )
        grid = self._grids[key]
        controls = {position.name for position in core_map.positions if position.kind == "control"}
        return SlideRegions(annotations, _make_detected_cores(grid), controls, core_map.case_ids, grid)

    def _apply_annotation_edits(self, corrections: Corrections) -> list[Region]:
        annotations = {region.region_id: region for region in self.file_regions if region.kind != "core"}
        for name, annotation in corrections.outlines.items():
            if annotation:
                annotations[name] = Region(
                    name, annotation.meaning, make_valid_area(shapely.from_wkt(annotation.shape))
                )
            else:
                annotations.pop(name, None)
        return list(annotations.values())

    def _build_unedited_regions(self, corrections: Corrections) -> SlideRegions:
        annotations = self._apply_annotation_edits(corrections)
        if cores := {
            region.region_id: _make_drawn_core(region) for region in self.file_regions if region.kind == "core"
        }:
            cases = map_drawn_cores_to_cases(self.core_map, self.file_regions) if self.core_map else None
            return SlideRegions(annotations, cores, cases=cases)
        if self.core_map:
            return self._fit_core_map(annotations, self.core_map, corrections)
        may_be_tma = self.method.apply_overrides(corrections.choices).is_tma is not False
        if may_be_tma and (grid := self._unmapped_grid) and _is_array_annotated(annotations, grid):
            return SlideRegions(
                annotations, _make_detected_cores(grid), grid=grid, map_template=format_map_template(grid)
            )
        return SlideRegions(annotations)

    def __call__(self, corrections: Corrections) -> SlideRegions:
        """Return the slide's regions after a reviewer's `corrections`. Raises `InputError`."""
        layout = self._build_unedited_regions(corrections)
        return replace(layout, cores=_apply_core_edits(layout.cores, corrections.cores)) if layout.cores else layout
