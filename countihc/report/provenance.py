"""The software versions, settings and models that produced a cohort's results."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from countihc.config.settings import Settings
from countihc.io.manifest import get_software_versions
from countihc.records.slide_record import SlideRecord
from countihc.slides.backends.base import COLOUR_POLICY

# The settings that describe one invocation, and not the results.
INVOCATION_KEYS = ("launched", "calibrate", "update", "recount", "reset", "only")


def _join_distinct_values(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the distinct values of each name in `pairs`, sorted and joined by commas."""
    values_by_name: dict[str, set[str]] = defaultdict(set)
    for name, value in pairs:
        values_by_name[name].add(value)
    return {name: ", ".join(sorted(values)) for name, values in values_by_name.items()}


def collect_software_versions(records: list[SlideRecord]) -> dict[str, str]:
    """Return the versions, by package, with which the slides of `records` were counted."""
    manifests = [manifest for record in records for step, manifest in record.steps.items() if step != "fields"]
    return _join_distinct_values(pair for manifest in manifests for pair in manifest.software.items())


def build_provenance(settings: Settings, records: list[SlideRecord], *, report_code: str) -> dict[str, Any]:
    """Return the provenance of a run with `settings` and `records`, whose report step has the version `report_code`.

    Each slide's fingerprint, reader, model and software are in its row.
    """
    step_codes = _join_distinct_values(
        (step, manifest.code) for record in records for step, manifest in record.steps.items()
    )
    return {
        "versions": collect_software_versions(records),
        "reported_with": get_software_versions("snakemake pyarrow"),
        "steps": step_codes | {"report": report_code},
        "settings": settings.model_dump(
            mode="json", exclude={"train", "compare", "evaluate", "data", "results", *INVOCATION_KEYS}
        ),
        "models": sorted({record.model.name for record in records if record.model}),
        "colour_policy": COLOUR_POLICY,
    }
