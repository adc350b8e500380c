import numpy as np
import pytest
from helpers import make_point_nuclei, make_random_cells
from hypothesis import given, settings
from hypothesis import strategies as st

from countihc.detection.density import open_density, write_density
from countihc.records.slide_record import ImageMetadata, InferenceMetadata

seeds = st.integers(0, 10_000)


@settings(max_examples=8)
@given(seeds)
def test_density_conserves_cells(tmp_path_factory, seed):
    xy, positive = make_random_cells(seed)
    cells, store = make_point_nuclei(xy * (2.48, 10.4), positive), tmp_path_factory.mktemp("maps") / "maps.zarr"
    image = ImageMetadata(mpp=0.5, width=2480, height=10400, origin=(0, 0), reader="")
    write_density(
        store, cells, image, InferenceMetadata(runtime="", classes=["positive", "negative"], block_px=8, stain={})
    )
    maps = open_density(store)[:]
    assert maps.shape == (2, 1300, 310)
    assert maps.sum(axis=(1, 2)).tolist() == [positive.sum(), (~positive).sum()]
    mean_row = np.average(np.arange(1300) + 0.5, weights=maps[0].sum(axis=1))
    assert 8 * mean_row == pytest.approx(cells.y[cells.positive].mean(), abs=0.1)


def test_chunk_and_shard_borders(tmp_path):
    corners = np.array([[512, 256], [768, 512], [256, 1024]])
    image = ImageMetadata(mpp=1, width=1100, height=1300, origin=(0, 0), reader="")
    inference = InferenceMetadata(runtime="", classes=["nucleus"], block_px=1, stain={})
    write_density(tmp_path / "maps", make_point_nuclei(corners, np.zeros(3, bool)), image, inference, threads=3)
    expected = np.zeros((1, 1300, 1100))
    for x, y in corners:
        expected[0, y - 1 : y + 1, x - 1 : x + 1] = 0.25
    assert np.array_equal(open_density(tmp_path / "maps")[:], expected)
