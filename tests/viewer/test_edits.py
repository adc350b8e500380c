"""The events that edits store, their undos, and the warnings that precede them."""

import csv
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import shapely
import tifffile
from helpers import run_countihc, write_simulated_slide
from viewing import InProcessViewer, ViewerProcess, assert_same_dots, read_exported_dots

from countihc.datasets.sheet import exclude_held_out_images, read_labels
from countihc.review.edits import ReplaceCells
from countihc.slides.reader import open_slide
from countihc.study.reviews import Reviews
from countihc.study.run_plan import read_run_plan, write_run_plan
from countihc.viewer.cohort import Cohort

POSITIVE, NEGATIVE, OTHER = range(3)
WHOLE_SLIDE = shapely.box(0, 0, 800, 800)


def get_counts(state):
    return state["row"]["positive"], state["row"]["cells"]


def find_dot(viewer, class_index):
    x, y, _ = next(dot for dot in viewer.get_dots("a") if dot[2] == class_index and dot[0] > 300)
    return {"x": x, "y": y}


def draw_annotation(viewer, meaning, shape, reviewer="Ann"):
    return viewer.store_edit("a", reviewer, kind="draw", name=meaning, meaning=meaning, shape=shape.wkt, is_new=True)


def check_area(viewer, shape=WHOLE_SLIDE, slug="a", reviewer="Ann"):
    return viewer.store_edit(slug, reviewer, kind="check_area", name="checked", shape=shape.wkt)


def set_override(viewer, setting, value, slug="a", **fields):
    return viewer.store_edit(slug, kind="choose", setting=setting, value=value, **fields)


def undo_oldest(viewer, slug="a"):
    return viewer.store_edit(slug, kind="undo", target=viewer.get_state(slug)["history"][-1]["id"])


def get_regions(state):
    return {region["region_id"]: region for region in state["regions"]}


@pytest.mark.parametrize("meaning", ["tumour", "excluded", "control"])
def test_labels_match_dots(viewer, meaning):
    area = shapely.box(200.05, 200.05, 600.05, 700.05)
    draw_annotation(viewer, meaning, shapely.box(0, 0, 400, 800))
    check_area(viewer, area)
    expected = [dot for dot in viewer.get_dots("a") if dot[2] <= OTHER and shapely.contains_xy(area, *dot[:2])]
    (sheet,) = viewer.fetch("labels", {})[1]["sheets"]
    assert len(expected) > 50
    assert_same_dots(read_exported_dots(sheet), expected)


def test_check_outside_scored_area(viewer):
    draw_annotation(viewer, "excluded", shapely.box(0, 0, 400, 800))
    _, response = viewer.post_edit("a", kind="check_area", name="checked", shape=shapely.box(200, 200, 300, 300).wkt)
    assert "not scored" in response["error"]


def test_check_under_all_nuclei(viewer):
    viewer.store_edit("a", kind="click_cell", to="other", **find_dot(viewer, POSITIVE))
    expected = viewer.get_dots("a")
    set_override(viewer, "population", "all")
    check_area(viewer)
    set_override(viewer, "population", None)
    assert viewer.get_dots("a") == expected


def test_check_keeps_signature(viewer):
    signed = viewer.sign("a")
    checked = check_area(viewer, reviewer="Bob")
    assert checked["row"] == signed["row"]
    assert checked["counts_key"] != signed["counts_key"]


def test_checked_area_ignores_threshold(viewer):
    expected = get_counts(set_override(viewer, "threshold", 0.8))
    check_area(viewer)
    state = set_override(viewer, "threshold", None)
    assert get_counts(state) == expected
    assert state["row"]["corrections"] == ["cells"]


def test_control_shows_classes(viewer):
    expected = viewer.get_dots("a")
    draw_annotation(viewer, "control", shapely.box(0, 0, 400, 800))
    assert viewer.get_dots("a") == expected


def test_undo_under_checked_area(viewer):
    expected = viewer.get_dots("a")
    viewer.store_edit("a", kind="click_cell", to="positive", **find_dot(viewer, NEGATIVE))
    check_area(viewer)
    state = undo_oldest(viewer)
    assert viewer.get_dots("a") == expected
    assert state["message"] == "Undid “Marked a cell positive”."
    assert [annotation["meaning"] for annotation in state["annotations"]] == ["checked"]


def test_undo_under_legacy_checked_area(viewer):
    expected, dot = viewer.get_dots("a"), find_dot(viewer, NEGATIVE)
    viewer.store_edit("a", kind="click_cell", to="positive", **dot)
    shape = shapely.Point(*dot.values()).buffer(8).wkt
    legacy_area = ReplaceCells(name="checked", shape=shape, x=[dot["x"]], y=[dot["y"]], classes=["positive"])
    session = Cohort(viewer.output_directory, None).get_session("a")
    session.event_log.add(legacy_area, reviewer="Ann", input_hash=session.job.input_hash)
    undo_oldest(viewer)
    assert viewer.get_dots("a") == expected


def test_undo_relabelled_added_cell(viewer):
    before = viewer.get_dots("a")
    viewer.store_edit("a", kind="add_cell", x=20, y=20, to="negative")
    viewer.store_edit("a", kind="click_cell", x=20, y=20, to="positive")
    after = viewer.get_dots("a")
    state = undo_oldest(viewer)
    assert viewer.get_dots("a") == before
    assert state["message"] == "Undid “Added a cell as negative”, with 1 later action on top of it."
    viewer.store_edit("a", kind="undo", target=state["history"][-1]["undo"]["id"])
    assert viewer.get_dots("a") == after


def test_undo_edited_annotation(viewer):
    draw_annotation(viewer, "tumour", shapely.box(0, 0, 400, 800))
    viewer.store_edit("a", kind="draw", name="tumour", meaning="tumour", shape=shapely.box(0, 0, 500, 800).wkt)
    assert undo_oldest(viewer)["annotations"] == []


def test_undo_repeated(viewer):
    target = set_override(viewer, "threshold", 0.5)["history"][0]["id"]
    assert [viewer.post_edit("a", kind="undo", target=target)[0] for _ in range(2)] == [200, 400]


def test_undo_order_of_slide_and_marker(viewer):
    for value, marker in ((0.5, None), (0.6, "ki67"), (0.7, None)):
        set_override(viewer, "threshold", value, marker=marker)
    assert [viewer.store_edit("a", kind="undo_last")["row"]["threshold"] for _ in range(3)] == [0.6, 0.5, None]


def test_undo_without_slide_events(viewer):
    set_override(viewer, "threshold", 0.6, marker="ki67")
    assert "nothing to undo" in viewer.post_edit("b", kind="undo_last")[1]["error"]


def test_marker_override_reopened_count(viewer):
    set_override(viewer, "threshold", 0.5, "rings")  # A slide's override keeps its signature valid.
    for slug, verdict in (("rings", "accept"), ("a", "accept"), ("b", "reject")):
        viewer.sign(slug, verdict=verdict)
    edit = {"kind": "choose", "setting": "threshold", "value": 0.6, "marker": "ki67"}
    status, warning = viewer.post_edit("a", **edit)
    assert status == 409
    assert "reopens 2 signed results of ki67: 1 accepted and 1 rejected" in warning["error"]
    assert viewer.get_state("b")["row"]["review"] == "reject"
    viewer.store_edit("a", confirmation=warning["confirmation"], **edit)
    assert [viewer.get_state(slug)["row"]["review"] for slug in ("a", "b", "rings")] == [None, None, "accept"]


def test_marker_undo_reopened_count(viewer):
    set_override(viewer, "threshold", 0.6, marker="ki67")
    viewer.sign("b")
    assert "reopens 1 signed result" in viewer.post_edit("a", kind="undo_last")[1]["error"]


def test_confirmation_stale(viewer):
    edit = {"kind": "choose", "setting": "threshold", "value": 0.6, "marker": "ki67"}
    viewer.sign("b")
    confirmation = viewer.post_edit("a", **edit)[1]["confirmation"]
    viewer.sign("rings")
    assert viewer.post_edit("a", confirmation=confirmation, **edit)[0] == 409


def test_edit_signed_by_other_reviewer(viewer):
    seen_state = viewer.sign("a")
    _, warning = viewer.post_edit("a", "Bob", seen_state=seen_state, kind="choose", setting="threshold", value=0.6)
    assert "Ann has accepted this result" in warning["error"]


def test_decisions_concurrent(viewer):
    with ViewerProcess(viewer.output_directory) as second_viewer, ThreadPoolExecutor(2) as pool:
        seen_state = viewer.get_state("a")
        second_viewer.get_state("a")
        decisions = [(viewer, "Ann", "reject"), (second_viewer, "Bob", "accept")]
        futures = [
            pool.submit(
                server.post_edit,
                "a",
                name,
                seen_state=seen_state,
                kind="decide",
                verdict=verdict,
                code=seen_state["code"],
            )
            for server, name, verdict in decisions
        ]
        statuses = sorted(response.result()[0] for response in futures)
        second_viewer.process.kill()
    assert statuses == [200, 409]


def test_edit_after_unseen_annotation(viewer):
    seen_state = draw_annotation(viewer, "tumour", shapely.box(0, 0, 400, 800))
    edit = {"kind": "draw", "name": "tumour", "meaning": "tumour"}
    edited = viewer.store_edit("a", seen_state=seen_state, shape=shapely.box(0, 0, 500, 800).wkt, **edit)
    _, warning = viewer.post_edit("a", "Bob", seen_state=seen_state, shape=shapely.box(0, 0, 400, 600).wkt, **edit)
    assert "Ann: Edited a tumour outline" in warning["error"]
    assert viewer.post_edit("a", "Bob", seen_state=edited, shape=shapely.box(0, 0, 500, 600).wkt, **edit)[0] == 200


def test_check_after_unseen_override(viewer):
    seen_state = viewer.get_state("a")
    set_override(viewer, "threshold", 0.8)
    status, response = viewer.post_edit(
        "a", "Bob", seen_state=seen_state, kind="check_area", name="checked", shape=WHOLE_SLIDE.wkt
    )
    assert (status, response["confirmation"]) == (409, None)


def test_decision_records_findings(viewer):
    code = viewer.get_state("rings")["code"]
    assert viewer.post_edit("rings", kind="decide", verdict="accept", code=code, doubts=[])[0] == 409
    assert "MisplacedStain" in viewer.sign("rings")["signature"]["doubts"]


def test_export_pixels(viewer, study):
    check_area(viewer, shapely.box(780, 1300, 880, 1400), "tma")
    (sheet,) = viewer.fetch("labels", {})[1]["sheets"]
    (row,) = read_labels(viewer.output_directory / sheet)
    with open_slide(study / "tma.svs") as slide:
        left, top = (int(row.columns[name]) for name in ("source_x", "source_y"))
        pixels = tifffile.imread(row.image)
        assert np.array_equal(pixels, slide.view(slide.mpp).read(left, top, *pixels.shape[1::-1]))
    assert max(pixels.shape) <= 501


def test_export_held_out_slide(viewer, study):
    check_area(viewer)
    sheet = viewer.output_directory / viewer.fetch("labels", {})[1]["sheets"][0]
    header, row = csv.reader(sheet.read_text(encoding="utf-8-sig").splitlines())
    with sheet.open("w", newline="") as file:
        csv.writer(file).writerows([[*header, "split"], [*row, "val"]])
    assert exclude_held_out_images([(study / "a.svs", None), (study / "b.svs", None)], [sheet]) == [
        (study / "b.svs", None)
    ]


def test_export_replaced_file(study, tmp_path):
    (tmp_path / "scans").mkdir()
    for name in ("a.svs", "b.svs"):
        shutil.copy(study / name, tmp_path / "scans")
    command = ("score", tmp_path / "scans", "--marker", "ki67", "--out", tmp_path / "out")
    run_countihc(*command)
    with InProcessViewer(tmp_path / "out") as viewer:
        for slug in ("a", "b"):
            check_area(viewer, slug=slug)
        (sheet,) = viewer.fetch("labels", {})[1]["sheets"]
        images = [row.image.read_bytes() for row in read_labels(tmp_path / sheet)]
        write_simulated_slide(tmp_path / "scans/a.svs", seed=9)
        assert "a: left out checked, since its file is away, or has" in viewer.fetch("labels", {})[1]["omissions"][0]
        run_countihc(*command)
        export = viewer.fetch("labels", {})[1]
    assert "a: left out checked, since the slide's file, outlines or map have changed" in export["omissions"][0]
    assert len(read_labels(tmp_path / export["sheets"][0])) == 1
    assert [row.image.read_bytes() for row in read_labels(tmp_path / sheet)] == images


def test_excluded_core_reason(viewer):
    viewer.store_edit("tma", kind="turn_map", orientation="turned_180")
    region = get_regions(viewer.store_edit("tma", kind="drop_core", name="A-2"))["A-2"]
    assert (region["status"], region["reason"]) == ("rejected", "Ann left the core out.")


def test_excluded_core_confirmed_orientation(viewer):
    viewer.store_edit("tma", kind="drop_core", name="A-2")
    state = viewer.store_edit("tma", kind="turn_map", orientation="turned_180")
    assert [core["name"] for core in state["cores"] if core["missing"]] == ["A-2"]


def test_excluded_core_follows_site(viewer):
    position = next((core["x"], core["y"]) for core in viewer.get_state("tma")["cores"] if core["name"] == "A-2")
    viewer.store_edit("tma", kind="drop_core", name="A-2")
    state = viewer.store_edit("tma", kind="turn_map", orientation="transposed")
    core = next(core for core in state["cores"] if np.allclose((core["x"], core["y"]), position, atol=50))
    assert core["missing"]
    assert core["name"] != "A-2"
    assert state["history"][-1]["remark"] == f"That core is now {core['name']}"
    assert Reviews(viewer.output_directory).get_review(
        read_run_plan(viewer.output_directory).slides["tma"]
    ).dropped_by == {core["name"]: "Ann"}


def test_excluded_core_sheet_orientation(viewer):
    viewer.store_edit("tma", kind="drop_core", name="A-2")
    run = read_run_plan(viewer.output_directory)
    request = run.slides["tma"].model_copy(update={"entry": replace(run.slides["tma"].entry, orientation="transposed")})
    write_run_plan(run.model_copy(update={"slides": run.slides | {"tma": request}}), viewer.output_directory)
    viewer.fetch("status")
    assert "now other tissue's" in viewer.get_state("tma")["row"]["reason"]
    assert viewer.store_edit("tma", kind="undo_last")["has_counts"]


def test_alignments_missing_row(viewer):
    map_copy = read_run_plan(viewer.output_directory).slides["tma"].get_copy_paths(viewer.output_directory)["core_map"]
    map_copy.write_text(",1,2,3\n" + "".join(f"{row},{row}1,{row}2,{row}3\n" for row in "ABCD"))
    before = viewer.store_edit("tma", kind="turn_map", orientation="turned_180")
    displayed, *alternatives = before["tma"]["alignments"]
    assert {displayed["first_core"], *(alignment["first_core"] for alignment in alternatives)} >= {"C-3", "D-3"}
    after = viewer.store_edit("tma", kind="turn_map", orientation="turned_180", first_core=displayed["first_core"])
    assert after["cores"] == before["cores"]
    assert after["tma"]["alignments"] == []


def test_orientation_discards_rename(viewer):
    viewer.store_edit("tma", kind="rename_core", name="A-1", new_name="A-2")
    assert "will not apply" in viewer.post_edit("tma", kind="turn_map", orientation="transposed")[1]["error"]


def test_core_edit_after_unseen_orientation(viewer):
    seen_state = viewer.get_state("tma")
    viewer.store_edit("tma", kind="turn_map", orientation="transposed")
    assert viewer.post_edit("tma", "Bob", seen_state=seen_state, kind="drop_core", name="A-2")[0] == 409


def test_invalid_value_advice(viewer):
    _, response = viewer.post_edit("a", kind="choose", setting="tumour_threshold", value=2)
    assert response["error"] == "The tumour cut-off must be between 0 and 1: type another."


def test_reason_advice(viewer):
    reasons = [row["reason"] for row in viewer.fetch("worklist")[1]["slides"] if row["slug"] == "rings"]
    reasons.append(viewer.get_state("rings")["row"]["reason"])
    assert all("press Accept" in reason for reason in reasons)
    assert not any("countihc view" in reason for reason in reasons)


def test_corrupt_run_plan_at_startup(viewer):
    (viewer.output_directory / ".countihc/run.json").write_text("")
    command = [sys.executable, "-m", "countihc", "view", viewer.output_directory, "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        url_line = process.stdout.readline()
        process.kill()
    assert url_line == ""
