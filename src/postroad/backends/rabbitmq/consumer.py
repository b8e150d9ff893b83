"""A worker's hold on its queues. Its lease is its connection."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.catalog import StoredCatalog
from postroad.backends.rabbitmq.handovers import Handovers
from postroad.backends.rabbitmq.link import Line
from postroad.backends.rabbitmq.ordered import OrderedQueue
from postroad.backends.rabbitmq.plain import PlainQueue
from postroad.backends.rabbitmq.publisher import Publisher
from postroad.backends.rabbitmq.reader import PATIENCE, Session
from postroad.backends.rabbitmq.streams import Stream
from postroad.core.envelope import Delivery
from postroad.core.errors import QueueMissing, Unavailable
from postroad.core.outcomes import Outcome
from postroad.ports.broker import Consumer, ConsumerSpec, Credit

_IN_TRANSIT = 0.25
"""How long a message may be seen nowhere, on its way out of a delay tier."""
_LEAVE_TAKING = 3.0


class RabbitMQConsumer(Consumer):
    def __init__(
        self,
        session: Session,
        sources: Sequence[ConsumerSpec],
        line: Line,
        catalog: StoredCatalog,
        publisher: Publisher,
    ) -> None:
        def to_queue(source: ConsumerSpec) -> PlainQueue | OrderedQueue:
            if not source.spec.ordered:
                return PlainQueue(session, source)
            notes = Stream(layout.handovers(source.spec.name), line, publisher)
            return OrderedQueue(session, source.spec, line, catalog, Handovers(notes))

        self._session = session
        self._line = line
        self._catalog = catalog
        self._queues = {source.spec.name: to_queue(source) for source in sources}
        self._acked_first = {
            name: queue
            for name, queue in self._queues.items()
            if isinstance(queue, PlainQueue) and queue.ack_first
        }
        self._readers = [reader for queue in self._queues.values() for reader in queue.readers]
        self._reported: set[str] = set()
        self._proven_at = -math.inf
        self._idle_since = math.inf
        self._with_worker = 0
        self._stopped = False
        self._tending = asyncio.get_running_loop().call_later(PATIENCE / 2, self._tend)

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        self._check_queues()
        for outcome in outcomes:
            self._queues[outcome.delivery.queue].settle(outcome)
        self._with_worker -= len(outcomes)
        if self._stopped:
            await self.stop()
            return []
        # After a suspension, what is buffered may long have gone to another worker.
        if credits and time.monotonic() - self._proven_at > self._session.heartbeat / 2:
            await self._is_connected()
        taken = []
        for demand in credits:
            if demand.queue in self._acked_first:
                taken += await self._acked_first[demand.queue].take_and_ack(demand)
        # With no wait after these, since the worker cannot hear of the loss of what it has not got.
        for demand in credits:
            if demand.queue not in self._acked_first:
                taken += self._queues[demand.queue].take(demand)
        if taken:
            self._idle_since = math.inf
        self._with_worker += len(taken)
        return taken

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        # Without a connection, they have all been reported as lost.
        await self._is_connected()

    async def is_drained(self, horizon: float) -> bool:
        """What other workers hold cannot be seen, nor whose messages wait in a delay tier."""
        if not await self._are_queues_empty(horizon):
            self._idle_since = math.inf
            return False
        self._idle_since = min(self._idle_since, time.monotonic())
        idle_for = time.monotonic() - self._idle_since
        tiers = min(layout.ticks_in(horizon).bit_length(), (await self._catalog.read()).tiers)
        # By then all that was in these tiers has arrived, so the rest is for other queues.
        if not tiers or idle_for > 2**tiers * layout.TICK + _IN_TRANSIT:
            return True
        for _ in range(2):
            for level in reversed(range(tiers)):
                if await self._line.ready_in(layout.tier(level)):
                    return False
            await asyncio.sleep(_IN_TRANSIT / 2)
        return await self._are_queues_empty(horizon)

    async def stop(self) -> None:
        self._stop_fetching()
        if self._with_worker <= 0:  # Or the wait would keep the worker from renewing its leases.
            await self._come_to_rest()

    async def close(self) -> None:
        self._tending.cancel()
        self._stop_fetching()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LEAVE_TAKING):
                    await self._come_to_rest()
                    await asyncio.gather(*(reader.let_acks_land() for reader in self._readers))
        finally:
            self._session.relay.cancel()
            for reader in self._readers:
                reader.cancel()
            await self._session.line.close()

    def _stop_fetching(self) -> None:
        if not self._stopped:
            self._stopped = True
            for queue in self._queues.values():
                queue.stop()

    def _check_queues(self) -> None:
        """The worker declares its queues between a `QueueMissing` and its next call."""
        for name in self._reported:
            self._session.missing.discard(name)
            for reader in self._queues[name].readers:
                reader.poke()
        self._reported = set(self._session.missing)
        if self._reported:
            raise QueueMissing(", ".join(sorted(self._reported)))

    async def _is_connected(self) -> bool:
        """Prove it with a round trip. A dead connection ends this by being dropped."""
        link, asked_at = self._session.line.current, time.monotonic()
        if link is None or link.error is not None:
            return False
        try:
            await self._session.line.ask("basic_qos", prefetch_count=1)
        except Unavailable:
            return False
        self._proven_at = asked_at
        return True

    async def _are_queues_empty(self, horizon: float) -> bool:
        by = time.monotonic() + horizon
        queues = self._queues.values()

        def is_busy() -> bool:
            return not self._session.relay.is_idle or any(queue.has_work(by) for queue in queues)

        if is_busy():
            return False
        for name in [name for queue in queues for name in queue.queues_that_flow(by)]:
            if await self._line.ready_in(name):
                return False
        return await self._is_connected() and not is_busy()

    async def _come_to_rest(self) -> None:
        """Wait for the giving back and the copies, as far as the broker lets them go on."""
        while (link := self._session.line.current) is not None and link.error is None:
            await self._session.relay.finish()
            if not any(each.is_adjusting and not each.is_in_trouble for each in self._readers):
                break
            await asyncio.sleep(0.005)
        await self._session.relay.finish()

    def _tend(self) -> None:
        self._tending = asyncio.get_running_loop().call_later(PATIENCE / 2, self._tend)
        for queue in self._queues.values():
            queue.tend()
