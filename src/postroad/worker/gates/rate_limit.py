"""`rate`: each job starts at a turn of its own, which the store hands out across all workers."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from postroad.core.retry import RATE_HORIZON
from postroad.ports.store import Store
from postroad.runtime.backoff import Backoff
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue

_LONGEST_NAP = 1.0


class RateGate:
    """Takes a moment's worth of turns at a time, so a high rate needs few round trips."""

    def __init__(
        self, store: Store, intake: LocalQueue, onward: Callable[[LocalQueue, list[Job]], None]
    ) -> None:
        assert intake.options.rate is not None
        self._store = store
        self._intake = intake
        self._onward = onward
        self._queue = intake.source.spec.name
        self._interval = 1 / intake.options.rate
        self.backoff = Backoff(f"Asking the store for the rate limit of {self._queue}")
        self._jobs: deque[Job] = deque()
        self._arrived = asyncio.Event()

    def admit(self, jobs: list[Job]) -> None:
        self._jobs += jobs
        self._arrived.set()

    async def run(self) -> None:
        while True:
            self._jobs = deque(job for job in self._jobs if _is_waiting(job))
            if not self._jobs:
                self._arrived.clear()
                await self._arrived.wait()
            elif not self._intake.has_free_slot():
                # Turns saved up behind busy handlers would all be used at once.
                await asyncio.sleep(0.002)
            else:
                await self._take_turns()

    async def _take_turns(self) -> None:
        try:
            slots = await self._store.reserve(
                self._queue, len(self._jobs), self._interval, RATE_HORIZON
            )
        except Exception as error:
            await self.backoff.wait(error)
            return
        self.backoff.reset()
        first_at = time.monotonic() + slots.wait
        if not slots.count:
            await asyncio.sleep(min(slots.wait, _LONGEST_NAP))
        used = 0
        while used < slots.count:
            await asyncio.sleep(max(first_at + used * self._interval - time.monotonic(), 0.001))
            late = time.monotonic() - first_at
            if late > RATE_HORIZON + _LONGEST_NAP:  # We were suspended, and the turns are stale.
                return
            due = max(used, min(slots.count, int(late // self._interval) + 1))
            jobs = [self._jobs.popleft() for _ in range(due - used)]
            self._onward(self._intake, [job for job in jobs if _is_waiting(job)])
            used = due


def _is_waiting(job: Job) -> bool:
    return job.outcome is None and job.interruption is None
