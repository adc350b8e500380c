import os
import re
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT

from countihc.io.manifest import JobSignature
from countihc.steps.options import Command, format_option
from countihc.steps.runner import RULES

ODD_TEXT = "$(touch x); {a} 'é' \\n"
NON_UTF8_PATH = Path(os.fsdecode(b"caf\xe9 '\\.svs"))


def split_with_bash(text):
    output = subprocess.run(["bash", "-c", f"printf '%s\\0' {text}"], capture_output=True, check=True).stdout
    return [os.fsdecode(argument) for argument in output.split(b"\0")[:-1]]


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (float | None, 0.1 + 0.2, 0.1 + 0.2),
        (float | None, None, None),
        (bool, False, False),
        (str | None, ODD_TEXT, ODD_TEXT),
        (Path, NON_UTF8_PATH, NON_UTF8_PATH),
        (list[str], [], []),
        (list[Path], ["a b", "c"], [Path("a b"), Path("c")]),
        (tuple[int, int] | None, [1, 4], (1, 4)),
        (list[tuple[Path, float | None]], [["a", None], ["b", 0.5]], [(Path("a"), None), (Path("b"), 0.5)]),
        (dict[str, Path], {"regions": NON_UTF8_PATH}, {"regions": NON_UTF8_PATH}),
        (JobSignature | None, {"key": "0", "code": "v1"}, JobSignature(key="0", code="v1")),
    ],
)
def test_option_round_trip(annotation, value, expected):
    received = []

    def run_step(*, some_option: annotation):
        received.append(some_option)

    Command("step", run_step).run(split_with_bash(f"--some-option {format_option(value)}"))
    assert received == [expected]


def test_rule_modules():
    source = "".join(path.read_text() for path in (ROOT / "workflow/rules").glob("*.smk"))
    names = re.findall(r"^(?:rule|checkpoint) (\w+):", source, re.MULTILINE)
    assert sorted(names) == sorted(RULES)
    assert [name for name in names if not (ROOT / f"countihc/steps/{name}.py").is_file()] == []
