"""Threads for calls that block.

The standard library's pool does not suit a worker. It refuses new work while Python exits, when an
`atexit` function may still send. It also waits at exit for running calls, which may never end.
"""

import asyncio
import math
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import cached_property
from typing import ParamSpec, TypeVar

from postroad.core.log import log

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_TIMEOUT = 60.0


class ThreadPool:
    """Daemon threads, started on demand up to `max_threads`. Calls start in the order given.

    Idle threads end after a minute, except for the last one. So a pool of one thread runs all its
    calls on the same thread until it is closed.
    """

    def __init__(
        self,
        name: str,
        max_threads: float = math.inf,
        on_shortage: Callable[[], None] | None = None,
    ) -> None:
        """`on_shortage` is called if the system refuses to start a thread.

        The submitted call then stays queued, and the pool's owner should call
        `start_missing_threads` until that succeeds.
        """
        self._on_shortage = on_shortage
        self._name = name
        self._max_threads = max_threads
        self._threads = 0
        self._idle = 0
        self._is_closed = False
        self._calls: deque[Callable[[], None]] = deque()

    @cached_property
    def _changed(self) -> threading.Condition:
        # This is made on first use, because gevent may patch `threading` after we are imported. If
        # two threads get here at once, `setdefault` gives both the same object.
        changed: threading.Condition = vars(self).setdefault("_changed", threading.Condition())
        return changed

    @property
    def has_waiting_calls(self) -> bool:
        """Whether a call is waiting that no idle thread is about to take."""
        return len(self._calls) > self._idle

    def submit(self, call: Callable[[], None]) -> None:
        """Have a thread make the call."""
        with self._changed:
            self._calls.append(call)
            self._changed.notify()
            try:
                self.start_missing_threads()
            except (RuntimeError, MemoryError):  # The system refuses, or Python is exiting.
                if self._on_shortage is not None:
                    self._on_shortage()
                elif not self._threads:  # Otherwise the call can wait for a thread that exists.
                    self._calls.pop()
                    raise

    def start_missing_threads(self) -> None:
        """Start a thread for each waiting call, as far as `max_threads` allows."""
        with self._changed:
            while self.has_waiting_calls and self._threads < self._max_threads:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._threads += 1
                self._idle += 1

    async def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Await a call. Cancelling the wait skips a call that has not started, and no other."""
        future: Future[T] = Future()
        context = copy_context()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(context.run(function, *args, **kwargs))
                except StopIteration as error:  # asyncio refuses this one, and would wait for ever.
                    future.set_exception(RuntimeError(f"A blocking call raised {error!r}"))
                except BaseException as error:
                    future.set_exception(error)

        self.submit(call)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Have each thread end as soon as no call is left for it."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        while call := self._next_call():
            try:
                call()
            except BaseException:
                log.exception("A call on the thread %s failed", self._name)
            del call  # Otherwise its arguments would stay in memory while this thread is idle.
            with self._changed:
                self._idle += 1

    def _next_call(self) -> Callable[[], None] | None:
        with self._changed:
            while not self._calls and not self._is_closed:
                if not self._changed.wait(_IDLE_TIMEOUT) and self._threads > 1:
                    break
            self._idle -= 1
            if self._calls:
                return self._calls.popleft()
            self._threads -= 1
            return None


_shared = ThreadPool("postroad-blocking")


async def run_blocking(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Await a blocking call. The pool has no limit, so a slow call never holds up another."""
    return await _shared.run(function, *args, **kwargs)


def _after_fork() -> None:
    global _shared
    _shared = ThreadPool("postroad-blocking")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
