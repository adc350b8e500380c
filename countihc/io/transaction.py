"""Transactional replacement of files in an output directory: an interrupted one is either discarded or resumed."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from countihc.io.files import write_atomically
from countihc.io.output_directory import STATE_DIRECTORY

COMMITTED_DIRECTORY = f"{STATE_DIRECTORY}/committed"


@contextmanager
def replace_files_together(output_directory: Path) -> Iterator[Path]:
    """Yield an empty directory whose files replace those in `output_directory` if the block completes."""
    finish_transaction(output_directory)
    with write_atomically(output_directory / COMMITTED_DIRECTORY) as staging_directory:
        staging_directory.mkdir()
        yield staging_directory
        # Otherwise each rename over an existing file would block on a flush, and prolong the transaction.
        for path in filter(Path.is_file, staging_directory.rglob("*")):
            with path.open("rb") as stream:
                os.fsync(stream)
    finish_transaction(output_directory)


def finish_transaction(output_directory: Path) -> None:
    """Move into `output_directory` the files that were committed, by this process or by one that was killed."""
    committed = output_directory / COMMITTED_DIRECTORY
    paths = sorted(committed.rglob("*"), reverse=True)
    moves = [(path, output_directory / path.relative_to(committed)) for path in paths if path.is_file()]
    for _, target in moves:
        target.parent.mkdir(parents=True, exist_ok=True)
    signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        for source, target in moves:
            source.replace(target)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
    for directory in filter(Path.is_dir, (*paths, committed)):
        directory.rmdir()


def locate_file(output_directory: Path, name: str) -> Path:
    """Return the latest version of the file `name` in `output_directory`, which a killed run may not have moved."""
    committed = output_directory / COMMITTED_DIRECTORY / name
    return committed if committed.exists() else output_directory / name
