"""The options of each slide's jobs, and the check of their stored results."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from countihc.errors import InputError
from countihc.io.files import compute_file_hash, remove_path, write_atomically, write_json
from countihc.io.output_directory import get_slide_directory
from countihc.records.slide_record import get_record_path
from countihc.study.run_plan import INPUT_COPY_DIRECTORY, RunPlan, write_run_plan
from countihc.study.stored_results import read_valid_record


def hash_input_file(path: Path | None) -> str | None:
    """Return the SHA-256 of the file at `path`, or the reason why it cannot be read."""
    try:
        return compute_file_hash(path) if path else None
    except OSError as error:
        return f"unreadable: {error.strerror}"


class ScoringPlan:
    """The `run` of a `results` directory.

    `modified_slugs` are the slides whose large files have a new modification time and the same sampled hash.
    """

    def __init__(self, run: RunPlan, results: Path, *, modified_slugs: Collection[str] = ()) -> None:
        self.run, self.results, self.modified_slugs = run, results, modified_slugs

    def get_directory(self, slug: str) -> Path:
        """Return the results directory of the slide `slug`."""
        return get_slide_directory(self.results, slug)

    def _get_corrections_path(self, slug: str) -> Path | None:
        """Return the path of the run's copy of the corrections that were active when it started."""
        key = self.run.slides[slug].review.corrections.key
        return self.results / INPUT_COPY_DIRECTORY / key / "corrections.json" if key else None

    def get_option(self, step: str, slug: str, name: str) -> Any:
        """Return the option `name` of the job of `step` for the slide `slug`.

        The key of the `job` covers only the request's params. Paths are not among them, so files can move.
        """
        request = self.run.slides[slug]
        match name:
            case "job":
                return {"key": request.compute_step_key(step), "code": request.params[step]["code"]}
            case "directory":
                return self.get_directory(slug)
            case "slide":
                return None if request.away else request.entry.path
            case "regions" | "core_map":
                return getattr(request.entry, name)
            case "model" | "content_hash" | "export_name":
                return getattr(request, name)
            case "model_error":
                return request.params[step]["no_model"]
            case "copies":
                return request.get_copy_paths(self.results)
            case "corrections":
                return self._get_corrections_path(slug)
        return request.params[step][name]

    def is_stale(self, step: str, slug: str) -> bool:
        """Return whether the stored result of `step` for the slide `slug` is corrupt, or has other params."""
        request, directory = self.run.slides[slug], self.get_directory(slug)
        if not get_record_path(directory, step).exists():
            return False
        if slug in self.modified_slugs or not (record := read_valid_record(directory, step)):
            return True
        lacks_fields = step == "fields" and bool(record.scored) and not (record.has_fields or request.away)
        return lacks_fields or any(
            manifest.key != request.compute_step_key(name)
            for name, manifest in record.steps.items()
            if name in request.steps
        )

    def write_plan(self) -> None:
        """Write the run plan that the jobs read, with a copy of each annotation file, core map and review."""
        sources = {
            copy_path: getattr(request.entry, name)
            for request in self.run.slides.values()
            for name, copy_path in request.get_copy_paths(self.results).items()
        }
        reviews = {
            copy_path: request.review
            for slug, request in self.run.slides.items()
            if (copy_path := self._get_corrections_path(slug))
        }
        for unused in set((self.results / INPUT_COPY_DIRECTORY).glob("*")) - {
            path.parent for path in (*sources, *reviews)
        }:
            remove_path(unused)
        for copy_path, review in reviews.items():
            write_json(copy_path, review.corrections.model_dump(mode="json"), indent=None)
        for copy_path, path in sources.items():
            expected_hash = copy_path.parent.name
            if hash_input_file(copy_path) != expected_hash:
                with write_atomically(copy_path) as temporary_path:
                    shutil.copyfile(path, temporary_path)
                    if compute_file_hash(temporary_path) != expected_hash:
                        raise InputError(f"{path} changed as the run started. Run the same command again.")
        write_run_plan(self.run, self.results)
