import json
import os
import shlex
import subprocess
import time
from contextlib import suppress

import psutil
import pytest
from helpers import run_process

from countihc.orchestration.worker_pool import start_server
from countihc.steps.runner import format_step_command

COMMAND = shlex.split(
    f"{format_step_command()} fields --slide a.svs --content-hash '' --mpp '' --origin bounds --qupath-cells points "
    """--export-name qupath.geojson --directory . --threads 1 --job '{"key": "0", "code": "v1"}'"""
)
EMPTY_RECORD = '{"format_version": 2, "status": "no_tissue", "steps": {}}'


def list_live_workers(server):
    workers = []
    for worker in server.children():
        with suppress(psutil.NoSuchProcess):
            if worker.status() != psutil.STATUS_ZOMBIE:
                workers.append(worker)
    return workers


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def server():
    other_children = set(psutil.Process().children())
    socket_path = start_server()
    (process,) = set(psutil.Process().children()) - other_children
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COUNTIHC_POOL_SOCKET", socket_path)
        patch.setenv("COUNTIHC_POOL_RULES", "fields")
        yield process


@pytest.fixture
def record(tmp_path, monkeypatch):
    """The path of the step's input record. As a FIFO, it blocks the step."""
    monkeypatch.chdir(tmp_path)
    return tmp_path / "score.json"


def test_job_crash(server, record):
    assert "FileNotFoundError" in run_process(*COMMAND, status=1)


def test_job_input_error(server, record):
    record.write_text('{"format_version": 99}')
    assert "format version 99" in run_process(*COMMAND, status=2)


def test_worker_reuse(server, record):
    record.write_text(EMPTY_RECORD)
    run_process(*COMMAND)
    workers = list_live_workers(server)
    run_process(*COMMAND)
    (worker,) = list_live_workers(server)
    assert worker in workers
    assert json.loads(record.with_name("fields.json").read_text())["status"] == "no_tissue"


def test_killed_worker(server, record):
    os.mkfifo(record)
    with subprocess.Popen(COMMAND) as client, record.open("w"):
        for worker in list_live_workers(server):
            worker.kill()
        assert client.wait() == 1


def test_killed_client(server, record):
    os.mkfifo(record)
    with subprocess.Popen(COMMAND) as client, record.open("w"):
        client.kill()
        wait_until(lambda: not list_live_workers(server))


def test_job_without_pool(record, monkeypatch):
    monkeypatch.delenv("COUNTIHC_POOL_RULES", raising=False)
    record.write_text(EMPTY_RECORD)
    run_process(*COMMAND)
    assert json.loads(record.with_name("fields.json").read_text())["status"] == "no_tissue"
