"""Counting one open slide in memory, with the same parts as the rules `tile`, `infer` and `score`."""

from pathlib import Path

import numpy as np
import shapely

from countihc.config.scoring import QUPATH_BOUNDS, StainPattern
from countihc.detection.counting import select_tumour_cells
from countihc.detection.inference import find_nuclei
from countihc.detection.intensity import grade_nuclei
from countihc.detection.nuclei import Nuclei
from countihc.detection.tissue_detection import detect_tissue
from countihc.errors import SlideError
from countihc.models.card import read_card
from countihc.models.device import load_runner
from countihc.slides.reader import Slide


class Detector:
    """The model in `model_directory`, loaded on `device` for one stain `pattern`: by default, that of its card."""

    def __init__(self, model_directory: Path, *, pattern: StainPattern | None = None, device: str = "auto") -> None:
        self.card = read_card(model_directory)
        self.pattern = pattern or self.card.pattern
        self.runner = load_runner(model_directory, self.card, device=device)

    def detect(
        self, slide: Slide, *, region: shapely.Geometry | None = None, allow_he: bool = False, threads: int = 1
    ) -> Nuclei:
        """Return the nuclei of `slide`, or of its tiles that intersect `region`, using `threads` workers.

        The tumour cells are counted, or for the pattern `he` all nuclei. Only with `allow_he` may another pattern's
        slide be H&E. Raises `SlideError`, except for a slide with no tissue.
        """
        nuclei = self.detect_ungraded(slide, region=region, allow_he=allow_he, threads=threads)
        return grade_nuclei(nuclei, threshold=None, bounds=QUPATH_BOUNDS) if nuclei.measures else nuclei

    def detect_ungraded(
        self, slide: Slide, *, region: shapely.Geometry | None = None, allow_he: bool = False, threads: int = 1
    ) -> Nuclei:
        """Return the nuclei of `slide` as `detect` does, but with the network's classes and no intensities."""
        try:
            detection = detect_tissue(slide, self.card, pattern="he" if allow_he else self.pattern, threads=threads)
        except SlideError as error:
            if error.status != "no_tissue":
                raise
            return Nuclei.join([])
        view, tiles = detection.get_model_view(slide, self.card), detection.tiles
        if region is not None:
            x, y, width, height = tiles.T * np.float64(view.downsample)
            tiles = tiles[shapely.intersects(region, shapely.box(x, y, x + width, y + height))]
        nuclei = find_nuclei(
            view,
            detection.mask,
            tiles,
            card=self.card,
            runner=self.runner,
            pattern=self.pattern,
            background_rgb=detection.background_rgb,
            threads=threads,
        )
        if self.card.density_only or self.pattern == "he":
            return nuclei
        return select_tumour_cells(nuclei, threshold=self.card.tumour_threshold)
