"""The benchmarks' slides and cohorts, generated once and cached in the working directory."""

import csv
import subprocess
import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from countihc.io.files import write_atomically
from countihc.simulation import write_slide
from countihc.slides.reader import open_slide
from countihc.tma.names import format_row_label

# The section's area in mm², the seed, and options of `make_slide.py`.
PYRAMIDS = {
    "s100": (100, 11, []),
    "s1000": (1000, 12, []),
    "s10-20x": (10, 13, ["--mpp", "0.5", "--downsamples", "1"]),
    "flat100": (100, 14, ["--downsamples", "1"]),
}
PATCH_UM = 384  # `make_slide.py` tiles its section with squares of this side.
BACKGROUND_GREY = 252  # The background level of `make_slide.py`.
TMA_ROWS, TMA_COLUMNS, CORE_UM, PITCH_UM = 8, 10, 1000, 1400
TMA_BLANKS = ((0, 1), (2, 0), (7, 6))


def get_section_patch_indices(name: str) -> range:
    """Return the patch indices, the same on both axes, that the section of the pyramid `name` covers."""
    patch_count = round(PYRAMIDS[name][0] ** 0.5 * 1000 / PATCH_UM)
    return range(patch_count // 5, patch_count // 5 + patch_count)


def compute_section_mm2(name: str) -> float:
    return (len(get_section_patch_indices(name)) * PATCH_UM / 1000) ** 2


@dataclass(frozen=True)
class BenchmarkInputs:
    shared_directory: Path
    working_directory: Path

    def make_pyramid(self, name: str) -> Path:
        """Return the path of the slide `name` of `PYRAMIDS`, which is tiled from real `val` fields."""
        path, (mm2, seed, options) = self.working_directory / f"{name}.svs", PYRAMIDS[name]
        if not path.with_suffix(".points.csv").exists():
            command = [sys.executable, str(self.shared_directory / "tools/make_slide.py"), str(path), "--split", "val"]
            subprocess.run([*command, "--mm2", str(mm2), "--seed", str(seed), *options], check=True, stdout=sys.stderr)
        return path

    def _read_section(self) -> np.ndarray:
        """Return the 100 mm² section at 1 µm per pixel."""
        patch_indices = get_section_patch_indices("s100")
        with open_slide(self.make_pyramid("s100")) as slide:
            return slide.view(1).read(*[patch_indices.start * PATCH_UM] * 2, *[len(patch_indices) * PATCH_UM] * 2)

    def make_jpeg2000_slide(self) -> Path:
        """Return the path of the 10 mm² slide at 20x, in lossless JPEG 2000."""
        if not (path := self.working_directory / "jpeg2000.svs").exists():
            with open_slide(self.make_pyramid("s10-20x")) as slide, write_atomically(path) as temporary_path:
                write_slide(
                    temporary_path,
                    slide.view(0.5).read_full_image(),
                    0.5,
                    downsamples=(1, 4, 16),
                    compression="jpeg2000",
                )
        return path

    def make_biopsy_slide(self) -> Path:
        """Return the path of a 10x slide of 20 by 15 mm, with two needle cores of 0.6 by 10 mm."""
        if not (path := self.working_directory / "biopsy.svs").exists():
            tissue, pixels = self._read_section(), np.full((15_000, 20_000, 3), BACKGROUND_GREY, np.uint8)
            for left, top, source_top in ((2000, 4000, 1000), (8000, 10_000, 5000)):
                pixels[top : top + 600, left : left + tissue.shape[1]] = tissue[source_top : source_top + 600]
            with write_atomically(path) as temporary_path:
                write_slide(temporary_path, pixels, 1, downsamples=(1, 4, 16))
        return path

    def make_tma_sheet(self) -> Path:
        """Return the path of the sheet for a 10x array of 77 cores of 1 mm, with its map."""
        if not (sheet := self.working_directory / "tma.csv").exists():
            tissue = self._read_section()
            pixels = np.full(((TMA_ROWS + 1) * PITCH_UM, (TMA_COLUMNS + 1) * PITCH_UM, 3), BACKGROUND_GREY, np.uint8)
            disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (CORE_UM, CORE_UM))[..., None] > 0
            lines = [[format_row_label(row), *[""] * TMA_COLUMNS] for row in range(TMA_ROWS)]
            for row, column in set(product(range(TMA_ROWS), range(TMA_COLUMNS))) - set(TMA_BLANKS):
                core = tissue[row * 950 :, column * 950 :][:CORE_UM, :CORE_UM]
                destination = pixels[row * PITCH_UM + 900 :, column * PITCH_UM + 900 :][:CORE_UM, :CORE_UM]
                np.copyto(destination, core, where=disc)
                lines[row][column + 1] = f"case-{row}-{column // 2}"
            write_slide(self.working_directory / "tma.svs", pixels, 1, downsamples=(1, 4, 16))
            with (self.working_directory / "tma-map.csv").open("w", newline="") as stream:
                csv.writer(stream).writerows([["", *range(1, TMA_COLUMNS + 1)], *lines])
            sheet.write_text("path,core_map\ntma.svs,tma-map.csv\n")
        return sheet

    def make_field_directory(self, field_count: int) -> Path:
        """Return a directory of `field_count` copies of five real fields of 1,020 x 768 pixels at 0.4 µm."""
        directory, sources = (
            self.working_directory / f"fields{field_count}",
            sorted(self.shared_directory.glob("data/ki67-glioma/images/*.jpg")),
        )
        if not directory.exists():
            with write_atomically(directory) as temporary_path:
                temporary_path.mkdir()
                for index in range(field_count):
                    # A decoder ignores trailing bytes, and they stop `check` from reporting duplicates.
                    (temporary_path / f"f{index}.jpg").write_bytes(
                        sources[index % len(sources)].read_bytes() + str(index).encode()
                    )
        return directory

    def make_long_sheet(self, row_count: int) -> Path:
        """Return the path of a sheet that lists the same field in `row_count` rows."""
        sheet, field = self.working_directory / f"rows{row_count}.csv", self.make_field_directory(1) / "f0.jpg"
        sheet.write_text("".join(["path,slide_id\n", *(f"{field},s{index}\n" for index in range(row_count))]))
        return sheet

    def make_all(self) -> None:
        """Generate every missing input now, so that generation does not disturb a timing."""
        for name in PYRAMIDS:
            self.make_pyramid(name)
        for field_count in (1, 100, 1000):
            self.make_field_directory(field_count)
        for make_input in (self.make_jpeg2000_slide, self.make_biopsy_slide, self.make_tma_sheet):
            make_input()
