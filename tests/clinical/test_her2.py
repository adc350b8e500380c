from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers import make_point_nuclei
from hypothesis import given
from hypothesis import strategies as st

from countihc.clinical.scores import compute_clinical_score, compute_her2_grade
from countihc.clinical.validation import Validation
from countihc.config.scoring import QUPATH_BOUNDS
from countihc.config.settings import load_settings
from countihc.detection.counting import count_cells
from countihc.detection.intensity import grade_nuclei
from countihc.detection.stain_measurement import measure_membranes
from countihc.preprocessing.stains import DAB, convert_to_rgb
from countihc.records.slide_record import Counts
from countihc.simulation import BACKGROUND_RGB

MARKERS = load_settings({}).markers
UNVALIDATED = Validation(False, False, None)
# The arc in degrees, and the DAB of the membrane and of the cytoplasm.
STAINS = {
    "unstained": (0, 0, 0),
    "faint arc": (180, 0.3, 0),
    "moderate arc": (240, 0.6, 0),
    "intense arc": (180, 1, 0),
    "short intense arc": (110, 1, 0),
    "faint arc on cytoplasm": (180, 0.8, 0.5),
    "weak ring": (360, 0.35, 0),
    "intense ring": (360, 1.1, 0),
}


def measure_cell(degrees, membrane_dab, cytoplasm_dab):
    dab = np.full((60, 60), float(cytoplasm_dab))
    cv2.ellipse(dab, (30, 30), (8, 8), 0, 0, degrees, membrane_dab, 2)
    centre = np.array([30.5])
    return measure_membranes(
        convert_to_rgb(np.float32(dab[..., None] * DAB), BACKGROUND_RGB),
        centre,
        centre,
        mpp=1,
        background_rgb=BACKGROUND_RGB,
    )


def simulate_counts(cell_counts, total=1000):
    """Return the counts of `total` cells: `cell_counts` of each stain in `STAINS`, and the rest unstained."""
    cell_counts = cell_counts | {"unstained": total - sum(cell_counts.values())}
    measured = [measure_cell(*STAINS[stain]) for stain in cell_counts]
    repeats = list(cell_counts.values())
    measures = {name: np.repeat([cell[name][0] for cell in measured], repeats) for name in measured[0]}
    cells = replace(make_point_nuclei(np.zeros((total, 2)), np.ones(total, bool)), measures=measures)
    return count_cells(grade_nuclei(cells, threshold=None, bounds=QUPATH_BOUNDS))


def get_category(counts):
    return compute_clinical_score(counts, None, MARKERS["her2"], UNVALIDATED).category


@pytest.mark.parametrize(
    ("cell_counts", "expected"),
    [
        ({"intense ring": 101}, "3+"),
        ({"intense ring": 100}, "2+"),
        ({"intense ring": 90}, "2+"),
        ({"intense ring": 30, "faint arc": 900}, "2+"),
        ({"weak ring": 101}, "2+"),
        ({"intense arc": 800}, "2+"),
        ({"short intense arc": 800}, "2+"),
        ({"moderate arc": 101}, "2+"),
        ({"moderate arc": 100, "faint arc": 300}, "1+"),
        ({"weak ring": 100, "faint arc": 300}, "1+"),
        ({"faint arc": 101}, "1+"),
        ({"faint arc on cytoplasm": 800}, "1+"),
        ({"faint arc": 100}, "0"),
        ({}, "0"),
    ],
)
def test_staining_patterns(cell_counts, expected):
    assert get_category(simulate_counts(cell_counts)) == expected


@pytest.mark.parametrize(
    ("cell_counts", "total", "expected"),
    [
        ({"intense ring": 2}, 100, "0"),
        ({"intense ring": 5}, 100, "2+"),
        ({"intense ring": 20}, 100_000, "0"),
        ({"intense ring": 300}, 100_000, "2+"),
        ({"intense ring": 8, "faint arc": 600}, 1000, "1+"),
    ],
)
def test_artefact_rings(cell_counts, total, expected):
    assert get_category(simulate_counts(cell_counts, total)) == expected


@pytest.mark.parametrize(
    ("cell_counts", "expected_flags"),
    [
        ({"faint arc": 1}, ["ultralow"]),
        ({"faint arc": 100}, ["ultralow"]),
        ({"faint arc": 101}, []),
        ({"intense ring": 2}, []),
        ({}, []),
    ],
)
def test_ultralow(cell_counts, expected_flags):
    assert (
        compute_clinical_score(simulate_counts(cell_counts), None, MARKERS["her2"], UNVALIDATED).flags == expected_flags
    )


def test_pdl1_is_never_ultralow():
    assert compute_clinical_score(simulate_counts({"faint arc": 50}), None, MARKERS["pdl1"], UNVALIDATED).flags == []


@given(st.lists(st.integers(0, 30), min_size=3, max_size=3).map(sorted))
def test_release_0_7_counts_keep_their_grade(ring_counts):
    intense_count, complete_count, positive_count = ring_counts
    counts = Counts(cells=100, positive=positive_count, complete_rings=complete_count, intense_rings=intense_count)
    assert compute_her2_grade(counts) == sum(ring_count > 10 for ring_count in ring_counts)
    assert compute_clinical_score(counts, None, MARKERS["her2"], UNVALIDATED).flags == []
