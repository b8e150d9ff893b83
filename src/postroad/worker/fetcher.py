"""Keeps a worker supplied: settles what has finished, renews what is held, fetches more."""

import asyncio
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from postroad.core.envelope import Delivery
from postroad.core.errors import ConfigError, QueueMissing
from postroad.core.log import log
from postroad.core.outcomes import Ack, Outcome
from postroad.core.retry import MAX_PREFETCH
from postroad.ports.broker import ConsumerFactory, Credit
from postroad.runtime import io_thread
from postroad.runtime.backoff import Backoff
from postroad.telemetry.logs import note
from postroad.worker.capacity import Capacity
from postroad.worker.job import Interruption, Job
from postroad.worker.local_queue import LocalQueue

_RESETTLE_AFTER = 1.0


class Fetcher:
    """Runs on the I/O thread and makes one call to the broker at a time."""

    def __init__(
        self,
        supplier: ConsumerFactory,
        intakes: dict[str, LocalQueue],
        capacity: Capacity,
        dispatch: Callable[[LocalQueue, list[Job]], None],
        settled: Callable[[str, list[Job]], None],
    ) -> None:
        self._supplier = supplier
        self._intakes = intakes
        self._capacity = capacity
        self._dispatch = dispatch
        self._settled = settled
        self._consumer = supplier.consumer([intake.source for intake in intakes.values()], self)
        # A server fetches one half while the other runs. A file would only compete for the GIL.
        self._most = MAX_PREFETCH // 2 if supplier.features.remote else MAX_PREFETCH
        self._loop = io_thread.loop()
        self.backoff = Backoff("Consuming")
        self._wakeup = asyncio.Event()
        self._roused = False
        self._finished: deque[Job] = deque()
        self._to_renew: set[LocalQueue] = set()
        self._declared = False
        self._calling = asyncio.Lock()
        self._settling: list[Job] = []
        self.holding = asyncio.Event()

    def finish(self, job: Job, outcome: Outcome) -> None:
        """Have a job settled, unless it already has an outcome. Call from any thread."""
        if job.outcome is None:
            job.outcome = outcome
            (job.detour or self.settle)(job)

    def settle(self, job: Job) -> None:
        self._finished.append(job)
        if not self._roused:
            self._roused = True
            self._loop.call_soon_threadsafe(self.wake)

    def wake(self) -> None:
        self._wakeup.set()

    def renew(self, intake: LocalQueue) -> None:
        self._to_renew.add(intake)
        self.wake()

    def lost(self, deliveries: Sequence[Delivery]) -> None:
        now = time.monotonic()
        for delivery in deliveries:
            job = self._intakes[delivery.queue].held.get(delivery)
            if job is not None and job.outcome is None and job.interruption is None:
                if job.started_at < now:
                    note(logging.WARNING, delivery, "The lease is lost, so the call is cancelled")
                job.interrupt(Interruption.LOST, now)

    def jobs(self) -> Iterator[Job]:
        """All that are not settled yet."""
        yield from self._settling
        for intake in self._intakes.values():
            yield from intake.held.values()

    async def connect(self) -> None:
        """Wait for the broker however long it takes, but fail on what waiting cannot mend."""
        while not self._declared:
            try:
                await self._declare()
            except ConfigError:
                raise
            except Exception as error:
                await self.backoff.wait(error)

    async def run(self) -> None:
        self.wake()
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            self._roused = False
            try:
                async with self._calling:
                    await self._declare()
                    await self._renew()
                    await self._exchange()
            except QueueMissing as missing:
                log.warning("The queue %s was deleted, so it is declared again", missing)
                self._declared = False
                self.wake()
            except Exception as error:
                await self.backoff.wait(error)
                self.wake()
            else:
                self.backoff.reset()

    async def is_drained(self, horizon: float) -> bool:
        async with self._calling:
            return not any(self.jobs()) and await self._consumer.is_drained(horizon)

    async def stop_fetching(self) -> None:
        async with self._calling:
            await self._consumer.stop()

    async def close(self) -> None:
        await self._consumer.close()

    async def _declare(self) -> None:
        if not self._declared:
            await self._supplier.declare([intake.source.spec for intake in self._intakes.values()])
            self._declared = True

    async def _renew(self) -> None:
        intakes, self._to_renew = self._to_renew, set()
        jobs = [(job, intake.options.lease) for intake in intakes for job in intake.held.values()]
        if jobs:
            asked_at = time.monotonic()
            await self._consumer.extend([job.delivery for job, _ in jobs])
            for job, lease in jobs:
                job.lease_ends = asked_at + lease

    async def _exchange(self) -> None:
        by_queue = self._take_finished()
        finished = self._settling = list(chain.from_iterable(by_queue.values()))
        outcomes = [job.outcome for job in finished if job.outcome is not None]
        # Leases are counted from before the request, so ours ends no later than the broker's.
        asked_at = time.monotonic()
        try:
            deliveries = await self._consumer.settle_and_fetch(outcomes, self._demands())
        except Exception:
            self._settle_later(finished)
            raise
        finally:
            self._settling = []
        if deliveries:
            self._accept(deliveries, asked_at)
        for queue, jobs in by_queue.items():
            self._settled(queue, jobs)

    def _take_finished(self) -> dict[str, list[Job]]:
        finished = defaultdict(list)
        for _ in range(len(self._finished)):
            job = self._finished.popleft()
            intake = self._intakes[job.delivery.queue]
            if job.delivery in intake.held:  # Two threads can race to finish a job at the stop.
                intake.drop(job)
                finished[job.delivery.queue].append(job)
        return finished

    def _settle_later(self, jobs: list[Job]) -> None:
        # Acks go first and alone: a full broker refuses dead letters until acks have made room.
        for job in jobs:
            self._intakes[job.delivery.queue].hold(job)
        self._finished.extendleft(job for job in reversed(jobs) if isinstance(job.outcome, Ack))
        if others := [job for job in jobs if not isinstance(job.outcome, Ack)]:
            self._loop.call_later(_RESETTLE_AFTER, self._resettle, others)

    def _resettle(self, jobs: list[Job]) -> None:
        self._finished.extend(jobs)
        self.wake()

    def _demands(self) -> list[Credit]:
        intakes = self._intakes.values()
        share = self._capacity.spare_bytes(self, sum(i.bytes for i in intakes)) // len(intakes)
        return [demand for intake in intakes if (demand := intake.demand(self._most, share))]

    def _accept(self, deliveries: list[Delivery], asked_at: float) -> None:
        now = time.monotonic()
        by_queue: dict[str, list[Delivery]] = {}
        for delivery in deliveries:
            by_queue.setdefault(delivery.queue, []).append(delivery)
        for queue, group in by_queue.items():
            intake = self._intakes[queue]
            lease_ends = math.inf if intake.source.ack_first else asked_at + intake.options.lease
            jobs = [Job(delivery, now, lease_ends) for delivery in group]
            for job in jobs:
                intake.hold(job)
            self._dispatch(intake, jobs)
        self.holding.set()
        self.wake()
