"""The cohort under review: its worklist, and an LRU cache of slide sessions."""

import getpass
import threading
from collections import OrderedDict
from functools import cached_property
from pathlib import Path
from typing import Any

from countihc.errors import InputError
from countihc.io.files import read_parquet
from countihc.io.output_directory import RUN
from countihc.qc.messages import adapt_row_to_viewer
from countihc.report.glossary import FLAGS, STATUSES
from countihc.report.page import urgency
from countihc.review.event_log import History
from countihc.study.reviews import Reviews
from countihc.study.run_plan import Run, read_run
from countihc.viewer.session import SlideSession
from countihc.viewer.updater import Updater

WORKLIST_COLUMNS = "folder slide_id case_id marker status reason score category cells flags review reviewer"
MAX_OPEN_SLIDES, MAX_LOADED_NUCLEI = 8, 4_000_000  # Above either, the least recently used session is evicted.


class UnknownSlideError(InputError):
    """The slug in a URL matches no slide of the cohort."""


def _get_mtime_ns(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


class Cohort:
    """An output directory, whose last run plan defines the slides and how they are scored."""

    def __init__(self, output_directory: Path, updater: Updater) -> None:
        self.output_directory, self.updater = output_directory, updater
        self.event_log = History(output_directory)
        self.live_rows: dict[str, dict[str, Any]] = {}  # Rows of edited slides, until the tables are updated.
        self._sessions: OrderedDict[str, SlideSession] = OrderedDict()
        self._session_lock, self._run_lock = threading.Lock(), threading.Lock()
        self._run: Run | None = None
        self._run_mtime_ns = 0

    @cached_property
    def default_reviewer(self) -> str:
        """The name stored with an edit whose request has no reviewer."""
        try:
            return getpass.getuser()
        except OSError:
            return "unnamed"

    def read_run(self) -> Run:
        """Return the last run plan, reading it again if its file has changed."""
        with self._run_lock:
            mtime_ns = _get_mtime_ns(self.output_directory / RUN)
            if not self._run or mtime_ns != self._run_mtime_ns:
                self._run, self._run_mtime_ns = read_run(self.output_directory), mtime_ns
            return self._run

    @property
    def run(self) -> Run:
        """The cached run plan. Reading a large one would delay tile requests."""
        return self._run or self.read_run()

    def update_if_stale(self) -> None:
        """Request an update if the run plan lacks a review, or the tables are older than the plan."""
        try:
            reviews = Reviews(self.output_directory)
            is_plan_current = all(job.review == reviews.get_review(job) for job in self.run.slides.values())
        except InputError as error:
            self.updater.error_message = str(error)
            return
        if not is_plan_current or _get_mtime_ns(self.output_directory / "slides.parquet") < self._run_mtime_ns:
            self.updater.request_update()

    def _is_cache_full(self) -> bool:
        nucleus_count = sum(session.loaded_nucleus_count for session in self._sessions.values())
        return len(self._sessions) >= MAX_OPEN_SLIDES or nucleus_count > MAX_LOADED_NUCLEI

    def get_session(self, slug: str) -> SlideSession:
        """Return the session of the slide `slug`. Raises `UnknownSlideError`."""
        run = self.run
        if slug not in run.slides:
            raise UnknownSlideError("This cohort has no such slide.")
        with self._session_lock:
            session = self._sessions.pop(slug, None)
            if not (session and session.adopt_run(run)):
                session = SlideSession(self.output_directory, slug, run, cohort_event_log=self.event_log)
            while self._sessions and self._is_cache_full():
                self._sessions.popitem(last=False)
            self._sessions[slug] = session
            return session

    def get_status(self) -> dict[str, Any]:
        """Return the state of the tables, and a version string that changes with the worklist."""
        state = self.updater.state
        if state == "current":
            self.live_rows.clear()
        version = f"{_get_mtime_ns(self.output_directory / 'slides.parquet')}-{hash(str(self.live_rows))}"
        return {"tables": state, "error": self.updater.error_message, "worklist_version": version}

    def get_worklist(self) -> dict[str, Any]:
        """Return the status and every slide's row, those that need review first."""
        status, columns = self.get_status(), WORKLIST_COLUMNS.split()
        table_path = self.output_directory / "slides.parquet"
        rows = []
        if table_path.exists():
            slides_table = read_parquet(table_path)
            present_columns = [name for name in columns if name in slides_table.column_names]
            table_rows = slides_table.select(present_columns).to_pylist()
            rows = [adapt_row_to_viewer(row) for row in table_rows]
        for row in rows:
            row["flags"] = row["flags"].split("; ") if row["flags"] else []
            row["slug"] = row.pop("folder").removeprefix("slides/")
            if live_row := self.live_rows.get(row["slug"]):
                row |= {name: live_row.get(name) for name in columns[1:]}
            has_uncertain_cores = "doubtful_cores" in row["flags"] and row["status"] != "rejected"
            row["needs_review"] = row["status"] == "needs_review" or has_uncertain_cores
        rows.sort(key=lambda row: (not row["needs_review"], row["review"] is not None, urgency(row)))
        return status | {"name": self.output_directory.name, "slides": rows, "statuses": STATUSES, "flags": FLAGS}
