import numpy as np
import pytest
import shapely
from helpers import make_point_nuclei, make_random_cells
from hypothesis import given, settings
from hypothesis import strategies as st

from countihc.annotations.features import make_valid_area
from countihc.annotations.regions import Region
from countihc.errors import InputError
from countihc.preprocessing.tissue import Mask
from countihc.scoring.regions import partition_by_annotations, partition_by_components

ALL_TISSUE = Mask(np.ones((125, 125), np.uint8), 8)

MASK = Mask(np.ones((40, 50), np.uint8), 7.3)
CENTRES = (np.mgrid[:40, :50].reshape(2, -1)[::-1].T + 0.5) * MASK.downsample
CELLS = make_point_nuclei(CENTRES, CENTRES[:, 0] < 100)
seeds = st.integers(0, 10_000)


def make_random_polygon(rng):
    return make_valid_area(shapely.Polygon(rng.uniform(-50, 400, (7, 2))))


def contains_centres(shape):
    return shapely.contains_xy(shape, *(CENTRES + 1e-3).T)


@given(seeds, st.integers(100, 900), st.integers(100, 900))
def test_split_regions_add_up(seed, top, bottom):
    xy, positive = make_random_cells(seed)
    halves = [shapely.Polygon([(edge, 0), (top, 0), (bottom, 1000), (edge, 1000)]) for edge in (0, 1000)]
    regions = [Region(str(index), "tumour", half) for index, half in enumerate(halves)]
    division = partition_by_annotations(make_point_nuclei(np.floor(xy), positive), ALL_TISSUE, regions, mpp=1)
    assert sum(row.cells for row in division.regions) == len(division.nuclei) == 5000
    assert sum(row.tissue_mm2 for row in division.regions) == pytest.approx(1)


def test_holes_overlaps_exclusions_and_controls():
    grid = np.mgrid[5:1000:10, 5:1000:10].reshape(2, -1).T
    regions = [
        Region("holed", "tumour", shapely.box(0, 0, 400, 400) - shapely.box(80, 80, 160, 160)),
        Region("overlapping", "tumour", shapely.box(240, 0, 640, 400)),
        Region("necrosis", "excluded", shapely.box(560, 0, 1000, 400)),
        Region("control", "control", shapely.box(800, 800, 1000, 1000)),
    ]
    cells = make_point_nuclei(grid, grid[:, 1] > 800)
    division = partition_by_annotations(cells, ALL_TISSUE, regions, mpp=1)
    assert (len(division.nuclei), division.nuclei.positive.sum()) == (56 * 40 - 64, 0)
    assert division.area_mm2[1] == pytest.approx(0.56 * 0.4 - 0.0064)
    assert [(row.positive, row.cells) for row in division.regions] == [(0, 1536), (0, 1280), (400, 400)]
    assert len(partition_by_annotations(cells, ALL_TISSUE, regions[2:], mpp=1).nuclei) == 10_000 - 44 * 40 - 400


@pytest.mark.parametrize("kind", ["tumour", "control", "core", "excluded"])
def test_annotation_outside_tissue(kind):
    with pytest.raises(InputError, match="tissue"):
        partition_by_annotations(
            make_point_nuclei(*make_random_cells(0)),
            ALL_TISSUE,
            [Region("a", kind, shapely.box(2000, 0, 3000, 500))],
            mpp=1,
        )


def test_components_and_clusters():
    labels = np.zeros((50, 300), np.uint8)
    labels[:, :50] = labels[:, 60:100] = labels[:, 250:] = 1
    xy = np.array([[100, 100]] * 3 + [[600, 100]] * 2 + [[2200, 100]])
    division = partition_by_components(make_point_nuclei(xy, xy[:, 0] > 500), Mask(labels, 8), mpp=1)
    assert [(row.cells, round(row.tissue_mm2, 3)) for row in division.regions] == [
        (3, 0.16),
        (2, 0.128),
        (1, 0.16),
    ]
    assert [(cluster.positive, cluster.cells) for cluster in division.clusters] == [(2, 5), (1, 1)]


@settings(max_examples=15)
@given(seeds)
def test_rows_match_polygon_algebra(seed):
    rng = np.random.default_rng(seed)
    tumour, core = (make_random_polygon(rng) | shapely.box(0, 0, 40, 40) for _ in range(2))
    excluded, control = (shapely.Point(rng.uniform(100, 280, 2)).buffer(50) for _ in range(2))
    shapes = {"tumour": tumour, "core": core, "excluded": excluded, "control": control}
    division = partition_by_annotations(
        CELLS, MASK, [Region(kind, kind, shape) for kind, shape in shapes.items()], mpp=1
    )
    case = (tumour & core) - excluded - control
    expected = [contains_centres(shape).sum() for shape in (case, case, control - excluded)]
    assert [row.cells for row in division.regions] == pytest.approx(expected, abs=1)
    assert [row.tissue_mm2 / 0.0073**2 for row in division.regions] == pytest.approx(expected, abs=1.01)
    assert len(division.nuclei) == division.regions[0].cells


def test_excluded_core_has_no_cells():
    cores = [Region("a", "core", shapely.box(0, 0, 73, 73)), Region("b", "core", shapely.box(73, 0, 146, 73), True)]
    assert [row.cells for row in partition_by_annotations(CELLS, MASK, cores, mpp=1).regions] == [100, 0]
    with pytest.raises(InputError, match="leave no tissue"):
        partition_by_annotations(CELLS, MASK, cores[1:], mpp=1)


def test_subpixel_annotation():
    regions = [Region("a", "tumour", shapely.box(0, 0, 73, 73)), Region("b", "tumour", shapely.box(1, 1, 2, 2))]
    assert [row.cells for row in partition_by_annotations(CELLS, MASK, regions, mpp=1).regions] == [100, 0]
