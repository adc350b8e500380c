"""Score a slide as it is, and with the CPU limited to AVX2: python benchmarks/avx2.py SLIDE [MODEL]

It needs a C compiler, and x86-64 Linux with the flag `cpuid_fault`. Each time is the best of three whole commands.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from countihc import api

REPEAT_COUNT = 3
# glibc selects its routines before LD_PRELOAD takes effect, so it needs a separate limit.
GLIBC_LIMIT = "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW,-AVX512DQ,-AVX512CD"
PRINT_FEATURES_SCRIPT = (
    "import cv2;"
    "names = [cv2.getHardwareFeatureName(index) for index in range(256) if cv2.checkHardwareSupport(index)];"
    "print(*(name for name in names if name in ('AVX2', 'AVX512F', 'AVX512VNNI')))"
)


def build_avx2_environment(build_directory: Path) -> dict[str, str]:
    """Compile the preload library in `build_directory`, and return an environment that limits processes to AVX2."""
    library = build_directory / "avx2.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
    return os.environ | {"LD_PRELOAD": str(library), "GLIBC_TUNABLES": GLIBC_LIMIT}


def time_scoring(slide: str, model: str, output_directory: Path, environment: dict[str, str]) -> tuple[float, int, int]:
    """Score `slide` with `model` in `environment`, and return the seconds, the cell count and the positive count."""
    command = [
        sys.executable,
        "-m",
        "countihc",
        "score",
        slide,
        "--marker",
        "ki67",
        "--model",
        model,
        "--out",
        output_directory,
    ]
    start_time = time.perf_counter()
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    elapsed_s, row = time.perf_counter() - start_time, api.load_results(output_directory).slides.iloc[0]
    return elapsed_s, int(row.cells), int(row.positive)


def main(slide: str, model: str = "nuclear") -> None:
    """Print both times and both counts."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        environments = [dict(os.environ), build_avx2_environment(Path(temporary_directory))]
        features = [
            subprocess.check_output([sys.executable, "-c", PRINT_FEATURES_SCRIPT], env=environment, text=True).strip()
            for environment in environments
        ]
        if features[1] != "AVX2":
            sys.exit(f"The limit did not hold: the process sees {features[1] or 'no AVX2'}.")
        runs = [
            [
                time_scoring(slide, model, Path(temporary_directory, f"{repeat}-{index}"), environment)
                for index, environment in enumerate(environments)
            ]
            for repeat in range(REPEAT_COUNT)
        ]
    fastest_runs = [min(repeats) for repeats in zip(*runs, strict=True)]
    print("| The process sees | Time | Ratio | Cells | Positive |\n| --- | --- | --- | --- | --- |")
    for feature_names, (elapsed_s, cells, positive) in zip(features, fastest_runs, strict=True):
        print(
            f"| {feature_names} | {elapsed_s:.1f} s | {elapsed_s / fastest_runs[0][0]:.2f} | {cells:,} | {positive:,} |"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
