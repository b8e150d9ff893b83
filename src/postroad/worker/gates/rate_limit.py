"""`rate`: the store hands out evenly spaced start times to all workers, and each job needs one."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from postroad.core.prefetch import RATE_HORIZON
from postroad.ports.store import Store
from postroad.runtime.loops import SupervisedLoop
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue

_MAX_SLEEP = 1.0
_BUSY_SLOTS_POLL_INTERVAL = 0.002


class RateLimitGate:
    """Limits one queue. It reserves several starts at once, so a high rate needs few requests."""

    def __init__(self, store: Store, queue: LocalQueue) -> None:
        assert queue.options.rate is not None
        self._store = store
        self._queue = queue
        self._interval = 1 / queue.options.rate
        self._jobs: deque[Job] = deque()
        activity = f"Asking the store for the rate limit of {queue.name}"
        self.loop = SupervisedLoop(activity, self._step)

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        return queue is self._queue

    def admit(
        self, queue: LocalQueue, jobs: list[Job], proceed: Callable[[list[Job]], None]
    ) -> None:
        self._proceed = proceed
        self._jobs += jobs
        self.loop.wake()

    async def _step(self) -> float | None:
        now = time.monotonic()
        for job in self._jobs:  # An expired job must not use up a start.
            if job.expires_at < now and not job.is_duplicate:
                job.drop("expired")
        self._jobs = deque(filter(_is_waiting, self._jobs))
        if not self._jobs:
            return None
        if not self._queue.has_free_slot():
            # Jobs admitted now would pile up behind the busy handlers, and then start in a burst.
            return _BUSY_SLOTS_POLL_INTERVAL
        reserved = await self._store.reserve(
            self._queue.name, len(self._jobs), self._interval, RATE_HORIZON
        )
        if reserved.count:
            await self._admit_evenly(reserved.count, first_at=time.monotonic() + reserved.wait)
        else:
            await asyncio.sleep(min(reserved.wait, _MAX_SLEEP))
        self.loop.wake()
        return None

    async def _admit_evenly(self, count: int, first_at: float) -> None:
        used = 0
        while used < count:
            await asyncio.sleep(max(first_at + used * self._interval - time.monotonic(), 0.001))
            elapsed = time.monotonic() - first_at
            if elapsed > RATE_HORIZON + _MAX_SLEEP:  # We were suspended, so the starts are stale.
                return
            due = max(used, min(count, int(elapsed // self._interval) + 1))
            jobs = [self._jobs.popleft() for _ in range(due - used)]
            self._proceed(list(filter(_is_waiting, jobs)))
            self._queue.fetch_in(0)  # A limited queue fetches only as fast as this gate empties.
            used = due


def _is_waiting(job: Job) -> bool:
    return job.outcome is None and job.interruption is None
