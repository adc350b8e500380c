from dataclasses import replace

import numpy as np
import pytest
from helpers import make_point_nuclei

from countihc.config.settings import load_settings
from countihc.detection.counting import count_cells, select_tumour_cells
from countihc.detection.detector import Detector
from countihc.models.card import find_model
from countihc.qc.controls import check_adjacent_controls, check_distant_controls
from countihc.qc.findings import ExcessiveArtefacts, ExcludedDenseRegions, PossibleControl, UncertainTumourCalls
from countihc.qc.tumour_calls import check_tumour_calls, measure_tumour_calls
from countihc.records.slide_record import Counts, TumourCalls
from countihc.slides.reader import open_slide

MARKERS = load_settings({}).markers


def make_counts(cell_count, score, intense_percent=None, **fields):
    """Return counts with `score` percent positive. With `intense_percent`, the other positive cells are faint."""
    if intense_percent is not None:
        ring_count = round(cell_count * intense_percent / 100)
        fields |= dict.fromkeys(("complete_rings", "intense_rings", "moderate_membranes"), ring_count)
    return Counts(cells=cell_count, positive=round(cell_count * score / 100), **fields)


def make_nuclei(*groups):
    """Each group is a square of nuclei: count, side in µm, tumour probability, positive fraction, membrane DAB."""
    rng = np.random.default_rng(0)
    sizes = [group[0] for group in groups]
    side_um, probability, fraction, dab = np.repeat([group[1:] for group in groups], sizes, axis=0).T
    xy = rng.random((sum(sizes), 2)) * side_um[:, None]
    xy[:, 1] += np.repeat(2000 * np.arange(len(groups)), sizes)  # Nuclei are sorted by y, so this keeps groups apart.
    is_positive = np.concatenate([np.arange(size) / size for size in sizes]) < fraction
    nuclei = select_tumour_cells(make_point_nuclei(xy, is_positive, probability), threshold=0.5)
    measures = {"membrane_dab": dab, "completeness": np.ones(len(dab)), "cytoplasm_dab": np.zeros(len(dab))}
    return replace(nuclei, measures=measures)


def classify_tumour_finding(nuclei, marker, *, threshold=0.5, mpp=1):
    """Return the type of the finding about `nuclei`, and whether it can change the result."""
    counts = count_cells(nuclei)
    finding = check_tumour_calls(counts, measure_tumour_calls(nuclei, threshold=threshold, mpp=mpp), MARKERS[marker])
    return type(finding), finding.can_change_result(counts, MARKERS[marker])


@pytest.mark.parametrize("name", ["her2-07", "her2-08"])
def test_real_her2_positive_fields(shared, name):
    model = Detector(find_model("membrane"))
    nuclei = model.detect(open_slide(shared / f"data/unlabelled/{name}.jpg", mpp=0.35))
    result = classify_tumour_finding(nuclei, "her2", threshold=model.card.tumour_threshold, mpp=0.35)
    assert result == (UncertainTumourCalls, False)


@pytest.mark.parametrize(
    ("marker", "reported", "lenient", "strict", "expected"),
    [
        ("er", (1000, 96), (1300, 95), (400, 100), False),
        ("pdl1", (1000, 96), (1300, 95), (400, 100), False),
        ("ki67", (1000, 15), (1300, 14), (400, 18), False),
        ("ki67", (1000, 15), (1300, 14), (400, 22), True),  # The score moves.
        ("ki67", (1000, 28), (1300, 27), (400, 31), True),  # The category moves.
        ("ki67", (1000, 15), (1300, 15), (200, 15), True),  # Possibly no tumour.
        ("ki67", (200, 15), (260, 15), (80, 15), True),  # Too few confident cells.
        ("ki67_net", (1000, 10), (1300, 10), (400, 10), True),  # The hotspot can be G2 or G3.
        ("ki67_net", (1000, 60), (1300, 60), (400, 62), False),
        ("her2", (1000, 90, 60), (1300, 85, 55), (400, 99, 80), False),
        ("her2", (1000, 90, 12), (1300, 90, 9), (400, 90, 20), True),  # The grade moves, and the score does not.
        ("her2", (1000, 70, 60), (1300, 55, 50), (400, 99, 80), True),
        ("her2", (1000, 96, 60), (1300, 96), (400, 96), True),  # The alternatives have no ring counts.
    ],
)
def test_tumour_cut_off(marker, reported, lenient, strict, expected):
    counts = make_counts(*reported)
    finding = UncertainTumourCalls(counts, make_counts(*lenient), make_counts(*strict))
    assert finding.can_change_result(counts, MARKERS[marker]) is expected


def test_h_score_shift():
    counts, lenient = make_counts(1000, 96, intensity_sum=1800), make_counts(1300, 96, intensity_sum=2300)
    finding = UncertainTumourCalls(counts, lenient, make_counts(400, 96, intensity_sum=1100))
    assert finding.can_change_result(counts, MARKERS["er"])


@pytest.mark.parametrize(
    ("marker", "tumour", "dense_region", "expected"),
    [
        ("ki67", (500, 400, 0.95, 0.2, 1), (3000, 600, 0.05, 0.21, 1), (ExcludedDenseRegions, False)),
        ("ki67", (500, 400, 0.95, 0.2, 1), (3000, 600, 0.05, 0.6, 1), (ExcludedDenseRegions, True)),
        ("ki67", (500, 400, 0.95, 0.2, 1), (3000, 600, 0.05, 0, 1), (ExcludedDenseRegions, True)),
        ("ki67", (60, 400, 0.95, 0.2, 1), (3000, 600, 0.05, 0.2, 1), (ExcludedDenseRegions, True)),
        ("her2", (500, 400, 0.95, 0.9, 1), (3000, 600, 0.05, 0.95, 1), (ExcludedDenseRegions, False)),
        ("her2", (500, 400, 0.95, 0.9, 0.4), (3000, 600, 0.05, 0.9, 1), (ExcludedDenseRegions, True)),
        # Dense regions that score like the counted cells must not mask that none of those is confident.
        ("ki67", (500, 400, 0.55, 0.2, 1), (3000, 600, 0.05, 0.2, 1), (UncertainTumourCalls, True)),
    ],
)
def test_dense_regions(marker, tumour, dense_region, expected):
    assert classify_tumour_finding(make_nuclei(tumour, dense_region), marker) == expected


def test_release_0_7_calls_keep_their_finding():
    nuclei = make_nuclei((500, 400, 0.55, 0.2, 1), (3000, 600, 0.05, 0.2, 1))
    stored = measure_tumour_calls(nuclei, threshold=0.5, mpp=1).model_dump(exclude={"sheets": {"uncounted"}})
    assert isinstance(
        check_tumour_calls(count_cells(nuclei), TumourCalls.model_validate(stored), MARKERS["ki67"]),
        ExcludedDenseRegions,
    )


def test_calls_json_round_trip():
    calls = measure_tumour_calls(make_nuclei((3000, 600, 0.05, 0.2, 1)), threshold=0.5, mpp=1)
    assert TumourCalls.model_validate_json(calls.model_dump_json()) == calls


@pytest.mark.parametrize(
    ("marker", "control", "remainder", "expected"),
    [
        ("her2", (1000, 100, 90), (3000, 75, 50), False),
        ("her2", (1000, 100, 90), (3000, 0, 0), True),
        ("her2", (400, 0, 0), (3000, 100, 90), True),  # The larger part may be the control.
        ("her2", (200, 60, 0), (3000, 0, 0), True),  # Only the control makes it ultralow.
        ("ki67", (1000, 40), (3000, 10), True),
        ("ki67", (100, 40), (3000, 10), False),
        ("ki67_net", (600, 90), (30_000, 25), True),  # The control may hold the hotspot.
    ],
)
def test_possible_control(marker, control, remainder, expected):
    control, remainder = make_counts(*control), make_counts(*remainder)
    finding = PossibleControl(control, remainder.score)
    assert finding.can_change_result(Counts.from_parts([control, remainder]), MARKERS[marker]) is expected


@pytest.mark.parametrize("check_controls", [check_distant_controls, check_adjacent_controls])
@pytest.mark.parametrize("case_score", [30, 98])
def test_small_her2_control_is_found(check_controls, case_score):
    control = make_counts(400, 96, 90)
    assert check_controls([make_counts(10_000, case_score, 0), control], MARKERS["her2"]).control_counts == control


def test_irrelevant_cluster_masks_no_control():
    irrelevant, control = make_counts(1000, 100, 0), make_counts(1500, 100, 90)
    assert (
        check_distant_controls([irrelevant, control, make_counts(10_000, 30, 0)], MARKERS["her2"]).control_counts
        == control
    )


def test_small_unstained_fragment_is_no_her2_control():
    clusters = [make_counts(60, 0, 0), make_counts(5000, 95, 70), make_counts(5000, 95, 70)]
    assert check_distant_controls(clusters, MARKERS["her2"]) is None


def test_other_findings_are_relevant():
    assert ExcessiveArtefacts(0.5).can_change_result(make_counts(1000, 100), MARKERS["er"])
