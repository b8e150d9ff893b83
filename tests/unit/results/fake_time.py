"""An event loop whose clock jumps to the next timer, and which stands in for the I/O thread."""

import asyncio
import time
from collections import deque
from contextlib import contextmanager
from contextvars import Context
from unittest.mock import patch

from postroad.core.log import log
from postroad.runtime import io_thread


class FakeTimeLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 1_000_000.0
        self.blocking_calls = deque()
        """What would run on a handler's thread. These run between the turns of the loop."""
        self._selector = self
        self._clock_resolution = 1e-6

    def time(self):
        return self.now

    @property
    def has_work(self):
        return bool(self._ready or self.blocking_calls)

    def timers(self):
        return [each.when() for each in self._scheduled if not each.cancelled()]

    def call_exception_handler(self, context):
        """The tasks of a dead process are never finished or awaited, so only callbacks count."""
        if "handle" in context:
            log.error(context["message"], exc_info=context["exception"])

    def run_until(self, condition):
        while not condition():
            if self.blocking_calls:
                Context().run(self.blocking_calls.popleft())
            else:
                self._run_once()

    @contextmanager
    def installed(self):
        with (
            patch.multiple(time, time=self.time, monotonic=self.time, time_ns=self._time_ns),
            patch.multiple(io_thread, _loop=self, wait=self._wait),
        ):
            asyncio._set_running_loop(self)
            try:
                yield self
            finally:
                asyncio._set_running_loop(None)

    def _time_ns(self):
        return int(self.now * 1e9)

    def _wait(self, future, timeout):
        deadline = self.call_later(timeout, lambda: None).when()
        self.run_until(lambda: future.done() or self.now >= deadline - 1e-6)

    # These three replace the selector of a real loop.

    def select(self, timeout):
        assert timeout is not None, "Everything waits, and no timer is left."
        self.now += timeout

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass
