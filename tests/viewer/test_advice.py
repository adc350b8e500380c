"""Status reasons, adapted to the viewer's controls."""

import pytest

from countihc.qc import findings
from countihc.qc.messages import adapt_reason_to_viewer
from countihc.records.slide_record import Counts
from countihc.tma import findings as grid_findings

COUNTS = Counts(cells=100, positive=10, nuclei=200, positive_nuclei=10)
REASON_ADVICE = [
    (findings.MisplacedStain("nuclear"), "press Accept"),
    (findings.PossibleControl(COUNTS, 80), "draw a Control"),
    (findings.UncertainTumourCalls(COUNTS, COUNTS, COUNTS), "set Population"),
    (findings.NoCoreMap(9, "core_maps/tma-0000.csv"), "Empty map"),
    (findings.UncertainGrid(grid_findings.OtherOrientation(("turned_180",))), "panel can confirm"),
    (findings.UncertainGrid(grid_findings.OffGrid(2)), "panel can confirm"),
    (findings.StaleCorrections(2), "press Keep the earlier corrections"),
    (findings.Rejected("Ann"), "History"),
    (findings.StaleDecision("accept", "0123abcd"), "press Accept or Reject"),
    (findings.UnreviewedFindings("0123abcd"), "press Accept or Reject"),
    (findings.MultiSceneAnnotations(2), "press Accept"),
]


@pytest.mark.parametrize(
    ("reason", "advice"), REASON_ADVICE, ids=[type(reason).__name__ for reason, _ in REASON_ADVICE]
)
def test_viewer_advice(reason, advice):
    text = adapt_reason_to_viewer(reason.format_message())
    assert advice in text
    assert "countihc view" not in text
    assert "`review`" not in text
