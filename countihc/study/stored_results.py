"""Keeping the results that a study has stored: across releases, and when a slide's ID changes."""

from itertools import count
from pathlib import Path
from typing import Any

from countihc.io.files import compute_digest
from countihc.records.slide_record import PREVIEW_FILENAME, STEPS, SlideRecord, get_record_path, read_optional_record
from countihc.step_versions import STEP_VERSIONS

type Params = dict[str, dict[str, Any]]  # By step.


def read_valid_record(directory: Path, step: str) -> SlideRecord | None:
    """Return the record of `step` in `directory` if it lists its files, and they are as it lists them."""
    record = read_optional_record(directory, step)
    if not record or step not in record.steps:
        return None
    written_ns = get_record_path(directory, step).stat().st_ctime_ns
    return None if record.steps[step].find_corrupt_files(directory, written_ns=written_ns) else record


def read_latest_record(directory: Path) -> SlideRecord | None:
    """Return the record of the last step that has one in `directory`. It holds the manifests of those before it."""
    return next(filter(None, (read_optional_record(directory, step) for step in reversed(STEPS))), None)


def adopt_stored_versions(params: Params, directory: Path, *, is_recount: bool) -> tuple[Params, list[str]]:
    """Return `params` with the version of each stored result that matches the rest of them, and the outdated steps.

    Unless `is_recount`, a result stays although its step has a newer version.
    """
    record, adopted, outdated_steps = read_latest_record(directory), dict(params), list[str]()
    for step, manifest in record.steps.items() if record else ():
        stored_params = params[step] | {"code": manifest.code}
        if compute_digest(stored_params) != manifest.key:
            break
        if manifest.version != STEP_VERSIONS[step]:
            if is_recount or not read_valid_record(directory, step):
                break
            outdated_steps.append(step)
        adopted[step] = stored_params
    return adopted, outdated_steps


def move_slide_directories(slides_directory: Path, sources: dict[str, str]) -> None:
    """Move the results of each renamed slide to its new slug. `sources` has the old slug by the new one.

    An existing target directory is swapped with the source, so nothing is deleted.
    """
    sources, targets = dict(sources), {source: target for target, source in sources.items()}
    for target in list(sources):
        source = sources.pop(target)
        if source != target:
            _exchange_directories(slides_directory / source, slides_directory / target)
            if (displaced := targets.pop(target, None)) in sources:
                sources[displaced], targets[source] = source, displaced
        # The previews name their directory.
        (slides_directory / target / PREVIEW_FILENAME).unlink(missing_ok=True)


def _exchange_directories(source: Path, target: Path) -> None:
    if not target.exists():
        source.rename(target)
        return
    temporary_path = next(path for n in count() if not (path := target.with_name(f"{target.name}.moved-{n}")).exists())
    target.rename(temporary_path)
    source.rename(target)
    temporary_path.rename(source)
