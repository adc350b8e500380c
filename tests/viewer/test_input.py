"""The page under real key presses and mouse events, with a fresh copy of the results for each test."""

import re

import shapely
from playwright.sync_api import expect
from viewing import choose_option, type_into

from countihc.review.edits import SetOverride
from countihc.viewer.cohort import Cohort

CENTRE_VIEW = {"x": 400, "y": 400, "zoom": -0.5}
TMA_VIEW = {"x": 830, "y": 830, "zoom": -1.5}


def count_events(viewer):
    return len(list(viewer.output_directory.glob("review/**/[0-9]*-*.json")))


def expect_centre(reviewer, x, y):
    """Expect the URL to have the map's centre at (`x`, `y`), which it rounds from half a pixel."""
    expect(reviewer.page).to_have_url(re.compile(f"x=({x}|{x + 1})&y=({y}|{y + 1})&"))


def test_sign_from_empty_name(reviewer, viewer):
    page = reviewer.page
    page.goto(viewer.url)
    expect(page.get_by_label("Reviewer")).to_be_empty()
    page.get_by_label("Reviewer").click()
    page.keyboard.type("Dr Ann Patel")
    page.get_by_role("link", name="rings").click()
    reviewer.press_and_save("Accept")
    row = viewer.get_state("rings")["row"]
    assert (row["status"], row["reviewer"]) == ("ok", "Dr Ann Patel")


def test_threshold_apply_to_marker(reviewer, viewer):
    reviewer.open("a", **CENTRE_VIEW)
    type_into(reviewer.page.get_by_label("DAB threshold", exact=True), "0,6")
    choose_option(reviewer.get_menu("Apply to"), "cohort")
    reviewer.press_and_save("Apply to all ki67 slides")
    assert viewer.get_state("b")["row"]["threshold"] == 0.6
    reviewer.press_key_and_save("Control+z")
    expect(reviewer.page.locator("#toast")).to_have_text("Undid “Set the DAB threshold to 0.6 for all ki67 slides”.")
    assert [viewer.get_state(slug)["row"]["threshold"] for slug in "ab"] == [0.6, None]


def test_marker_threshold_confirmation(reviewer, viewer):
    page = reviewer.page
    viewer.sign("b")
    reviewer.open("a", **CENTRE_VIEW)
    choose_option(reviewer.get_menu("Apply to"), "cohort")
    reviewer.type_number("DAB threshold", "0.6")
    expect(page.get_by_role("dialog")).to_contain_text("reopens 1 signed result")
    reviewer.press_button("Cancel")
    expect(page.get_by_label("DAB threshold", exact=True)).to_be_empty()
    assert count_events(viewer) == 1
    page.get_by_label("DAB threshold slider").click()
    reviewer.press_and_save("Continue")
    assert viewer.get_state("b")["row"]["threshold"] == 0.75


def test_arrows_pan_after_any_control(reviewer, viewer):
    page = reviewer.page
    reviewer.open("a", x=400, y=400, zoom=0)
    reviewer.press_button("Move")
    page.keyboard.press("ArrowRight")
    expect_centre(reviewer, 480, 400)
    with reviewer.expect_edit():
        page.get_by_label("DAB threshold slider").click()
    page.keyboard.press("ArrowLeft")
    expect_centre(reviewer, 400, 400)
    reviewer.wait_until_idle()
    page.get_by_label("Tumour cut-off", exact=True).click()
    page.keyboard.press("ArrowDown")
    expect_centre(reviewer, 400, 480)
    page.keyboard.type("5")
    page.keyboard.press("Escape")
    reviewer.wait_until_idle()
    assert count_events(viewer) == 1


def test_backspace_removes_last_corner(reviewer, viewer):
    viewer.store_edit("a", kind="draw", name="first", meaning="tumour", shape=shapely.box(100, 100, 700, 700).wkt)
    reviewer.open("a", **CENTRE_VIEW)
    reviewer.press_button("first")
    reviewer.press_button("Exclude")
    reviewer.page.keyboard.press("Backspace")
    for corner in ((200, 200), (400, 200), (300, 350), (200, 500)):
        reviewer.click(*corner)
    reviewer.page.keyboard.press("Backspace")
    reviewer.press_key_and_save("Enter")
    assert [len(annotation["polygons"][0][0]) for annotation in viewer.get_state("a")["annotations"]] == [4, 3]


def test_note_persists(reviewer, viewer):
    page, note = reviewer.page, reviewer.page.get_by_label("Note")
    reviewer.open("a", **CENTRE_VIEW)
    reviewer.type_name("Ann")
    type_into(note, "Pale edge")
    for key in ("Escape", "n"):
        page.keyboard.press(key)
    expect(page.locator("#result h2")).to_have_text("b")
    expect(note).to_be_empty()
    page.keyboard.press("p")
    expect(note).to_have_value("Pale edge")
    reviewer.press_and_save("Accept")
    page.reload()
    reviewer.press_and_save("Reject")
    assert viewer.get_state("a")["row"]["review_note"] == "Pale edge"


def test_second_reviewer_sees_rejection(make_reviewer, viewer):
    ann, bob = make_reviewer(), make_reviewer()
    for reviewer, name in ((ann, "Ann"), (bob, "Bob")):
        reviewer.open("a", **CENTRE_VIEW)
        reviewer.type_name(name)
    type_into(ann.page.get_by_label("Note"), "Wrong block")
    ann.press_and_save("Reject")
    bob.press_button("Accept")
    expect(bob.page.get_by_role("dialog")).to_contain_text(re.compile("Ann has rejected.*Wrong block"))
    assert viewer.get_state("a")["row"]["status"] == "rejected"
    bob.press_and_save("Accept anyway")
    expect(ann.page.locator("#toast")).to_contain_text("Bob: Accepted the result")


def test_undo_repeated_key(reviewer, viewer):
    for value in (0.5, 0.6, 0.7):
        viewer.store_edit("a", kind="choose", setting="threshold", value=value)
    reviewer.open("a", **CENTRE_VIEW)
    reviewer.type_name("Ann")
    reviewer.page.keyboard.down("Control")
    reviewer.page.keyboard.type("zzz")
    expect(reviewer.page.locator("#history s")).to_have_count(3)
    assert viewer.get_state("a")["row"]["threshold"] is None


def test_long_history(reviewer, viewer):
    session = Cohort(viewer.output_directory, None).get_session("a")
    session.event_log.add(
        SetOverride(setting="population", value="all"), reviewer="Ann", input_hash=session.job.input_hash
    )
    for _ in range(300):
        session.event_log.add(
            SetOverride(setting="threshold", value=0.5), reviewer="Ann", input_hash=session.job.input_hash
        )
    reviewer.open("a", **CENTRE_VIEW)
    reviewer.press_button("Show 201 earlier actions")
    reviewer.page.locator("#history button").last.click()
    expect(reviewer.get_menu("Population")).to_have_value("tumour")


def test_hotspot_count(reviewer, viewer):
    hotspot = viewer.get_state("b")["hotspot"]
    reviewer.open("b", **CENTRE_VIEW)
    expect(reviewer.page.locator("#result dl")).to_contain_text(f"{hotspot['positive']} / {hotspot['cells']} cells")


def test_orientation_confirm(reviewer, viewer):
    reviewer.open("tma", **TMA_VIEW)
    expect(reviewer.page.locator("#alignments .main")).to_be_in_viewport()
    reviewer.press_and_save("Confirm as shown: turned 180")
    expect(reviewer.page.locator("#alignments")).to_be_hidden()
    assert viewer.get_state("tma")["row"]["status"] == "ok"


def test_selection_cleared_by_orientation(reviewer, viewer):
    core = next(core for core in viewer.get_state("tma")["cores"] if core["name"] == "A-2")
    reviewer.open("tma", **TMA_VIEW)
    reviewer.click(core["x"], core["y"])
    reviewer.press_and_save("Leave out")
    expect(reviewer.page.locator(".core-label", has_text="A-2")).to_contain_text("left out")
    reviewer.choose_and_save("Orientation", "transposed")
    expect(reviewer.page.locator("#tma .chosen")).to_have_count(0)


def test_first_core_without_orientation(reviewer, viewer):
    before = viewer.get_state("tma")
    reviewer.open("tma", **TMA_VIEW)
    reviewer.choose_and_save("First core", "C-3")
    state = viewer.get_state("tma")
    assert (state["tma"]["orientation"], state["tma"]["first_core"]) == (None, "C-3")
    assert state["cores"] == before["cores"]
    reviewer.choose_and_save("First core", "")
    assert viewer.get_state("tma")["row"] == before["row"]


def test_worklist_uncertain_core(reviewer, viewer):
    page = reviewer.page
    core = viewer.store_edit("tma", kind="turn_map", orientation="turned_180")["cores"][0]
    viewer.store_edit("tma", kind="mark_cells", shape=shapely.Point(core["x"], core["y"]).buffer(250).wkt, to="other")
    page.goto(viewer.url)
    expect(page.locator("#progress")).to_contain_text("2 in doubt")
    choose_option(reviewer.get_menu("Status"), "needs_review")
    expect(page.locator("tbody td:first-child")).to_have_text(["rings", "tma"])
    page.get_by_role("link", name="tma").click()
    expect(page.locator("#tma .notice button")).to_have_text([core["name"]])


def test_search_by_status_and_reason(reviewer, viewer):
    page = reviewer.page
    page.goto(viewer.url)
    for text, expected in (("needs_review", ["rings", "tma"]), ("outside the nuclei", ["rings"])):
        type_into(page.get_by_label("Search"), text)
        expect(page.locator("tbody td:first-child")).to_have_text(expected)


def test_worklist_position_under_filter(reviewer, viewer):
    page, names = reviewer.page, reviewer.page.locator("tbody td:first-child")
    page.goto(viewer.url)
    reviewer.type_name("Ann")
    choose_option(reviewer.get_menu("Decision"), "open")
    expect(names).to_have_text(["rings", "tma", "a", "b"])
    page.get_by_role("link", name="a", exact=True).click()
    reviewer.press_and_save("Accept")
    page.keyboard.press("Escape")
    expect(names).to_have_text(["rings", "tma", "b"])
    expect(page.locator("tr.chosen td:first-child")).to_have_text("b")
