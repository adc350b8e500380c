"""Replaying review events, and their effect on the nuclei."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from helpers import make_point_nuclei
from hypothesis import given
from hypothesis import strategies as st

from countihc.config.scoring import RegionRules, Scoring
from countihc.detection.intensity import grade_nuclei
from countihc.errors import DamagedError, NewerFormatError
from countihc.review.cell_edits import (
    CELL_CLASSES,
    apply_cell_edits,
    apply_frozen_areas,
    freeze_area,
    get_class_indices,
    make_relabel_edit,
)
from countihc.review.corrections import replay_events
from countihc.review.decisions import Result, compute_annotations_key, compute_scoring_hash
from countihc.review.edits import (
    DeleteAnnotation,
    ExcludeCore,
    KeepCorrections,
    RelabelCells,
    RenameCore,
    ReviewEvent,
    SetAnnotation,
    SetOrientation,
    SetOverride,
    SignDecision,
    Undo,
)
from countihc.review.event_log import EventLog
from countihc.review.parameters import ScoringParameters

BOUNDS = (0.2, 0.4, 0.6)
SQUARE_ANNOTATION = SetAnnotation(name="t", meaning="tumour", shape=shapely.box(0, 0, 9, 9).wkt)
boxes = st.builds(lambda x, y, side: shapely.box(x, y, x + side, y + side), *[st.integers(1, 120)] * 3)


def make_graded_nuclei(seed, threshold=0.3):
    rng = np.random.default_rng(seed)
    nuclei = make_point_nuclei(rng.uniform(0, 200, (300, 2)), np.zeros(300, bool), rng.random(300))
    nuclei = replace(nuclei, counted=nuclei.tumour > 0.3, measures={"dab": rng.random(300, np.float32)})
    return grade_nuclei(nuclei, threshold=threshold, bounds=BOUNDS)


def apply_edits(nuclei, *edits):
    return apply_cell_edits(nuclei, list(edits), bounds=BOUNDS, include_non_tumour=False)


def get_classes_by_position(nuclei):
    return dict(
        zip(zip(nuclei.x.tolist(), nuclei.y.tolist(), strict=True), get_class_indices(nuclei).tolist(), strict=True)
    )


def replay_edits(*edits, input_hashes=None, cohort_edits=()):
    def make_events(edit_list, input_hashes):
        return [
            ReviewEvent(id=str(index), reviewer="Ann", time="", basis=input_hash, change=edit)
            for index, (edit, input_hash) in enumerate(
                zip(edit_list, input_hashes or ["now"] * len(edit_list), strict=True)
            )
        ]

    return replay_events(
        make_events(edits, input_hashes), make_events(cohort_edits, None), marker="ki67", input_hash="now"
    )


@given(st.integers(0, 99), st.lists(st.tuples(boxes, st.sampled_from([*CELL_CLASSES, "removed"])), max_size=5))
def test_lasso_order(seed, lassos):
    nuclei = make_graded_nuclei(seed)
    expected = get_classes_by_position(nuclei)
    for box, cell_class in lassos:
        for position in [position for position in expected if shapely.contains_xy(box, *position)]:
            expected.pop(position) if cell_class == "removed" else expected.update(
                {position: CELL_CLASSES.index(cell_class)}
            )
    corrected = apply_edits(nuclei, *(RelabelCells(shape=box.wkt, to=cell_class) for box, cell_class in lassos))
    assert get_classes_by_position(corrected) == expected
    assert ((corrected.measures["intensity"] > 0) == corrected.positive).all()


@given(st.integers(0, 99), st.integers(0, 299), st.sampled_from([*CELL_CLASSES, None]))
def test_click_edits_one_nucleus(seed, index, cell_class):
    nuclei = make_graded_nuclei(seed)
    position, expected = (float(nuclei.x[index]), float(nuclei.y[index])), get_classes_by_position(nuclei)
    expected.update({position: CELL_CLASSES.index(cell_class)}) if cell_class else expected.pop(position)
    assert (
        get_classes_by_position(apply_edits(nuclei, make_relabel_edit(nuclei, *position, cell_class, mpp=0.5)))
        == expected
    )


@given(st.integers(0, 99), boxes)
def test_frozen_area_keeps_nuclei(seed, box):
    original, later = make_graded_nuclei(seed), make_graded_nuclei(seed + 1, threshold=0.8)
    expected = {
        position: class_index
        for position, class_index in get_classes_by_position(original).items()
        if shapely.contains_xy(box, *position)
    }
    expected |= {
        position: class_index
        for position, class_index in get_classes_by_position(later).items()
        if not shapely.contains_xy(box, *position)
    }
    corrected = apply_frozen_areas(
        later, [freeze_area(original, box, name="checked")], bounds=BOUNDS, include_non_tumour=False
    )
    assert get_classes_by_position(corrected) == expected
    assert (np.diff(corrected.y) >= 0).all()


TRIANGLE = "POLYGON ((0 0, 9 0, 9 9, 0 0))"
CELL = {
    "kind": "place_cells",
    "shape": TRIANGLE,
    "x": [5.0],
    "y": [2.0],
    "classes": ["positive"],
    "measures": {"dab": [0.5]},
}
DRAW = {"kind": "draw", "name": "t", "meaning": "tumour", "shape": TRIANGLE, "is_new": True}
DROP = {"kind": "drop_core", "name": "A-1"}
RENAME = {"kind": "rename_core", "name": "A-1", "new_name": "A-2"}
# Edits as release 0.7.0 stored them, with the corrections' key, outlines' key and code that it computed.
RELEASED_DIGESTS = [
    ([{"kind": "choose", "setting": "threshold", "value": 0.3}], "24542b93d5e2 d5781c4fefb1 47b94a1e"),
    ([DRAW, {"kind": "erase", "name": "u"}], "270e57e5d767 2e7af0a9df4b 99b0a261"),
    ([CELL, {"kind": "mark_cells", "shape": TRIANGLE, "to": "other"}], "fb01da09ef1f 51542d8c2ba8 96891ae3"),
    ([CELL | {"name": "c"}], "3fa98ca7d437 32ef8880bc84 ffa39758"),
    ([CELL, CELL | {"name": "c"}, {"kind": "undo", "target": "0"}], "3fa98ca7d437 32ef8880bc84 ffa39758"),
    ([DROP, RENAME, {"kind": "move_core", "name": "B-1", "x": 1, "y": 2}], "a1276c0ea9e4 5576281108f5 b8eb4bd7"),
    (
        [DROP, {"kind": "turn_map", "orientation": "turned_180"}, DROP | {"name": "A-2"}],
        "815535eae793 fdc99d318dd6 d6e6c1c6",
    ),
]


@pytest.mark.parametrize(("edits", "expected"), RELEASED_DIGESTS)
def test_released_digests(edits, expected):
    corrections = replay_edits(*edits).corrections
    parameters = ScoringParameters(
        population="tumour",
        tumour_threshold=None,
        threshold=None,
        intensity_bounds=BOUNDS,
        rules=RegionRules(),
        scoring=Scoring(),
    )
    key = compute_annotations_key(
        {"regions": None, "core_map": None}, parameters.apply_overrides(corrections.choices), corrections.signed_key
    )
    result = Result(subject=compute_scoring_hash(fingerprint="f", model="m", outlines_key=key), counts=(1, 2))
    assert [corrections.key, key, result.code] == expected.split()


CORE_NAMES = ["A-1", "A-2", "B-1", "B-2"]
orientations = st.permutations(CORE_NAMES).map(
    lambda sites: SetOrientation(orientation="transposed", sites=dict(zip(CORE_NAMES, sites, strict=True)))
)
renames = st.permutations(CORE_NAMES).map(lambda names: RenameCore(name=names[0], new_name=names[1]))
drops = st.sampled_from(CORE_NAMES).map(lambda name: ExcludeCore(name=name))


def get_displayed_sites(edits):
    """Return the site that each core name shows after `edits`."""
    sites = dict(zip(CORE_NAMES, CORE_NAMES, strict=True))
    for edit in edits:
        sites = dict(edit.sites) if isinstance(edit, SetOrientation) else sites
    for edit in replay_edits(*edits).corrections.cores:
        if isinstance(edit, RenameCore):
            sites[edit.name], sites[edit.new_name] = sites[edit.new_name], sites[edit.name]
    return sites


@given(st.lists(orientations | renames | drops, min_size=3, max_size=10))
def test_excluded_cores_follow_sites(edits):
    drop_indices = [index for index, edit in enumerate(edits) if isinstance(edit, ExcludeCore)]
    expected = {get_displayed_sites(edits[:index])[edits[index].name] for index in drop_indices}
    sites = get_displayed_sites(edits)
    assert {sites[name] for name in replay_edits(*edits).dropped_by} == expected


def test_undo_of_undo():
    edits = [SQUARE_ANNOTATION, DeleteAnnotation(name="t"), Undo(target="1"), Undo(target="2")]
    assert [replay_edits(*edits[:index]).corrections.outlines["t"] for index in (1, 2, 3, 4)] == [
        SQUARE_ANNOTATION,
        None,
        SQUARE_ANNOTATION,
        None,
    ]
    assert replay_edits(SQUARE_ANNOTATION, Undo(target="0")).key is None


def test_deleted_new_annotation():
    assert replay_edits(SQUARE_ANNOTATION.model_copy(update={"is_new": True}), DeleteAnnotation(name="t")).key is None


def test_slide_override_precedence():
    cohort_edits = [
        SetOverride(setting="threshold", value=value, marker=marker) for value, marker in ((0.3, "ki67"), (0.9, "er"))
    ]
    slide_overrides = [SetOverride(setting="threshold", value=0.5), SetOverride(setting="threshold", value=None)]
    assert [
        replay_edits(*slide_overrides[:index], cohort_edits=cohort_edits).corrections.choices.threshold
        for index in (0, 1, 2)
    ] == [0.3, 0.5, 0.3]


def test_stale_corrections_carry_over():
    stale = replay_edits(SQUARE_ANNOTATION, input_hashes=["earlier"])
    assert (stale.lapsed, stale.corrections.kinds) == (1, [])
    carried_over = replay_edits(SQUARE_ANNOTATION, KeepCorrections(), input_hashes=["earlier", "now"])
    assert (carried_over.lapsed, carried_over.corrections.kinds) == (0, ["outlines"])


def test_event_log_round_trip(tmp_path):
    edits = [SQUARE_ANNOTATION, SignDecision(verdict="accept", code="0" * 8, note="日本語\n")]
    added = [EventLog(tmp_path, "a").add(edit, reviewer="Ann") for edit in edits]
    assert EventLog(tmp_path, "a").read_events() == added
    path = tmp_path / f"review/slides/a/{added[0].id}.json"
    text = path.read_text()
    path.write_text(text[:-9])
    with pytest.raises(DamagedError, match=added[0].id):
        EventLog(tmp_path, "a").read_events()
    path.write_text(text.replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(NewerFormatError):
        EventLog(tmp_path, "a").read_events()
