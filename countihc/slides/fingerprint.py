"""Content hashes that detect whether a slide has changed."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from countihc.io.files import compute_digest, compute_file_hash
from countihc.slides.formats import list_companion_files

MAX_FULL_HASH_BYTES = 16_000_000
SAMPLE_COUNT, SAMPLE_BYTES = 128, 8192


def compute_sampled_hash(path: Path) -> str:
    """Return a hash of the bytes of `path`, or of evenly spaced samples if it exceeds `MAX_FULL_HASH_BYTES`."""
    size = path.stat().st_size
    if size <= MAX_FULL_HASH_BYTES:
        return compute_file_hash(path)
    with path.open("rb") as stream:
        offsets = [(size - SAMPLE_BYTES) * index // (SAMPLE_COUNT - 1) for index in range(SAMPLE_COUNT)]
        samples = b"".join(os.pread(stream.fileno(), SAMPLE_BYTES, offset) for offset in offsets)
    return f"{size}:{hashlib.sha256(samples).hexdigest()}"


class FingerprintCache:
    """Computes slides' content hashes. `cached_hashes` is keyed by a file's path, size and timestamps."""

    def __init__(self, cached_hashes: dict[str, str] | None = None) -> None:
        self.cached_hashes = cached_hashes or {}
        self.used_hashes: dict[str, str] = {}

    def _hash_file(self, path: Path, *, include_mtime: bool) -> str:
        stat = path.stat()
        # A program can reset a file's modification time, but not its change time.
        cache_key = compute_digest(["sampled_hash", str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        if cache_key not in self.cached_hashes:
            self.cached_hashes[cache_key] = compute_sampled_hash(path)
        self.used_hashes[cache_key] = self.cached_hashes[cache_key]
        is_time_included = include_mtime and stat.st_size > MAX_FULL_HASH_BYTES
        return compute_digest([self.cached_hashes[cache_key], stat.st_mtime_ns if is_time_included else 0])

    def compute_content_hash(self, path: Path, *, include_mtime: bool = False) -> str:
        """Return a hash of the slide `path` and its companion files. Raises `OSError` if one cannot be read.

        `include_mtime` adds the modification time of each sampled file, which detects an edit between the samples.
        """
        files = [file for file in (path, *list_companion_files(path)) if file == path or file.is_file()]
        return compute_digest([self._hash_file(file, include_mtime=include_mtime) for file in files])

    def try_compute_content_hash(self, path: Path) -> str | None:
        """Return the content hash of the slide `path`, or None if it cannot be read."""
        try:
            return self.compute_content_hash(path)
        except OSError:
            return None


class SlideChangedError(Exception):
    """A slide was replaced or removed after the run had planned its jobs."""


@contextmanager
def verify_slide_unchanged(path: Path, fingerprint: str | None) -> Iterator[None]:
    """Raise `SlideChangedError` on exit if the content hash of `path` differs from the planned `fingerprint`."""
    try:
        yield
    finally:
        if FingerprintCache().try_compute_content_hash(path) != fingerprint:
            raise SlideChangedError(f"{path} changed or went away during the run")
