"""Review belongs to a slide's content and marker, and a signature to the doubts that its signer saw."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import SCORE_ARGUMENTS, SHEET_TEXT, parse_scoring_jobs, read_result_table, run_countihc

from countihc.report.build import read_slide_results
from countihc.review.edits import SetOverride, SignDecision
from countihc.review.event_log import EventLog
from countihc.study.run_plan import read_run_plan


def store_change(slug, change):
    request = read_run_plan(Path("out")).slides[slug]
    return EventLog(Path("out"), request.review_name).add(change, reviewer="Ann", input_hash=request.input_hash)


def sign_slide(slug, verdict="accept"):
    slides = read_slide_results(Path("out"), read_run_plan(Path("out")))
    presented = next(slide for slide in slides if slide.request.entry.slug == slug).presentation
    return store_change(slug, SignDecision(verdict=verdict, code=presented.result.code, doubts=presented.finding_keys))


def score_sheet(text, *options):
    Path("sheet.csv").write_text(text)
    output = run_countihc(*SCORE_ARGUMENTS, *options)
    return read_result_table(Path("out")), output


def test_review_follows_renamed_and_swapped_ids(working_directory):
    sign_slide("a", "reject")
    store_change("b", SetOverride(setting="threshold", value=0.5))
    sheet = "path,marker,regions,slide_id\nscans/a.svs,ki67,a.geojson,{}\nscans/b.svs,ki67,,{}\n".format
    for first, second in (("P-001", "b"), ("b", "P-001")):
        slides, _ = score_sheet(sheet(first, second))
        assert slides.status.to_dict() == {first: "rejected", second: "ok"}
        assert slides.threshold.dropna().to_dict() == {second: 0.5}


def test_missing_file_has_no_score(working_directory):
    sign_slide("b")
    before, _ = score_sheet(SHEET_TEXT)
    slides, output = score_sheet("path,marker,slide_id\nscans/other-patient.svs,ki67,b\n")
    assert slides.status["b"] == "unreadable"
    assert slides.loc["b", ["score", "cells", "reviewer"]].isna().all()
    assert "review/slides/b (of b, ki67)" in output
    assert score_sheet(SHEET_TEXT)[0].equals(before)


def test_replaced_file_has_no_review(working_directory):
    store_change("b", SetOverride(setting="threshold", value=0.5))
    sign_slide("b")
    shutil.copy("scans/c.svs", "scans/b.svs")
    slides, output = score_sheet(SHEET_TEXT)
    assert slides.loc["b", ["threshold", "review", "reviewer"]].isna().all()
    assert "matches no row" in output


def test_marker_change_invalidates_signature(working_directory):
    sign_slide("a")
    sheet = SHEET_TEXT.replace("b.svs,ki67,,,", "b.svs,ki67,,,accept")
    assert score_sheet(sheet)[0].review.tolist() == ["accept", "accept"]
    slides, _ = score_sheet(sheet.replace("ki67", "er"))
    assert slides.status.tolist() == ["needs_review", "needs_review"]
    assert slides["flags"].str.contains("review_lapsed").all()


def test_signature_excludes_later_findings(working_directory):
    sheet = "path,marker,regions,model,review\nscans/a.svs,er,,{0},\nscans/b.svs,er,,{0},{1}\n".format
    for decision in ("", "accept"):
        score_sheet(sheet("nuclear", decision))
    sign_slide("a")
    slides, _ = score_sheet(sheet("", "accept"))
    assert slides.status.tolist() == ["needs_review", "needs_review"]
    assert slides.reason.str.contains("accepted before that doubt arose").all()
    slides, _ = score_sheet(sheet("", slides.reason["b"].split("`")[-4]))
    assert slides.status.tolist() == ["needs_review", "ok"]


def test_review_follows_copied_large_file(working_directory):
    with Path("scans/b.svs").open("ab") as stream:
        stream.truncate(17_000_000)
    score_sheet(SHEET_TEXT)
    sign_slide("b")
    os.utime(shutil.copy("scans/b.svs", "copy.svs"), (1e9, 1e9))
    slides, _ = score_sheet("path,marker,slide_id\ncopy.svs,ki67,b\nscans/b.svs,ki67,twin\n")
    assert slides.reviewer.tolist() == ["Ann", "Ann"]

    os.utime("copy.svs")
    assert "tile b" in parse_scoring_jobs(run_countihc(*SCORE_ARGUMENTS, "--", "-n"))


@pytest.mark.parametrize("scope", ["slides/b", "cohort"])
def test_deleted_event_reported(working_directory, scope):
    choice = SetOverride(setting="threshold", value=0.5, marker="ki67" if scope == "cohort" else None)
    action = (
        EventLog(working_directory / "out").add(choice, reviewer="Ann")
        if scope == "cohort"
        else store_change("b", choice)
    )
    _, output = score_sheet(SHEET_TEXT, "--threshold", 0.3)
    assert "The threshold 0.5 that was set in the viewer applies to" in output
    (working_directory / "out/review" / scope / f"{action.id}.json").unlink()
    slides, output = score_sheet(SHEET_TEXT)
    assert slides.status["b"] == "needs_review"
    assert action.id in slides.reason["b"]
    assert action.id in output
    sign_slide("b")
    assert not pd.isna(score_sheet(SHEET_TEXT)[0].score["b"])
