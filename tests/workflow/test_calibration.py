"""Thresholds, `countihc calibrate`, and the markers that require it."""

import json
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import SCORE_ARGUMENTS, list_executed_jobs, read_result_table, run_countihc

from countihc import api
from countihc.config.training import LabelSet
from countihc.evaluation.intervals import estimate_agreement
from countihc.models.card import find_model
from countihc.preprocessing.stains import compute_optical_density, convert_to_rgb
from countihc.report.evaluate import evaluate_model
from countihc.simulation import BACKGROUND_RGB, TissueDisc, simulate_slide


def read_tiles(page, path):
    """Return the lines of each tile of the page at `path`, by title."""
    page.goto(path.as_uri())
    tiles = [tile.locator("> *").all_inner_texts() for tile in page.locator(".tile").all()]
    return {title: lines for title, *lines in tiles}


def evaluate_labels(sheet, output_directory):
    output_directory.mkdir()
    options = {"labels": [LabelSet(path=str(sheet))], "split": None, "by": [], "marker": None, "threads": 1}
    evaluate_model(model=find_model("nuclear"), page_path=output_directory / "evaluation.html", **options)
    return output_directory / "evaluation.html"


def test_threshold_change_without_pixels(working_directory):
    before = read_result_table(working_directory / "out")
    (working_directory / "scans").rename("moved")
    run_countihc(*SCORE_ARGUMENTS, "--threshold", 0.8, "--", "--config", "qupath_cells=detections")
    assert list_executed_jobs(working_directory / "out") == {
        "score a",
        "score b",
        "fields a",
        "fields b",
    }
    row, cells = read_result_table(working_directory / "out").loc["b"], api.load_results("out").cells("b")
    assert row.threshold == 0.8
    assert 0 < row.positive == (cells.dab >= 0.8).sum() < before.positive["b"]
    assert set(cells.intensity) == {0, 3}
    assert row.h_score == pytest.approx(3 * row.score)
    assert read_result_table(working_directory / "out", "cases", "case_id").h_score["b"] == row.h_score
    feature_properties = [
        feature["properties"]
        for feature in json.loads((working_directory / "out/slides/b/qupath.geojson").read_text())["features"]
    ]
    exported = [
        properties["measurements"]["Nucleus: DAB OD mean"]
        for properties in feature_properties
        if properties["objectType"] == "detection"
    ]
    assert sorted(exported) == pytest.approx(sorted(cells.dab), abs=1e-4)


def test_er_calibration(tmp_path, offline_page):
    lines = ["path,mpp,reference,split"]
    for index, positive_fraction in enumerate([0.1, *np.linspace(0.2, 0.95, 9), 0.5]):
        simulation = simulate_slide((300, 300), [TissueDisc(150, 150, 220, positive_fraction, 0.1)], mpp=1, seed=index)
        cv2.imwrite(str(tmp_path / f"{index}.png"), simulation.pixels[..., ::-1])
        # DAB densities are uniform from 0.45 to 1.2, and this lab calls the weaker half negative.
        lines.append(f"{index}.png,1,{50 * simulation.positive.mean():.1f},{'test' * (index == 10)}")
    (tmp_path / "er.csv").write_text("\n".join(lines))
    output = run_countihc("calibrate", "er.csv", "--marker", "er", "--out", "out", cwd=tmp_path)
    slides = read_result_table(tmp_path / "out")
    assert len(slides) == 10
    assert set(slides.status) == {"needs_review"}
    assert slides.score.isna().all()
    fitted = yaml.safe_load((tmp_path / "out/settings.yaml").read_text())["markers"]["er"]
    assert fitted["threshold"] == pytest.approx(0.8, abs=0.06)
    assert "It meets the limits" in output
    errors = pd.read_parquet(tmp_path / "out/calibration.parquet").astype({"reference": float})
    assert (errors.after - errors.reference).abs().mean() < 3 < (errors.before - errors.reference).abs().mean()
    offline_page.goto((tmp_path / "out/calibration.html").as_uri())
    assert offline_page.inner_text(".verdict h3") == "Validated on this lab's scores"
    worst_error = (errors.after - errors.reference).abs().max()
    assert f"The worst error is {worst_error:.1f} points." in offline_page.inner_text(".verdict.good")
    assert offline_page.inner_text(".tile b") == f"{fitted['threshold']:g}"
    assert offline_page.locator(".plot .mark:not(.earlier)").count() == 10

    pale = convert_to_rgb(0.6 * compute_optical_density(simulation.pixels, BACKGROUND_RGB), BACKGROUND_RGB)
    cv2.imwrite(str(tmp_path / "pale.png"), pale[..., ::-1])
    (tmp_path / "new.csv").write_text(
        "path,mpp,threshold,reference\n0.png,1,,5\n5.png,1,,30\n9.png,1,,50\n8.png,1,0.2,\npale.png,1,,\n"
    )
    (tmp_path / "extra.yaml").write_text("scoring: {min_cells: 50}")
    run_countihc(
        "score",
        "new.csv",
        "--marker",
        "er",
        "--settings",
        "out/settings.yaml",
        "--settings",
        "extra.yaml",
        "--out",
        "out",
        cwd=tmp_path,
    )
    slides = read_result_table(tmp_path / "out")
    assert slides.status.tolist() == ["ok"] * 3 + ["needs_review"] * 2
    assert slides.validated[:4].tolist() == [True] * 3 + [False]
    assert "the DAB is paler" in slides.reason["pale"]
    assert slides.category[:2].tolist() == ["low positive", "positive"]
    assert slides.calibration.iloc[0] == fitted["calibration"]["id"]
    assert pd.isna(slides.calibration.iloc[3])
    assert "not_as_calibrated" in slides["flags"].iloc[3]
    agreement = read_result_table(tmp_path / "out", "agreement", "marker").loc["er"]
    scored = slides[:3]
    expected = estimate_agreement(scored.score.to_numpy(), scored.reference.to_numpy(), list(scored.case_id))["bias"]
    assert (agreement.bias, agreement.bias_low, agreement.bias_high) == pytest.approx(expected)
    assert f"The worst error is {worst_error:.1f} points." in (tmp_path / "out/report.html").read_text()


@pytest.fixture(scope="module")
def small_calibration(labels, tmp_path_factory):
    """Four usable images with no `case` column, and one whose points cannot be read, calibrated in `out`."""
    directory = tmp_path_factory.mktemp("calibration")
    shutil.copytree(labels.parent, directory / "John Smith")
    shutil.copy(labels.with_name("0.png"), directory / "John Smith/4.png")
    (directory / "John Smith/4.csv").write_text("no,header\n")
    lines = ["image,points,mpp", *(f"John Smith/{index}.png,John Smith/{index}.csv,0.5" for index in range(5))]
    (directory / "labels.csv").write_text("\n".join(lines))
    (directory / "usable.csv").write_text("\n".join(lines[:-1]))
    return directory, run_countihc("calibrate", "labels.csv", "--out", "out", cwd=directory)


def test_calibration_too_few_cases(small_calibration):
    directory, output = small_calibration
    assert "too few cases, 4 of the 5" in output
    assert yaml.safe_load((directory / "out/settings.yaml").read_text()) == {"markers": {}}
    errors = pd.read_parquet(directory / "out/calibration.parquet").astype({"reference": float})[:4]
    assert errors.before.tolist() == pytest.approx(errors.reference.tolist(), abs=4)


def test_calibration_page_omits_directories(small_calibration):
    directory, _ = small_calibration
    html = (directory / "out/calibration.html").read_text()
    assert [name for name in (directory.name, "John Smith") if name in html] == []
    assert "4.csv has no header row" in html


def test_calibration_intervals_match_evaluation(small_calibration, offline_page):
    directory, _ = small_calibration
    calibration = read_tiles(offline_page, directory / "out/calibration.html")
    evaluation = read_tiles(offline_page, evaluate_labels(directory / "usable.csv", directory / "evaluation"))
    assert list(calibration) == ["Score error", "Worst error", "Bias", "ICC"]
    assert calibration == {title: evaluation[title] for title in calibration}


def test_real_calibration_rejects_other_lab(shared, offline_page, tmp_path):
    sheet = shared / "data/ki67-bcdata/labels.csv"
    assert "The worst error is 14.4 points." in run_countihc("calibrate", sheet, "--out", "calibration", cwd=tmp_path)
    calibration = read_tiles(offline_page, tmp_path / "calibration/calibration.html")
    assert offline_page.inner_text(".verdict.doubt h3").endswith("but with errors of up to 14.4 points")
    _, interval, _ = read_tiles(offline_page, evaluate_labels(sheet, tmp_path / "evaluation"))["Score error"]
    assert f"Before: 9.2 ({interval})" in calibration["Score error"]

    images = {"ki67-breast/images/b01.jpg": 0.65, "ki67-other-lab/images/o2.jpg": 0.25}
    lines = [f"{shared / 'data' / image},{mpp},ki67,20" for image, mpp in images.items()]
    (tmp_path / "sheet.csv").write_text("\n".join(["path,mpp,marker,reference", *lines]))
    run_countihc("calibrate", "sheet.csv", "--settings", "calibration/settings.yaml", "--out", "again", cwd=tmp_path)
    reasons = read_result_table(tmp_path / "again").reason.fillna("")
    assert reasons.str.contains("unlike that of the calibration").to_dict() == {"b01": True, "o2": False}
    assert pd.read_parquet(tmp_path / "again/calibration.parquet").not_used.isna().all()


def test_pooled_hotspot_and_her2_grades(tmp_path):
    lines = ["path,mpp,marker,model,case_id,reference"]
    for index, positive_fraction in enumerate([0, 0, 0, 0, 0.35, 0.35]):
        simulation = simulate_slide((260, 260), [TissueDisc(130, 130, 200, positive_fraction, 0.1)], mpp=1, seed=index)
        cv2.imwrite(str(tmp_path / f"{index}.png"), simulation.pixels[..., ::-1])
        lines.append(f"{index}.png,1,ki67_net,,net,")
    for name, positive_fraction, grade in (("none", 0, "0"), ("rings", 0.8, "2+")):
        simulation = simulate_slide((300, 300), [TissueDisc(150, 150, 220, positive_fraction, 0.1)], pattern="membrane")
        cv2.imwrite(str(tmp_path / f"{name}.png"), simulation.pixels[..., ::-1])
        lines.append(f"{name}.png,0.5,HER2,membrane,,{grade}")
    (tmp_path / "sheet.csv").write_text("\n".join(lines))
    run_countihc(*SCORE_ARGUMENTS, cwd=tmp_path)
    case = read_result_table(tmp_path / "out", "cases", "case_id").loc["net"]
    assert case.category == "G3"
    assert case.score < 20
    assert case.hotspot_score == pytest.approx(35, abs=5)
    assert read_result_table(tmp_path / "out").category[["none", "rings"]].tolist() == ["0", "2+"]
    assert read_result_table(tmp_path / "out", "agreement", "marker").kappa["her2"] == 1
