"""Background work on the I/O thread. None of it can fail without a line in the log."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any

from postroad.core.log import log
from postroad.core.text import summarise
from postroad.runtime import io_thread
from postroad.runtime.backoff import Backoff

_RESTART_DELAY = 0.1

_spawned: set[asyncio.Task[None]] = set()
"""An event loop keeps only weak references to its tasks, so these are kept here."""


class SupervisedLoop:
    """Calls `step` again and again, one call at a time, whatever the calls raise.

    The first call follows the first `wake()`. A step returns the seconds until its next call, or
    None to wait for `wake()`. A step that raises is logged, and is called again after a backoff.
    A loop that waits has no task, so an object that owns one can still be garbage collected.
    """

    def __init__(self, activity: str, step: Callable[[], Awaitable[float | None]]) -> None:
        self.backoff = Backoff(activity)
        self._activity = activity
        self._step = step
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_started = False
        self._is_due = False
        self._wake_is_posted = False
        self._is_stopped = False

    @property
    def is_idle(self) -> bool:
        """Whether no step is running or waiting out a backoff."""
        return self._task is None

    def start(self) -> None:
        """Call `wake` once. Later calls do nothing, so they never shorten a step's delay."""
        if not self._is_started:
            self._is_started = True
            self.wake()

    def wake(self) -> None:
        """Run the step as soon as possible. If it is running now, run it once more afterwards."""
        self._is_due = True
        if self._task is None and not self._is_stopped:
            # The step gets an empty context, so that it does not inherit the handled message or the
            # open transaction of the code that woke it.
            context = Context()
            self._task = asyncio.create_task(self._run(), context=context)
            self._task.add_done_callback(self._restart_if_dead, context=context)

    def wake_threadsafe(self) -> None:
        """Like `wake`, from any thread. Calls made before the next step are merged into one."""
        if not self._wake_is_posted:
            loop = io_thread.loop()  # This may fail to start the thread, so it comes first.
            self._wake_is_posted = True
            loop.call_soon_threadsafe(self.wake, context=Context())

    def cancel(self) -> None:
        """End the loop for good, without waiting for a running step to unwind."""
        self._is_stopped = True
        self._cancel_timer()
        if self._task is not None:
            self._task.cancel()

    async def stop(self) -> None:
        """End the loop for good, and wait for a running step to unwind."""
        self.cancel()
        if self._task is not None:
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while self._is_due and not self._is_stopped:
            self._is_due = self._wake_is_posted = False
            self._cancel_timer()
            try:
                delay = await self._step()
            except GeneratorExit:
                raise
            except BaseException as error:
                # Unless we were stopped, even a CancelledError is just the step's failure.
                if not self._is_stopped:
                    self._is_due = True
                    await self.backoff.wait(error)
            else:
                self.backoff.reset()
                if delay is not None and not self._is_stopped:
                    self._timer = asyncio.get_running_loop().call_later(delay, self.wake)
        self._task = None

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _restart_if_dead(self, task: asyncio.Task[None]) -> None:
        """Handle what `_run` cannot catch, such as a cancellation before it starts."""
        if self._task is not task:
            return
        self._task = None
        if not self._is_stopped:
            self._timer = task.get_loop().call_later(_RESTART_DELAY, self.wake)
            error = None if task.cancelled() else task.exception()
            log.error("%s ended unexpectedly, and is restarted", self._activity, exc_info=error)


def spawn(activity: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a coroutine that runs once, in the background, and log it if it fails."""

    def report(task: asyncio.Task[None]) -> None:
        _spawned.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            log.error("%s failed: %s", activity, summarise(error), exc_info=error)

    task = asyncio.create_task(work)
    _spawned.add(task)
    task.add_done_callback(report)
    return task
