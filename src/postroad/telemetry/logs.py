"""Log lines. Those about a message carry its queue, id, TID and attempt."""

import atexit
import json
import logging
import os
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from postroad.core.envelope import Delivery
from postroad.core.log import log
from postroad.core.message import handled_message
from postroad.core.text import format_traceback, one_line, printable

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def log_message(
    level: int, delivery: Delivery, text: str, error: BaseException | None = None
) -> None:
    """Log a line about a message."""
    fields = _fields(delivery)
    log.log(level, "%s %s", one_line(text), _label(fields), exc_info=error, extra=fields)


def log_to_stderr(*, as_json: bool) -> None:
    """Set up logging in one of our processes, unless the user's code has done so.

    With `as_json`, the user's own stream handlers get the JSON format too.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Formatter("%(asctime)s %(levelname)s [%(process)d] %(name)s: %(message)s")
    )
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    for each in logging.root.handlers:
        if as_json and type(each) is logging.StreamHandler:
            each.setFormatter(_JsonFormatter())
    atexit.register(_discard_unwritable_output)


def _discard_unwritable_output() -> None:
    """Redirect a broken stdout or stderr to the null device.

    If Python cannot flush a stream at exit, it replaces our exit code with 120.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(ValueError):  # The stream is closed, and Python skips it too.
            try:
                stream.flush()
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _TracebackFormatter(logging.Formatter):
    """Keeps a line in the log even if its exception cannot be formatted in the usual way."""

    def formatException(self, ei: Any) -> str:
        try:
            return super().formatException(ei)
        except BaseException:
            return format_traceback(ei[1])


class _Formatter(_TracebackFormatter):
    """Formats text lines. It escapes control codes, and adds the ids of the handled message."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = one_line(super().formatMessage(record))
        message = handled_message.get()
        if message is None or hasattr(record, "message_id"):
            return line
        return f"{line} {_label(_fields(message._delivery))}"

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _JsonFormatter(_TracebackFormatter):
    """Formats each record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        extras = {name: value for name, value in vars(record).items() if name not in _STANDARD}
        text = record.getMessage()
        if record.name == log.name and "message_id" in extras:
            text = text.removesuffix(f" {_label(extras)}")
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": text,
        }
        if message := handled_message.get():
            line |= _fields(message._delivery)
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        # msgspec would refuse lone surrogates, and would leave some terminal escapes raw.
        return json.dumps(line | extras | line, default=str, skipkeys=True)


def _fields(delivery: Delivery) -> dict[str, object]:
    return {
        "queue": delivery.queue,
        "message_id": delivery.envelope.id,
        "tid": delivery.envelope.tid,
        "attempt": delivery.attempt,
    }


def _label(fields: dict[str, object]) -> str:
    return one_line(
        "[queue={queue} id={message_id} tid={tid} attempt={attempt}]".format_map(fields)
    )
