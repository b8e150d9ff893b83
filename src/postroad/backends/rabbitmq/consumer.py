"""One worker's consumer, which passes credits and outcomes on to each of its queues."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.catalog import RabbitMQCatalog
from postroad.backends.rabbitmq.connection import AMQPConnector
from postroad.backends.rabbitmq.handovers import HandoverLog
from postroad.backends.rabbitmq.ordered import OrderedQueue
from postroad.backends.rabbitmq.partition import OrderedQueueState
from postroad.backends.rabbitmq.publisher import ConfirmingPublisher
from postroad.backends.rabbitmq.reader import IDLE_TIMEOUT, ConsumerSession
from postroad.backends.rabbitmq.streams import Stream
from postroad.backends.rabbitmq.unordered import UnorderedQueue
from postroad.core.envelope import Delivery
from postroad.core.errors import QueueMissing, Unavailable
from postroad.core.outcomes import Outcome
from postroad.ports.broker import Consumer, ConsumerSpec, Credit
from postroad.runtime.loops import SupervisedLoop

_TRANSIT_TIME = 2.0
"""How long a message that leaves a delay tier may be counted in no queue at all."""
_CLOSE_TIMEOUT = 3.0


class RabbitMQConsumer(Consumer):
    """RabbitMQ has no lease per message. A worker keeps its messages while it is connected."""

    def __init__(
        self,
        session: ConsumerSession,
        sources: Sequence[ConsumerSpec],
        connector: AMQPConnector,
        catalog: RabbitMQCatalog,
        publisher: ConfirmingPublisher,
    ) -> None:
        def to_queue(source: ConsumerSpec) -> UnorderedQueue | OrderedQueue:
            if not source.spec.ordered:
                return UnorderedQueue(session, source)
            notes = Stream(layout.handovers(source.spec.name), connector, publisher)
            shared = OrderedQueueState(source.spec, connector, catalog, HandoverLog(notes))
            return OrderedQueue(session, shared)

        self._session = session
        self._connector = connector
        self._catalog = catalog
        self._queues = {source.spec.name: to_queue(source) for source in sources}
        self._ack_first_queues = {
            name: queue
            for name, queue in self._queues.items()
            if isinstance(queue, UnorderedQueue) and queue.ack_first
        }
        self._readers = [reader for queue in self._queues.values() for reader in queue.readers]
        self._reported_missing: set[str] = set()
        self._pinged_at = -math.inf
        self._idle_since = math.inf
        self._delay_seen_at = -math.inf
        self._in_flight = 0
        self._stopped = False
        self._demand_loop = SupervisedLoop("Checking prefetched messages", self._check_demand)
        self._demand_loop.wake()
        self._keepalive_loop = SupervisedLoop("Keeping the connection alive", self._keep_alive)
        self._keepalive_loop.wake()

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        self._raise_if_queues_missing()
        for outcome in outcomes:
            self._queues[outcome.delivery.queue].settle(outcome)
        self._in_flight -= len(outcomes)
        if self._stopped:
            await self.stop()
            return []
        # If this process was suspended, its buffered messages may have gone to another worker long
        # ago. A ping finds that out before they are delivered.
        if credits and time.monotonic() - self._pinged_at > self._session.heartbeat / 2:
            await self._ping()
        taken = []
        for credit in credits:
            if credit.queue in self._ack_first_queues:
                taken += await self._ack_first_queues[credit.queue].take_and_ack(credit)
        # Nothing may be awaited after these are taken. If the channel closed during such a wait,
        # the worker would be told that it lost messages which it has not received yet.
        for credit in credits:
            if credit.queue not in self._ack_first_queues:
                taken += self._queues[credit.queue].take(credit)
        if taken:
            self._idle_since = math.inf
        self._in_flight += len(taken)
        return taken

    def has_more(self, queue: str) -> bool:
        reader = self._queues[queue]
        return isinstance(reader, UnorderedQueue) and reader.has_more()

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        # A live connection is all that a lease needs. If it is gone, these deliveries have already
        # been reported as lost.
        await self._ping()

    async def is_drained(self, horizon: float) -> bool:
        """AMQP shows neither what other workers hold, nor whose messages wait in a delay tier."""
        if not await self._are_queues_empty(horizon):
            self._idle_since = math.inf
            return False
        self._idle_since = min(self._idle_since, time.monotonic())
        idle_for = time.monotonic() - self._idle_since
        tiers = min(layout.ticks_in(horizon).bit_length(), (await self._catalog.read()).tiers)
        # After this long, all that was in these tiers when we became idle has arrived. Whatever is
        # in them now is taken to be for other queues.
        if not tiers or idle_for > 2**tiers * layout.TICK + _TRANSIT_TIME:
            return True
        for level in reversed(range(tiers)):
            if await self._connector.count_ready(layout.tier(level)):
                self._delay_seen_at = time.monotonic()
                return False
        empty_for = time.monotonic() - max(self._idle_since, self._delay_seen_at)
        return empty_for > _TRANSIT_TIME and await self._are_queues_empty(horizon)

    async def stop(self) -> None:
        self._stop_fetching()
        # With messages in flight, a wait here would keep the worker from renewing their leases.
        if self._in_flight <= 0:
            await self._finish_pending_work()

    async def close(self) -> None:
        self._demand_loop.cancel()
        self._keepalive_loop.cancel()
        self._stop_fetching()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT):
                    await self._finish_pending_work()
                    await asyncio.gather(*(reader.flush_acks() for reader in self._readers))
        finally:
            for reader in self._readers:
                reader.cancel()
            await self._session.close()

    def _stop_fetching(self) -> None:
        if not self._stopped:
            self._stopped = True
            for queue in self._queues.values():
                queue.stop()

    def _raise_if_queues_missing(self) -> None:
        """Report deleted queues, and resume those that the previous call reported.

        The worker declares its queues again between a `QueueMissing` and its next call.
        """
        for name in self._reported_missing:
            self._session.missing.discard(name)
            for reader in self._queues[name].readers:
                reader.wake()
        self._reported_missing = set(self._session.missing)
        if self._reported_missing:
            raise QueueMissing(*sorted(self._reported_missing))

    async def _ping(self) -> bool:
        """Test the connection with a round trip. On a dead one, the liveness check ends this."""
        if not self._session.connector.is_open:
            return False
        asked_at = time.monotonic()
        try:
            await self._session.connector.call("basic_qos", prefetch_count=1)
        except Unavailable:
            return False
        self._pinged_at = asked_at
        return True

    async def _keep_alive(self) -> float:
        """A long lease makes heartbeats so rare that a proxy would drop the connection as idle."""
        await self._ping()
        return self._connector.address.heartbeat / 2

    async def _are_queues_empty(self, horizon: float) -> bool:
        by = time.monotonic() + horizon
        queues = self._queues.values()

        def is_busy() -> bool:
            republishing = not self._session.republisher.is_idle
            return republishing or any(queue.has_work(by) for queue in queues)

        if is_busy():
            return False
        for name in [name for queue in queues for name in queue.unblocked_queues(by)]:
            if await self._connector.count_ready(name):
                return False
        return await self._ping() and not is_busy()

    async def _finish_pending_work(self) -> None:
        """Wait until messages are given back and copies are stored, if the broker allows."""
        while self._session.connector.is_open:
            await self._session.flush_copies()
            if not any(reader.is_reconciling for reader in self._readers):
                break
            await asyncio.sleep(0.005)
        await self._session.flush_copies()

    async def _check_demand(self) -> float:
        for queue in self._queues.values():
            queue.check_demand()
        return IDLE_TIMEOUT / 2
