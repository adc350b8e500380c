"""Kill `countihc score` at twenty random times, and compare each resumed run with an uninterrupted one.

python benchmarks/kills.py WORK
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

from countihc.simulation import TissueDisc, simulate_slide, write_slide

working_directory = Path(sys.argv[1])
(working_directory / "slides").mkdir(parents=True, exist_ok=True)
write_slide(
    working_directory / "slides/good.svs", simulate_slide((600, 600), [TissueDisc(300, 300, 280, 0.3)]).pixels, 0.5
)
(working_directory / "slides/bad.svs").write_bytes((working_directory / "slides/good.svs").read_bytes()[:40_000])
command = [
    sys.executable,
    "-m",
    "countihc",
    "score",
    working_directory / "slides",
    "--marker",
    "ki67",
    "--out",
    working_directory / "out",
]


def run_to_completion() -> list[pd.DataFrame]:
    subprocess.run(command, check=True, capture_output=True)
    tables = [
        pd.read_parquet(working_directory / f"out/{name}.parquet")
        for name in ("slides", "cases", "regions", "slides/good/cells")
    ]
    shutil.rmtree(working_directory / "out")
    return tables


start_time = time.monotonic()
expected_tables, duration_s = run_to_completion(), time.monotonic() - start_time
rng, kill_count, match_count = random.Random(0), 0, 0
while kill_count < 20:
    with subprocess.Popen(
        command, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        time.sleep(rng.uniform(0, duration_s))
        if is_killed := process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    is_match = all(
        actual.equals(expected) for actual, expected in zip(run_to_completion(), expected_tables, strict=True)
    )
    kill_count, match_count = kill_count + is_killed, match_count + (is_killed and is_match)
print(f"{match_count} of {kill_count} killed runs ended in the tables of an unbroken run.")
sys.exit(match_count != kill_count)
