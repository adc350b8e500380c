"""The report of a scored and reviewed cohort, in a real browser."""

import base64
import csv
import json
import re
import shutil
from datetime import datetime

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import read_result_table, run_countihc, write_simulated_slide
from playwright.sync_api import expect
from tma_simulation import write_array_slide
from viewing import choose_option, type_into

from countihc.evaluation.samples import load_sample
from countihc.io.manifest import JobSignature
from countihc.qc.messages import format_reasons
from countihc.records.slide_record import read_record
from countihc.report import inline_images
from countihc.report.build import read_slide_results, write_report
from countihc.report.glossary import FLAGS
from countihc.report.page import write_cohort_page
from countihc.report.rows import build_slide_row
from countihc.review.decisions import Result
from countihc.review.edits import SetOverride, SignDecision
from countihc.review.event_log import EventLog
from countihc.simulation import TissueDisc
from countihc.study.run_plan import read_run_plan

# Slide IDs that the page must escape.
WITH_HOTSPOT = "<script>alert(1)</script>"
CORRECTED = "=1+1 & #2"
NEEDS_REVIEW = "</script><img src=x>"
ACCEPTED = "<!--{{ 1 }}"
REVIEWER = "Dr <b>Ødegård</b>"
NOTE = "<img src=x onerror=alert(1)>\n" + "The rings are real. " * 40 + "x" * 300
PERCENTS = [[10, 15, 60], [30, None, 80], [5, 90, None]]
CASES = [["<i>one", "<i>one", "two"], ["three", "three", "two"], ["four", "control", ""]]


def write_reviews(output_directory):
    requests = {request.entry.slide_id: request for request in read_run_plan(output_directory).slides.values()}
    result_id = Result.from_record(
        read_record(output_directory / "slides" / requests[ACCEPTED].entry.slug, "score")
    ).code
    edits = {
        ACCEPTED: SignDecision(verdict="accept", note=NOTE, code=result_id),
        CORRECTED: SetOverride(setting="threshold", value=0.8),
    }
    for name, edit in edits.items():
        EventLog(output_directory, requests[name].entry.slug).add(
            edit, reviewer=REVIEWER, input_hash=requests[name].input_hash
        )


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    write_simulated_slide(
        directory / "hot.svs", (1000, 600), [TissueDisc(300, 300, 290, 0.1), TissueDisc(700, 300, 280, 0.55)], mpp=1
    )
    write_simulated_slide(directory / "plain.svs", pieces=[TissueDisc(200, 200, 200, 0.6)])
    write_simulated_slide(directory / "rings.svs", pieces=[TissueDisc(200, 200, 200, 0.6)], pattern="membrane")
    write_simulated_slide(
        directory / "other-rings.svs", pieces=[TissueDisc(200, 200, 200, 0.6)], pattern="membrane", seed=1
    )
    write_array_slide(directory / "tma.svs", PERCENTS, cases=CASES)
    rows = [
        ("path", "slide_id", "case_id", "reference", "core_map", "orientation"),
        ("hot.svs", WITH_HOTSPOT, "patient-1", 30, ""),
        ("plain.svs", CORRECTED, "patient-2", 90, ""),
        ("other-rings.svs", NEEDS_REVIEW, "patient-3", "", ""),
        ("rings.svs", ACCEPTED, "patient-4", 1, ""),
        ("tma.svs", "array", "", "", "tma-map.csv", "as_mapped"),
    ]
    with (directory / "sheet.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    run_countihc("score", directory / "sheet.csv", "--marker", "ki67", "--out", directory / "output")
    write_reviews(directory / "output")
    run_countihc("update", directory / "output")
    return directory / "output"


@pytest.fixture
def page(output_directory, offline_page, tmp_path):
    """A copy of the report, without the output directory beside it."""
    offline_page.goto(shutil.copy(output_directory / "report.html", tmp_path / "alone.html").as_uri())
    return offline_page


def select_slide(page, name):
    page.locator("#slides tbody tr").filter(has=page.get_by_text(name, exact=True)).click()
    expect(page.locator("#slide-name")).to_have_text(name)


def list_overflowing_text(page):
    """Return the text of each element that overflows its box or the viewport."""
    return page.evaluate("""() => [...document.querySelectorAll("main :is(b, p, td, dd, .tile, .notice, figcaption)")]
        .filter((node) => node.checkVisibility())
        .filter((node) => node.getBoundingClientRect().right > innerWidth || node.scrollWidth > node.clientWidth + 1)
        .map((node) => node.textContent)""")


def test_opens_slide_needing_review(page):
    expect(page.locator("#slide-name")).to_have_text(NEEDS_REVIEW)
    expect(page.locator("#slide-reason")).to_contain_text("outside the nuclei")
    expect(page.locator("#slide-reason")).to_contain_text("To accept, reject or correct it, run countihc view")
    expect(page.locator("#viewer-hint")).to_contain_text("at any place and zoom, run countihc view")
    expect(page.locator("#figures")).not_to_contain_text("%")


def test_list_sort_and_filter(output_directory, page):
    names = page.locator("#slides tbody .name")
    page.locator("#slides th", has_text="Score %").click()
    expect(names).to_have_text(read_result_table(output_directory).score.sort_values().index.tolist())
    type_into(page.locator("#filter"), "needs_review")
    expect(names).to_have_text([NEEDS_REVIEW])
    type_into(page.locator("#filter"), "three")
    expect(names).to_have_text(["array"])


def test_decision_details(output_directory, page):
    select_slide(page, ACCEPTED)
    review_time = datetime.fromisoformat(read_result_table(output_directory).reviewed_at[ACCEPTED])
    expect(page.locator("#decision")).to_contain_text(f"Accepted by {REVIEWER} on {review_time.day} ")
    expect(page.locator("#decision")).to_contain_text(f"{review_time:%Y, %H:%M} UTC")
    expect(page.locator("#decision")).to_contain_text("outside the nuclei")
    assert page.inner_text("#decision .review-note") == NOTE
    assert list_overflowing_text(page) == []


def test_correction_shows_model_score(output_directory, page):
    row = read_result_table(output_directory).loc[CORRECTED]
    assert row.score < row.model_score - 10
    select_slide(page, CORRECTED)
    expect(page.locator("#correction")).to_contain_text("A person changed the DAB threshold")
    assert page.locator("#figures b").all_inner_texts()[:2] == [f"{row.score:.1f}%", f"{row.model_score:.1f}%"]
    expect(page.locator("#slides .model-score")).to_have_text([f"model {row.model_score:.1f}"])
    page.click("nav >> text=Cases")
    expect(page.locator("#cases tr", has=page.locator(".model-score"))).to_contain_text("patient-2")


def test_corrected_slide_excluded_from_calibration(output_directory):
    samples = {
        slide.request.entry.slide_id: load_sample(slide, output_directory)
        for slide in read_slide_results(output_directory, read_run_plan(output_directory))
    }
    assert "is not the model's" in format_reasons(samples[CORRECTED])
    assert samples[WITH_HOTSPOT].case_id == "patient-1"


def test_print_selected_slide_only(output_directory, page):
    select_slide(page, WITH_HOTSPOT)
    page.set_viewport_size({"width": 688, "height": 1000})  # A4, within its margins.
    page.emulate_media(media="print")
    printed, row = page.inner_text("body"), read_result_table(output_directory).loc[WITH_HOTSPOT]
    assert f"{row.score:.1f}%" in printed
    assert f"Hotspot: {row.hotspot_score:.1f}%" in printed
    assert re.findall(r"patient-\d", printed) == ["patient-1"]
    assert [name for name in (CORRECTED, NEEDS_REVIEW, ACCEPTED) if name in printed] == []
    expect(page.locator("#hotspot image")).to_be_visible()
    assert list_overflowing_text(page) == []


def test_arrow_keys_after_click(page):
    names = page.locator("#slides tbody .name").all_inner_texts()
    select_slide(page, names[1])
    for key, index in (("ArrowDown", 2), ("ArrowRight", 3), ("ArrowUp", 2), ("ArrowLeft", 1)):
        page.keyboard.press(key)
        expect(page.locator("#slide-name")).to_have_text(names[index])
        expect(page.locator("#slides .chosen .name")).to_have_text(names[index])


def test_route_survives_navigation(page):
    choose_option(page.locator("#status"), "ok")
    select_slide(page, CORRECTED)
    link = page.url
    select_slide(page, WITH_HOTSPOT)
    page.reload()
    expect(page.locator("#slide-name")).to_have_text(WITH_HOTSPOT)
    page.go_back()
    expect(page.locator("#slide-name")).to_have_text(CORRECTED)
    page.goto("about:blank")
    page.goto(link)
    expect(page.locator("#slide-name")).to_have_text(CORRECTED)
    expect(page.locator("#slides tbody tr")).to_have_count(4)


def test_hotspot_caption_counts(output_directory, page):
    select_slide(page, WITH_HOTSPOT)
    row = read_result_table(output_directory).loc[WITH_HOTSPOT]
    cells = pq.read_table(output_directory / row.folder / "nuclei.parquet").to_pandas().query("counted")
    distance_um = row.mpp * np.hypot(cells.x - row.hotspot_x, cells.y - row.hotspot_y)
    inside = cells["class"][distance_um <= row.hotspot_radius_um + 1e-3]
    expected = f"holds {len(inside)} cells, of which {(inside == 'positive').sum()} are positive"
    expect(page.locator("#hotspot figcaption")).to_contain_text(expected)


def test_field_markers_and_scale_bar(page):
    select_slide(page, WITH_HOTSPOT)
    field = page.locator("figure", has_text="Field 1.")
    positive, negative = (field.locator(kind).count() for kind in (".positive", ".negative"))
    assert negative > 20
    assert page.locator(".field .left-out").count() > 5
    expect(field).to_contain_text(f"{positive + negative} cells, {positive} positive")
    expect(field.locator(".scale")).to_have_text("50 µm")
    bar_px, field_px = (field.locator(part).bounding_box()["width"] for part in (".scale i", ".field"))
    assert bar_px / field_px == pytest.approx(50 / 240, rel=0.02)
    page.click("#show-cells")
    expect(field.locator(".negative").first).to_be_hidden()


def test_heat_map_matches_legend(page):
    select_slide(page, WITH_HOTSPOT)
    top = float(page.locator(".legend span").last.inner_text().rstrip("%"))
    encoded = base64.b64decode(page.get_attribute(".heat", "href").partition(",")[2])
    image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED)
    line = image[len(image) // 2, image.shape[1] // 10 : -image.shape[1] // 10].astype(int)
    viridis = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_VIRIDIS).reshape(256, 3)
    percents = np.abs(line[:, None, :3] - viridis).sum(axis=2).argmin(axis=1) * top / 255
    assert line[:, 3].min() > 200
    assert np.abs(np.diff(percents)).max() < 4
    assert [percents[:30].mean(), percents[-30:].mean()] == pytest.approx([10, 55], abs=7)


def test_agreement_plots_uncorrected_score(output_directory, page):
    row = read_result_table(output_directory).loc[CORRECTED]
    assert abs(row.model_score - row.score) > 1
    page.click("nav >> text=Cohort")
    cells = page.locator(".differences tr", has_text=CORRECTED).locator(".number")
    expect(cells).to_have_text([f"{row.model_score:.1f}", "90.0"])


def test_agreement_links_to_slide(output_directory, page):
    page.click("nav >> text=Cohort")
    expect(page.locator("#plots")).to_contain_text("model against reference, on 3 slides")
    expect(page.locator(".differences a").first).to_have_text(CORRECTED)
    page.locator(".agreement .plot a", has_text=WITH_HOTSPOT).first.click()
    expect(page.locator("#slide-name")).to_have_text(WITH_HOTSPOT)
    expect(page.locator("#flags")).to_contain_text(FLAGS["near_cut_off"])


@pytest.mark.parametrize("width", [768, 1366])
def test_views_have_no_overflow(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    select_slide(page, "array")
    for tab, view in (("Slides", "slides"), ("Cases", "cases"), ("Cohort", "cohort"), ("Methods", "methods")):
        page.click(f"nav >> text={tab}")
        expect(page.locator(f"#{view}-view")).to_be_visible()
        assert list_overflowing_text(page) == []


def test_tma_grid_and_gallery(output_directory, page):
    select_slide(page, "array")
    scores = read_result_table(output_directory, "regions").loc["array"].set_index("region_id").score
    assert scores[["A-3", "C-2"]].tolist() == pytest.approx([60, 90], abs=5)
    core_texts = [core.locator("text").all_text_contents() for core in page.locator("g.core").all()]
    labels = {name: texts for name, *texts in core_texts}
    assert len(labels) == 8
    assert labels["B-2"] == ["three", "missing"]
    assert labels["A-1"] == ["<i>one", f"{scores['A-1']:.1f}%"]
    assert labels["C-2"] == ["control", f"{scores['C-2']:.1f}%"]
    circle = page.locator("g.core", has_text="A-3").locator("circle")
    assert [float(circle.get_attribute(axis)) for axis in ("cx", "cy")] == pytest.approx([2028, 468], abs=20)

    page.set_viewport_size({"width": 400, "height": 800})
    fitted_px = circle.bounding_box()["width"]
    circle.click(force=True)
    assert fitted_px < 100 < circle.bounding_box()["width"]

    case = page.locator(".gallery section", has_text="two")
    expect(case.locator("h4")).to_contain_text(
        f"{read_result_table(output_directory, 'cases', 'case_id').score['two']:.1f}%"
    )
    expect(case.locator("figcaption b")).to_have_text(["A-3", "B-3"])
    # A more positive core has less blue, which shows that each thumbnail is of the right core.
    sum_blue_script = """(canvas) => canvas.getContext("2d").getImageData(50, 50, 100, 100).data
        .reduce((sum, value, index) => sum + (index % 4 === 2) * value, 0)"""
    page.wait_for_function(f"({sum_blue_script})(document.querySelector('.gallery canvas'))")
    thumbnails = [page.locator(".gallery figure", has_text=name).locator("canvas") for name in ("C-1", "A-3", "C-2")]
    low, middle, high = (canvas.evaluate(sum_blue_script) for canvas in thumbnails)
    assert low > middle > high

    page.click("nav >> text=Cases")
    expect(page.locator("#cases tr", has_text="three")).to_contain_text("1 of 21 lost")


def test_qupath_tma_cores(output_directory):
    features = json.loads((output_directory / "slides/array/qupath.geojson").read_text())["features"]
    objects = [feature["properties"] for feature in features]
    cores = {properties["name"]: properties for properties in objects if properties["objectType"] == "tmaCore"}
    regions = read_result_table(output_directory, "regions").loc["array"].set_index("region_id")
    assert list(cores) == regions.index.tolist()
    assert [name for name, core in cores.items() if core["isMissing"]] == ["B-2"]
    assert cores["B-3"]["metadata"] == {"Case ID": "two"}
    assert cores["C-2"]["classification"]["name"] == "Control"
    assert cores["B-3"]["measurements"]["Num cells"] == regions.cells["B-3"]


def test_previews_over_budget(output_directory, offline_page, monkeypatch, tmp_path):
    monkeypatch.setattr(inline_images, "SIZE_BUDGET_BYTES", 0)
    page, copy_directory = offline_page, shutil.copytree(output_directory, tmp_path / "copy")
    write_report(run_key=read_run_plan(copy_directory).key, results=copy_directory, job=JobSignature(key="", code=""))
    assert "base64" not in (copy_directory / "report.html").read_text()
    # Simulate a slide that was scored again, with other counts, after the report was written.
    preview = copy_directory / read_result_table(output_directory).folder[CORRECTED] / "preview.js"
    preview.write_text(preview.read_text().replace('"counts":[', '"counts":[1'))
    page.goto((copy_directory / "report.html").as_uri())
    expect(page.locator(".whole")).to_have_count(2)
    select_slide(page, CORRECTED)
    expect(page.locator("#preview")).to_contain_text("no room for this slide's pictures")
    expect(page.locator(".whole")).to_have_count(0)


def test_ten_thousand_slides(output_directory, offline_page, tmp_path):
    row = build_slide_row(read_slide_results(output_directory, run := read_run_plan(output_directory))[0])
    slides = [row | {"slide_id": f"slide-{index}", "folder": f"slides/{index}"} for index in range(10_000)]
    markers = {"ki67": run.settings.markers["ki67"].model_dump()}
    content = {"slides": slides, "regions": [], "cases": [], "agreement": [], "markers": markers}
    content |= {"methods": "", "provenance": {}, "simulated": True}
    path = tmp_path / "large.html"
    write_cohort_page(path, content, output_directory=tmp_path)
    assert path.stat().st_size < 5_000_000
    offline_page.goto(f"{path.as_uri()}#slide=slide-9999")
    expect(offline_page.locator("#slides .chosen")).to_be_in_viewport()
    expect(offline_page.locator("#slide-name")).to_have_text("slide-9999")
    expect(offline_page.locator("#slides .pager")).to_contain_text("9,801 to 10,000 of 10,000 slides")
