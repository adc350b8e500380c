"""From a slide's nuclei to its counts, regions and hotspot. The rule `score` and the viewer both score through this."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from countihc.detection.counting import select_tumour_cells
from countihc.detection.intensity import grade_nuclei
from countihc.detection.nuclei import Nuclei, read_nuclei
from countihc.errors import InputError, SlideError
from countihc.preprocessing.tissue import Mask
from countihc.qc.tumour_calls import measure_tumour_calls
from countihc.records.slide_record import DETECTIONS_FILENAME, FOCUSED_MASK_FILENAME, ScoreMetadata, SlideRecord
from countihc.review.cell_edits import apply_cell_edits, apply_frozen_areas
from countihc.review.corrections import Corrections
from countihc.review.decisions import compute_annotations_key
from countihc.review.parameters import ScoringParameters
from countihc.scoring.hotspot import compute_heterogeneity, select_hotspot
from countihc.scoring.layout import RegionBuilder, SlideRegions
from countihc.scoring.regions import RegionPartition, partition_by_annotations, partition_by_components

SIMPLIFICATION_DIVISOR = 1000  # A record's annotations are simplified to the tissue's width divided by this.


@dataclass(frozen=True)
class RegionFiles:
    """A slide's outline file and core map, by those names: the user's paths, the run's copies, and their hashes."""

    paths: dict[str, Path | None]
    copies: dict[str, Path]
    hashes: dict[str, str | None]

    def get_readable_path(self, name: str) -> Path | None:
        """Return the path to read for the file `name`. One with no copy is unreadable, and its error will say why."""
        return self.copies.get(name) or self.paths[name]

    def restore_user_paths(self, message: str) -> str:
        """Return `message` with the user's paths in place of the copies'."""
        for name, copy in self.copies.items():
            message = message.replace(str(copy), str(self.paths[name]))
        return message


@dataclass(frozen=True)
class SlideCounts:
    """A counted slide: all its classified nuclei, its regions, their partition, and the counts."""

    nuclei: Nuclei
    layout: SlideRegions
    partition: RegionPartition
    scored: ScoreMetadata


class Scorer:
    """Holds one slide's nuclei and mask, and counts them under any corrections. It reads no pixels."""

    def __init__(
        self, slide_directory: Path, record: SlideRecord, parameters: ScoringParameters, sources: RegionFiles
    ) -> None:
        assert record.image and record.tissue and record.inference
        record.verify_outputs(slide_directory, DETECTIONS_FILENAME, FOCUSED_MASK_FILENAME)
        self.image, self.tissue, self.inference = record.image, record.tissue, record.inference
        self.method, self.sources = parameters, sources
        self.detections = read_nuclei(slide_directory / DETECTIONS_FILENAME)
        self.mask = Mask.load(slide_directory / FOCUSED_MASK_FILENAME, self.tissue.mask_downsample)
        files = {name: sources.get_readable_path(name) for name in ("regions", "core_map")}
        self.region_builder = RegionBuilder(self.mask, self.image, parameters, **files)
        self.has_classes = len(self.inference.classes) == 2

    def _get_cut_off(self, parameters: ScoringParameters) -> float | None:
        """Return the tumour cut-off under `parameters`, or None if every detected nucleus is counted."""
        if self.inference.tumour_threshold is not None:
            is_tumour = parameters.population == "tumour"
            return (parameters.tumour_threshold or self.inference.tumour_threshold) if is_tumour else None
        if parameters.population != ("tumour" if self.has_classes else "all"):
            raise SlideError(
                "no_model",
                "The model is from release 0.5.0 or earlier, and cannot count the population "
                f"`{parameters.population}`: choose a newer one.",
            )
        return None

    def _classify_detections(self, parameters: ScoringParameters, *, cut_off: float | None) -> Nuclei:
        nuclei = select_tumour_cells(self.detections, threshold=cut_off) if cut_off else self.detections
        if not nuclei.measures:
            return nuclei
        return grade_nuclei(nuclei, threshold=parameters.threshold, bounds=parameters.intensity_bounds)

    def get_unmarked_nuclei(self, corrections: Corrections) -> Nuclei:
        """Return the nuclei under `corrections` before any cell is marked, with only the tumour cells `counted`."""
        parameters, model_cut_off = self.method.apply_overrides(corrections.choices), self.inference.tumour_threshold
        nuclei = self._classify_detections(
            parameters, cut_off=model_cut_off and (parameters.tumour_threshold or model_cut_off)
        )
        return apply_frozen_areas(
            nuclei, corrections.frozen_areas, bounds=parameters.intensity_bounds, include_non_tumour=False
        )

    def _build_metadata(
        self, partition: RegionPartition, layout: SlideRegions, parameters: ScoringParameters, corrections: Corrections
    ) -> ScoreMetadata:
        tolerance = max(self.tissue.box[2:]) / SIMPLIFICATION_DIVISOR
        if layout.cores:
            tolerance = min(tolerance, max(core.radius for core in layout.cores.values()) / 50)
        present = [region for region in layout.list_regions() if not region.missing]
        locations = layout.list_core_locations()
        parts = {
            "population": parameters.population,
            "threshold": parameters.threshold if self.has_classes else None,
            "tumour_threshold": self._get_cut_off(parameters),
            "outlines": [(region.region_id, region.kind, region.shape.simplify(tolerance).wkt) for region in present],
            "cores": locations,
            "core_cases": layout.cases,
            "grid_doubts": layout.findings,
            "is_orientation_assumed": bool(layout.grid and layout.grid.is_orientation_assumed),
            "map_template": layout.map_template,
            "lacks_map": layout.lacks_core_map(is_tma=parameters.is_tma),
            "corrections": corrections.kinds,
            "regions_sha256": self.sources.hashes["regions"],
            "outlines_key": compute_annotations_key(self.sources.hashes, parameters, corrections.signed_key),
        }
        return partition.to_metadata().model_copy(update=parts)

    def count_slide(self, corrections: Corrections) -> SlideCounts:
        """Count the slide and its regions under `corrections`. Raises `SlideError`."""
        parameters, mpp = self.method.apply_overrides(corrections.choices), self.image.mpp
        bounds, counts_all = parameters.intensity_bounds, parameters.population == "all"
        detected = self._classify_detections(parameters, cut_off=self._get_cut_off(parameters))
        unmarked = apply_frozen_areas(detected, corrections.frozen_areas, bounds=bounds, include_non_tumour=counts_all)
        nuclei = apply_cell_edits(unmarked, corrections.cells, bounds=bounds, include_non_tumour=counts_all)
        try:
            layout = self.region_builder(corrections)
            if regions := layout.list_regions():
                cut_off = self._get_cut_off(parameters) if self.has_classes else None
                partition = partition_by_annotations(nuclei, self.mask, regions, mpp=mpp, tumour_threshold=cut_off)
            else:
                partition = partition_by_components(nuclei, self.mask, mpp=mpp)
        except InputError as error:
            raise SlideError("bad_regions", self.sources.restore_user_paths(str(error))) from None
        scored = self._build_metadata(partition, layout, parameters, corrections)
        if unmarked is not detected and not corrections.cells:  # A frozen area overrides the model or a threshold.
            scored = scored.model_copy(update={"corrections": [*scored.corrections, "cells"]})
        return SlideCounts(nuclei, layout, partition, scored)

    def _add_spatial_metrics(self, slide_counts: SlideCounts) -> ScoreMetadata:
        """Add what needs the cells' positions: the hotspot, the heterogeneity, and the tumour calls."""
        if not self.has_classes:
            return slide_counts.scored
        scoring, mpp, cut_off = self.method.scoring, self.image.mpp, slide_counts.scored.tumour_threshold
        nuclei = replace(slide_counts.partition.nuclei, measures={})
        cells = nuclei.cells
        min_count = scoring.min_cells if scoring.hotspot_mm2 else scoring.hotspot_cells
        # A circle on a TMA could span two patients.
        has_several_cases = slide_counts.scored.core_cases is not None or slide_counts.scored.lacks_map
        hotspot = (
            None if has_several_cases else select_hotspot(cells, mpp=mpp, count=min_count, area_mm2=scoring.hotspot_mm2)
        )
        parts = {
            "tumour_calls": measure_tumour_calls(slide_counts.partition.nuclei, threshold=cut_off, mpp=mpp)
            if cut_off
            else None,
            "hotspot": hotspot,
            "heterogeneity": compute_heterogeneity(cells, mpp=mpp),
        }
        return slide_counts.scored.model_copy(update=parts)

    @cached_property
    def _uncorrected(self) -> ScoreMetadata | None:
        try:
            return self._add_spatial_metrics(self.count_slide(Corrections())).model_copy(
                update={"outlines": [], "cores": []}
            )
        except SlideError:
            return None

    def complete_metadata(self, slide_counts: SlideCounts) -> ScoreMetadata:
        """Return the complete metadata of `slide_counts`. A corrected slide's holds the model's own counts too."""
        uncorrected = self._uncorrected if slide_counts.scored.corrections else None
        return self._add_spatial_metrics(slide_counts).model_copy(update={"uncorrected": uncorrected})
