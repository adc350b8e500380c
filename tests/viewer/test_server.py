"""The server's access control, validation and durability, and TMA edits end to end."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import cv2
import numpy as np
import psutil
import pytest
import shapely
from helpers import read_directory_contents, read_result_table, run_countihc, write_json, write_simulated_slide
from playwright.sync_api import expect
from tma_simulation import write_array_slide
from viewing import ReviewerPage, ViewerProcess

from countihc.simulation import make_box_feature

PERCENTS = [[5, 25, 45, 65], [85, 15, 35, None], [55, None, 75, 95]]
SCORE_ARGUMENTS = ("score", "sheet.csv", "--out", "out")


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    study_directory = tmp_path_factory.mktemp("server")
    for seed, name in enumerate(("a", "b")):
        write_simulated_slide(study_directory / f"{name}.svs", seed=seed)
    write_json(study_directory / "b.geojson", make_box_feature((0, 0, 800, 600)))
    write_array_slide(study_directory / "tma.svs", PERCENTS, orientation="turned_180")
    (study_directory / "sheet.csv").write_text(
        "path,marker,regions,core_map\na.svs,ki67\nb.svs,ki67,b.geojson\ntma.svs,ki67,,tma-map.csv"
    )
    run_countihc(*SCORE_ARGUMENTS, cwd=study_directory)
    return study_directory


@pytest.fixture(scope="module")
def viewer(study_directory):
    with ViewerProcess(study_directory / "out") as server:
        yield server


def test_access_control(viewer):
    listening = [
        connection.laddr
        for connection in psutil.Process(viewer.process.pid).net_connections()
        if connection.status == "LISTEN"
    ]
    url = urlsplit(viewer.url)
    assert listening == [("127.0.0.1", url.port)]
    root, edit = f"http://{url.netloc}/", {"edit": {"kind": "keep_corrections"}}
    for path in ("", "worklist", "slides/a/image/0/0/0", "slides/a/cells/0/0/0", "assets/vendor/leaflet/leaflet.js"):
        assert viewer.fetch(path)[0] == 200
        assert [viewer.fetch(root + prefix + path)[0] for prefix in ("", f"{url.path[1:-2]}/")] == [403, 403]
        assert viewer.fetch(path, Host="rebound.invalid")[0] == 403
    assert viewer.fetch("slides/a/edits", edit, Origin="http://localhost:1")[0] == 403
    assert viewer.fetch("worklist", Host="localhost:9000", Origin="http://localhost:9000")[0] == 200  # A tunnel.
    for path in ("slides/other/metadata", "slides/%2E%2E/overview", "assets/%2E%2E/auth.py", "slides/a/image/0/9/9"):
        assert viewer.fetch(path)[0] == 404
    assert not (viewer.output_directory / "review").exists()


@pytest.mark.parametrize("level", [0, 1, 3])
def test_image_tile_alignment(viewer, study_directory, level):
    expected = cv2.resize(
        cv2.imread(study_directory / "a.svs"), None, fx=2**-level, fy=2**-level, interpolation=cv2.INTER_AREA
    )
    tile = cv2.imdecode(np.frombuffer(viewer.fetch(f"slides/a/image/{level}/0/0")[1], np.uint8), cv2.IMREAD_COLOR)
    side_px = min(len(expected), 512) - 1
    aligned_error, shifted_error = (
        cv2.absdiff(tile[:side_px, :side_px], expected[index : index + side_px, index : index + side_px]).mean()
        for index in (0, 1)
    )
    assert aligned_error < 0.6 * shifted_error


@pytest.mark.parametrize(
    ("edit", "status", "expected_message"),
    [
        ({"kind": "choose", "setting": "threshold", "value": 128}, 400, "at most 3"),
        ({"kind": "draw", "name": "t", "meaning": "tumour", "shape": "POINT (1 1)"}, 400, "encloses nothing"),
        (
            {"kind": "draw", "name": "t", "meaning": "tumour", "shape": shapely.box(0, 0, 30, 30).wkt},
            400,
            "draw it over",
        ),
        ({"kind": "click_cell", "x": 1, "y": 1, "to": "positive"}, 400, "no nucleus here"),
        ({"kind": "drop_core", "name": "A-1"}, 400, "no cores"),
        ({"kind": "erase", "name": "t"}, 400, "no outline"),
        ({"kind": "undo", "target": "000001-00000000"}, 400, "no such action"),
        ({"kind": "decide", "verdict": "accept", "code": "00000000"}, 409, "has changed since you saw it"),
    ],
)
def test_invalid_edit_not_stored(viewer, edit, status, expected_message):
    response = viewer.post_edit("a", **edit)
    assert response[0] == status
    assert expected_message in response[1]["error"]
    assert not (viewer.output_directory / "review/slides/a").exists()


def test_tma_edits(viewer, browser):
    assert (
        read_result_table(viewer.output_directory, "cases", "case_id").filter(like="case-", axis=0).score.isna().all()
    )
    reviewer = ReviewerPage(browser.new_page(viewport={"width": 1366, "height": 768}), viewer)
    reviewer.open("tma", x=1600, y=1250, zoom=-2)
    expect(reviewer.page.locator("#result")).to_contain_text("turned_180")
    reviewer.choose_and_save("Orientation", "turned_180")
    expect(reviewer.page.locator("#result .status")).to_have_text("ok")
    expect(reviewer.page.locator(".core-label", has_text="case-A-2")).to_contain_text("%")
    core_centres = {core["name"]: (core["x"], core["y"]) for core in viewer.fetch("slides/tma/result")[1]["cores"]}

    reviewer.click(*core_centres["A-1"])
    reviewer.choose_and_save("Core's name", "A-4")
    reviewer.click(*core_centres["B-1"])
    reviewer.press_and_save("Leave out")
    reviewer.click(*core_centres["C-1"])
    reviewer.press_button("Move core")
    reviewer.click_and_save(*core_centres["C-4"])
    reviewer.page.close()

    cases = viewer.wait_for_table("cases", "case_id")
    expected = {"A-1": 65, "A-2": 25, "A-4": 5, "B-1": np.nan, "B-2": 15, "C-1": 95, "C-4": np.nan}
    assert [cases.score[f"case-{name}"] for name in expected] == pytest.approx([*expected.values()], abs=5, nan_ok=True)
    assert read_result_table(viewer.output_directory).corrections["tma"] == "cores"


def test_edits_survive_crash(viewer, study_directory):
    cells = viewer.fetch("slides/a/cells/0/0/0")[1]
    negatives = [(x / 10, y / 10) for x, y, class_index in zip(*cells.values(), strict=True) if class_index == 1][:12]
    before = read_result_table(viewer.output_directory).loc["a"]
    with ViewerProcess(viewer.output_directory) as second_viewer, ThreadPoolExecutor(4) as pool:

        def relabel_cell(index):
            x, y = negatives[index]
            return (viewer, second_viewer)[index % 2].post_edit(
                "a", f"reviewer {index % 2}", kind="click_cell", x=x, y=y, to="positive"
            )

        assert {status for status, _ in pool.map(relabel_cell, range(12))} == {200}
        second_viewer.process.kill()
    assert viewer.wait_for_table().positive["a"] == before.positive + 12

    shutil.move(study_directory / "a.svs", study_directory / "away.svs")
    with ViewerProcess(viewer.output_directory) as crashing:
        assert crashing.fetch("slides/a/metadata")[1]["coarsest_level"] is None
        assert [crashing.fetch(f"slides/a/{path}")[0] for path in ("overview", "cells/0/0/0", "heat")] == [200] * 3
        assert crashing.post_edit("a", kind="choose", setting="population", value="all")[0] == 200
        crashing.process.kill()
    with ViewerProcess(viewer.output_directory) as restarted:
        row = restarted.wait_for_table().loc["a"]
    assert (row.status, row.cells, row.corrections) == ("ok", before.nuclei, "population; cells")
    shutil.move(study_directory / "away.svs", study_directory / "a.svs")


def test_corrections_stale_after_new_annotations(viewer, study_directory):
    lasso = {"kind": "mark_cells", "shape": shapely.box(0, 0, 800, 800).wkt, "to": "positive"}
    code = viewer.post_edit("b", **lasso)[1]["code"]
    assert viewer.post_edit("b", kind="decide", verdict="accept", code=code)[0] == 200
    assert viewer.wait_for_table().score["b"] == 100
    review_files = read_directory_contents(viewer.output_directory / "review")

    write_json(study_directory / "b.geojson", make_box_feature((0, 0, 800, 500)))
    run_countihc(*SCORE_ARGUMENTS, cwd=study_directory)
    slides = read_result_table(viewer.output_directory)
    current_files = read_directory_contents(viewer.output_directory / "review")
    # Only the file that identifies the slide follows its new annotations.
    assert [name for name in review_files if current_files[name] != review_files[name]] == ["slides/b/slide.json"]
    assert slides.status["b"] == "needs_review"
    assert slides.positive["b"] < slides.cells["b"] / 2
    assert {"corrections_lapsed", "review_lapsed"} <= set(slides["flags"]["b"].split("; "))
    viewer.fetch("status")
    assert viewer.post_edit("b", kind="keep_corrections")[1]["row"]["score"] == 100
