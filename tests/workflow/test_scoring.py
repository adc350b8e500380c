"""The `countihc` command and the Snakefile, from slides to tables."""

import json
import os
import shutil
import sys
import zipfile

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
from helpers import (
    ROOT,
    corrupt_tile,
    read_result_table,
    run_countihc,
    run_process,
    run_snakemake,
    write_json,
    write_simulated_slide,
)

from countihc import api
from countihc.simulation import TissueDisc, make_box_feature, simulate_slide

HOSTILE_ID = "$(touch hacked); {x} 'é', <script>alert(1)</script>"


@pytest.fixture(scope="module")
def cohort(slide, tmp_path_factory):
    """One run over rows that succeed and fail in different ways, in directories with special characters."""
    directory = tmp_path_factory.mktemp("cohort") / "a {b} $c"
    directory.mkdir()
    shutil.copy(slide[0], directory / "good {1}.svs")
    corrupt_tile(shutil.copy(slide[0], directory / "damaged.svs"), row=4, column=4)
    write_simulated_slide(directory / "he.svs", pattern="he")
    write_simulated_slide(directory / "membrane.svs", pattern="membrane")
    write_json(
        directory / "halves.geojson", [make_box_feature((0, 0, 1100, 2000)), make_box_feature((1100, 0, 2400, 2000))]
    )
    write_json(directory / "small.geojson", [make_box_feature((1100, 900, 1200, 1000))])
    cores = [
        make_box_feature(
            (800 * index, 0, 800 * index + 800, 2000), objectType="tmaCore", name=f"A-{index}", isMissing=index == 2
        )
        for index in range(3)
    ]
    write_json(directory / "cores.geojson", cores)
    (directory / "map.csv").write_text("core,case_id\nA0,p0\nA1,p1\n")
    rows = {
        HOSTILE_ID: {"case_id": "007", "score": "=1+1", "site": "breast"},
        "=1+1": {"regions": "halves.geojson", "case_id": "007", "site": "breast"},
        "few": {"regions": "small.geojson"},
        "lost": {"regions": "absent.geojson"},
        "tma": {"regions": "cores.geojson", "core_map": "map.csv"},
        "rejected": {"review": "reject", "case_id": "007", "site": "breast"},
        "damaged": {"path": "damaged.svs"},
        "absent": {"path": "absent.svs"},
        "he-as-ki67": {"path": "he.svs"},
        "he": {"path": "he.svs", "marker": "H&E"},
        "membrane-as-ki67": {"path": "membrane.svs"},
        "accepted": {"path": "membrane.svs", "review": "Accept"},
        "pdl1": {"marker": "PD-L1"},
        "pdl1-nuclear": {"marker": "pdl1", "model": "nuclear"},
        "er-nuclear": {"marker": "er", "model": "nuclear"},
        "coarse": {"mpp": 4},
        "all": {"population": "All"},
        "net": {"marker": "ki67_net"},
    }
    sheet = pd.DataFrame({"path": "good {1}.svs", "slide_id": name} | row for name, row in rows.items())
    sheet.to_csv(directory / "sheet.csv", index=False)
    output = run_countihc("score", "sheet.csv", "--marker", "ki67", "--out", "out {2}", cwd=directory)
    return directory / "out {2}", output


def test_statuses(cohort):
    slides = read_result_table(cohort[0])
    assert slides.status.to_dict() == {
        **dict.fromkeys((HOSTILE_ID, "=1+1", "tma", "he", "accepted", "er-nuclear", "all", "net"), "ok"),
        **dict.fromkeys(("damaged", "absent"), "unreadable"),
        **dict.fromkeys(("he-as-ki67", "coarse"), "unsupported"),
        **{"pdl1": "needs_review", "pdl1-nuclear": "no_model"},
        **{"few": "too_few_cells", "lost": "bad_regions", "rejected": "rejected", "membrane-as-ki67": "needs_review"},
    }
    ok, counted = slides.status == "ok", slides.status.isin(["ok", "too_few_cells", "rejected", "needs_review"])
    assert slides.score.notna().equals(ok & (slides.marker != "he"))
    assert slides.reason.isna().equals(ok)
    assert slides.cells.notna().equals(counted)
    assert slides.hotspot_score[~ok].isna().all()
    assert slides.positive.isna()["he"]
    assert slides.cells_per_mm2["he"] > 2000
    assert not slides.validated["er-nuclear"]
    assert slides.category.isna()["er-nuclear"]
    assert not slides.validated["net"]
    assert slides.score_low.isna()["net"]
    assert slides.category["net"] == "G3"
    assert "8 ok" in cohort[1]
    assert not list(cohort[0].parent.rglob("hacked"))


def test_counts_agree_across_outputs(cohort, slide):
    results, row = api.load_results(cohort[0]), read_result_table(cohort[0]).loc[HOSTILE_ID]
    assert row.score == pytest.approx(100 * slide[1].positive.mean(), abs=2)
    assert row.cells == pytest.approx(len(slide[1].xy), rel=0.15)
    assert row.tissue_mm2 == pytest.approx(np.pi * 0.42**2, rel=0.08)
    assert row.score_low < row.score < row.score_high
    assert (row.category, row.sheet_score) == ("intermediate", "=1+1")
    cells = results.cells(HOSTILE_ID)
    assert cells["class"].value_counts().to_dict() == {"positive": row.positive, "negative": row.negative}
    assert results.density(HOSTILE_ID)[:].sum(axis=(1, 2)) == pytest.approx([row.positive, row.negative], abs=2)
    with api.open_slide(slide[0]) as opened_slide:
        assert api.count(opened_slide, model="nuclear").equals(cells)
    assert results.provenance["models"] == sorted(set(results.slides.model.dropna()))
    with pytest.raises(api.SlideError, match="damaged"):
        results.cells("damaged")


def test_population_selection(cohort):
    results, slides = api.load_results(cohort[0]), read_result_table(cohort[0])
    nuclei, row, all_row = results.nuclei(HOSTILE_ID), slides.loc[HOSTILE_ID], slides.loc["all"]
    assert (row.population, all_row.population) == ("tumour", "all")
    assert len(nuclei) == row.nuclei == all_row.cells > row.cells == nuclei.counted.sum()
    assert row.score_all == all_row.score == pytest.approx(100 * (nuclei["class"] == "positive").mean())
    assert nuclei.tumour[nuclei.counted].min() > nuclei.tumour[~nuclei.counted].max()
    assert results.density("all")[:].sum() == row.nuclei
    assert read_result_table(cohort[0], "regions").nuclei["=1+1"].sum() == row.nuclei
    assert read_result_table(cohort[0], "cases", "case_id").nuclei["007"] == row.nuclei


def test_region_sums_and_repeated_file(cohort):
    slides, regions, cases = (
        read_result_table(cohort[0]),
        read_result_table(cohort[0], "regions"),
        read_result_table(cohort[0], "cases", "case_id"),
    )
    assert regions.cells["=1+1"].sum() == regions.cells[HOSTILE_ID] == slides.cells[HOSTILE_ID]
    assert (cases.cells["007"], cases.slides_pooled["007"]) == (slides.cells[HOSTILE_ID], 1)
    assert "repeated_file" in cases["flags"]["007"]
    assert cases.site["007"] == "breast"
    assert cases.sheet_score.isna()["007"]
    assert "incomplete" in cases["flags"]["007"]
    assert regions.status["tma"].tolist() == ["ok", "ok", "no_tissue"]
    assert slides["flags"]["tma"] == "pooled_cores"
    assert slides.category.isna()["tma"]
    assert cases.cells[["p0", "p1"]].sum() == slides.cells["tma"]
    assert "tma" not in cases.index


def test_csv_formula_escaping(cohort):
    lines = (cohort[0] / "slides.csv").read_text()
    assert "\n'=1+1,007," in lines
    assert ",=1+1" not in lines


def test_geojson_and_zarr_formats(cohort):
    row = read_result_table(cohort[0]).loc[HOSTILE_ID]
    directory = cohort[0] / row.folder
    shapes = {}
    for feature in json.loads((directory / "qupath.geojson").read_text())["features"]:
        classification = feature["properties"]["classification"]
        assert len(classification["color"]) == 3
        shapes[classification.get("name") or classification["names"][1]] = shapely.from_geojson(
            json.dumps(feature["geometry"])
        )
    cells = pd.read_parquet(directory / "cells.parquet").query("`class` == 'positive'")
    assert shapely.get_coordinates(shapes["Positive"]) == pytest.approx(cells[["x", "y"]].to_numpy(), abs=0.06)
    assert shapes["Tissue"].area * 0.25e-6 == pytest.approx(row.tissue_mm2, rel=0.05)
    assert shapes["Hotspot"].centroid.x == pytest.approx(row.hotspot_x, abs=0.1)
    (image,) = json.loads((directory / "density/maps.ome.zarr/zarr.json").read_text())["attributes"]["ome"][
        "multiscales"
    ]
    assert image["datasets"][0]["coordinateTransformations"][0] == {"type": "scale", "scale": [1, 4, 4]}
    assert sum(path.is_file() for path in cohort[0].rglob("*")) <= 34 * len(read_result_table(cohort[0]))


def test_check_lists_problems(cohort):
    directory = cohort[0].parent
    (directory / "cut.svs").write_bytes((directory / "he.svs").read_bytes()[:30_000])
    (directory / "more.csv").write_text("path,marker\ncut.svs,ki67\nhe.svs,ki67\nx.svs,cd99\n")
    output = run_countihc("check", "sheet.csv", "more.csv", "--marker", "ki67", cwd=directory, status=2)
    expected = [
        "absent: unreadable",
        "cut: unreadable",
        "lost: bad_regions",
        "coarse: unsupported",
        "pdl1-nuclear: no_model",
    ]
    assert [
        message
        for message in (*expected, "the ID 'he'", "'cd99' is not", "rejected: duplicate")
        if message not in output
    ] == []
    assert "Problems: 0" in run_countihc("check", "he.svs", "--marker", "he", cwd=directory)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no marker"),
        (["--marker", "ki67", "--model", "nucelar"], "neither a bundled model"),
        (["--marker", "ki67", "--", "--config", "markr=1"], "did you mean marker"),
    ],
)
def test_invalid_arguments_exit_status(slide, tmp_path, arguments, message):
    output = run_countihc("score", slide[0], "--out", tmp_path, *arguments, status=2)
    assert message in output
    assert "Traceback" not in output


def test_mpp_conflict_and_reference_ranges(tmp_path):
    write_simulated_slide(tmp_path / os.fsdecode(b"caf\xe9.svs"))
    cv2.imwrite(
        str(tmp_path / "field.png"),
        simulate_slide((300, 300), [TissueDisc(150, 150, 200, 0.2)], mpp=0.8).pixels[..., ::-1],
    )
    write_simulated_slide(tmp_path / "fine.tif", mpp=0.8)
    (tmp_path / "read.csv").write_text("path,slide_id,mpp,reference\nfield.png,x,,10-25\nfine.tif,y,0.9,<5\n")
    output = run_countihc("score", ".", "read.csv", "--marker", "MIB-1", "--mpp", 0.8, "--out", "out", cwd=tmp_path)
    slides = read_result_table(tmp_path / "out")
    assert slides.status.to_dict() == {"caf\\xe9": "no_pixel_size"} | dict.fromkeys(("field", "fine", "x", "y"), "ok")
    assert "states 0.5 µm per pixel" in output
    assert slides.mpp["y"] == 0.9
    assert slides.reference_range[["x", "y"]].tolist() == ["10-25", "<5"]
    assert read_result_table(tmp_path / "out", "agreement", "marker").slides["ki67"] == 2


def test_cpu_scoring_omits_torch():
    steps = "countihc.steps.tile, countihc.steps.infer, countihc.steps.score, countihc.steps.fields"
    script = f"""import sys, {steps}, countihc.steps.report, countihc.steps.validate, countihc.orchestration.context
from countihc.models.card import find_model, read_card
countihc.steps.infer.load_runner(directory := find_model("nuclear"), read_card(directory), device="cpu")
print(*sys.modules)"""
    loaded = run_process(sys.executable, "-c", script).split()
    assert "onnxruntime" in loaded
    assert "torch" not in loaded


def test_demo_report_and_lint(tmp_path):
    run_snakemake("--cores", 2, cwd=tmp_path)
    slides = read_result_table(tmp_path / "results")
    ok = slides[slides.status == "ok"]
    assert slides.status.drop(ok.index).to_dict() == {
        "simulated-control-not-outlined": "needs_review",
        "simulated-glass": "no_tissue",
    }
    assert ((ok.score - ok.reference).abs() < ok.marker.map({"ki67": 2.5, "pdl1": 5})).all()
    hotspot = slides.loc["simulated-hotspot"]
    assert np.hypot(hotspot.hotspot_x - 1900, hotspot.hotspot_y - 1000) < 100
    assert hotspot.hotspot_score > 48
    assert read_result_table(tmp_path / "results", "regions", "kind").score["control"] == pytest.approx(90, abs=5)
    assert read_result_table(tmp_path / "results", "agreement", "marker").icc["ki67"] > 0.99
    run_snakemake("--report", "all.zip", cwd=tmp_path)
    assert any(name.endswith("slides.csv") for name in zipfile.ZipFile(tmp_path / "all.zip").namelist())
    assert "good condition" in run_snakemake("--lint", cwd=tmp_path)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_scores_offline(source, slide, tmp_path, monkeypatch):
    if source == "wheel":
        run_process(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    elif not (ROOT / ".git").exists():
        pytest.skip("This is not a clone.")
    package = next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")
    offline_options = ("--no-deps", "--no-index", "--no-build-isolation")
    run_process(sys.executable, "-m", "pip", "install", *offline_options, "--target", tmp_path / "site", package)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    isolation_prefix = ["unshare", "--map-root-user", "--net"] if shutil.which("unshare") else []
    run_process(
        *isolation_prefix,
        sys.executable,
        "-m",
        "countihc",
        "score",
        slide[0],
        "--marker",
        "ki67",
        "--out",
        "out",
        cwd=tmp_path,
    )
    assert read_result_table(tmp_path / "out").status.tolist() == ["ok"]
    assert str(tmp_path / "site/countihc/pipeline/Snakefile") in (tmp_path / "out/logs/snakemake.log").read_text()


def test_real_slide_results(shared, tmp_path):
    expected = {
        **dict.fromkeys(("ki67-hamamatsu.ome.tif", "ki67-olympus.ome.tif"), "ok"),
        **dict.fromkeys(("he-aperio.svs", "coarse.dcm", "fluorescence 2 (560).ndpi"), "unsupported"),
        **dict.fromkeys(("he-no-mpp.svs", "he-96dpi.tiff", "he-webp-wrong-mpp.tiff"), "no_pixel_size"),
        **dict.fromkeys(("header-only.vsi", "no-folder.mrxs"), "unreadable"),
        "membrane-biopsy.svs": "needs_review",
    }
    rows_with_mpp = [
        f"{shared / 'slides' / name},mpp-{name},he,0.5" for name in expected if expected[name] == "no_pixel_size"
    ]
    (tmp_path / "mpp.csv").write_text("\n".join(["path,slide_id,marker,mpp", *rows_with_mpp]))
    sheets = (shared / "data/ki67-cores/slides.csv", tmp_path / "mpp.csv")
    run_countihc(
        "score",
        *(shared / "slides" / name for name in expected),
        *sheets,
        "--marker",
        "ki67",
        "--out",
        tmp_path / "out",
    )
    slides, component_areas_mm2 = (
        read_result_table(tmp_path / "out"),
        read_result_table(tmp_path / "out", "regions").tissue_mm2["membrane-biopsy"],
    )
    assert slides.status.tolist() == [*expected.values(), *["ok"] * 8]
    assert slides.score["c07"] == pytest.approx(40, abs=4)  # The pathologist's score.
    assert abs(slides.score["ki67-hamamatsu"] - slides.score["ki67-olympus"]) < 4
    assert component_areas_mm2.between(0.02, 0.11).sum() == 5
    assert "Slidedat.ini" in slides.reason["no-folder"]
    assert "_header-only_" in slides.reason["header-only"]
