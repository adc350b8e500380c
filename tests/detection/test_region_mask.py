import numpy as np
import shapely
from helpers import make_point_nuclei
from hypothesis import given, settings
from hypothesis import strategies as st

from countihc.annotations.features import make_valid_area
from countihc.detection.region_mask import BOUNDARY_EPSILON, RegionMask, find_cell_indices
from countihc.preprocessing.tissue import Mask

MASK = Mask(np.ones((40, 50), np.uint8), 7.3)
CENTRES = (np.mgrid[:40, :50].reshape(2, -1)[::-1].T + 0.5) * MASK.downsample
CELLS = make_point_nuclei(CENTRES, CENTRES[:, 0] < 100)
seeds = st.integers(0, 10_000)


def make_random_polygon(rng):
    return make_valid_area(shapely.Polygon(rng.uniform(-50, 400, (7, 2))))


def contains_centres(shape):
    return shapely.contains_xy(shape, *(CENTRES + 1e-3).T)


@given(seeds)
def test_covered_pixel_centres(seed):
    rng = np.random.default_rng(seed)
    shape = make_random_polygon(rng) - shapely.Point(rng.uniform(0, 300, 2)).buffer(30)
    assert np.array_equal(RegionMask.from_shapes(CELLS, MASK, [shape]).pixels.ravel(), contains_centres(shape))


@settings(max_examples=15)
@given(seeds, st.sampled_from([1, 500]))
def test_grid_lookup_is_exact(seed, scale):
    rng = np.random.default_rng(seed)
    cells = make_point_nuclei(rng.uniform(0, 300 * scale, (60_000, 2)), np.zeros(60_000, bool))
    spike = shapely.Polygon([(10, 150), (10, 150.2), (2e6, 90)])
    shape = (make_random_polygon(rng) - shapely.Point(rng.uniform(0, 300, 2)).buffer(rng.uniform(0.1, 30))) | spike
    shape = shapely.transform(shape, lambda points: points * scale)
    expected = shapely.contains_xy(shape, cells.x + BOUNDARY_EPSILON[0], cells.y + BOUNDARY_EPSILON[1])
    assert np.array_equal(find_cell_indices(cells, shape), np.flatnonzero(expected))
