"""Bringing queues, events and delay tiers into being, safely with other processes at it too."""

import asyncio
from collections.abc import Collection, Iterable, Sequence

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.builder import Builder
from postroad.backends.rabbitmq.catalog import Entry, StoredCatalog, shape
from postroad.backends.rabbitmq.eventlog import EventLog
from postroad.backends.rabbitmq.layout import VERSION
from postroad.backends.rabbitmq.link import Line, Link, locked
from postroad.backends.shared.records import merged
from postroad.core.errors import ConfigError
from postroad.core.specs import EventSpec, QueueSpec

Destination = QueueSpec | EventSpec

_SETTLING_TIME = 1.2
"""RabbitMQ saves its list of quorum queues up to a second after the last change to it. If it is
killed before that, a new queue comes back empty, whatever it had confirmed."""
_FEWEST_TIERS = 8


class Topology:
    def __init__(self, line: Line, catalog: StoredCatalog, log: EventLog) -> None:
        self._line = line
        self._catalog = catalog
        self._log = log
        self._prepared: set[Destination] = set()
        self._tiers = 0

    def forget(self) -> None:
        """Something has been deleted, so look at everything again before its next use."""
        self._prepared.clear()
        self._tiers = 0

    async def declare(self, queues: Sequence[QueueSpec]) -> None:
        await self._build(queues, [], tiers=0, update=True)

    async def prepare(self, destinations: Collection[Destination], tiers: int = 0) -> None:
        """Make them safe to send to. Those that exist are left as they are."""
        unseen = [each for each in destinations if each not in self._prepared]
        if unseen or tiers > self._tiers:
            queues = [each for each in unseen if isinstance(each, QueueSpec)]
            events = [each for each in unseen if isinstance(each, EventSpec)]
            tiers = max(tiers, _FEWEST_TIERS) if tiers > self._tiers else 0
            await self._build(queues, events, tiers, update=False)

    async def remove(self, queue: QueueSpec) -> None:
        # Under the lock, since its workers declare it again as soon as the first part goes.
        name = queue.name
        async with locked(self._line.address, [layout.lock(name)]):
            queue = (await self._catalog.read()).queues.get(name, queue)
            await self._catalog.record([Entry(VERSION, removing=name)])
            for exchange in (layout.sorter(name), layout.unsorted(name)):
                await self._line.ask("exchange_delete", exchange)
            parts = [name, *layout.partitions(queue), *layout.histories(queue)]
            for part in (*parts, layout.handovers(name), layout.dead(name)):
                await self._line.ask("queue_delete", part)
            await self._catalog.record([Entry(VERSION, removed=name)])
        self.forget()

    async def _build(
        self, queues: Sequence[QueueSpec], events: list[EventSpec], tiers: int, *, update: bool
    ) -> None:
        known = await self._catalog.read()
        self._check_shapes(queues)
        if all(queue.name in known.built for queue in queues):
            await self._build_claimed(queues, events, tiers, update, None)
        else:
            async with locked(self._line.address, [layout.lock(q.name) for q in queues]) as lock:
                await self._claim(queues)
                self._check_shapes(queues)
                await self._build_claimed(queues, events, tiers, update, lock)
        self._prepared.update(queues, events)
        self._tiers = max(self._tiers, tiers)

    async def _claim(self, queues: Sequence[QueueSpec]) -> None:
        await Builder(self._line).catalog()
        known = await self._catalog.read(exact=True)
        unclaimed = [queue for queue in queues if queue.name not in known.queues]
        await self._catalog.record([Entry(VERSION, claimed=queue) for queue in unclaimed])

    async def _build_claimed(
        self,
        wanted: Sequence[QueueSpec],
        events: list[EventSpec],
        tiers: int,
        update: bool,
        lock: Link | None,
    ) -> None:
        known = self._catalog.contents
        queues = [known.queues.get(queue.name, queue) for queue in wanted]
        if update:
            queues = [merged(*pair) for pair in zip(queues, wanted, strict=True)]
        new = [queue for queue in queues if queue.name not in known.built]
        events = list(dict.fromkeys(events + [event for q in queues for event in q.events]))
        news = [Entry(VERSION, event=e) for e in events if _is_news(e, known.events.get(e.name))]
        news += [Entry(VERSION, tiers=tiers)] * (tiers > known.tiers)

        builder = Builder(self._line)
        await builder.catalog()
        for event in events:
            await builder.event(event)
        for queue in queues:
            if queue in new:
                await builder.histories(queue)
            await builder.queue(queue)
        if tiers:
            await builder.tiers(tiers)
        # What the catalog lacks may have been created a moment ago, by another process.
        if builder.created or new or news:
            await asyncio.sleep(_SETTLING_TIME)

        for queue in new:
            if queue.start is not None and lock is not None:
                await self._log.copy_history(queue, queue.start, lock)
        changed = [q for q in queues if q in new or q != known.queues.get(q.name)]
        await self._catalog.record(news + [Entry(VERSION, built=queue) for queue in changed])

    def _check_shapes(self, queues: Iterable[QueueSpec]) -> None:
        for queue in queues:
            known = self._catalog.contents.queues.get(queue.name, queue)
            if shape(known) != shape(queue):
                raise ConfigError(
                    f"{queue.name} is declared {_describe(queue)}, but exists {_describe(known)} on"
                    f" {self._line.address}, and a change in place would break key order. Declare"
                    " it as it exists, or migrate: deploy the handler under a new name, let the"
                    f" old queue drain, then run `postroad remove {queue.name}`."
                )


def _is_news(event: EventSpec, known: EventSpec | None) -> bool:
    """Not for its retention: services that differ on that would add an entry at each start."""
    return known is None or (known.topic, known.key) != (event.topic, event.key)


def _describe(queue: QueueSpec) -> str:
    return f"with partitions={queue.partitions}" if queue.ordered else "without key order"
