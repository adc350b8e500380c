"""The append-only directory `review/`, with one immutable file for each event.

No two events share a file, so writers need no lock, and a crash can lose only the event that is being written.
"""

import os
import secrets
from datetime import UTC, datetime
from pathlib import Path

from countihc.errors import DamagedError, NewerFormatError
from countihc.io.files import read_json, write_json
from countihc.review.edits import AnyEdit, ReviewEvent

REVIEW_DIRECTORY = "review"


class EventLog:
    """The events in `review/slides/<directory_name>`, or without a name those in `review/cohort`."""

    def __init__(self, output_directory: Path, directory_name: str | None = None) -> None:
        self.directory = (
            output_directory / REVIEW_DIRECTORY / (f"slides/{directory_name}" if directory_name else "cohort")
        )
        self._cache: dict[str, ReviewEvent] = {}

    def list_ids(self) -> list[str]:
        """Return the events' IDs, oldest first."""
        return sorted(path.stem for path in self.directory.glob("[0-9]*-*.json"))

    def read_events(self) -> list[ReviewEvent]:
        """Return the events, oldest first."""
        return [self._read_event(event_id) for event_id in self.list_ids()]

    def _read_event(self, event_id: str) -> ReviewEvent:
        if event_id not in self._cache:
            path = self.directory / f"{event_id}.json"
            try:
                self._cache[event_id] = ReviewEvent.model_validate(read_json(path) | {"id": event_id})
            except NewerFormatError:
                raise
            except ValueError:
                raise DamagedError(f"{path} is damaged: restore it, or move it away to go on without it.") from None
        return self._cache[event_id]

    def add(self, edit: AnyEdit, *, reviewer: str, input_hash: str = "") -> ReviewEvent:
        """Store `edit` as an event by `reviewer` on the inputs with `input_hash`, and return it after an fsync."""
        # Sequence numbers keep the order even if two hosts' clocks differ.
        sequence_number = max((int(event_id.partition("-")[0]) for event_id in self.list_ids()), default=0) + 1
        event = ReviewEvent(
            id=f"{sequence_number:06}-{secrets.token_hex(4)}",
            reviewer=reviewer,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            basis=input_hash,
            change=edit,
        )
        path = self.directory / f"{event.id}.json"
        write_json(path, event.model_dump(mode="json", exclude={"id"}), indent=None)
        with path.open("rb") as stream:
            os.fsync(stream)
        return event
