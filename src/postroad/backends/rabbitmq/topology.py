"""Creating and removing queues, events and delay tiers while other processes may do the same.

To create a queue, a process takes its lock, claims its name in the catalog, declares its parts,
copies its history, and then records it as built. If the process dies, the next one starts over.
"""

import asyncio
from collections.abc import Collection, Iterable, Sequence

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.catalog import CatalogChange, RabbitMQCatalog, shape
from postroad.backends.rabbitmq.connection import AMQPConnection, AMQPConnector, locked
from postroad.backends.rabbitmq.declarer import Declarer
from postroad.backends.rabbitmq.eventlog import RabbitMQEventLog
from postroad.backends.rabbitmq.layout import VERSION
from postroad.backends.shared.records import merged
from postroad.core.errors import ConfigError
from postroad.core.specs import EventSpec, QueueSpec

Destination = QueueSpec | EventSpec

_NEW_QUEUE_DELAY = 1.2
"""How long to wait before using a new queue. RabbitMQ saves its list of quorum queues up to a
second after the last change. If it is killed before that, a new queue comes back empty, even of
confirmed messages."""
_MIN_TIERS = 8


class RabbitMQTopology:
    """Keeps the broker and the catalog in step, and caches what is known to exist."""

    def __init__(
        self, connector: AMQPConnector, catalog: RabbitMQCatalog, log: RabbitMQEventLog
    ) -> None:
        self._connector = connector
        self._catalog = catalog
        self._log = log
        self._prepared: set[Destination] = set()
        self._tiers = 0

    def clear_cache(self) -> None:
        """Check every destination again before its next use, because something was deleted."""
        self._prepared.clear()
        self._tiers = 0

    async def declare(self, queues: Sequence[QueueSpec], *, by_sender: bool) -> None:
        """Create queues, or update those that exist. A sender can only add events to them."""
        if by_sender:
            # Exchanges choose an event's partition, so it does no harm if a sender declares a
            # subscription with other key order or partitions. A task's partition is chosen by the
            # sender, so a task's spec is passed on as it is, and refused if it differs.
            known = (await self._catalog.read()).queues
            queues = [
                merged(known.get(q.name, q), q, by_sender=True) if q.events else q for q in queues
            ]
        await self._build(queues, [], tiers=0, by_sender=by_sender)

    def is_prepared(self, destination: Destination, tiers: int) -> bool:
        """Whether `prepare` would have nothing to do. Any thread may ask."""
        return destination in self._prepared and tiers <= self._tiers

    async def prepare(self, destinations: Collection[Destination], tiers: int = 0) -> None:
        """Make destinations safe to send to. This changes nothing that a worker declared."""
        unseen = [each for each in destinations if each not in self._prepared]
        if unseen or tiers > self._tiers:
            queues = [each for each in unseen if isinstance(each, QueueSpec)]
            events = [each for each in unseen if isinstance(each, EventSpec)]
            tiers = max(tiers, _MIN_TIERS) if tiers > self._tiers else 0
            await self._build(queues, events, tiers, by_sender=True)

    async def remove(self, queue: QueueSpec) -> None:
        # The lock is needed because workers declare the queue again as soon as one of its parts is
        # deleted.
        name = queue.name
        async with locked(self._connector.address, [layout.lock(name)]):
            queue = (await self._catalog.read()).queues.get(name, queue)
            await self._catalog.record([CatalogChange(VERSION, removing=name)])
            for exchange in (layout.sorter(name), layout.unsorted(name)):
                await self._connector.call("exchange_delete", exchange)
            for part in (*layout.parts(queue), layout.handovers(name), layout.dead(name)):
                await self._connector.call("queue_delete", part)
            await self._catalog.record([CatalogChange(VERSION, removed=name)])
        self.clear_cache()

    async def _build(
        self, queues: Sequence[QueueSpec], events: list[EventSpec], tiers: int, *, by_sender: bool
    ) -> None:
        known = await self._catalog.read()
        self._check_shapes(queues)
        if all(queue.name in known.built for queue in queues):
            await self._build_claimed(queues, events, tiers, by_sender, None)
        else:
            async with locked(
                self._connector.address, [layout.lock(q.name) for q in queues]
            ) as lock:
                await self._claim(queues)
                self._check_shapes(queues)
                await self._build_claimed(queues, events, tiers, by_sender, lock)
        self._prepared.update(queues, events)
        self._tiers = max(self._tiers, tiers)

    async def _claim(self, queues: Sequence[QueueSpec]) -> None:
        await Declarer(self._connector).catalog()
        known = await self._catalog.read(exact=True)
        unclaimed = [queue for queue in queues if queue.name not in known.queues]
        await self._catalog.record([CatalogChange(VERSION, claimed=queue) for queue in unclaimed])

    async def _build_claimed(
        self,
        wanted: Sequence[QueueSpec],
        events: list[EventSpec],
        tiers: int,
        by_sender: bool,
        lock: AMQPConnection | None,
    ) -> None:
        known = self._catalog.contents
        queues = [merged(known.queues.get(q.name, q), q, by_sender=by_sender) for q in wanted]
        new = [queue for queue in queues if queue.name not in known.built]
        events = list(dict.fromkeys(events + [event for q in queues for event in q.events]))
        changes = [
            CatalogChange(VERSION, event=e)
            for e in events
            if e.name not in known.events or (not by_sender and _differs(e, known.events[e.name]))
        ]
        changes += [CatalogChange(VERSION, tiers=tiers)] * (tiers > known.tiers)

        declarer = Declarer(self._connector)
        await declarer.catalog()
        for event in events:
            await declarer.event(event)
        for queue in new:
            await declarer.histories(queue)
        await declarer.queues(queues)
        if tiers:
            await declarer.tiers(tiers)
        # Anything that the catalog lacks may have just been created by another process, so it needs
        # the delay too.
        if declarer.created or new or changes:
            await asyncio.sleep(_NEW_QUEUE_DELAY)

        for queue in new:
            if queue.start is not None and lock is not None:
                await self._log.copy_history(queue, queue.start, lock)
        changed = [q for q in queues if q in new or q != known.queues.get(q.name)]
        await self._catalog.record(
            changes + [CatalogChange(VERSION, built=queue) for queue in changed]
        )

    def _check_shapes(self, queues: Iterable[QueueSpec]) -> None:
        for queue in queues:
            known = self._catalog.contents.queues.get(queue.name, queue)
            if shape(known) != shape(queue):
                raise ConfigError(
                    f"{queue.name} is declared {_describe(queue)}, but exists {_describe(known)} on"
                    f" {self._connector.address}, and a change in place would break key order."
                    " Declare it as it exists, or migrate: deploy the handler under a new name, let"
                    f" the old queue drain, then run `postroad remove {queue.name}`."
                )


def _differs(event: EventSpec, known: EventSpec) -> bool:
    """Whether the event needs a new catalog entry.

    Retention is ignored, or services that disagree about it would add an entry at every start.
    """
    return (known.topic, known.key) != (event.topic, event.key)


def _describe(queue: QueueSpec) -> str:
    return f"with partitions={queue.partitions}" if queue.ordered else "without key order"
