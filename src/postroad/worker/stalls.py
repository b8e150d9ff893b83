"""Noticing when one call keeps others from running, so that they are not blamed for the delay.

There are two kinds of stall. The handlers' event loop is *blocked* while async code runs without
awaiting. The whole process is *frozen* while a call holds the GIL, or while it is suspended.
"""

import asyncio
import gc
import logging
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass

from postroad.core.log import log
from postroad.core.message import Message, handled_message
from postroad.telemetry.logs import log_message
from postroad.worker.job import Job

_BLOCKED_AFTER = 0.1
_FROZEN_AFTER = 0.3
_LOG_AFTER = 1.0
_MAX_ALLOWANCE = 60.0
"""Stalls together extend a timeout by at most this long, because a hung call must still time
out."""


@dataclass
class _Stall:
    """A period in which the event loop was blocked, or the process was frozen."""

    start: float
    end: float
    is_freeze: bool
    culprit: tuple[str, str] | None = None
    """The queue and id of the message whose call blocked the loop, if it was a call."""
    is_logged: bool = False


class StallMonitor:
    """Records stalls, and leaves them out when it decides whether a call has timed out.

    Create it on the handlers' event loop. The watchdog calls `tick` while there are jobs. A late
    tick reveals a freeze, and a ping that the loop does not answer reveals that it is blocked.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._loop_thread = threading.get_ident()
        self._stalls: deque[_Stall] = deque(maxlen=1_000)
        self._ticked_at = time.monotonic()
        self._running_at_tick = 0
        self._pinged_at: float | None = None
        self._current: _Stall | None = None
        self.recent_starts: deque[float] = deque(maxlen=2)
        """When the latest calls started. Each call appends to this."""
        self.thawed_at = 0.0
        """When the process last came out of a freeze."""

    def resume(self) -> None:
        """Call after a time without ticks, so that this time is not taken for a freeze."""
        self._ticked_at, self._running_at_tick = time.monotonic(), 0

    def tick(self, now: float, running: list[Job]) -> None:
        if now - self._ticked_at > _FROZEN_AFTER:
            self._note_freeze(now)
        self._ticked_at, self._running_at_tick = now, len(running)
        pinged_at = self._pinged_at
        if pinged_at is None:
            self._current = None
            if any(job.uses_loop for job in running):
                self._pinged_at = now
                self._loop.call_soon_threadsafe(self._answer_ping)
        elif now - pinged_at > _BLOCKED_AFTER:
            self._note_blocked_loop(pinged_at, now)

    def is_late(self, job: Job, timeout: float, now: float) -> bool:
        """Whether the job has run past its timeout, not counting stalls that it did not cause."""
        if job.in_child:
            # A child runs on through our freeze, and its reply may be waiting to be read.
            has_just_thawed = now < self.thawed_at + _FROZEN_AFTER
            return now - job.started_at > timeout + (_MAX_ALLOWANCE if has_just_thawed else 0)
        # The watchdog may be recording a freeze at this moment. Looking for an unrecorded freeze
        # before copying the list finds it either way.
        freeze, stalls = self._freeze_until(now), list(self._stalls)
        if freeze and not any(each.is_freeze and each.start == freeze.start for each in stalls):
            stalls.append(freeze)
        delays = [
            (max(min(stall.end, now) - max(stall.start, job.started_at), 0), stall)
            for stall in stalls
            if stall.is_freeze or (job.uses_loop and stall.culprit != _identity(job.message))
        ]
        # A stall with a known culprit counts in full, because the culprit's own timeout ends it.
        longest = max((delay for delay, stall in delays if stall.culprit), default=0)
        allowance = min(sum(delay for delay, _ in delays), longest + _MAX_ALLOWANCE)
        return now - job.started_at - allowance > timeout

    def is_blocking_the_loop(self, job: Job) -> bool:
        return self._current is not None and self._current.culprit == _identity(job.message)

    def _answer_ping(self) -> None:
        if stall := self._current:
            stall.end = time.monotonic()
        self._pinged_at = None

    def _freeze_until(self, now: float) -> _Stall | None:
        """The freeze since the last tick, if there was one that should extend timeouts.

        We cannot tell which call held the GIL, so a freeze extends the timeout of every call. If
        only one call was running, it is taken to be the cause, and gets no extension.
        """
        since = self._ticked_at
        calls = self._running_at_tick + sum(at > since for at in list(self.recent_starts))
        extends_timeouts = now - since > _FROZEN_AFTER and calls > 1
        return _Stall(since, now, is_freeze=True) if extends_timeouts else None

    def _note_freeze(self, now: float) -> None:
        self.thawed_at = now
        if freeze := self._freeze_until(now):
            self._stalls.append(freeze)
        if (seconds := now - self._ticked_at) > _LOG_AFTER:
            log.warning(
                "This process stood still for %.1f s. If a handler holds the GIL for that long,"
                " give it isolate=True.",
                seconds,
            )

    def _note_blocked_loop(self, pinged_at: float, now: float) -> None:
        message = self._message_on_loop()
        culprit, stall = _identity(message) if message else None, self._current
        if stall is None or stall.culprit != culprit:
            start = max(pinged_at, self.thawed_at) if stall is None else stall.end
            stall = self._current = _Stall(start, now, is_freeze=False, culprit=culprit)
            self._stalls.append(stall)
        stall.end = now
        if now - stall.start > _LOG_AFTER and not stall.is_logged:
            stall.is_logged = True
            self._log_blocked_loop(message)

    def _message_on_loop(self) -> Message | None:
        """The message whose handler is running on the loop, or started the task that is."""
        task = asyncio.current_task(self._loop)
        # This finds the task's context, for which `Task.get_context` needs Python 3.12.
        contexts = [each for each in gc.get_referents(task) if isinstance(each, Context)]
        return contexts[0].get(handled_message) if contexts else None

    def _log_blocked_loop(self, culprit: Message | None) -> None:
        where = ""
        with suppress(KeyError):
            frame = sys._current_frames()[self._loop_thread]
            where = f", at {frame.f_code.co_filename}:{frame.f_lineno}"
        problem = f"has blocked the event loop for over {_LOG_AFTER:g} s{where}"
        if culprit is None:
            log.warning("Code outside any handler %s. No async handler can run meanwhile.", problem)
        else:
            remedy = "Await what is slow, or make the handler a plain def."
            log_message(logging.WARNING, culprit._delivery, f"This call {problem}. {remedy}")


def _identity(message: Message) -> tuple[str, str]:
    """The queue and the id. An event has the same id in each subscription, so both are needed."""
    return message.queue, message.id
