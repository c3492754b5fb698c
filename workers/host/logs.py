"""A worker's log on standard error: one line for each event, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime
from typing import Literal

from burnish.workers.redaction import redactor

LogFormat = Literal["text", "json"]

_DETAILS = ("job", "result", "cause")


class _Formatter(logging.Formatter):
    def __init__(self, log_format: LogFormat) -> None:
        super().__init__()
        self._log_format = log_format
        self._redact = redactor()

    def format(self, record: logging.LogRecord) -> str:
        redact = self._redact
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), redact(record.getMessage().strip())
        details = {name: redact(value) for name in _DETAILS if (value := getattr(record, name, None))}
        if record.exc_info:
            details["traceback"] = redact(self.formatException(record.exc_info))
        if self._log_format == "json":
            return json.dumps({"time": when, "level": level, "message": message, **details})
        # repr spells out line breaks and terminal commands.
        parts = [repr(message)[1:-1], *(f"{name}={value!r}" for name, value in details.items())]
        return f"{when} {level} {' '.join(parts)}"


def start_logging(log_format: LogFormat) -> None:
    """Call it once the Redis password is known, or the log cannot hide it."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("burnish").setLevel(logging.INFO)
    logging.captureWarnings(True)
