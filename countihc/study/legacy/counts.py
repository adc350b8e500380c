"""Whether the counts that an earlier release stored still apply to a slide."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from countihc.io.files import compute_digest
from countihc.records.slide_record import SlideRecord, read_optional_record
from countihc.review.parameters import ScoringParameters
from countihc.slides.formats import list_companion_files
from countihc.study.identity import SlideIdentity
from countihc.study.stored_results import read_valid_record


def compute_version_1_fingerprint(path: Path) -> str:
    """Return the fingerprint that release 0.5.0 gave the slide at `path`. Raises `OSError`."""
    with path.open("rb") as stream:
        head = stream.read(4096).hex()
    stats = [file.stat() for file in (path, *list_companion_files(path))]
    return compute_digest([head, [(stat.st_size, stat.st_mtime_ns) for stat in stats]])


def will_move_scenes(directory: Path, tile_params: dict[str, Any], *, is_recount: bool) -> bool:
    """Return whether `tile` will run on a file whose scenes an earlier release laid out in the file's order."""
    record = read_optional_record(directory, "tile")
    if not (record and record.image and record.fingerprint == tile_params["fingerprint"] and "tile" in record.steps):
        return False
    if record.image.has_unpositioned_scenes is not None or not record.image.unpositioned_scene_count:
        return False
    manifest = record.steps["tile"]
    is_retained = compute_digest(tile_params | {"code": manifest.code}) == manifest.key and read_valid_record(
        directory, "tile"
    )
    return is_recount or not is_retained


def has_earliest_counts(
    record: SlideRecord | None, slide: SlideIdentity, method: ScoringParameters, model_key: str | None
) -> bool:
    """Return whether `record` holds counts of `slide`, by `method` and `model_key`, from a release before 0.7.0.

    Those releases' params cannot be computed again, so the record's own fields are compared.
    """
    if not (record and record.scored and record.image and record.model and record.score_version == 0):
        return False
    fingerprints = {slide.fingerprint, slide.timed_hash}
    with suppress(OSError):
        fingerprints.add(compute_version_1_fingerprint(slide.entry.path))
    scored, mpp = record.scored, slide.entry.mpp
    return (
        record.fingerprint in fingerprints
        and record.model.name == model_key
        and mpp in (None, record.image.mpp)
        and (scored.population, scored.threshold) == (method.population, method.threshold)
        and method.tumour_threshold in (None, scored.tumour_threshold)
        and scored.regions_sha256 == slide.hashes["regions"]
    )
