"""Atomic writes, content hashes, and versioned JSON and Parquet."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, Concatenate

from countihc.errors import NewerFormatError

FORMAT_VERSION = 1


def remove_path(path: Path) -> None:
    """Delete the file or directory `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces the file or directory `path` only if the block completes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A killed job leaves its temporary file. The process ID keeps an orphaned job from writing to the new one.
    for stale_path in path.parent.glob(f".partial-*-{path.name}"):
        remove_path(stale_path)
    temporary_path = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield temporary_path
        if temporary_path.is_dir():
            remove_path(path)
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(
    path: Path, content: Mapping[str, Any], *, version: int = FORMAT_VERSION, indent: int | None = 1
) -> None:
    """Write `content` to `path` as a JSON object with the format `version` and the given `indent`."""
    write_text(path, json.dumps({"format_version": version, **content}, indent=indent, allow_nan=False) + "\n")


def pop_format_version(content: Any, path: Path, *, max_version: int = FORMAT_VERSION) -> dict[str, Any]:
    """Remove and validate the format version of `content`, read from `path`: it must not exceed `max_version`."""
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} has no format version")
    if version > max_version:
        raise NewerFormatError(
            f"{path} has format version {version}, and this CountIHC reads {max_version}: upgrade it."
        )
    return content


def read_json(path: Path, *, max_version: int = FORMAT_VERSION) -> dict[str, Any]:
    """Read the object that `write_json` wrote to `path`, whose format version must not exceed `max_version`."""
    return pop_format_version(json.loads(path.read_text(encoding="utf-8")), path, max_version=max_version)


def write_parquet(path: Path, columns: Any, metadata: Mapping[str, Any] | None = None, **options: Any) -> None:
    """Write `columns`, a table or a mapping, to `path`, with the format version and `metadata` under `countihc`.

    `options` are passed to `ParquetWriter`.
    """
    import pyarrow as pa

    table = pa.table(columns)
    write_parquet_parts(path, table.schema, [table], metadata, **options)


def write_parquet_parts(
    path: Path, schema: Any, parts: Iterable[Any], metadata: Mapping[str, Any] | None = None, **options: Any
) -> None:
    """Write the tables `parts`, which have `schema`, to `path`, holding one in memory at a time.

    `metadata` and `options` are as in `write_parquet`.
    """
    import pyarrow.parquet as pq

    serialized_metadata = json.dumps({"format_version": FORMAT_VERSION, **(metadata or {})})
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as stream,
        pq.ParquetWriter(stream, schema.with_metadata({"countihc": serialized_metadata}), **options) as writer,
    ):
        for part in parts:
            writer.write_table(part)


def read_parquet(path: Path, **options: Any) -> Any:
    """Read the Arrow table that `write_parquet` wrote to `path`. `options` are passed to `ParquetFile`."""
    import pyarrow.parquet as pq

    with path.open("rb") as stream:
        table = pq.ParquetFile(stream, **options).read(use_threads=False)
    pop_format_version(json.loads(table.schema.metadata[b"countihc"]), path)
    return table


def compute_digest(content: Any) -> str:
    """Return a short, stable hash of the JSON-serialisable `content`."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def compute_file_hash(path: Path) -> str:
    """Return the SHA-256 of the file `path`."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def cache_by_directory_state[**P, T](read: Callable[Concatenate[Path, P], T]) -> Callable[Concatenate[Path, P], T]:
    """Cache the latest results of `read`, a function of a directory, until a file in that directory changes."""

    @lru_cache(maxsize=2)
    def read_cached(state: object, directory: Path, /, *args: P.args, **options: P.kwargs) -> T:
        return read(directory, *args, **options)

    @wraps(read)
    def wrapper(directory: Path, /, *args: P.args, **options: P.kwargs) -> T:
        stats = [(path.name, path.stat()) for path in sorted(directory.iterdir()) if path.is_file()]
        state = tuple((name, stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats)
        return read_cached(state, directory, *args, **options)  # type: ignore[arg-type]

    return wrapper
