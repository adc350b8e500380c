import shutil

import pytest
from helpers import countihc, write_simulated
from tma_simulation import write_array_slide
from viewing import InProcessViewer, ReviewerPage

from countihc.simulation import Piece


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A directory with the slides `a`, `b`, `rings` (needs review) and `tma` (rotated 180°), scored into `out`."""
    directory = tmp_path_factory.mktemp("study")
    write_simulated(directory / "a.svs", seed=1)
    write_simulated(directory / "b.svs", (500, 500), [Piece(250, 250, 230, 0.3)], seed=2)
    write_simulated(directory / "rings.svs", pieces=[Piece(200, 200, 200, 0.6)], pattern="membrane", seed=3)
    percents = [[5, 25, 45], [85, None, 65], [None, None, 15]]
    write_array_slide(directory / "tma.svs", percents, orientation="turned_180", diameter_um=400, seed=4)
    (directory / "sheet.csv").write_text("path,core_map\na.svs\nb.svs\nrings.svs\ntma.svs,tma-map.csv")
    countihc("score", "sheet.csv", "--marker", "ki67", "--out", "out", cwd=directory)
    return directory


@pytest.fixture
def viewer(study, tmp_path):
    """A viewer on a copy of the study's results."""
    with InProcessViewer(shutil.copytree(study / "out", tmp_path / "out")) as server:
        yield server


@pytest.fixture
def make_reviewer(browser, viewer):
    """A function that opens a page, which may not raise an error, open a native dialog or leave the viewer."""
    pages, violations = [], []

    def open_page():
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        for event in ("pageerror", "dialog"):
            page.on(event, lambda error: violations.append(str(error)))
        allowed_prefixes = (viewer.url, "data:")
        page.on("request", lambda request: request.url.startswith(allowed_prefixes) or violations.append(request.url))
        pages.append(page)
        return ReviewerPage(page, viewer)

    yield open_page
    for page in pages:
        page.close()
    assert violations == []


@pytest.fixture
def reviewer(make_reviewer):
    return make_reviewer()
