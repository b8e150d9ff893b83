"""The logger that all of Postroad writes to. It never raises, however logging is set up."""

import logging
import sys
import threading
from contextlib import suppress
from typing import Any

from postroad.core.text import one_line, summarise


class _SafeLogger(logging.LoggerAdapter[logging.Logger]):
    """Catches errors from users' filters, handlers and record factories, which run in log calls."""

    def isEnabledFor(self, level: int) -> bool:
        # `dictConfig` disables every logger that it does not name, unless told otherwise. That
        # would hide dead letters. The logger's level is the way to silence it on purpose.
        self.logger.disabled = False
        return self.logger.isEnabledFor(level)

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if not self.isEnabledFor(level):
            return
        try:
            self.logger.handle(self._record(level, msg, args, options))
        except BaseException as error:
            is_main_thread = threading.current_thread() is threading.main_thread()
            if isinstance(error, KeyboardInterrupt) and is_main_thread:
                raise  # This may be a real Ctrl-C.
            with suppress(Exception, SystemExit):
                line = f"{str(msg) % args if args else msg} (logging failed: {summarise(error)})"
                print(one_line(line), file=sys.stderr)

    def _record(
        self, level: int, msg: object, args: tuple[object, ...], options: dict[str, Any]
    ) -> logging.LogRecord:
        error = options.get("exc_info")
        error = sys.exception() if error is True else error
        exc_info = None if error is None else (type(error), error, error.__traceback__)
        path, line, function, _ = self.logger.findCaller(stacklevel=3)
        record = self.logger.makeRecord(self.name, level, path, line, msg, args, exc_info, function)
        # `makeRecord(extra=...)` raises if a record factory has already set one of the names.
        vars(record).update(options.get("extra") or {})
        return record


log = _SafeLogger(logging.getLogger("postroad"))
