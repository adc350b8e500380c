import io
import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile

from countihc.detection.nuclei import Nuclei
from countihc.preprocessing.stains import (
    DAB,
    HAEMATOXYLIN,
    compute_optical_density,
    convert_to_rgb,
    make_stain_basis,
    unmix_stains,
)
from countihc.simulation import BACKGROUND_RGB, TissueDisc, simulate_slide, write_slide
from countihc.slides.backends.pillow import ArrayBackend
from countihc.slides.reader import Slide

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("COUNTIHC_SHARED", ROOT.parent / "shared"))
SHEET_TEXT = "path,marker,regions,model,review\nscans/a.svs,ki67,a.geojson,,\nscans/b.svs,ki67,,,\n"
SCORE_ARGUMENTS = ("score", "sheet.csv", "--out", "out")


def write_simulated_slide(path, size_um=(400, 400), pieces=(TissueDisc(200, 200, 180, 0.3),), **options):  # noqa: B008
    simulation = simulate_slide(size_um, list(pieces), **options)
    write_slide(path, simulation.pixels, simulation.mpp)
    return simulation


def make_array_slide(pixels, mpp):
    return Slide(ArrayBackend(pixels), mpp=mpp)


def make_point_nuclei(xy, positive, tumour=None):
    return Nuclei.join([Nuclei.from_positions(*xy.T, positive, tumour)])


def read_directory_contents(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def extract_release(tree, directory):
    """Extract `tree`, a git commit or `COMMIT:PATH`, into `directory`."""
    archive = subprocess.run(["git", "archive", tree], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("The earlier releases are in the git history, which is not here.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory)
    return directory


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def corrupt_tile(path, *, row, column):
    """Zero the middle of the level-0 tile at `row` and `column` of `path`, but not its JPEG header."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        index = row * page.chunked[1] + column
        offset, size = page.dataoffsets[index], page.databytecounts[index]
    with path.open("r+b") as stream:
        stream.seek(offset + size // 2)
        stream.write(bytes(size // 4))


def run_process(*command, status=0, **options):
    process = subprocess.run(
        [str(argument) for argument in command], capture_output=True, text=True, timeout=600, **options
    )
    assert process.returncode == status, process.stdout + process.stderr
    return process.stdout + process.stderr


def run_countihc(*arguments, **options):
    return run_process(sys.executable, "-m", "countihc", *arguments, **options)


def run_snakemake(*arguments, cwd, **options):
    return run_process(sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", *arguments, cwd=cwd, **options)


def read_result_table(output_directory, name="slides", index="slide_id"):
    return pd.read_parquet(output_directory / f"{name}.parquet").set_index(index)


def parse_scoring_jobs(log):
    """Return the scoring jobs in Snakemake's `log`, each as `rule slug`."""
    return set(
        map(" ".join, re.findall(r"rule (tile|infer|score|fields):\n(?:    .*\n)*?    wildcards: slug=(\S+)", log))
    )


def make_random_cells(seed, count=5000, side=1000, positive_fraction=0.2):
    rng = np.random.default_rng(seed)
    return rng.random((count, 2)) * side, rng.random(count) < positive_fraction


def restain_pixels(pixels, counterstain=HAEMATOXYLIN, chromogen=DAB, background_rgb=BACKGROUND_RGB):
    amounts = unmix_stains(compute_optical_density(pixels, BACKGROUND_RGB), make_stain_basis())[..., :2]
    return convert_to_rgb(amounts @ np.float32([counterstain, chromogen]), background_rgb)


def list_executed_jobs(output_directory):
    """Return the scoring jobs of the last run in `output_directory`."""
    return parse_scoring_jobs((output_directory / "logs/snakemake.log").read_text())
