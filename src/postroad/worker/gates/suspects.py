"""Finding the message that kills workers, without blaming others that those workers also held.

When a worker dies, the broker adds one to the crash count of every message that it held. The higher
a message's count, the more it is kept apart from others. Each constant below that ends in `_AT` is
the count at which a stage begins.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from postroad.core.errors import WorkerKilled
from postroad.core.log import log
from postroad.core.retry import after_failure
from postroad.core.rng import rng
from postroad.core.text import summarise
from postroad.runtime.loops import SupervisedLoop
from postroad.telemetry.logs import log_message
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue
from postroad.worker.process.child_pool import ChildPool

_SUSPECT_AT = 2
"""The message is a suspect, and runs in a child process. If it keeps killing those, it is
dead-lettered (see child_call.py)."""
_STAGGER_AT = 4
"""Workers die although the message ran in a child, so some suspect may be killing the whole
container. These suspects start one after another in random order, so that harmless ones get to
finish."""
_PROTECT_AT = 10
"""While the message runs, every other call runs in a child too. Then no other message can kill the
worker and add to this one's count."""
_GIVE_UP_AT = 20
"""The message is dead-lettered without another attempt. `recover` still runs."""
_SKIP_RECOVER_AT = 22
"""Even decoding the message or calling `recover` kills the worker, so none of the user's code
runs."""

_MAX_HEAD_START = 300.0
"""A staggered suspect's head start is the time for which it runs before the next one may start."""
_MAX_JITTER = 2.0
"""A staggered suspect first waits for a random time up to this. Otherwise the one whose lease runs
out a moment before the others' would go first every time."""
_POLL_INTERVAL = 0.02


def is_suspect(job: Job) -> bool:
    return job.delivery.crashes >= _SUSPECT_AT


class _Waiting(NamedTuple):
    """A staggered suspect that has not started yet."""

    job: Job
    queue: LocalQueue
    proceed: Callable[[list[Job]], None]
    due_at: float


class SuspectGate:
    """Sends suspects to child processes. Apart from that, a suspect is an ordinary job."""

    def __init__(self, children: ChildPool | None, unsettled: Callable[[], Iterable[Job]]) -> None:
        self._children = children
        self._unsettled = unsettled
        self._waiting: list[_Waiting] = []
        self._latest: Job | None = None
        self._latest_at = 0.0
        self.loop = SupervisedLoop("Starting suspected messages", self._start_next)

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        return True

    def admit(
        self, queue: LocalQueue, jobs: list[Job], proceed: Callable[[list[Job]], None]
    ) -> None:
        proceed(
            [
                job
                for job in jobs
                if job.delivery.crashes < _SUSPECT_AT or self._may_proceed(job, queue, proceed)
            ]
        )

    def _may_proceed(
        self, job: Job, queue: LocalQueue, proceed: Callable[[list[Job]], None]
    ) -> bool:
        crashes, children = job.delivery.crashes, self._children
        job.in_child = children is not None
        if crashes >= _GIVE_UP_AT:
            error = job.error = WorkerKilled(f"{crashes} workers died while they held this message")
            if crashes >= _SKIP_RECOVER_AT:
                log_message(logging.ERROR, job.delivery, f"Dead-lettered: {summarise(error)}")
                job.finish(after_failure(job.delivery, queue.options, error))
            return job.outcome is None
        text = "Workers died while they held this message, so it runs alone"
        log_message(logging.INFO, job.delivery, text)
        if children is None:
            log.warning(
                "No child process can load the app, so a suspect runs in this one. Define the app"
                " and its handlers at the top level of a module that can be imported."
            )
        elif crashes >= _PROTECT_AT:
            children.protect(job)
        if crashes < _STAGGER_AT and self._can_isolate(job):
            return True
        due_at = time.monotonic() + rng.uniform(0, _MAX_JITTER)
        self._waiting.append(_Waiting(job, queue, proceed, due_at))
        self.loop.wake()
        return False

    def _can_isolate(self, job: Job) -> bool:
        return self._children is not None and self._children.can_start_for(job)

    async def _start_next(self) -> float | None:
        queues = {each.queue for each in self._waiting}
        self._waiting = [each for each in self._waiting if each.job.outcome is None]
        chosen = min(self._waiting, key=lambda each: each.due_at, default=None)
        if chosen and chosen.due_at <= time.monotonic() and not self._latest_has_head_start():
            self._waiting.remove(chosen)
            self._latest, self._latest_at = chosen.job, time.monotonic()
            chosen.proceed([chosen.job])
        waiting = Counter(each.queue for each in self._waiting)
        for queue in queues:
            queue.set_blocked(self, waiting[queue])
        return _POLL_INTERVAL if self._waiting else None

    def _latest_has_head_start(self) -> bool:
        """Whether the suspect that started last should still run without the others."""
        # Having finished is not enough. Until it is settled, a crash would still add to its count.
        if self._latest is None or self._latest not in self._unsettled():
            return False
        # The head start doubles with each crash, until it is long enough for a harmless call.
        doubled = min(2.0 ** (self._latest.delivery.crashes - _STAGGER_AT + 1), _MAX_HEAD_START)
        head_start = doubled if self._can_isolate(self._latest) else math.inf
        return time.monotonic() - self._latest_at < head_start
