"""A worker's side of the broker: it renews leases, settles finished jobs and fetches more."""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain

from postroad.core.envelope import Delivery
from postroad.core.errors import ConfigError, QueueMissing
from postroad.core.log import log
from postroad.core.outcomes import Ack
from postroad.core.prefetch import MAX_PREFETCH
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Consumer, ConsumerFactory, Credit, Features
from postroad.runtime import io_thread
from postroad.runtime.loops import SupervisedLoop
from postroad.telemetry.logs import log_message
from postroad.worker.context import PrefetchBudget
from postroad.worker.job import Interruption, Job
from postroad.worker.local_queue import LocalQueue

_SETTLE_RETRY_DELAY = 1.0


class Fetcher:
    """Makes all of one worker's calls to its consumer, one at a time, on the I/O thread.

    `on_delivered` gets a queue's name, its new deliveries, and the time from which their leases
    count. `on_settled` gets a queue's name and the jobs whose outcomes the broker has stored.
    """

    def __init__(
        self,
        broker: ConsumerFactory,
        queues: dict[str, LocalQueue],
        budget: PrefetchBudget,
        on_delivered: Callable[[str, list[Delivery], float], None],
        on_settled: Callable[[str, list[Job]], None],
    ) -> None:
        self._broker = broker
        self._queues = queues
        self._budget = budget
        self._on_delivered = on_delivered
        self._on_settled = on_settled
        self._max_fetch = {
            queue: _max_fetch(broker.features, queue.spec.spec) for queue in queues.values()
        }
        self._shortest_lease = min(queue.options.lease for queue in queues.values())
        self.loop = SupervisedLoop("Consuming", self._step)
        self._is_started = False
        self._is_declared = False
        self._stepped_at = 0.0
        self._calling = asyncio.Lock()
        self._finished: deque[Job] = deque()
        self._settling: list[Job] = []
        self._to_renew: set[LocalQueue] = set()
        self.observers: list[Callable[[set[str], set[str]], None]] = []
        """After each request, these get the queues that it asked for, and those that delivered."""

    @cached_property
    def _consumer(self) -> Consumer:
        """It is created at its first use, since declaring a queue may find it more sub-queues."""
        return self._broker.consumer([queue.spec for queue in self._queues.values()], self)

    async def connect(self) -> None:
        """Wait for the broker however long it takes. Raise only if waiting cannot help."""
        while not self._is_declared:
            try:
                await self._declare()
            except ConfigError:
                raise
            except Exception as error:
                await self.loop.backoff.wait(error)
        _ = self._consumer  # A broker may refuse its options, which must stop the worker here.

    def start(self) -> None:
        self._is_started = True
        self.wake()

    def wake(self) -> None:
        if self._is_started:
            self.loop.wake()

    def settle(self, job: Job) -> None:
        """Send a job's outcome to the broker with the next request. Call from any thread."""
        job.is_finalized = True
        self._finished.append(job)
        self.loop.wake_threadsafe()

    def renew(self, queue: LocalQueue) -> None:
        """Renew the lease of every job of this queue."""
        self._to_renew.add(queue)
        self.wake()

    def lost(self, deliveries: Sequence[Delivery]) -> None:
        """Another worker may have these messages now, so interrupt their jobs."""
        now = time.monotonic()
        for delivery in deliveries:
            job = self._queues[delivery.queue].held.get(delivery)
            if job is not None and job.outcome is None and job.interruption is None:
                job.interrupt(Interruption.LOST, now)
                if job.started_at < now:
                    text = "The lease is lost, so the call is cancelled"
                    log_message(logging.WARNING, delivery, text)

    def jobs(self) -> Iterator[Job]:
        """Every job that is not settled yet."""
        yield from self._settling
        for queue in self._queues.values():
            yield from queue.held.values()

    async def is_drained(self, horizon: float) -> bool:
        async with self._calling:
            return not any(self.jobs()) and await self._consumer.is_drained(horizon)

    async def stop_fetching(self) -> None:
        async with self._calling:
            await self._consumer.stop()

    async def close(self) -> None:
        await self._consumer.close()

    async def _step(self) -> None:
        try:
            async with self._calling:
                await self._declare()
                await self._renew()
                await self._settle_and_fetch()
        except QueueMissing as missing:
            for name in missing.args:
                log.warning("The queue %s was deleted, so it is declared again", name)
            self._is_declared = False
            self.wake()

    async def _declare(self) -> None:
        if not self._is_declared:
            await self._broker.declare([queue.handler.spec for queue in self._queues.values()])
            self._is_declared = True

    async def _renew(self) -> None:
        asked_at = time.monotonic()
        queues, self._to_renew = self._to_renew, set()
        if asked_at - self._stepped_at > self._shortest_lease * 2 / 3:
            # The process may have been frozen past a lease. Fetching before renewing would then
            # take our own running message a second time.
            queues = {queue for queue in self._queues.values() if not queue.spec.ack_first}
        jobs = [(job, queue.options.lease) for queue in queues for job in queue.held.values()]
        if jobs:
            await self._consumer.extend([job.delivery for job, _ in jobs])
            for job, lease in jobs:
                job.lease_ends = asked_at + lease
        self._stepped_at = asked_at

    async def _settle_and_fetch(self) -> None:
        by_queue = self._take_finished()
        finished = self._settling = list(chain.from_iterable(by_queue.values()))
        outcomes = [job.outcome for job in finished if job.outcome is not None]
        # We count leases from before the request, so ours end no later than the broker's.
        asked_at = time.monotonic()
        try:
            credits = self._credits()
            deliveries = await self._consumer.settle_and_fetch(outcomes, credits)
        except BaseException:
            self._settle_later(finished)
            raise
        finally:
            self._settling = []
        if deliveries:
            self._dispatch(deliveries, asked_at)
        for name, jobs in by_queue.items():
            self._on_settled(name, jobs)
        if self.observers:
            asked, delivered = {each.queue for each in credits}, {each.queue for each in deliveries}
            for observe in self.observers:
                observe(asked, delivered)

    def _take_finished(self) -> dict[str, list[Job]]:
        finished = defaultdict(list)
        for _ in range(len(self._finished)):
            job = self._finished.popleft()
            finished[job.delivery.queue].append(job)
        return {name: self._queues[name].drop(jobs) for name, jobs in finished.items()}

    def _settle_later(self, jobs: list[Job]) -> None:
        """Take back jobs whose outcomes the broker did not store, to send those again."""
        # Acks go first and alone, because a full broker refuses dead letters until it has room.
        for job in jobs:
            self._queues[job.delivery.queue].hold([job])
        self._finished.extendleft(job for job in reversed(jobs) if isinstance(job.outcome, Ack))
        if others := [job for job in jobs if not isinstance(job.outcome, Ack)]:
            io_thread.loop().call_later(_SETTLE_RETRY_DELAY, self._settle_again, others)

    def _settle_again(self, jobs: list[Job]) -> None:
        self._finished.extend(jobs)
        self.wake()

    def _credits(self) -> list[Credit]:
        queues = self._queues.values()
        spare = self._budget.spare_bytes(self, sum(queue.held_bytes for queue in queues))
        share = spare // len(queues)
        credits = (queue.credit(most, share) for queue, most in self._max_fetch.items())
        return [credit for credit in credits if credit]

    def _dispatch(self, deliveries: list[Delivery], asked_at: float) -> None:
        self.wake()  # The broker may have more.
        by_queue = defaultdict(list)
        for delivery in deliveries:
            by_queue[delivery.queue].append(delivery)
        with ExitStack() as calls:  # Each queue gets its deliveries, even if another's call raises.
            for name, group in reversed(by_queue.items()):
                calls.callback(self._on_delivered, name, group, asked_at)


def _max_fetch(features: Features, queue: QueueSpec) -> int:
    """The most messages to ask for at once, so that some are fetched while others run."""
    if not features.remote:
        return MAX_PREFETCH  # A fetch from a SQLite file competes with handlers for the GIL.
    if queue.ordered and not features.partitioned:
        # A fetch that took a message of every key would leave nothing to fetch until those end.
        return MAX_PREFETCH // 4
    return MAX_PREFETCH // 2
