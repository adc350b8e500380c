"""The identity of each row's slide, independent of its ID, its path and its modification time."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from countihc.cohort.sample_sheet import SampleSheetRow
from countihc.io.files import compute_digest
from countihc.io.output_directory import get_slide_directory
from countihc.io.tables.reader import escape_surrogates
from countihc.records.slide_record import SlideRecord, read_optional_record
from countihc.slides.fingerprint import FingerprintCache
from countihc.study.reviews import ReviewOwner
from countihc.study.run_plan import RunPlan, SlideJob


@dataclass(frozen=True)
class SlideIdentity:
    """A row, with the identity of its file. `fingerprint` is None if that file has never been read."""

    entry: SampleSheetRow
    hashes: dict[str, str | None]
    fingerprint: str | None
    content_hash: str | None = None
    timed_hash: str | None = None
    read_error: str | None = None  # Why the file cannot be read now.

    @property
    def variant(self) -> str:
        """A digest of the values that distinguish the rows of one file and marker."""
        entry = self.entry
        return compute_digest([self.hashes, entry.mpp, entry.model, entry.population, entry.threshold])


class SlideIdentifier:
    """Identifies slides by their content. A large file keeps the timed fingerprint that release 0.7.0 gave it."""

    def __init__(
        self, results: Path, fingerprints: FingerprintCache, last_run: RunPlan | None, owners: list[ReviewOwner]
    ) -> None:
        self.results, self.fingerprints = results, fingerprints
        self.last_requests = last_run.slides if last_run else {}
        requests = [request for request in self.last_requests.values() if request.fingerprint]
        self.requests_by_path = {request.entry.path: request for request in requests}
        self.contents_by_path = {
            path: content for path, request in self.requests_by_path.items() if (content := self._get_content(request))
        }
        self.known_fingerprints = {request.fingerprint for request in requests} | {
            owner.fingerprint for owner in owners
        }
        self.fingerprints_by_content = {owner.content_hash: owner.fingerprint for owner in owners}
        for path, content_hash in self.contents_by_path.items():
            self.fingerprints_by_content[content_hash] = self.requests_by_path[path].fingerprint

    def _get_content(self, request: SlideJob) -> str | None:
        """Return the content hash of a request's slide. Release 0.7.0 stored none, so its file has to be unchanged."""
        if request.content_hash:
            return request.content_hash
        with suppress(OSError):
            if self.fingerprints.compute_content_hash(request.entry.path, include_mtime=True) == request.fingerprint:
                return self.fingerprints.compute_content_hash(request.entry.path)
        return request.fingerprint

    def _read_record(self, entry: SampleSheetRow) -> SlideRecord | None:
        return read_optional_record(get_slide_directory(self.results, entry.slug), "tile")

    def _choose_fingerprint(self, entry: SampleSheetRow, content_hash: str, timed_hash: str) -> str:
        last = self.last_requests.get(entry.slug)
        if last and last.fingerprint and last.content_hash == content_hash:
            return last.fingerprint
        if timed_hash != content_hash:
            record = self._read_record(entry)
            if timed_hash in self.known_fingerprints or (record and record.fingerprint == timed_hash):
                return timed_hash
        return self.fingerprints_by_content.get(content_hash) or content_hash

    def identify_slide(self, entry: SampleSheetRow, hashes: dict[str, str | None]) -> SlideIdentity:
        """Return the identity of `entry`. A file that cannot be read is the slide that was last read at its path."""
        try:
            content_hash = self.fingerprints.compute_content_hash(entry.path)
            timed_hash = self.fingerprints.compute_content_hash(entry.path, include_mtime=True)
        except OSError as error:
            read_error = f"{escape_surrogates(error.filename or entry.path)} is away ({error.strerror})."
        else:
            fingerprint = self._choose_fingerprint(entry, content_hash, timed_hash)
            return SlideIdentity(entry, hashes, fingerprint, content_hash, timed_hash)
        if last := self.requests_by_path.get(entry.path):
            return SlideIdentity(entry, hashes, last.fingerprint, last.content_hash, last.timed_hash, read_error)
        record = self._read_record(entry)
        # A record of format 1 has no path, so its slide is `needs_review` while its file is unavailable.
        is_same_path = record and record.path in (None, escape_surrogates(entry.path))
        return SlideIdentity(
            entry, hashes, record.fingerprint if record and is_same_path else None, None, None, read_error
        )
