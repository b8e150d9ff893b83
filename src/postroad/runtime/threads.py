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

    def __init__(self, name: str, max_threads: float = math.inf) -> None:
        self._name = name
        self._max_threads = max_threads
        self._threads = 0
        self._idle = 0
        self._is_closed = False
        self._calls: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()

    @property
    def has_waiting_calls(self) -> bool:
        """Whether a call is waiting because every thread that the pool may have is busy."""
        return self._threads >= self._max_threads and bool(self._calls)

    def submit(self, call: Callable[[], None]) -> None:
        """Have a thread make the call. Raises only if the pool has no thread and can start none."""
        with self._changed:
            if len(self._calls) >= self._idle and self._threads < self._max_threads:
                self._start_thread()
            self._calls.append(call)
            self._changed.notify()

    async def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Await a call. Cancelling the wait skips a call that has not started, and no other."""
        future: Future[T] = Future()
        context = copy_context()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(context.run(function, *args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        self.submit(call)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Have each thread end as soon as no call is left for it."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _start_thread(self) -> None:
        try:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        except RuntimeError:
            # The process is at its limit of threads, or Python is exiting. The call can still
            # wait for a thread that exists.
            if not self._threads:
                raise
        else:
            self._threads += 1

    def _serve(self) -> None:
        while call := self._next_call():
            try:
                call()
            except BaseException:
                log.exception("A call on the thread %s failed", self._name)
            del call  # Otherwise its arguments would stay in memory while this thread is idle.

    def _next_call(self) -> Callable[[], None] | None:
        with self._changed:
            self._idle += 1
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
