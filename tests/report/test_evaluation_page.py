"""The evaluation page: its validation summary, and its worst images in a real browser."""

import math
import shutil

import pandas as pd
import pytest
from playwright.sync_api import expect

from countihc.config.training import LabelSet
from countihc.models.card import find_model
from countihc.report.evaluate import evaluate_model
from countihc.report.validation_summary import assess_validation


@pytest.mark.parametrize(
    ("cases", "overrides", "headline"),
    [
        (12, {}, "Its scores agree with the marked cells"),
        (12, {"simulated": True}, "No evidence about real tissue"),
        (12, {"trained": True}, "These results may flatter the model"),
        (12, {"index_mae": math.nan}, "Only the counts were checked"),
        (12, {"bias": -9}, "Do not rely on its scores for images like these"),
        (12, {"icc": 0.5}, "Do not rely on its scores for images like these"),
        (2, {"icc": math.nan}, "Too few cases to rely on it"),
    ],
)
def test_validation_headline(cases, overrides, headline):
    images = pd.DataFrame({"case": range(cases), "true_score": 20.0, "simulated": "simulated" in overrides})
    metrics = {"index_mae": 2, "worst_error": 5, "bias": 1, "icc": 0.97} | overrides
    assert assess_validation(images, metrics, may_be_trained_on="trained" in overrides).headline == headline


def assess_with_worst_error(worst_error):
    images = pd.DataFrame({"case": range(12), "true_score": 20.0, "simulated": False})
    metrics = {"index_mae": 2, "worst_error": worst_error, "bias": 1, "icc": 0.97}
    return assess_validation(images, metrics, may_be_trained_on=False)


@pytest.mark.parametrize(("worst_error", "expected"), [(10, "good"), (14.4, "doubt")])
def test_validation_tone_by_worst_error(worst_error, expected):
    assert assess_with_worst_error(worst_error).tone == expected


def test_validation_states_worst_error():
    assert "The worst error is 6.3 points." in assess_with_worst_error(6.3).reason


def test_page_redacts_directories(labels, tmp_path):
    directories = [tmp_path / "cohort-Doe" / name for name in ("John Smith", "Ann Jones", "Eva Brown")]
    for index, directory in enumerate(directories):
        directory.mkdir(parents=True)
        for suffix in ("png", "csv"):
            shutil.copy(labels.with_name(f"{index}.{suffix}"), directory / f"field.{suffix}")
    (directories[2] / "field.png").write_text("not an image")
    sheet = pd.DataFrame({"image": [f"{directory.name}/field.png" for directory in directories]})
    sheet = sheet.assign(points=[directory / "field.csv" for directory in directories], mpp=0.5, source=directories)
    sheet.to_csv(tmp_path / "cohort-Doe/labels.csv", index=False)
    options = {"split": None, "by": ["source"], "marker": None, "threads": 1}
    label_sets = [LabelSet(path=str(tmp_path / "cohort-Doe/labels.csv"))]
    evaluate_model(model=find_model("nuclear"), labels=label_sets, page_path=tmp_path / "evaluation.html", **options)
    html = (tmp_path / "evaluation.html").read_text()
    names = (tmp_path.name, "cohort-Doe", *(directory.name for directory in directories))
    assert [name for name in names if name in html] == []
    assert "field.png (2)" in html


def test_page_shows_worst_image(labels, offline_page, tmp_path):
    sheet = pd.read_csv(labels)[["image", "points", "mpp"]].assign(case=list("abcd"), site="<img src=x>")
    for column in ("image", "points"):
        sheet[column] = [str(labels.with_name(name)) for name in sheet[column]]
    swapped = pd.read_csv(sheet.points[2]).replace({"positive": "negative", "negative": "positive"})
    swapped.to_csv(tmp_path / "swapped.csv", index=False)
    sheet.loc[2, "points"] = "swapped.csv"
    sheet.to_csv(tmp_path / "labels.csv", index=False)
    options = {"labels": [LabelSet(path=str(tmp_path / "labels.csv"))], "split": None, "by": ["site"], "marker": None}
    evaluate_model(model=find_model("nuclear"), page_path=tmp_path / "evaluation.html", threads=1, **options)

    page, images = offline_page, pd.read_parquet(tmp_path / "images.parquet")
    page.goto((tmp_path / "evaluation.html").as_uri())
    expect(page.locator(".verdict h3")).to_have_text("Do not rely on its scores for images like these")
    errors = (images.score - images.true_score).abs()
    expect(page.locator(".findings")).to_contain_text(f"{errors.mean():.1f} points on average, and by {errors[2]:.1f}")
    expect(page.locator("td.name")).to_have_text("<img src=x>")
    page.locator(".plot a", has_text="2.png").first.click()
    expect(page.locator("#worst-0 h3")).to_have_text("2.png")
    expect(page.locator("#worst-0 h3")).to_be_in_viewport()
    row = images.loc[2]
    for panel, cell_count in zip(page.locator("#worst-0 .field").all(), (row.true_cells, row.cells), strict=True):
        assert panel.locator(".positive, .negative").count() == cell_count
        assert panel.locator(".unmatched").count() == cell_count - row.matched
