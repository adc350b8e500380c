"""Signatures store the keys of findings, so a changed key would invalidate a reviewer's decision."""

import pytest
from pydantic import TypeAdapter

from countihc.qc import findings
from countihc.qc.cores import GRID_FINDING_KEYS
from countihc.records.slide_record import Counts
from countihc.tma.findings import GridFinding

COUNTS = Counts(cells=100, positive=10)
EXPECTED_KEYS = [
    (findings.SwappedChannels(), ["SwappedChannels"]),
    (findings.UnknownStain("red chromogen"), ["UnknownStain"]),
    (findings.MisplacedStain("nuclear"), ["MisplacedStain"]),
    (findings.Pigment(0.1), ["Pigment"]),
    (findings.WrongScale(20), ["WrongScale"]),
    (findings.NoCounterstain(), ["NoCounterstain"]),
    (findings.PossibleControl(COUNTS, 50), ["PossibleControl"]),
    (findings.ExcessiveArtefacts(0.5), ["TissueLost"]),
    (findings.UncertainTumourCalls(COUNTS, COUNTS, COUNTS), ["DoubtfulTumour"]),
    (findings.ExcludedDenseRegions(COUNTS, COUNTS), ["SheetsLeftOut"]),
    (findings.NoCoreMap(9, None), ["NoCoreMap"]),
    (findings.UncertainCores(["A-1", "B-2"]), ["DoubtfulCores:A-1", "DoubtfulCores:B-2"]),
    (findings.UnvalidatedFallbackModel("er", "nuclear"), ["UnvalidatedStarter"]),
    (findings.CalibrationMismatch([]), ["UnlikeCalibration"]),
    (findings.MultiSceneAnnotations(2), ["OutlinesOnScenes"]),
    (findings.StaleCounts(""), ["OutOfDate"]),
    (findings.StaleCorrections(1), ["CorrectionsLapsed"]),
    (findings.CorruptEventLog(""), ["DamagedReview"]),
    (findings.MissingEvents(["3"]), ["MissingActions:3"]),
]
EXPECTED_GRID_KEYS = [
    ({"kind": "other_orientation", "fitting": ["turned_180"]}, "DoubtfulGrid:OtherOrientation"),
    ({"kind": "unclear_offset", "first_cores": ["A-1"]}, "DoubtfulGrid:UnclearOffset"),
    ({"kind": "unclear_lines", "cores": 2}, "DoubtfulGrid:UnclearLines"),
    ({"kind": "contradicted", "orientation": "as_mapped", "first_core": "A-1"}, "DoubtfulGrid:Contradicted"),
    ({"kind": "filled_blanks", "places": ["A-1"]}, "DoubtfulGrid:FilledBlanks"),
    ({"kind": "unmapped_cores", "unmapped": 2, "found": 9}, "DoubtfulGrid:UnmappedCores"),
    ({"kind": "off_grid", "cores": 2}, "DoubtfulGrid:OffGrid"),
    ({"kind": "few_cores", "found": 2, "mapped": 9}, "DoubtfulGrid:FewCores"),
    ({"kind": "unpositioned_scenes", "scene_count": 4}, "DoubtfulGrid:UnpositionedScenes"),
]


@pytest.mark.parametrize(("finding", "expected"), EXPECTED_KEYS, ids=[keys[0] for _, keys in EXPECTED_KEYS])
def test_stored_keys(finding, expected):
    assert finding.get_keys() == expected


@pytest.mark.parametrize(("stored", "expected"), EXPECTED_GRID_KEYS, ids=[key for _, key in EXPECTED_GRID_KEYS])
def test_stored_grid_keys(stored, expected):
    grid_finding = TypeAdapter(GridFinding).validate_python(stored)
    assert findings.UncertainGrid(grid_finding).get_keys() == [expected]


def test_every_finding_is_pinned():
    pinned_classes = {type(finding) for finding, _ in EXPECTED_KEYS} | {findings.UncertainGrid}
    assert set(findings.QcFinding.__subclasses__()) == pinned_classes


def test_every_grid_kind_has_a_key():
    kinds = TypeAdapter(GridFinding).json_schema()["discriminator"]["mapping"]
    assert GRID_FINDING_KEYS.keys() == kinds.keys()
