"""Ki67 and PD-L1 scores for cohorts of whole-slide images. The Python interface is `countihc.api`."""

import os

__version__ = "0.8.0"

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime's official builds otherwise report to their maker.
