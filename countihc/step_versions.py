"""The version of each step's output. Raise one when the same input gives another output, and only then.

Version 1 is the output of release 0.7.0. `tests/workflow/test_step_versions.py` pins each output to its version.
"""

STEP_VERSIONS = {
    "tile": 2,
    "infer": 2,
    "score": 2,
    "fields": 2,
    "report": 2,
    "calibrate": 2,
    "evaluate": 2,
    "compare": 1,
    "simulate_cohort": 1,
    "simulate_labels": 1,
    "anchors": 1,
    "sample": 1,
    "embed": 1,
    "statistics": 1,
    "probe": 1,
    "count": 1,
    "rank": 1,
    "agglomerate": 1,
    "finetune": 1,
    "export": 1,
}


def get_version_tag(step: str) -> str:
    """Return the version of `step` as a job's params and manifest hold it, such as `v2`."""
    return f"v{STEP_VERSIONS[step]}"
