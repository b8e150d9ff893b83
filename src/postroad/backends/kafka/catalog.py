"""The catalog: a topic with one entry for each declaration, purge and removal.

Each process reads the entries in order, and so arrives at the same view of every queue.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct

from postroad.backends.kafka.backup import CommitBackup
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.layout import VERSION, PartitionId
from postroad.backends.kafka.producer import KafkaProducer, ProducerRecord
from postroad.backends.kafka.topic_reader import TopicReader
from postroad.backends.shared.records import Versioned, check_version, merged
from postroad.core.specs import EventSpec, QueueSpec

Offsets = dict[str, list[int]]
"""For each topic, one offset per partition, in the order of the partitions."""


class CatalogEntry(Struct, omit_defaults=True):
    """One change to the catalog. It is stored as JSON, so fields may only be added."""

    version: int
    event: EventSpec | None = None
    declared: QueueSpec | None = None
    starts: list[int] = []
    """The offsets at which the queue begins in its lead topic. The first declaration decides."""
    queue: str | None = None
    """The queue that `floors`, `discarded` and `removed` apply to."""
    floors: Offsets = {}
    """Records before these offsets have been purged."""
    discarded: list[tuple[int, int]] = []
    """Dead letters that were purged or redriven, as ranges of offsets."""
    removed: bool = False
    recreated: str | None = None
    """A topic that was deleted and created again, so that its offsets restart at 0."""
    key_partitions: dict[str, int] = {}
    """How many of each topic's partitions hold keys. Adding partitions does not change this."""


class OffsetRanges:
    """A set of offsets, kept as ranges so that a million in a row take no more room than one."""

    def __init__(self, offsets: Iterable[int] = ()) -> None:
        self._edges: list[int] = []
        """The start and the stop of each range, in ascending order."""
        for offset in offsets:
            self.add(offset, offset + 1)

    def __contains__(self, offset: int) -> bool:
        return bisect_right(self._edges, offset) % 2 == 1

    def add(self, start: int, stop: int) -> None:
        if start < stop:
            low, high = bisect_left(self._edges, start), bisect_right(self._edges, stop)
            self._edges[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)

    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self._edges[::2], self._edges[1::2], strict=True))

    def count_in(self, offsets: range) -> int:
        overlaps = (min(b, offsets.stop) - max(a, offsets.start) for a, b in self.pairs())
        return sum(overlap for overlap in overlaps if overlap > 0)

    def first_outside(self, start: int) -> int:
        """The lowest offset from `start` on that is not in the set."""
        return self._edges[bisect_right(self._edges, start)] if start in self else start


class QueueState(Struct):
    """The sum of the catalog's entries about one queue.

    The state is kept after the queue is removed, because its topics and its group may still exist.
    """

    spec: QueueSpec | None = None
    """None if the queue was never declared, or has been removed."""
    epoch: int = 0
    """How many times the queue has been removed."""
    starts: list[int] = []
    floors: Offsets = {}
    discarded: OffsetRanges = msgspec.field(default_factory=OffsetRanges)

    def floor(self, partition: PartitionId) -> int:
        """The offset before which this partition's records have been purged."""
        floors = self.floors.get(partition.topic, ())
        return floors[partition.number] if partition.number < len(floors) else 0


class KafkaCatalog:
    """This process's copy of the catalog. It is as recent as the last `refresh`."""

    def __init__(self, cluster: Cluster, producer: KafkaProducer) -> None:
        self._cluster = cluster
        self._producer = producer
        self._topic = cluster.layout.catalog.name
        self._reader = TopicReader(cluster, self._topic, self._apply_record, self._reset)
        self.backup = CommitBackup(cluster, producer)
        self.states: dict[str, QueueState] = {}
        self.events: dict[str, EventSpec] = {}
        self.key_partitions: dict[str, int] = {}

    @property
    def queues(self) -> dict[str, QueueSpec]:
        return {name: state.spec for name, state in self.states.items() if state.spec}

    def state(self, queue: str) -> QueueState:
        return self.states.get(queue) or QueueState()

    async def refresh(self) -> None:
        await self._reader.catch_up()

    async def record(self, entries: Sequence[CatalogEntry]) -> None:
        """Append entries, then read them back, since other processes may have appended first."""
        if entries:
            records = [
                ProducerRecord(self._topic, msgspec.json.encode(e), partition=0) for e in entries
            ]
            for error in (await self._producer.write(records)).values():
                raise error
            await self.refresh()

    def close(self) -> None:
        self._reader.close()
        self.backup.close()

    def _reset(self) -> None:
        self.states, self.events, self.key_partitions = {}, {}, {}

    def _apply_record(self, _key: bytes, record: bytes) -> None:
        # A record that cannot be decoded was not written by Postroad, and is skipped.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            version = msgspec.json.decode(record, type=Versioned).version
            check_version(f"The catalog on {self._cluster.settings.url}", version, VERSION)
            self._apply(msgspec.json.decode(record, type=CatalogEntry))

    def _apply(self, entry: CatalogEntry) -> None:
        if entry.event:
            self.events[entry.event.name] = entry.event
        if entry.declared:
            state = self.states.setdefault(entry.declared.name, QueueState())
            state.starts = state.starts or entry.starts
            state.spec = merged(state.spec or entry.declared, entry.declared)
        if entry.queue:
            state = self.states.setdefault(entry.queue, QueueState())
            if entry.removed:
                state = self.states[entry.queue] = QueueState(epoch=state.epoch + 1)
            state.floors = state.floors | entry.floors
            for start, stop in entry.discarded:
                state.discarded.add(start, stop)
        self.key_partitions |= entry.key_partitions
        if entry.recreated:
            self.key_partitions.pop(entry.recreated, None)
            for state in self.states.values():
                self._forget_offsets(state, entry.recreated)

    def _forget_offsets(self, state: QueueState, topic: str) -> None:
        state.floors = {name: each for name, each in state.floors.items() if name != topic}
        if state.spec:
            topics = self._cluster.layout.topics(state.spec)
            if topic == topics.lead:
                state.starts = [0] * len(state.starts)
            if topic == topics.dead:
                state.discarded = OffsetRanges()
