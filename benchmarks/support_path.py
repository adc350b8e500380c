"""Importing this module adds tests/support, which holds the simulators that are not shipped, to `sys.path`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).absolute().parents[1] / "tests/support"))
