"""Creating and removing the topics of queues and events, and recording that in the catalog."""

import asyncio
from collections.abc import Mapping, Sequence

from postroad.backends.kafka.catalog import CatalogEntry, KafkaCatalog, Offsets
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.layout import VERSION, PartitionId, TopicSpec
from postroad.backends.shared.records import merged
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.specs import EventSpec, QueueSpec

Destination = QueueSpec | EventSpec


class KafkaTopology:
    """Creates topics on demand, and refuses a declaration that conflicts with the catalog."""

    def __init__(self, cluster: Cluster, catalog: KafkaCatalog) -> None:
        self._cluster = cluster
        self._layout = cluster.layout
        self._catalog = catalog
        self._lock = asyncio.Lock()
        self._prepared: set[Destination] = set()

    async def declare(self, queues: Sequence[QueueSpec], *, by_sender: bool) -> None:
        async with self._lock:
            await self._open_catalog()
            if by_sender:
                queues = [self._known_queue(queue) for queue in queues]
            entries = []
            for event in dict.fromkeys(event for queue in queues for event in queue.events):
                entries += await self._ensure_event(
                    self._known_event(event) if by_sender else event
                )
            for queue in queues:
                entries += await self._ensure_queue(queue)
            if entries or not by_sender:
                for queue in queues:
                    for destination in queue.events or [queue]:
                        entries += await self._pin_key_partitions(destination)
            await self._catalog.record(entries)

    async def prepare(self, destination: Destination) -> None:
        """Before a send, create what is missing. An existing declaration is not changed."""
        if destination in self._prepared:
            return
        async with self._lock:
            await self._open_catalog()
            if isinstance(destination, EventSpec):
                entries = await self._ensure_event(self._known_event(destination))
            else:
                queue = self._catalog.state(destination.name).spec or destination
                entries = await self._ensure_queue(queue)
            if entries or self._layout.lead(destination) in self._catalog.key_partitions:
                entries += await self._pin_key_partitions(destination)
            await self._catalog.record(entries)
            self._prepared.add(destination)

    async def key_partitions(self, destination: Destination) -> int:
        """How many partitions the destination's keys use. Call `prepare` first."""
        topic = self._written_topic(destination)
        if not (existing := len(await self._cluster.replicas(topic))):
            self.forget_prepared()
            raise Unavailable(f"The topic {topic} was deleted from {self._cluster.settings.url}.")
        return self._limit_to_pinned(destination, existing)

    def cached_key_partitions(self, destination: Destination) -> int:
        """Like `key_partitions`, for any thread. It is 0 if the cluster would have to be asked."""
        if destination not in self._prepared:
            return 0
        existing = len(self._cluster.cached_replicas(self._written_topic(destination)))
        return self._limit_to_pinned(destination, existing)

    def forget_prepared(self) -> None:
        """Have the next sends check their topics again, because one may have been deleted."""
        self._prepared.clear()

    async def remove(self, queue: QueueSpec) -> None:
        """Remove a queue. A topic that may not be deleted stays, and its records are skipped."""
        async with self._lock:
            await self._open_catalog()
            topics = self._layout.topics(queue)
            own = topics.own, topics.delay, topics.dead
            kept = [topic for topic in own if not await self._cluster.delete_topic(topic)]
            floors = by_topic(await self._cluster.ends(await self._cluster.partitions(*kept)))
            entry = CatalogEntry(VERSION, queue=queue.name, floors=floors, removed=True)
            await self._catalog.record([entry])
            await self._cluster.delete_group(self._layout.group(queue.name))
            self.forget_prepared()

    def _written_topic(self, destination: Destination) -> str:
        if isinstance(destination, EventSpec):
            return self._layout.lead(destination)
        return self._layout.topics(destination).own

    def _limit_to_pinned(self, destination: Destination, existing: int) -> int:
        pinned = self._catalog.key_partitions.get(self._layout.lead(destination), existing)
        return min(pinned, existing)

    def _known_event(self, event: EventSpec) -> EventSpec:
        """The catalog's spec of the event, if it has one for the same topic."""
        known = self._catalog.events.get(event.name)
        return known if known and known.topic == event.topic else event

    def _known_queue(self, queue: QueueSpec) -> QueueSpec:
        """The catalog's spec of the queue, with the events that only `queue` has."""
        known = self._catalog.state(queue.name).spec
        # A change of topic is passed on as it is, to be refused.
        if known is None or self._layout.topics(known).lead != self._layout.topics(queue).lead:
            return queue
        return merged(queue, known)

    async def _open_catalog(self) -> None:
        await self._ensure_topic(self._layout.catalog)
        await self._catalog.refresh()

    async def _ensure_event(self, event: EventSpec) -> list[CatalogEntry]:
        log, known = self._layout.log(event), self._catalog.events.get(event.name)
        await self._ensure_topic(log)
        if known and known.topic == event.topic:
            await self._check_partitions(event.name, log, known.partitions)
        return [] if known == event else [CatalogEntry(VERSION, event=event)]

    async def _ensure_queue(self, queue: QueueSpec) -> list[CatalogEntry]:
        known, topics = self._catalog.state(queue.name).spec, self._layout.topics(queue)
        if known and self._layout.topics(known).lead != topics.lead:
            raise ConfigError(
                f"{queue.name} reads the topic {self._layout.topics(known).lead}, and cannot change"
                f" to {topics.lead}. Deploy the handler under a new name, let the old queue drain,"
                " then `postroad remove` it."
            )
        partitions = queue.partitions
        # The queue gets as many partitions as the log, so that a key has the same partition number
        # in both.
        if queue.events:
            await self._ensure_topic(self._layout.log(queue.events[0]))
            partitions = len(await self._cluster.replicas(topics.lead))
        own, *others = self._layout.owned_by(queue, partitions)
        for topic in (own, *others):
            await self._ensure_topic(topic)
        if known is None:
            return [CatalogEntry(VERSION, declared=queue, starts=await self._starts(queue))]
        if known.ordered and queue.ordered and not queue.events:
            await self._check_partitions(queue.name, own, known.partitions)
        return [] if merged(known, queue) == known else [CatalogEntry(VERSION, declared=queue)]

    async def _pin_key_partitions(self, destination: Destination) -> list[CatalogEntry]:
        """Record how many partitions a topic's keys use, so that adding more moves none of them.

        The number rises only when `partitions=` is changed to what the topic has by then.
        """
        topic = self._layout.lead(destination)
        existing = len(await self._cluster.replicas(topic))
        fixed = self._catalog.key_partitions.get(topic)
        known: Destination | None = self._catalog.state(destination.name).spec
        if isinstance(destination, EventSpec):
            known = self._catalog.events.get(destination.name)
        elif destination.events:
            return []  # A subscription's keys follow those of its event log.
        is_changed = known and known.partitions != destination.partitions == existing
        if fixed is None or (is_changed and fixed != existing):
            return [CatalogEntry(VERSION, key_partitions={topic: existing})]
        return []

    async def _starts(self, queue: QueueSpec) -> list[int]:
        """The offsets in its lead topic at which a new queue begins."""
        partitions = await self._cluster.partitions(self._layout.topics(queue).lead)
        if not queue.events:
            return [0] * len(partitions)
        if queue.start is None:
            starts = await self._cluster.ends(partitions)
        else:
            starts = await self._cluster.offsets_at(partitions, queue.start)
        return [starts[partition] for partition in partitions]

    async def _check_partitions(self, name: str, topic: TopicSpec, declared_before: int) -> None:
        existing = len(await self._cluster.replicas(topic.name))
        if topic.partitions not in (declared_before, existing):
            raise ConfigError(
                f"{name} has partitions={topic.partitions}, but was created with {declared_before},"
                " and a change would move keys between partitions. Keep the old number, or deploy"
                " under a new name and let the old queue drain."
            )

    async def _ensure_topic(self, topic: TopicSpec) -> None:
        if await self._cluster.replicas(topic.name, fresh=True):
            return
        await self._cluster.create(topic)
        if self._is_in_catalog(topic.name):
            await self._catalog.record([CatalogEntry(VERSION, recreated=topic.name)])

    def _is_in_catalog(self, topic: str) -> bool:
        return topic in self._catalog.key_partitions or any(
            topic in state.floors or (state.spec and topic in self._layout.topics(state.spec))
            for state in self._catalog.states.values()
        )


def by_topic(offsets: Mapping[PartitionId, int]) -> Offsets:
    grouped: Offsets = {}
    for partition in sorted(offsets):
        grouped.setdefault(partition.topic, []).append(offsets[partition])
    return grouped
