"""Admin operations: queue statistics, dead letters, the event log, purging and removing."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.catalog import RabbitMQCatalog
from postroad.backends.rabbitmq.channel import Channel, Incoming
from postroad.backends.rabbitmq.codec import to_dead_letter
from postroad.backends.rabbitmq.connection import AMQPConnector, locked
from postroad.backends.rabbitmq.eventlog import RabbitMQEventLog
from postroad.backends.rabbitmq.health import (
    check_server_version,
    check_through_api,
    unrouted_finding,
)
from postroad.backends.rabbitmq.management import ManagementAPI
from postroad.backends.rabbitmq.router import RabbitMQRouter, route
from postroad.backends.rabbitmq.topology import RabbitMQTopology
from postroad.core.envelope import Envelope, StoredLetter
from postroad.core.errors import Unavailable
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.broker import (
    Finding,
    Inspector,
    Lookup,
    QueueStats,
)

_PAGE_SIZE = 500
_PAGE_BYTES = 16 * 2**20
_REQUEUE_TIMEOUT = 2.0


class BrowsedMessage(NamedTuple):
    """A message that was fetched to be looked at. It returns to its queue unless it is acked."""

    channel: Channel
    message: Incoming


class RabbitMQInspector(Inspector):
    def __init__(
        self,
        connector: AMQPConnector,
        catalog: RabbitMQCatalog,
        log: RabbitMQEventLog,
        topology: RabbitMQTopology,
        router: RabbitMQRouter,
    ) -> None:
        self._connector = connector
        self._catalog = catalog
        self._log = log
        self._topology = topology
        self._router = router
        self._management = ManagementAPI(connector.address)

    async def catalog(self) -> Catalog:
        contents = await self._catalog.read()
        return Catalog(dict(contents.queues), dict(contents.events))

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]:
        unacked = await self._management.unacked()
        return [await self._measure(queue, unacked) for queue in queues]

    async def check_health(self) -> list[Finding]:
        findings = await check_through_api(self._management, await self._catalog.read())
        findings += await check_server_version(self._connector)
        if count := await self._connector.count_ready(layout.UNROUTED):
            findings.append(unrouted_finding(count))
        return findings

    async def dead_letters(
        self, queue: QueueSpec, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[StoredLetter], None]:
        async with aclosing(_browse(self._connector, layout.dead(queue.name))) as pages:
            async for page in pages:
                yield [to_dead_letter(browsed.message, queue, receipt=browsed) for browsed in page]

    async def redrive(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        refused = await self._router.send([route(letter.envelope, queue) for letter in letters])
        await _delete([each.receipt for index, each in enumerate(letters) if index not in refused])
        for error in refused.values():
            raise error
        return len(letters)

    async def discard(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        return await _delete([letter.receipt for letter in letters])

    def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        return self._log.read(queue, since, until)

    async def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        # Messages move from higher tiers to lower ones. Purging in the same direction lets none
        # slip past.
        for level in reversed(range((await self._catalog.read()).tiers)):
            async for count in self._purge_delays(layout.tier(level), queue):
                yield count
        for history in self._histories(queue):
            # Workers move on to live events when they reach a history's end marker or the queue is
            # deleted. A purge would drop the marker, so the queue is deleted instead.
            deleted = await self._connector.call("queue_delete", history)
            yield max(deleted.message_count - 1, 0)
        for name in (queue.name, *layout.partitions(queue)):
            if await self._connector.find_queue(name):
                yield (await self._connector.call("queue_purge", name)).message_count

    async def remove(self, queue: QueueSpec) -> None:
        for level in reversed(range((await self._catalog.read()).tiers)):
            async for _ in self._purge_delays(layout.tier(level), queue):
                pass
        await self._topology.remove(queue)

    async def _measure(self, queue: QueueSpec, unacked: dict[str, int] | None) -> QueueStats:
        parts = [*layout.partitions(queue), *self._histories(queue)]
        found = await self._connector.find_queue(queue.name)
        ready, consumers = (found.message_count, found.consumer_count) if found else (0, 0)
        total_unacked = (
            None if unacked is None else sum(unacked.get(q, 0) for q in (queue.name, *parts))
        )
        return QueueStats(
            queue.name,
            ready=ready + sum([await self._connector.count_ready(part) for part in parts]),
            unacked=total_unacked,
            delayed=None,
            dead=await self._connector.count_ready(layout.dead(queue.name)),
            # RabbitMQ counts only the active consumer of an ordered queue.
            consumers=None if queue.ordered and consumers else consumers,
            oldest_age=None,
        )

    def _histories(self, queue: QueueSpec) -> list[str]:
        """The queue's history queues that have not been fully consumed yet."""
        known = self._catalog.contents
        stored = known.queues.get(queue.name, queue)
        return [history for history in layout.histories(stored) if history in known.histories]

    async def _purge_delays(self, tier: str, queue: QueueSpec) -> AsyncGenerator[int, None]:
        """Delete this queue's messages from a delay tier, and yield the count for each page."""

        def is_ours(browsed: BrowsedMessage) -> bool:
            return layout.destination_in(browsed.message.method.routing_key) == queue.name

        if await self._connector.count_ready(tier):
            async with aclosing(_browse(self._connector, tier)) as pages:
                async for page in pages:
                    yield await _delete(list(filter(is_ours, page)))


async def _delete(messages: list[BrowsedMessage]) -> int:
    """Ack messages from one `_browse` call, which all share a channel. Return their number."""
    for browsed in messages:
        browsed.channel.ack(browsed.message.method.delivery_tag)
    if messages:
        await messages[0].channel.ping()
    return len(messages)


async def _browse(
    connector: AMQPConnector, queue: str
) -> AsyncGenerator[list[BrowsedMessage], None]:
    """Yield pages of the messages that are in a queue now.

    AMQP cannot peek, so each message is fetched and left unacked. At the end, those that were not
    deleted are requeued in order.
    """
    if await connector.find_queue(queue) is None:
        return
    # Browsers take turns, because each one hides the messages it has fetched from the others.
    async with locked(connector.address, [layout.lock(queue)]) as connection:
        channel = await connection.channel()
        left = await connector.count_ready(queue)
        try:
            while left and (page := await _take_page(channel, queue, min(left, _PAGE_SIZE))):
                left -= len(page)
                yield page
        finally:
            with suppress(Unavailable):
                await _requeue(connector, channel, queue)


async def _take_page(channel: Channel, queue: str, limit: int) -> list[BrowsedMessage]:
    page: list[BrowsedMessage] = []
    bytes_left = _PAGE_BYTES
    while len(page) < limit and bytes_left > 0 and (message := await channel.get(queue)):
        page.append(BrowsedMessage(channel, message))
        bytes_left -= len(message.body)
    return page


async def _requeue(connector: AMQPConnector, channel: Channel, queue: str) -> None:
    """Requeue the browsed messages, and wait until the next reader can see them.

    RabbitMQ does not confirm a requeue, so this polls the queue's length.
    """
    # While a queue is overloaded, RabbitMQ buffers acks in the channel, and a close would drop
    # them. A queue answers requests in order. So once the first get is answered the acks have left
    # the buffer, and once the second is answered the queue has applied them.
    for _ in range(2):
        await channel.ping()
        await channel.get(queue)
    requeued = channel.unacked
    expected = requeued + await connector.count_ready(queue)
    channel.requeue_all()
    deadline = time.monotonic() + _REQUEUE_TIMEOUT
    while (
        requeued and await connector.count_ready(queue) < expected and time.monotonic() < deadline
    ):
        await asyncio.sleep(0.005)
