"""What has been declared, purged and removed: a topic with an entry for each change."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress

import msgspec
from msgspec import Struct

from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.fetcher import Fetcher
from postroad.backends.kafka.layout import VERSION, Slot
from postroad.backends.kafka.producer import Producer, Record
from postroad.backends.kafka.ranges import Ranges
from postroad.backends.shared.records import Versioned, check_version, merged
from postroad.core.specs import EventSpec, QueueSpec

Offsets = dict[str, list[int]]
"""One for each partition, by topic."""


class Entry(Struct, omit_defaults=True):
    """One change. Fields are only ever added."""

    version: int
    event: EventSpec | None = None
    declared: QueueSpec | None = None
    starts: list[int] = []
    """Where the queue begins in its lead topic. The first declaration decides."""
    queue: str | None = None
    """The one that the next three are about."""
    floors: Offsets = {}
    """What lies before these is purged."""
    discarded: list[tuple[int, int]] = []
    """Dead letters that are gone, as ranges of offsets."""
    removed: bool = False
    recreated: str | None = None
    """A topic whose offsets begin at 0 again."""


class QueueState(Struct):
    """It outlives the queue, since its topics and its group may."""

    spec: QueueSpec | None = None
    epoch: int = 0
    starts: list[int] = []
    floors: Offsets = {}
    discarded: Ranges = msgspec.field(default_factory=Ranges)

    def floor(self, slot: Slot) -> int:
        floors = self.floors.get(slot.topic, ())
        return floors[slot.number] if slot.number < len(floors) else 0


class StoredCatalog:
    def __init__(self, cluster: Cluster, producer: Producer) -> None:
        self._cluster = cluster
        self._producer = producer
        self._topic = cluster.layout.catalog.name
        self._fetcher = Fetcher(cluster.settings, cluster.layout.reader_group)
        self._reading = asyncio.Lock()
        self._position = 0
        self.states: dict[str, QueueState] = {}
        self.events: dict[str, EventSpec] = {}

    @property
    def queues(self) -> dict[str, QueueSpec]:
        return {name: state.spec for name, state in self.states.items() if state.spec}

    def state(self, queue: str) -> QueueState:
        return self.states.get(queue) or QueueState()

    async def refresh(self) -> None:
        async with self._reading:
            slots = (await self._cluster.slots(self._topic))[:1]
            end = sum((await self._cluster.ends(slots)).values())
            if end < self._position:  # The topic was deleted.
                self._position, self.states, self.events = 0, {}, {}
            if end > self._position:
                await self._read(slots[0], end)

    async def record(self, entries: Sequence[Entry]) -> None:
        """They are read back, since what others have recorded meanwhile comes first."""
        if entries:
            records = [Record(self._topic, msgspec.json.encode(e), partition=0) for e in entries]
            for error in (await self._producer.write(records)).values():
                raise error
            await self.refresh()

    def close(self) -> None:
        self._fetcher.close()

    async def _read(self, slot: Slot, end: int) -> None:
        start = max(self._position, (await self._cluster.beginnings([slot]))[slot])
        async with aclosing(self._fetcher.scan({slot: range(start, end)})) as pages:
            async for page in pages:
                for message in page:
                    self._take_in(message.value() or b"")
                    self._position = (message.offset() or 0) + 1
        self._position = end

    def _take_in(self, record: bytes) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):  # Not one of ours.
            version = msgspec.json.decode(record, type=Versioned).version
            check_version(f"The catalog on {self._cluster.settings.url}", version, VERSION)
            self._apply(msgspec.json.decode(record, type=Entry))

    def _apply(self, entry: Entry) -> None:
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
        if entry.recreated:
            for state in self.states.values():
                self._forget_offsets(state, entry.recreated)

    def _forget_offsets(self, state: QueueState, topic: str) -> None:
        state.floors = {name: each for name, each in state.floors.items() if name != topic}
        if state.spec:
            topics = self._cluster.layout.topics(state.spec)
            if topic == topics.lead:
                state.starts = [0] * len(state.starts)
            if topic == topics.dead:
                state.discarded = Ranges()
