"""The documented command against a real Slurm, in a network namespace that holds only the loopback device."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, read_result_table, run_countihc, run_process, write_simulated_slide

from countihc.models.card import read_card

SLURM_CONFIG = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
MinJobAge=43200
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 CPUs=32 RealMemory=64000
PartitionName=main Nodes=n1 Default=YES MaxTime=INFINITE State=UP
"""
DOCUMENTED_COMMAND = ("snakemake", "--cores", "32", "--profile", "slurm")


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="module")
def cluster_prefix(tmp_path_factory):
    """The argument prefix that runs a command inside the cluster."""
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip"))):
        pytest.skip("This needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.")
    directory, namespace = tmp_path_factory.mktemp("slurm"), f"countihc-{os.getpid()}"
    (directory / "slurm.conf").write_text(
        SLURM_CONFIG.format(host=socket.gethostname().split(".")[0], directory=directory)
    )
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Version 2 would ask systemd for a scope.
    (directory / "munge.key").write_bytes(os.urandom(64))
    (directory / "munge.key").chmod(0o600)
    # The job step plugin strips SLURM_CONF.
    (directory / "srun").write_text(f'#!/bin/sh\nSLURM_CONF={directory}/slurm.conf exec {shutil.which("srun")} "$@"\n')
    (directory / "srun").chmod(0o755)
    path_assignment = f"PATH={directory}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    prefix = ["nsenter", f"--net=/run/netns/{namespace}", "env", f"SLURM_CONF={directory}/slurm.conf", path_assignment]
    run_process("ip", "netns", "add", namespace)
    daemons = []
    try:
        run_process(*prefix, "sh", "-c", "ip link set lo up && ip addr add 127.0.0.2/8 dev lo")
        munge_options = [
            f"--{name}={directory}/munge.{name.removesuffix('-file')}"
            for name in ("socket", "key-file", "pid-file", "seed-file")
        ]
        with (directory / "log").open("w") as log:
            for daemon in (
                ["munged", "--foreground", "--force", *munge_options],
                ["slurmctld", "-D"],
                ["slurmd", "-D", "-N", "n1"],
            ):
                daemons.append(subprocess.Popen([*prefix, *daemon], stdout=log, stderr=log))
                wait_until((directory / "munge.socket").exists)
        wait_until(
            lambda: daemons[-1].poll() or b"idle" in subprocess.run([*prefix, "sinfo"], capture_output=True).stdout
        )
        assert daemons[-1].poll() is None, (directory / "log").read_text()
        yield prefix
    finally:
        subprocess.run([*prefix, "scancel", "--user=root"])
        for process in daemons:
            process.kill()
        run_process("ip", "netns", "delete", namespace)


@pytest.fixture
def clone(tmp_path):
    for name in ("Snakefile", "workflow", "config", "envs", "slurm", "profiles"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    # This cluster keeps no accounts, so `sacct` would hang.
    with (tmp_path / "profiles/default/config.yaml").open("a") as profile_file:
        profile_file.write("slurm-status-command: squeue\nslurm-no-account: true\nseconds-between-status-checks: 1\n")
        profile_file.write("slurm-init-seconds-before-status-checks: 1\n")
    return tmp_path


def test_slurm_scoring_matches_local(cluster_prefix, clone, slide):
    write_simulated_slide(clone / "b.svs")
    (clone / "bad.svs").write_bytes(slide[0].read_bytes()[:50_000])
    (clone / "cohort.csv").write_text(
        f'path,slide_id,marker\n{slide[0]},"$(touch hacked), a",ki67\nb.svs,,ki67\nbad.svs,,ki67\n'
    )
    run_process(*cluster_prefix, *DOCUMENTED_COMMAND, "--config", "slides=cohort.csv", "results=out", cwd=clone)
    run_countihc("score", "cohort.csv", "--out", "local", cwd=clone)
    assert read_result_table(clone / "out").status.tolist() == ["ok", "ok", "unreadable"]
    assert read_result_table(clone / "out").equals(read_result_table(clone / "local"))
    assert not list(clone.rglob("hacked"))
    assert (
        run_process(*cluster_prefix, "squeue", "--noheader", "--states=all", "--format=%T").split() == ["COMPLETED"] * 3
    )


def test_slurm_training_resumes_after_cancel(cluster_prefix, clone, labels):
    stage = {"steps": 150, "batch": 2, "crop_px": 64, "save_every_s": 1}
    (clone / "training.yaml").write_text(
        json.dumps({"train": {"labels": [str(labels)], "start_from": "nuclear", "finetune": stage}})
    )
    command = [
        *cluster_prefix,
        *DOCUMENTED_COMMAND,
        "train",
        "--configfile",
        "training.yaml",
        "--set-threads",
        "finetune=1",
    ]
    with (
        (clone / "output.log").open("w") as output_file,
        subprocess.Popen(command, cwd=clone, stdout=output_file, stderr=output_file) as process,
    ):
        wait_until(lambda: process.poll() is not None or list(clone.glob("results/training/finetune/*/state.pt")))
        run_process(*cluster_prefix, "scancel", "--user=root")
    assert process.returncode == 0, (clone / "output.log").read_text()
    assert "Resuming at step" in next(clone.glob("results/logs/finetune/*.log")).read_text()
    assert read_card(clone / "results/models/model").results["simulated"]["f1"] > 0.8
