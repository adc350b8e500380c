"""Logging, and the event file through which Snakemake and its jobs send messages to the `countihc` command."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from countihc.errors import InputError

EVENT_FILE_VARIABLE = "COUNTIHC_EVENT_FILE"
INPUT_ERROR_PREFIX = "Cannot go on: "
type EventKind = Literal["message", "input_error", "started", "progress"]


class Event(NamedTuple):
    """One line of the event file, as a JSON array."""

    kind: EventKind
    text: str


def send_event(kind: EventKind, text: str) -> None:
    """Append an event of `kind` with `text` to the event file, if the environment names one."""
    if path := os.environ.get(EVENT_FILE_VARIABLE):
        # A cluster node may not have the file, and a full disk must not hide the job's own error.
        with suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as stream:
            stream.write(json.dumps(Event(kind, text)).encode() + b"\n")


class _EventHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        send_event("message", self.format(record))


def configure_logging(*, send_events: bool = False) -> None:
    """Print the package's messages from INFO up on stderr. With `send_events`, also append them to the event file."""
    logger = logging.getLogger("countihc")
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Some libraries add a root handler, which would repeat each message.
    for handler in list(logger.handlers):
        logger.removeHandler(handler)
    logger.addHandler(logging.StreamHandler())
    if send_events:
        logger.addHandler(_EventHandler())


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Report an `InputError` on stderr and in the event file, and exit with status 2 and no traceback."""
    try:
        yield
    except InputError as error:
        send_event("input_error", str(error))
        print(*(INPUT_ERROR_PREFIX + line for line in str(error).splitlines()), sep="\n", file=sys.stderr)
        sys.exit(2)
