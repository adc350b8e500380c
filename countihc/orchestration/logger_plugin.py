"""A Snakemake logger plugin that sends the run's start, progress and job errors to the `countihc` command."""

from logging import LogRecord

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

from countihc.io.events import send_event


class LogHandler(LogHandlerBase):
    """Appends to the event file. Snakemake's default handler still writes the full log."""

    writes_to_stream = False
    writes_to_file = False
    has_filter = False
    has_formatter = False
    needs_rulegraph = False

    def emit(self, record: LogRecord) -> None:
        """Send the event of `record`, if it is one that the command uses."""
        fields = vars(record)
        match fields.get("event"):
            case LogEvent.RUN_INFO:
                send_event("started", "")
            case LogEvent.PROGRESS:
                send_event("progress", self.format(record))
            case LogEvent.JOB_ERROR:
                send_event("message", f"Error in rule {fields['rule_name']}:")
            case LogEvent.GROUP_ERROR:
                send_event("message", f"Error in group {fields['groupid']}")
