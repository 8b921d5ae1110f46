"""Logs: one line for each event, as text or as JSON."""

import contextlib
import datetime
import json
import logging
import os
import re
import sys
import threading
from typing import Any

from byways.base.errors import BywaysError
from byways.base.threads import Threads

FORMAT_VARIABLE = "BYWAYS_LOG_FORMAT"
FORMATS = ("text", "json")
JSON_FORMAT = 1
JSON_START = f'{{"format": {JSON_FORMAT}, "time": '
"""The start of every JSON log line that Byways writes."""

# Characters that end a line or control a terminal. Programs' names and errors may contain them.
_CONTROL = re.compile("[\0-\x08\n-\x1f\x7f-\x9f\u2028\u2029]")
_MAX_LINE = 1 << 16

logger = logging.getLogger(__name__)


def chosen_format(name: str | None = None) -> str:
    """The log format: `name`, or else `BYWAYS_LOG_FORMAT`, or else text."""
    text = (name or os.environ.get(FORMAT_VARIABLE, "")).strip().lower() or FORMATS[0]
    if text not in FORMATS:
        raise BywaysError(
            f"{text[:80]!r} is not a log format: set --log-format or {FORMAT_VARIABLE} to "
            f"{' or '.join(FORMATS)}"
        )
    return text


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class TextLines(logging.Formatter):
    def __init__(self, role: str) -> None:
        layout = f"%(asctime)s %(levelname)s byways {role}: %(message)s"
        super().__init__(layout, "%Y-%m-%d %H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record).rstrip())


class JsonLines(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        event = {
            "format": JSON_FORMAT,
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "pid": record.process,
            "message": record.getMessage().rstrip(),
        }
        if record.exc_info:
            event["traceback"] = self.formatException(record.exc_info)
        return json.dumps(event)


def handler_for(role: str) -> logging.Handler:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonLines(role) if chosen_format() == "json" else TextLines(role))
    return handler


def say(role: str, level: int, text: str) -> None:
    """Print a message whatever the log level, such as a fatal error or a remark on a flag."""
    if os.environ.get(FORMAT_VARIABLE, "").strip().lower() == "json":
        line = JsonLines(role).format(logging.LogRecord("byways", level, "", 0, text, None, None))
    else:
        kind = f"{logging.getLevelName(level).lower()}: " if level > logging.INFO else ""
        line = f"{f'byways {role}'.strip()}: {kind}{text}"
    print(line, file=sys.stderr, flush=True)


def message_of(line: str) -> str:
    """The message of a JSON log line, for quoting to a person. Other lines are unchanged."""
    try:
        return str(json.loads(line)["message"]) if line.startswith(JSON_START) else line
    except (ValueError, KeyError):
        return line


def capture_other_logs(role: str) -> None:
    """Send libraries' logs, Python's warnings and uncaught exceptions to the role's log."""

    def uncaught(*error: Any) -> None:
        if not issubclass(error[0], SystemExit):
            logger.error("uncaught %s: %s", error[0].__name__, error[1], exc_info=error[:3])

    logging.root.handlers = [handler_for(role)]
    logging.captureWarnings(True)
    sys.excepthook = uncaught
    threading.excepthook = lambda it: uncaught(it.exc_type, it.exc_value, it.exc_traceback)


def divert_stdout() -> None:
    """Turn standard output into debug events: Gloo prints every connection, and has no switch."""
    if logger.isEnabledFor(logging.DEBUG):
        source, sink = os.pipe()
        # The thread ends when the pipe closes, and so with this process.
        threads = Threads(lambda error: logger.error("stdout is lost", exc_info=error))
        threads.start("stdout", _log_lines, source)
    else:
        sink = os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 1)
    os.close(sink)


def _log_lines(source: int) -> None:
    with open(source, errors="replace") as lines:
        while line := lines.readline(_MAX_LINE):
            if line.strip():
                logger.debug("%s", line)


def tell(text: str) -> None:
    """Print a line on standard error for whoever ran the command."""
    with contextlib.suppress(OSError):
        print(f"byways: {text}", file=sys.stderr, flush=True)
