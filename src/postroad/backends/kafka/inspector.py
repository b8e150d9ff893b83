"""The inspector port for Kafka: statistics, peek, dead letters, replay, purge and removal."""

import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing

from confluent_kafka import Message

from postroad.backends.kafka import codec
from postroad.backends.kafka.catalog import CatalogEntry, KafkaCatalog, OffsetRanges
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.fetcher import RecordFetcher, offset_of, partition_of
from postroad.backends.kafka.health import check_topics
from postroad.backends.kafka.layout import VERSION, PartitionId
from postroad.backends.kafka.peek import PartitionView
from postroad.backends.kafka.progress import PartitionProgress, read_progress
from postroad.backends.kafka.router import KafkaRouter, RoutedEnvelope
from postroad.backends.kafka.topology import KafkaTopology, by_topic
from postroad.core.envelope import Envelope, StoredLetter
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.broker import (
    Finding,
    Inspector,
    Lookup,
    MessageState,
    QueuedMessage,
    QueueStats,
)


class KafkaInspector(Inspector):
    """Kafka cannot delete single records, so purges and discards are entries in the catalog."""

    def __init__(
        self, cluster: Cluster, catalog: KafkaCatalog, topology: KafkaTopology, router: KafkaRouter
    ) -> None:
        self._cluster = cluster
        self._layout = cluster.layout
        self._catalog = catalog
        self._topology = topology
        self._router = router

    async def catalog(self) -> Catalog:
        await self._catalog.refresh()
        return Catalog(self._catalog.queues, dict(self._catalog.events))

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]:
        await self._catalog.refresh()
        return [await self._measure(queue) for queue in queues]

    async def check_health(self) -> list[Finding]:
        await self._catalog.refresh()
        return await check_topics(self._cluster, self._catalog)

    async def peek(
        self, queue: QueueSpec, state: MessageState, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[QueuedMessage], None]:
        await self._catalog.refresh()
        progress, topics = await self._read_progress(queue), self._layout.topics(queue)
        views = {
            at: PartitionView(each, time.time(), is_delay=at.topic == topics.delay)
            for at, each in progress.items()
        }

        def describe(message: Message) -> QueuedMessage | None:
            record = codec.from_record(message, queue, self._catalog.events)
            is_logged = queue.events and message.topic() == topics.lead
            if is_logged and not codec.is_for(queue, record.envelope):
                return None
            return views[partition_of(message)].describe(offset_of(message), record)

        ranges = {at: view.offsets(state) for at, view in views.items()}
        async with aclosing(self._scan(ranges)) as pages:
            async for page in pages:
                yield [each for each in map(describe, page) if each and each.state == state]

    async def dead_letters(
        self, queue: QueueSpec, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[StoredLetter], None]:
        await self._catalog.refresh()
        async with aclosing(self._scan(await self._dead_offsets(queue))) as pages:
            async for page in pages:
                gone = self._catalog.state(queue.name).discarded
                kept = [each for each in page if offset_of(each) not in gone]
                if kept:
                    yield [codec.to_dead_letter(each, queue) for each in kept]

    async def redrive(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        refused = await self._router.send(
            [RoutedEnvelope(queue, each.envelope) for each in letters]
        )
        await self.discard(queue, [each for at, each in enumerate(letters) if at not in refused])
        for error in refused.values():
            raise error
        return len(letters)

    async def discard(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        if ranges := OffsetRanges(letter.receipt for letter in letters).pairs():
            await self._catalog.record([CatalogEntry(VERSION, queue=queue.name, discarded=ranges)])
        return len(letters)

    async def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        await self._catalog.refresh()
        partitions = await self._cluster.partitions(self._layout.topics(queue).lead)
        # Read to the end whatever `until` is, because an outbox can relay an event long after it
        # was published.
        starts = await self._cluster.offsets_at(partitions, since)
        ends = await self._cluster.ends(partitions)
        ranges = {each: range(starts[each], ends[each]) for each in partitions}
        async with aclosing(self._scan(ranges)) as pages:
            async for page in pages:
                events = (codec.from_record(m, queue, self._catalog.events).envelope for m in page)
                wanted = [
                    each
                    for each in events
                    if since <= each.published_at < until and codec.is_for(queue, each)
                ]
                if wanted:
                    yield wanted

    async def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        await self._catalog.refresh()
        by_partition = await self._read_progress(queue)
        floors = by_topic({partition: progress.end for partition, progress in by_partition.items()})
        await self._catalog.record([CatalogEntry(VERSION, queue=queue.name, floors=floors)])
        yield sum(each.unfinished - _count_held(each) for each in by_partition.values())

    async def remove(self, queue: QueueSpec) -> None:
        await self._topology.remove(queue)

    async def _read_progress(self, queue: QueueSpec) -> dict[PartitionId, PartitionProgress]:
        return await read_progress(self._cluster, self._catalog, queue)

    async def _measure(self, queue: QueueSpec) -> QueueStats:
        state, delay = self._catalog.state(queue.name), self._layout.topics(queue).delay
        if state.spec is None:
            return QueueStats(queue.name, 0, 0, 0, 0, 0, None)
        ready = unacked = delayed = 0
        now = time.time()
        for partition, progress in (await self._read_progress(queue)).items():
            if partition.topic == delay:
                delayed += progress.unfinished
            else:
                held = _count_held(progress)
                retrying = sum(each.due > now for each in progress.checkpoint.pending.values())
                unacked, delayed = unacked + held, delayed + retrying
                ready += progress.unfinished - held - retrying
        dead = sum(
            len(offsets) - state.discarded.count_in(offsets)
            for offsets in (await self._dead_offsets(queue)).values()
        )
        consumers = await self._cluster.members(self._layout.group(queue.name))
        return QueueStats(queue.name, ready, unacked, delayed, dead, consumers, oldest_age=None)

    async def _dead_offsets(self, queue: QueueSpec) -> dict[PartitionId, range]:
        state = self._catalog.state(queue.name)
        partitions = (await self._cluster.partitions(self._layout.topics(queue).dead))[:1]
        beginnings, ends = (
            await self._cluster.beginnings(partitions),
            await self._cluster.ends(partitions),
        )
        firsts = {
            partition: max(beginnings[partition], state.floor(partition))
            for partition in partitions
        }
        return {s: range(state.discarded.first_outside(firsts[s]), ends[s]) for s in partitions}

    async def _scan(
        self, ranges: Mapping[PartitionId, range]
    ) -> AsyncGenerator[list[Message], None]:
        if any(ranges.values()):
            fetcher = RecordFetcher(self._cluster.settings, self._layout.reader_group)
            try:
                async for page in fetcher.scan(ranges):
                    yield page
            finally:
                fetcher.close()


def _count_held(progress: PartitionProgress) -> int:
    """The number of records that are held by workers whose leases have not ended."""
    checkpoint, now = progress.checkpoint, time.time()
    return sum(
        len(checkpoint.held_by(h)) for h in checkpoint.holders() if checkpoint.leases[h].ends > now
    )
