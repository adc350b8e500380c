"""Running the workflow in the background, to update the tables after edits."""

import logging
import os
import subprocess
import threading
from contextlib import suppress
from typing import Literal

logger = logging.getLogger(__name__)

DEBOUNCE_SECONDS = 1.5  # One run covers a burst of edits.
NICENESS = 8  # Tile requests take priority over the workflow.


class Updater:
    """Runs `command` after update requests, debounced and one run at a time."""

    def __init__(self, command: list[str]) -> None:
        self.command = command
        self.error_message: str | None = None
        self._requested_count = self._completed_count = 0
        self._condition = threading.Condition()
        threading.Thread(target=self._process_requests, daemon=True).start()

    @property
    def state(self) -> Literal["updating", "failed", "current"]:
        """Whether the tables include every stored edit."""
        if self._completed_count < self._requested_count:
            return "updating"
        return "failed" if self.error_message else "current"

    def request_update(self) -> None:
        """Schedule a run, since `review/` has changed."""
        with self._condition:
            self._requested_count += 1
            self._condition.notify_all()

    def _run_command(self) -> str | None:
        """Run `command` at low priority, in a process group that Ctrl-C does not signal.

        Return its output if it fails.
        """
        with subprocess.Popen(
            self.command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,
        ) as process:
            with suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + NICENESS)
            output = process.communicate()[0]
        return (output.strip()[-1000:] or "The update was stopped.") if process.returncode else None

    def _process_requests(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._completed_count < self._requested_count)
                while self._condition.wait(DEBOUNCE_SECONDS):
                    pass
                request_count = self._requested_count
            try:
                self.error_message = self._run_command()
            except OSError as error:
                self.error_message = str(error)
            with self._condition:
                self._completed_count = request_count
                self._condition.notify_all()

    def wait_until_current(self) -> None:
        """Block until every requested run has ended, and log a failure."""
        if self.state == "updating":
            logger.warning("Bringing the tables up to date. If you stop this, `countihc update` does it.")
        with self._condition:
            self._condition.wait_for(lambda: self._completed_count == self._requested_count)
        if self.error_message:
            logger.error("The review is stored, but the tables are out of date. %s", self.error_message)
