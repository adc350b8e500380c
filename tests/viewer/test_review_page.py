"""A directory of slides without a sample sheet, reviewed in a real browser."""

import re

import numpy as np
import pandas as pd
import pytest
import shapely
from helpers import countihc, table, write_simulated
from playwright.sync_api import expect
from viewing import ViewerProcess, choose_option, type_into

from countihc.simulation import Piece

HTML_SLIDE_ID = "<img src=x onerror=alert(1)>"
CENTRE_VIEW = {"x": 400, "y": 400, "zoom": -0.5}


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("review")
    (directory / "scans").mkdir()
    for seed, name in enumerate(("cells", "outlines", HTML_SLIDE_ID)):
        write_simulated(directory / f"scans/{name}.svs", seed=seed)
    write_simulated(
        directory / "scans/control.svs", (1700, 600), [Piece(300, 300, 280, 0.04), Piece(1450, 300, 170, 0.9)]
    )
    countihc("score", directory / "scans", "--marker", "ki67", "--out", directory / "out")
    with ViewerProcess(directory / "out") as server:
        server.initial_slides = table(directory / "out")
        yield server


def read_slide_nuclei(viewer, slug):
    return pd.read_parquet(viewer.output_directory / "slides" / slug / "nuclei.parquet")


def get_cell_counts(nuclei):
    return (nuclei.counted & (nuclei["class"] == "positive")).sum(), nuclei.counted.sum()


def select_inside(nuclei, shape):
    return nuclei[shapely.contains_xy(shape, nuclei.x, nuclei.y)]


def get_annotation_shapes(viewer, slug):
    outlines = viewer.fetch(f"slides/{slug}/result")[1]["annotations"]
    return {
        annotation["meaning"]: shapely.make_valid(shapely.Polygon(np.flip(annotation["polygons"][0][0], 1)))
        for annotation in outlines
    }


def test_keyboard_navigation_and_urls(reviewer, viewer):
    page = reviewer.page
    page.goto(viewer.url)
    names = page.locator("tbody td:first-child")
    expect(names).to_have_text(["control", HTML_SLIDE_ID, "cells", "outlines"])
    expect(page.locator("#progress")).to_contain_text("0 of 4 decided · 1 in doubt")
    page.keyboard.type("/outlines")
    expect(names).to_have_text(["outlines"])
    type_into(page.get_by_label("Search"), "")
    choose_option(reviewer.get_menu("Status"), "ok")
    page.reload()
    expect(names).to_have_text([HTML_SLIDE_ID, "cells", "outlines"])

    for key in ("ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#result h2")).to_have_text(HTML_SLIDE_ID)
    page.keyboard.press("n")
    expect(page.locator("#result h2")).to_have_text("cells")
    expect(page.locator("#position")).to_have_text("2 of 3")
    page.keyboard.press("+")
    expect(page.locator(".scale-bar")).to_have_text("20 µm")
    page.reload()
    expect(page.locator(".scale-bar")).to_have_text("20 µm")
    page.go_back()
    expect(page.locator("#result h2")).to_have_text(HTML_SLIDE_ID)
    page.keyboard.press("Escape")
    expect(page.locator("tr.chosen td:first-child")).to_have_text(HTML_SLIDE_ID)


def test_layer_visibility(reviewer, viewer):
    page, cells = reviewer.page, read_slide_nuclei(viewer, "control").query("counted")
    cell = cells[cells["class"] == "positive"].iloc[20]
    reviewer.open("control", x=round(cell.x), y=round(cell.y), zoom=1)
    pixel_colour_script = """([x, y]) => [...document.querySelectorAll("#map canvas")].flatMap((canvas) => {
        const box = canvas.getBoundingClientRect();
        const pixel = canvas.getContext("2d").getImageData(x - box.x, y - box.y, 1, 1).data;
        return pixel[3] ? [...pixel] : [];
    }).join()"""
    point = reviewer.to_screen_point(cell.x, cell.y)
    expect(page.locator("#map canvas:not(.leaflet-tile-loaded)")).to_have_count(0)
    assert page.evaluate(pixel_colour_script, point) == "255,176,0,255"
    assert page.locator(".scale-bar").bounding_box()["width"] == 20 / 0.5 * 2
    expect(page.locator(".leaflet-heat-pane img")).to_have_count(0)
    page.get_by_text("Layers").click()
    page.get_by_label("Cells, from near").click()
    assert page.evaluate(pixel_colour_script, point) == ""

    reviewer.open("control", x=1700, y=600, zoom=-2.5)
    expect(page.locator("#map canvas.leaflet-tile-loaded")).to_have_count(2)
    reviewer.open("control", x=1700, y=600, zoom=-3)
    expect(page.locator("#map canvas")).to_have_count(0)
    layers = {
        "Heat map": ".leaflet-heat-pane img",
        "Artefacts": "img[src*='show=artefacts']",
        "Tissue": "img[src*='/mask/']",
        "Hotspot": ".leaflet-overlay-pane path[stroke='#cc3d8f']",
    }
    for label, selector in layers.items():
        expect(page.locator(selector).first).to_be_attached()
        page.get_by_label(label).click()
        expect(page.locator(selector)).to_have_count(0)
    page.reload()
    expect(page.get_by_label("Hotspot")).not_to_be_checked()


def test_annotation_editing(reviewer, viewer):
    page, nuclei = reviewer.page, read_slide_nuclei(viewer, "outlines")
    reviewer.open("outlines", **CENTRE_VIEW)
    reviewer.press_button("Tumour")
    reviewer.drag_around(150, 150, 650, 600)
    tumour = get_annotation_shapes(viewer, "outlines")["tumour"]
    assert tumour.bounds == pytest.approx((150, 150, 650, 600), abs=2)
    assert reviewer.read_counts() == get_cell_counts(select_inside(nuclei, tumour))

    page.keyboard.press("x")
    for corner in ((200, 200), (400, 200), (300, 350)):
        reviewer.click(*corner)
    reviewer.click_and_save(200, 200)
    excluded = get_annotation_shapes(viewer, "outlines")["excluded"]
    assert excluded.area == pytest.approx(200 * 150 / 2, rel=0.03)
    assert reviewer.read_counts() == get_cell_counts(select_inside(nuclei, tumour - excluded))

    reviewer.click(600, 550)
    reviewer.press_button("Edit points")
    expect(page.locator(".leaflet-editing-icon")).to_have_count(8)
    reviewer.drag((650, 600), (700, 720))
    edited = get_annotation_shapes(viewer, "outlines")["tumour"]
    assert edited.bounds == pytest.approx((150, 150, 700, 720), abs=3)
    reviewer.press_button("Done")
    reviewer.click(300, 250)
    reviewer.press_and_save("Delete")
    assert reviewer.read_counts() == get_cell_counts(select_inside(nuclei, edited))
    with reviewer.expect_edit():
        page.keyboard.press("Control+z")

    row, before = viewer.wait_for_table().loc["outlines"], viewer.initial_slides.loc["outlines"]
    assert (
        (row.positive, row.cells) == get_cell_counts(select_inside(nuclei, edited - excluded)) == reviewer.read_counts()
    )
    assert (row.corrections, row.model_score, row.model_cells) == ("outlines", before.score, before.cells)
    assert "corrected" in row["flags"]


def test_cell_edits_and_label_export(reviewer, viewer, tmp_path):
    page, nuclei = reviewer.page, read_slide_nuclei(viewer, "cells")
    reviewer.open("cells", **CENTRE_VIEW)
    positive, cells = reviewer.read_counts()
    first, second = (
        nuclei[nuclei.counted & (nuclei["class"] == "negative") & nuclei.y.between(450, 700)].iloc[[0, -1]].itertuples()
    )
    reviewer.press_button("Cell")
    reviewer.click_and_save(first.x, first.y)
    assert reviewer.read_counts() == (positive + 1, cells)
    reviewer.press_button("Remove")
    reviewer.click_and_save(second.x, second.y)
    assert reviewer.read_counts() == (positive + 1, cells - 1)
    reviewer.press_button("Add")
    reviewer.click_and_save(second.x, second.y)
    assert reviewer.read_counts() == (positive + 2, cells)

    reviewer.press_button("Lasso")
    reviewer.press_button("Not tumour")
    reviewer.drag_around(250, 200, 550, 330)
    min_count, max_count = (
        get_cell_counts(select_inside(nuclei, shapely.box(250, 200, 550, 330).buffer(margin)))[1] for margin in (-2, 2)
    )
    assert 20 < min_count <= cells - reviewer.read_counts()[1] <= max_count
    reviewer.press_button("Checked")
    reviewer.drag_around(200, 260, 600, 720)

    row = viewer.wait_for_table().loc["cells"]
    assert (row.positive, row.cells) == reviewer.read_counts() == get_cell_counts(read_slide_nuclei(viewer, "cells"))
    assert (row.corrections, row.model_cells, row.nuclei) == ("cells", cells, len(nuclei))

    checked = select_inside(read_slide_nuclei(viewer, "cells"), get_annotation_shapes(viewer, "cells")["checked"])
    page.get_by_text("← Worklist").click()
    reviewer.press_button("Export labels")
    countihc("evaluate", page.locator("#exported div code").inner_text(), "--out", tmp_path / "evaluation")
    image = pd.read_parquet(tmp_path / "evaluation/images.parquet").iloc[0]
    assert (image.true_positive, image.true_cells) == get_cell_counts(checked)


def test_signature_goes_stale(reviewer, viewer):
    page = reviewer.page
    reviewer.open("control", x=1700, y=600, zoom=-2)
    reviewer.press_button("Accept")
    expect(page.locator("#toast")).to_contain_text("Type your name first")
    page.keyboard.type("Dr Åse")
    type_into(page.get_by_label("Note"), f"={HTML_SLIDE_ID}")
    reviewer.press_and_save("Accept")
    expect(page.locator("#signature")).to_contain_text(re.compile("Accepted by Dr Åse.*=<img"))
    row = viewer.wait_for_table().loc["control"]
    assert (row.status, row.review, row.reviewer, row.review_note) == ("ok", "accept", "Dr Åse", f"={HTML_SLIDE_ID}")
    assert row.score == pytest.approx(100 * row.positive / viewer.initial_slides.cells["control"])
    assert "may be a control" in row.accepted_despite

    reviewer.press_button("Control")
    reviewer.drag_around(2450, 180, 3350, 1050)
    expect(page.locator("#signature")).to_contain_text("Lapsed")
    expect(page.locator("#score")).to_have_text(re.compile(r"^\d\.\d%"))
    reviewer.press_and_save("Reject")
    row = viewer.wait_for_table().loc["control"]
    assert (row.status, row.cells, pd.isna(row.score)) == ("rejected", reviewer.read_metric("Cells"), True)

    for _ in range(2):
        with reviewer.expect_edit():
            page.keyboard.press("Control+z")
    expect(page.locator("#signature")).to_have_text(re.compile("^Accepted by Dr Åse"))
    expect(page.locator("#history s")).to_have_count(2)


def test_shortcuts_after_controls(reviewer, viewer):
    page = reviewer.page
    reviewer.open("control", x=1700, y=600, zoom=-2)
    before = reviewer.read_counts()
    reviewer.type_name("Dr Åse")
    reviewer.type_number("DAB threshold", "0.3")
    reviewer.wait_until_idle()
    with reviewer.expect_edit():
        page.keyboard.press("Control+z")
    reviewer.wait_until_idle()
    reviewer.get_menu("Population").click()
    page.keyboard.press("Escape")
    expect(reviewer.get_menu("Population")).to_be_focused()
    with reviewer.expect_edit():
        page.keyboard.press("Shift+A")
    row = viewer.wait_for_table().loc["control"]
    assert (row.review, row.reviewer, row.population) == ("accept", "Dr Åse", "tumour")
    assert (row.positive, row.cells) == before
    assert pd.isna(row.threshold)


def test_threshold_scope(reviewer, viewer, browser):
    page, html_slug = reviewer.page, viewer.initial_slides.folder[HTML_SLIDE_ID].removeprefix("slides/")
    other_page = browser.new_page()
    other_page.goto(f"{viewer.url}#/?slide={html_slug}")
    expect(other_page.locator("#result h2")).to_have_text(HTML_SLIDE_ID)
    reviewer.open("control", x=1700, y=600, zoom=-2)
    reviewer.type_name("Dr Åse")
    with reviewer.expect_edit():
        page.get_by_label("DAB threshold slider").click()
    reviewer.wait_until_idle()
    assert float(page.get_by_label("DAB threshold", exact=True).input_value()) == 0.75
    choose_option(reviewer.get_menu("Apply to"), "cohort")
    reviewer.type_number("Tumour cut-off", "0.95")
    expect(other_page.locator("#toast")).to_contain_text("Another reviewer")
    expect(other_page.get_by_label("Tumour cut-off", exact=True)).to_have_value("0.95")
    other_page.close()

    slides = viewer.wait_for_table()
    assert slides.threshold.dropna().to_dict() == {"control": 0.75}
    assert (slides.tumour_threshold == 0.95).all()
    detections = pd.read_parquet(viewer.output_directory / "slides/control/detections.parquet").query("tumour >= 0.95")
    assert (slides.positive["control"], slides.cells["control"]) == ((detections.dab >= 0.75).sum(), len(detections))
    assert slides.cells[HTML_SLIDE_ID] < slides.model_cells[HTML_SLIDE_ID] == viewer.initial_slides.cells[HTML_SLIDE_ID]
