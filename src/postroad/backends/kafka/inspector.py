"""Queue figures, dead letters, the log, and deleting."""

import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing

from confluent_kafka import Message

from postroad.backends.kafka import codec
from postroad.backends.kafka.catalog import Entry, StoredCatalog
from postroad.backends.kafka.checkup import check_topics
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.courier import Consignment, Courier
from postroad.backends.kafka.fetcher import Fetcher, offset_of
from postroad.backends.kafka.layout import VERSION, Slot
from postroad.backends.kafka.ranges import Ranges
from postroad.backends.kafka.survey import Standing, survey
from postroad.backends.kafka.topology import Topology, by_topic
from postroad.core.envelope import DeadLetter, Envelope
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.broker import Finding, Inspector, QueueStats


class KafkaInspector(Inspector):
    def __init__(
        self, cluster: Cluster, catalog: StoredCatalog, topology: Topology, courier: Courier
    ) -> None:
        self._cluster = cluster
        self._layout = cluster.layout
        self._catalog = catalog
        self._topology = topology
        self._courier = courier

    async def catalog(self) -> Catalog:
        await self._catalog.refresh()
        return Catalog(self._catalog.queues, dict(self._catalog.events))

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]:
        await self._catalog.refresh()
        return [await self._measure(queue) for queue in queues]

    async def check_health(self) -> list[Finding]:
        return await check_topics(self._cluster, await self.catalog())

    async def dead_letters(self, queue: QueueSpec) -> AsyncGenerator[list[DeadLetter], None]:
        await self._catalog.refresh()
        async with aclosing(self._scan(await self._dead_offsets(queue))) as pages:
            async for page in pages:
                gone = self._catalog.state(queue.name).discarded
                kept = [each for each in page if offset_of(each) not in gone]
                if kept:
                    yield [codec.to_dead_letter(each, queue) for each in kept]

    async def redrive(self, queue: QueueSpec, letters: Sequence[DeadLetter]) -> int:
        refused = await self._courier.send([Consignment(queue, each.envelope) for each in letters])
        await self.discard(queue, [each for at, each in enumerate(letters) if at not in refused])
        for error in refused.values():
            raise error
        return len(letters)

    async def discard(self, queue: QueueSpec, letters: Sequence[DeadLetter]) -> int:
        if ranges := Ranges(letter.receipt for letter in letters).pairs():
            await self._catalog.record([Entry(VERSION, queue=queue.name, discarded=ranges)])
        return len(letters)

    async def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        await self._catalog.refresh()
        slots = await self._cluster.slots(self._layout.topics(queue).lead)
        # To the end, whatever `until` is: an outbox relays events long after they were published.
        starts, ends = await self._cluster.offsets_at(slots, since), await self._cluster.ends(slots)
        async with aclosing(self._scan({s: range(starts[s], ends[s]) for s in slots})) as pages:
            async for page in pages:
                events = (codec.to_arrival(m, queue, self._catalog.events).envelope for m in page)
                wanted = [
                    each
                    for each in events
                    if since <= each.published_at < until and codec.is_for(queue, each)
                ]
                if wanted:
                    yield wanted

    async def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        await self._catalog.refresh()
        standings = await self._survey(queue)
        floors = by_topic({slot: standing.end for slot, standing in standings.items()})
        await self._catalog.record([Entry(VERSION, queue=queue.name, floors=floors)])
        yield sum(each.unfinished - _held(each) for each in standings.values())

    async def remove(self, queue: QueueSpec) -> None:
        await self._topology.remove(queue)

    async def _survey(self, queue: QueueSpec) -> dict[Slot, Standing]:
        slots = await self._cluster.slots(*self._layout.topics(queue).consumed)
        return await survey(self._cluster, queue, self._catalog.state(queue.name), slots)

    async def _measure(self, queue: QueueSpec) -> QueueStats:
        state, delay = self._catalog.state(queue.name), self._layout.topics(queue).delay
        if state.spec is None:
            return QueueStats(queue.name, 0, 0, 0, 0, 0, None)
        ready = unacked = delayed = 0
        now = time.time()
        for slot, standing in (await self._survey(queue)).items():
            if slot.topic == delay:
                delayed += standing.unfinished
            else:
                held = _held(standing)
                retrying = sum(mark.due > now for mark in standing.ledger.marks.values())
                unacked, delayed = unacked + held, delayed + retrying
                ready += standing.unfinished - held - retrying
        dead = sum(
            len(offsets) - state.discarded.count_in(offsets)
            for offsets in (await self._dead_offsets(queue)).values()
        )
        consumers = await self._cluster.members(self._layout.group(queue.name))
        return QueueStats(queue.name, ready, unacked, delayed, dead, consumers, oldest_age=None)

    async def _dead_offsets(self, queue: QueueSpec) -> dict[Slot, range]:
        state = self._catalog.state(queue.name)
        slots = (await self._cluster.slots(self._layout.topics(queue).dead))[:1]
        beginnings, ends = await self._cluster.beginnings(slots), await self._cluster.ends(slots)
        firsts = {slot: max(beginnings[slot], state.floor(slot)) for slot in slots}
        return {s: range(state.discarded.first_outside(firsts[s]), ends[s]) for s in slots}

    async def _scan(self, stretches: Mapping[Slot, range]) -> AsyncGenerator[list[Message], None]:
        if any(stretches.values()):
            fetcher = Fetcher(self._cluster.settings, self._layout.reader_group)
            try:
                async for page in fetcher.scan(stretches):
                    yield page
            finally:
                fetcher.close()


def _held(standing: Standing) -> int:
    """By workers whose leases have not ended."""
    ledger, now = standing.ledger, time.time()
    return sum(len(ledger.held_by(h)) for h in ledger.holders() if ledger.leases[h].ends > now)
