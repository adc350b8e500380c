import shutil

import pytest
from helpers import SCORE_ARGUMENTS, SHEET_TEXT, run_countihc, write_json, write_simulated_slide

from countihc.simulation import make_box_feature

SLOWEST_FILES = ("test_training.py", "test_slurm.py")


def pytest_collection_modifyitems(items):
    """Schedule the slowest files first, to balance the load across workers."""
    items.sort(key=lambda item: (item.path.name not in SLOWEST_FILES, item.path.parent.name != "workflow"))


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished") / "work"
    (directory / "scans").mkdir(parents=True)
    for seed, name in enumerate("abc"):
        write_simulated_slide(directory / f"scans/{name}.svs", seed=seed)
    write_json(directory / "a.geojson", make_box_feature((0, 0, 500, 800)))
    (directory / "sheet.csv").write_text(SHEET_TEXT)
    run_countihc(*SCORE_ARGUMENTS, cwd=directory)
    return directory, shutil.copytree(directory, directory.with_name("saved"))


@pytest.fixture
def working_directory(finished, monkeypatch):
    """The working directory of a finished run of two slides, `a` with an annotation and `b` without."""
    shutil.rmtree(finished[0])
    shutil.copytree(finished[1], finished[0])
    monkeypatch.chdir(finished[0])
    return finished[0]
