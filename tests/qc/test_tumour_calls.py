import numpy as np
import pytest
from helpers import make_point_nuclei

from countihc.config.settings import load_settings
from countihc.detection.counting import count_cells, select_tumour_cells
from countihc.qc.findings import ExcludedDenseRegions, UncertainTumourCalls
from countihc.qc.tumour_calls import check_tumour_calls, measure_tumour_calls


def check_groups(*groups):
    """Check `groups`, each a square of nuclei: count, side in µm, tumour probability and positive fraction."""
    rng = np.random.default_rng(0)
    xy = np.concatenate(
        [rng.random((size, 2)) * side + (2000 * index, 0) for index, (size, side, _, _) in enumerate(groups)]
    )
    positive = np.concatenate([np.arange(size) < size * fraction for size, _, _, fraction in groups])
    tumour = np.concatenate([np.full(size, probability) for size, _, probability, _ in groups])
    nuclei = select_tumour_cells(make_point_nuclei(xy, positive, tumour), threshold=0.5)
    return check_tumour_calls(
        count_cells(nuclei), measure_tumour_calls(nuclei, threshold=0.5, mpp=1), load_settings({}).markers["ki67"]
    )


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(1000, 400, 0.95, 0.2), (3000, 1900, 0.05, 0)], None),  # Tumour in much loose stroma.
        ([(1000, 400, 0.95, 0.2), (500, 200, 0.05, 0)], None),  # And beside a lymphoid aggregate.
        ([(1000, 400, 0.95, 0.2), (1500, 400, 0.05, 0)], None),  # Or among more lymphocytes than it has cells.
        ([(1000, 400, 0.95, 0.2), (3000, 600, 0.05, 0)], ExcludedDenseRegions),
        ([(200, 200, 0.95, 0.2), (1500, 400, 0.05, 0.6), (3000, 1900, 0.05, 0)], ExcludedDenseRegions),
        ([(1000, 400, 0.55, 0.2)], UncertainTumourCalls),
        ([(1000, 400, 0.95, 0.1), (500, 900, 0.45, 0.9)], UncertainTumourCalls),
    ],
)
def test_finding_type(groups, expected):
    assert type(check_groups(*groups)) is (expected or type(None))


def test_message_has_both_scores():
    message = check_groups((200, 200, 0.95, 0.2), (3000, 600, 0.05, 0.6)).format_message()
    assert "200 tumour cells give 20.0%" in message
    assert "3,200 nuclei give 57.5%" in message
