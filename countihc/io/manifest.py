"""A job's parameters and outputs, recorded so that its files can be verified before use."""

import platform
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from countihc import __version__
from countihc.io.files import compute_file_hash, read_json

MAX_ALWAYS_HASHED_BYTES = 100_000


class FrozenModel(BaseModel):
    """An immutable record that is stored as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class JobSignature(FrozenModel):
    """The digest of a job's params, and its step's version tag. Before release 0.8.0, `code` was a source hash."""

    key: str
    code: str


class Manifest(JobSignature):
    """A finished job: each output file's size and SHA-256 by relative path, and the software versions used."""

    files: dict[str, tuple[int, str]]
    software: dict[str, str]

    @property
    def version(self) -> int:
        """The version of the step that ran: 1 for release 0.7.0, and 0 for the releases before it."""
        if self.code.startswith("v"):
            return int(self.code[1:])
        return 0 if self.software["countihc"].startswith("0.6.") else 1

    def find_corrupt_files(self, directory: Path, *, names: tuple[str, ...] = ("",), written_ns: int = 0) -> list[str]:
        """Return the missing or modified files in `directory`, among those whose paths start with one of `names`.

        A large file is not hashed again unless its change time is later than `written_ns`.
        """
        return [
            name
            for name, expected in self.files.items()
            if name.startswith(names) and not _matches_checksum(directory / name, *expected, written_ns=written_ns)
        ]


def _matches_checksum(path: Path, size: int, sha256: str, *, written_ns: int) -> bool:
    try:
        stat = path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    if stat.st_size != size:
        return False
    return (size > MAX_ALWAYS_HASHED_BYTES and stat.st_ctime_ns <= written_ns) or compute_file_hash(path) == sha256


@cache
def get_software_versions(libraries: str) -> dict[str, str]:
    """Return the installed versions of CountIHC, Python and the space-separated `libraries`."""
    return {"countihc": __version__, "python": platform.python_version()} | {
        name: version(name) for name in libraries.split()
    }


def make_manifest(job: JobSignature, directory: Path, outputs: Iterable[Path], *, libraries: str = "") -> Manifest:
    """Return the manifest of `job`, with the files in `outputs` by their paths relative to `directory`.

    `libraries` is the space-separated names of the libraries whose versions are recorded.
    """
    paths = [path for output in outputs for path in (sorted(output.rglob("*")) if output.is_dir() else [output])]
    files = {
        path.relative_to(directory).as_posix(): (path.stat().st_size, compute_file_hash(path))
        for path in paths
        if path.is_file()
    }
    return Manifest(key=job.key, code=job.code, files=files, software=get_software_versions(libraries))


def read_manifest(path: Path) -> Manifest | None:
    """Return the manifest stored at `path`, or None if it is missing or corrupt."""
    try:
        return Manifest.model_validate(read_json(path))
    except FileNotFoundError, ValueError:
        return None
