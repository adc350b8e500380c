"""A passing fault never costs a stored result, and a stored result is checked before it is trusted."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
import tifffile
from helpers import (
    ROOT,
    SCORE_ARGUMENTS,
    SHEET_TEXT,
    list_executed_jobs,
    parse_scoring_jobs,
    read_directory_contents,
    read_result_table,
    run_countihc,
    run_process,
    run_snakemake,
    write_json,
)

from countihc import api
from countihc.models.card import find_model
from countihc.simulation import TissueDisc, make_box_feature, simulate_slide


def test_unavailable_slides_rescored(working_directory):
    before, stored = (
        read_result_table(working_directory / "out"),
        read_directory_contents(working_directory / "out/slides"),
    )
    (working_directory / "scans").rename("elsewhere")
    assert "away" in run_countihc(*SCORE_ARGUMENTS, "--", "--forcerun", "report")
    rescored_slides = read_result_table(working_directory / "out")
    assert rescored_slides.score.equals(before.score) and rescored_slides["flags"].str.contains("file_away").all()
    assert read_directory_contents(working_directory / "out/slides") == stored

    write_json(working_directory / "a.geojson", make_box_feature((0, 0, 800, 800)))
    run_countihc(*SCORE_ARGUMENTS, "--", "--config", "inference={tile_px: 512}")
    assert list_executed_jobs(working_directory / "out") == {"score a", "fields a"}
    assert (
        read_result_table(working_directory / "out").cells["a"] > before.cells["a"]
        and read_result_table(working_directory / "out").cells["b"] == before.cells["b"]
    )
    assert set(read_result_table(working_directory / "out").status) == {
        "needs_review"
    }  # They were tiled with another setting.

    (working_directory / "elsewhere").rename("scans")
    run_countihc(*SCORE_ARGUMENTS, "--reset")
    assert list_executed_jobs(working_directory / "out") == {"fields a"} and set(
        read_result_table(working_directory / "out").status
    ) == {"ok"}


def test_unavailable_model_keeps_counts(working_directory):
    stored = read_directory_contents(working_directory / "out/slides")
    (working_directory / "sheet.csv").write_text(SHEET_TEXT.replace("b.svs,ki67,,,", "b.svs,ki67,,unmounted/model,"))
    run_countihc(*SCORE_ARGUMENTS)
    assert (
        read_result_table(working_directory / "out").status["b"] == "no_model"
        and read_directory_contents(working_directory / "out/slides") == stored
    )


def test_missing_shard_rebuilt(working_directory):
    before = read_result_table(working_directory / "out")
    (shard,) = (working_directory / "out/slides/b/density").rglob("c.*")
    shard.unlink()
    with pytest.raises(api.InputError, match="damaged"):
        api.load_results("out").density("b")
    run_countihc(*SCORE_ARGUMENTS, "--", "--forcerun", "score")
    assert read_result_table(working_directory / "out").equals(before)
    assert api.load_results("out").density("b")[:].sum() == before.cells["b"]


def test_corrupt_files_rebuilt_once(working_directory):
    before, out = read_directory_contents(working_directory / "out/slides"), working_directory / "out"
    (out / "slides/a/overview.jpg").unlink()
    cells, page = out / "slides/b/cells.parquet", out / "report.html"
    for path in (cells, page):
        stat = path.stat()
        path.write_bytes(path.read_bytes()[:100].ljust(stat.st_size))
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    run_countihc(*SCORE_ARGUMENTS)
    assert list_executed_jobs(working_directory / "out") == {
        "tile a",
        "infer a",
        "score a",
        "fields a",
        "score b",
        "fields b",
    }
    assert read_directory_contents(out / "slides") == before and page.read_text().endswith("</html>\n")
    assert "Nothing to be done" in run_countihc(*SCORE_ARGUMENTS, "--", "-n")


def test_same_size_and_mtime_rescored(tmp_path):
    command, scores = ("score", "a.tif", "--marker", "ki67", "--mpp", 1, "--out", "out"), []
    for fraction in (0.1, 0.6):
        tifffile.imwrite(
            tmp_path / "a.tif", simulate_slide((400, 400), [TissueDisc(200, 200, 180, fraction)], mpp=1).pixels
        )
        os.utime(tmp_path / "a.tif", (1e9, 1e9))
        run_countihc(*command, cwd=tmp_path)
        scores.append(read_result_table(tmp_path / "out").score["a"])
    assert scores == pytest.approx([10, 60], abs=6)


def test_inputs_snapshot(working_directory):
    before = read_result_table(working_directory / "out")
    shutil.rmtree("out")
    with subprocess.Popen([sys.executable, "-m", "countihc", *SCORE_ARGUMENTS, "--cores", "1"]) as first:
        while first.poll() is None and not list(working_directory.glob("out/logs/tile/*")):
            time.sleep(0.002)
        write_json(working_directory / "a.geojson", make_box_feature((0, 0, 800, 800)))
        (working_directory / "sheet.csv").write_text(SHEET_TEXT.replace("b.svs", "c.svs"))
    assert first.returncode == 0 and read_result_table(working_directory / "out").equals(before)


def test_concurrent_runs(working_directory):
    for name in range(21):
        shutil.copy("scans/a.svs", f"{name}.svs")
    others = ("score", *(f"{name}.svs" for name in range(21)), "--marker", "pdl1", "--out", "out", "--", "-n")
    with subprocess.Popen([sys.executable, "-m", "countihc", *SCORE_ARGUMENTS, "--", "--forceall"]) as first:
        while first.poll() is None and not list(working_directory.glob("out/logs/tile/*")):
            time.sleep(0.002)
        first.send_signal(signal.SIGSTOP)  # Stopped, it holds the lock for as long as the test needs.
        try:
            direct = ("-c1", "--config", "slides=scans/c.svs", "marker=ki67", "results=out")
            assert "Another run is using" in run_snakemake(*direct, cwd=working_directory, status=2)
            second = subprocess.Popen([sys.executable, "-m", "countihc", *others], stderr=subprocess.PIPE, text=True)
            assert "Waiting for another run" in second.stderr.readline()
        finally:
            first.send_signal(signal.SIGCONT)
    second.communicate()
    assert (first.returncode, second.returncode) == (0, 0) and read_result_table(
        working_directory / "out"
    ).status.tolist() == [
        "ok",
        "ok",
    ]


def test_decision_invalidated_with_result(working_directory):
    rows = "path,marker,review\nscans/b.svs,ki67,{}\n".format
    strict = ("--", "--config", "markers={ki67: {pattern: membrane, model: membrane}}")  # So the stain is in doubt.
    (working_directory / "sheet.csv").write_text(rows("accept"))
    run_countihc(*SCORE_ARGUMENTS, *strict)
    row = read_result_table(working_directory / "out").loc["b"]
    assert row.status == "needs_review" and pd.isna(row.review) and "within the nuclei" in row.reason

    (working_directory / "sheet.csv").write_text(rows(row.reason.split("`")[-4]))
    run_countihc(*SCORE_ARGUMENTS, *strict)
    row = read_result_table(working_directory / "out").loc["b"]
    assert (row.status, row.review) == ("ok", "accept") and "within the nuclei" in row.accepted_despite

    shutil.copy("scans/c.svs", "scans/b.svs")
    run_countihc(*SCORE_ARGUMENTS, *strict)
    assert read_result_table(working_directory / "out").status["b"] == "needs_review"


def test_moved_paths_rerun_nothing(working_directory):
    shutil.copytree(find_model("nuclear"), "moved-model")
    (working_directory / "scans").rename("moved")
    (working_directory / "sheet.csv").write_text(SHEET_TEXT.replace("scans/", "moved/"))
    (working_directory / "out").rename("moved-out")
    for name in ("countihc", "workflow", "config", "envs", "profiles", "Snakefile"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, working_directory / "install" / name)
    second = os.environ | {"PYTHONPATH": str(working_directory / "install")}
    command = ("score", "sheet.csv", "--model", "moved-model", "--out", "moved-out", "--", "-n")
    assert parse_scoring_jobs(run_countihc(*command, env=second)) == set()

    with (working_directory / "install/countihc/scoring/hotspot.py").open("a") as source:
        source.write("# A later release.\n")
    assert parse_scoring_jobs(run_countihc(*command, env=second)) == set()


def test_snakemake_config_after_cli(working_directory):
    run_snakemake(
        "-c1",
        "--directory",
        "out",
        "--config",
        f"slides={working_directory}/scans/c.svs",
        "marker=ki67",
        "results=.",
        cwd=working_directory,
    )
    assert read_result_table(working_directory / "out").index.tolist() == ["a", "b", "c"]


def test_provenance_of_stored_counts(working_directory):
    provenance = api.load_results("out").provenance["versions"]
    (upgrade := working_directory / "site/zarr-99.0.dist-info").mkdir(parents=True)
    (upgrade / "METADATA").write_text("Metadata-Version: 2.1\nName: zarr\nVersion: 99.0\n")
    upgraded = os.environ | {"PYTHONPATH": f"{working_directory}/site:{ROOT}"}
    run_countihc(*SCORE_ARGUMENTS, "--", "--forcerun", "report", env=upgraded)
    assert api.load_results("out").provenance["versions"] == provenance
    run_countihc(*SCORE_ARGUMENTS, "--", "--forcerun", "slides/b/tile.json", env=upgraded)
    assert read_result_table(working_directory / "out").software.str.contains("zarr 99.0").tolist() == [False, True]


def test_torch_runner(working_directory):
    before = read_result_table(working_directory / "out")
    run_countihc(*SCORE_ARGUMENTS, "--", "--config", "inference={device: torch-cpu}")
    after = read_result_table(working_directory / "out")
    assert after.runtime.str.startswith("torch").all()
    assert after.cells.tolist() == pytest.approx(before.cells.tolist(), rel=0.02)


@pytest.mark.skipif(not shutil.which("cc"), reason="A C compiler makes the stand-in for a GPU's driver.")
def test_unusable_gpu_falls_back_to_cpu(working_directory):
    before = read_result_table(working_directory / "out")
    run_process("cc", "-shared", "-o", "libcuda.so.1", "-x", "c", "-", input="int cuInit(int flags) { return 0; }")
    run_countihc(
        *SCORE_ARGUMENTS,
        "--",
        "--forcerun",
        "slides/b/infer.json",
        env=os.environ | {"LD_LIBRARY_PATH": str(working_directory)},
    )
    assert read_result_table(working_directory / "out").equals(before)
    assert "Scoring on the CPU" in (working_directory / "out/logs/infer/b.log").read_text()


def test_full_disk(working_directory):
    (working_directory / "small").mkdir()
    mount = "mount -t tmpfs -o size=20m tmpfs small"
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*isolated, mount]).returncode:
        pytest.skip("A small file system cannot be mounted here.")
    fill = "cp -a out small/ && (head -c 20M /dev/zero > small/filler; truncate -s -24K small/filler)"
    score = f"{sys.executable} -m countihc score sheet.csv scans/c.svs --marker ki67 --out small/out"
    log_text = run_process(
        *isolated, f"{mount} && {fill}; {score}; status=$?; cp -a small/out after; exit $status", status=1
    )
    assert "disk is full" in log_text and "Traceback" not in log_text
    assert read_directory_contents(working_directory / "after/slides/b") == read_directory_contents(
        working_directory / "out/slides/b"
    )
    assert (
        read_result_table(working_directory / "after")
        .score[["a", "b"]]
        .equals(read_result_table(working_directory / "out").score)
    )


def test_unwritable_home(working_directory):
    environment = {name: value for name, value in os.environ.items() if name != "XDG_CACHE_HOME"}
    log_text = run_countihc(*SCORE_ARGUMENTS, env=environment | {"HOME": str(working_directory / "sheet.csv")})
    assert "check HOME" in log_text and "2 ok" in log_text


def test_newer_record_rejected(working_directory):
    record = working_directory / "out/slides/b/tile.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    assert "upgrade it" in run_countihc(*SCORE_ARGUMENTS, status=2) and "99" in record.read_text()
