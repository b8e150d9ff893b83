"""`once`: a job runs only under the lock on its name, and not at all if that name is done."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from postroad.core.envelope import new_id
from postroad.core.log import log
from postroad.core.message import Once
from postroad.core.outcomes import Ack
from postroad.ports.store import LockResult, Store
from postroad.runtime import io_thread
from postroad.runtime.backoff import Backoff
from postroad.telemetry.logs import note
from postroad.worker.fetcher import Fetcher
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue

_LOOK_EVERY = 0.1

_Entry = tuple[LocalQueue, Job]


class OnceGate:
    """Serves all of a worker's queues, with one round trip to the store for many jobs."""

    def __init__(
        self, store: Store, feed: Fetcher, onward: Callable[[LocalQueue, list[Job]], None]
    ) -> None:
        self._store = store
        self._feed = feed
        self._onward = onward
        self._owner = new_id()
        self._loop = io_thread.loop()
        self.backoff = Backoff("Checking the store for duplicates")
        self._wakeup = asyncio.Event()
        self._roused = False
        self._arrived: list[_Entry] = []
        self._blocked: list[_Entry] = []
        self._look_again_at = 0.0
        self._locked: dict[str, _Entry] = {}

    def admit(self, intake: LocalQueue, jobs: list[Job]) -> None:
        self._arrived += ((intake, job) for job in jobs)
        self._wakeup.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_EVERY if self._locked or self._blocked else None):
                    await self._wakeup.wait()
            self._wakeup.clear()
            self._roused = False
            try:
                await self._unlock_finished()
                await self._lock()
            except Exception as error:
                await self.backoff.wait(error)
                self._wakeup.set()
            else:
                self.backoff.reset()

    def _on_finish(self, _: Job) -> None:
        if not self._roused:
            self._roused = True
            self._loop.call_soon_threadsafe(self._wakeup.set)

    async def _unlock_finished(self) -> None:
        """The record comes before the ack: the other way round, a crash would forget the work."""
        # Without its detour a job was abandoned while it runs, and its lock must be left to lapse.
        ended = {name: job for name, (_, job) in self._locked.items() if job.outcome and job.detour}
        if ended:
            await self._store.unlock(self._owner, {n: _keep(job) for n, job in ended.items()})
            self._look_again_at = 0
        for name, job in ended.items():
            del self._locked[name]
            self._feed.settle(job)

    async def _lock(self) -> None:
        now = time.monotonic()
        if now >= self._look_again_at:
            self._arrived, self._blocked = self._blocked + self._arrived, []
            self._look_again_at = now + _LOOK_EVERY
        asking = {
            name: (intake, job)
            for name, (intake, job) in self._locked.items()
            if job.lock_ends - now < intake.options.lease * 2 / 3
        }
        arrived, self._arrived = self._arrived, []
        for intake, job in arrived:
            name = _once(job).name
            if job.outcome is None and name not in self._locked and name not in asking:
                asking[name] = intake, job
            elif job.outcome is None:
                self._blocked.append((intake, job))
        if asking:
            try:
                leases = {name: intake.options.lease for name, (intake, _) in asking.items()}
                answers = await self._store.lock(self._owner, leases)
            except Exception:
                self._arrived += (
                    entry for name, entry in asking.items() if name not in self._locked
                )
                raise
            self._take_answers(dict(zip(asking.values(), answers, strict=True)), asked_at=now)
        self._make_room_beside_blocked({intake for intake, _ in arrived})

    def _take_answers(self, answers: dict[_Entry, LockResult], asked_at: float) -> None:
        cleared: dict[LocalQueue, list[Job]] = {}
        for (intake, job), answer in answers.items():
            name = _once(job).name
            if answer is LockResult.OURS:
                job.lock_ends = asked_at + intake.options.lease
            if name in self._locked:
                self._take_renewal(job, answer)
            elif answer is LockResult.BUSY:
                self._blocked.append((intake, job))
            elif answer is LockResult.DONE:
                if log.isEnabledFor(logging.DEBUG):
                    note(logging.DEBUG, job.delivery, "Skipped as a duplicate")
                _once(job).is_duplicate = True
                self._feed.finish(job, Ack(job.delivery))
            else:
                # Even if it was given back meanwhile, since its lock must be freed.
                self._locked[name] = intake, job
                job.detour = self._on_finish
                cleared.setdefault(intake, []).append(job)
        for intake, jobs in cleared.items():
            self._onward(intake, [job for job in jobs if job.outcome is None])

    def _take_renewal(self, job: Job, answer: LockResult) -> None:
        if answer is LockResult.BUSY:
            self._feed.lost([job.delivery])
        elif answer is LockResult.DONE:  # By its own transaction, which now keeps duplicates out.
            job.lock_ends = math.inf

    def _make_room_beside_blocked(self, intakes: set[LocalQueue]) -> None:
        counts = Counter(intake for intake, _ in self._blocked)
        for intake in intakes:
            if intake.duplicates != counts[intake]:
                intake.duplicates = counts[intake]
                self._feed.wake()


def _once(job: Job) -> Once:
    assert job.message._once is not None
    return job.message._once


def _keep(job: Job) -> float | None:
    return _once(job).keep if isinstance(job.outcome, Ack) else None
