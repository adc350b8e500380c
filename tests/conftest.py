import shutil

import pytest
from helpers import SHARED, write_simulated_slide
from hypothesis import HealthCheck, settings
from playwright.sync_api import sync_playwright

from countihc.detection.detector import Detector
from countihc.models.card import find_model
from countihc.simulation import TissueDisc, simulate_labels

settings.register_profile(
    "quick", derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        pytest.skip("The real images are not here: set COUNTIHC_SHARED to the parent of data/ and slides/.")
    return SHARED


@pytest.fixture(scope="session")
def nuclear():
    return Detector(find_model("nuclear"), device="cpu")


@pytest.fixture(scope="session")
def slide(tmp_path_factory):
    """A simulated slide of 1.2 by 1 mm, 20% positive: its path and its ground truth."""
    path = tmp_path_factory.mktemp("slide") / "slide.svs"
    return path, write_simulated_slide(path, (1200, 1000), [TissueDisc(600, 500, 420, 0.2)])


@pytest.fixture(scope="session")
def labels(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels") / "simulated"
    simulate_labels(output_directory=directory, image_count=4)
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def offline_page(browser):
    """A laptop-sized page. The test fails on any console message, script error, dialog or network request."""
    page, errors = browser.new_page(viewport={"width": 1366, "height": 768}), []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda error: errors.append(str(error)))
    # A report copied without its slide directories logs ERR_FILE_NOT_FOUND, which is expected.
    page.on("console", lambda message: "ERR_FILE_NOT_FOUND" in message.text or errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))
    yield page
    page.close()
    assert errors == []
