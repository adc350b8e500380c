import numpy as np
import pytest
import shapely
from helpers import make_point_nuclei

from countihc.annotations.regions import Region
from countihc.config.settings import load_settings
from countihc.preprocessing.tissue import Mask
from countihc.qc.controls import check_adjacent_controls, check_distant_controls
from countihc.records.slide_record import Counts
from countihc.scoring.regions import partition_by_annotations, partition_by_components

KI67 = load_settings({}).markers["ki67"]
CASE, BOTH = shapely.box(0, 0, 800, 400), shapely.box(0, 0, 3000, 400)


def make_case_and_control(gap_um):
    """Return 800 cells of which 5% are positive, and beyond a gap, 400 of which half are."""
    labels = np.zeros((50, 400), np.uint8)
    labels[:, :100] = labels[:, (800 + gap_um) // 8 :][:, :50] = 1
    x, y = np.mgrid[10:1200:20, 10:400:20].reshape(2, -1)
    positive = np.where(x < 800, y == 10, y < 200)
    return make_point_nuclei(np.stack([x + gap_um * (x > 800), y], axis=1), positive), Mask(labels, 8)


def find_control(division):
    finding = check_distant_controls(division.clusters, KI67) or check_adjacent_controls(division.components, KI67)
    return finding and (finding.control_counts.cells, finding.remainder_score)


@pytest.mark.parametrize("gap_um", [80, 304, 1504])
def test_control_at_any_distance(gap_um):
    assert find_control(partition_by_components(*make_case_and_control(gap_um), mpp=1)) == (400, 5)


@pytest.mark.parametrize("gap_um", [304, 1504])
@pytest.mark.parametrize(
    ("kind", "shape", "expected"),
    [
        ("excluded", shapely.box(0, 0, 100, 400), (400, 5)),
        ("tumour", BOTH, (400, 5)),
        ("tumour", CASE, None),
        ("control", BOTH - CASE, None),
        ("core", BOTH, None),
    ],
)
def test_control_with_annotations(kind, shape, expected, gap_um):
    division = partition_by_annotations(*make_case_and_control(gap_um), [Region("a", kind, shape)], mpp=1)
    assert find_control(division) == expected


@pytest.mark.parametrize(
    ("components", "expected_cell_count"),
    [
        ([(60, 1200), (300, 800), (8, 800)], 800),  # A block of a positive and a negative control.
        ([(50, 1000), *[(30, 40)] * 4], 160),
        ([(50, 1000), *[(600, 1000)] * 3], 3000),
        ([(200, 1000), (360, 1000), (280, 1000)], None),  # Cores of one uneven tumour.
        ([(2, 100), *[(300, 1000)] * 4], None),  # A tumour with a benign fragment.
    ],
)
def test_control_in_several_components(components, expected_cell_count):
    finding = check_adjacent_controls([Counts(positive=positive, cells=cells) for positive, cells in components], KI67)
    assert (finding and finding.control_counts.cells) == expected_cell_count


def test_random_variation_is_no_control():
    positives = np.random.default_rng(0).binomial(25, 0.15, 200)
    assert check_adjacent_controls([Counts(positive=positive, cells=25) for positive in positives], KI67) is None


@pytest.mark.parametrize(
    ("clusters", "expected"),
    [
        ([(500, 10_000), (900, 1000)], True),
        ([(480, 10_000), (90, 100)], True),
        ([(1500, 10_000), (90, 100)], False),
        ([(1000, 10_000), (1800, 10_000)], False),
        ([(50, 1000), (9000, 10_000)], True),
        ([], False),
    ],
)
def test_control_shifts_score_or_category(clusters, expected):
    counts = [Counts(positive=positive, cells=cells) for positive, cells in clusters]
    assert (check_distant_controls(counts, KI67) is not None) == expected
