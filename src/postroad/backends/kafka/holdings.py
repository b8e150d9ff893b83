"""The partitions that a worker has of one queue, and the fetching of their records."""

import time
from collections.abc import Callable, Iterable

from confluent_kafka import KafkaError, Message

from postroad.backends.kafka import codec
from postroad.backends.kafka.catalog import StoredCatalog
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.failures import MISSING
from postroad.backends.kafka.fetcher import Cursor, Fetcher, is_end, offset_of, slot_of
from postroad.backends.kafka.layout import Slot
from postroad.backends.kafka.member import Tenures
from postroad.backends.kafka.partition import Partition
from postroad.backends.kafka.survey import survey
from postroad.backends.shared.lanes import Lanes
from postroad.core.errors import QueueMissing
from postroad.core.log import log
from postroad.core.specs import QueueSpec
from postroad.core.text import counted

_WAIT, _WAIT_WHILE_THROTTLED = 0.2, 0.02
"""A fetch cannot be interrupted, so a change of partitions waits for it."""


class Holdings:
    """The group shares out the lead topic alone.

    With each of its partitions come those of the same number in the queue's other topics. So a
    replayed event and a live one with its key meet in one worker.
    """

    def __init__(
        self, cluster: Cluster, catalog: StoredCatalog, spec: QueueSpec, holder: str
    ) -> None:
        self._cluster = cluster
        self._catalog = catalog
        self._spec = spec
        self._holder = holder
        self.topics = cluster.layout.topics(spec)
        self.lanes: Lanes[Partition] = Lanes(keyed=spec.ordered)
        self.delays: Lanes[Partition] = Lanes(keyed=False)
        self.partitions: dict[Slot, Partition] = {}
        """All that have ever been ours."""
        self._shares: dict[int, tuple[object, list[Partition]]] = {}
        self._fetcher = self._new_fetcher()
        self._width = 0

    @property
    def owned(self) -> list[Partition]:
        return [partition for _, share in self._shares.values() for partition in share]

    @property
    def may_have_rivals(self) -> bool:
        """Kafka gives one of several members everything only if there is just one partition."""
        return len(self._shares) < self._width or self._width == 1

    async def follow(self, tenures: Tenures, is_current: Callable[[], bool]) -> None:
        """Close the partitions that are no longer ours, and open those that have become so."""
        self.close(n for n, (tenure, _) in self._shares.items() if tenures.get(n) is not tenure)
        if not (gained := tenures.keys() - self._shares.keys()):
            return
        await self._catalog.refresh()
        state = self._catalog.state(self._spec.name)
        slots = await self._cluster.slots(*self.topics.consumed, fresh=True)
        if state.spec is None or {slot.topic for slot in slots} != set(self.topics.consumed):
            raise QueueMissing(self._spec.name)
        self._width = sum(slot.topic == self.topics.lead for slot in slots)
        # As first declared, so that workers agree even while partitions are being added.
        numbers = {
            slot: slot.number if slot.topic == self.topics.lead else slot.number % len(state.starts)
            for slot in slots
        }
        slots = [slot for slot in slots if numbers[slot] in gained]
        standings = await survey(self._cluster, self._spec, state, slots)
        if is_current():
            self._shares |= {number: (tenures[number], []) for number in gained}
            for slot, standing in standings.items():
                if standing.expired:
                    lost = counted(standing.expired, "record")
                    log.warning(
                        "%s of partition %d of %s expired before %s had them. Raise the topic's"
                        " retention.ms, or keep a worker running.",
                        *(lost, slot.number, slot.topic, self._spec.name),
                    )
                partition = self._partition(slot)
                partition.open(standing.ledger)
                self._shares[numbers[slot]][1].append(partition)

    def close(self, numbers: Iterable[int] | None = None) -> None:
        for number in list(self._shares if numbers is None else numbers):
            for partition in self._shares.pop(number)[1]:
                partition.close()

    def admit(self) -> None:
        for _, share in self._shares.values():
            # The key of a record that runs elsewhere may not have been read yet.
            must_wait = self._spec.ordered and any(each.is_shared for each in share)
            for partition in share:
                if not must_wait:
                    partition.admit()
                partition.throttle()

    def is_hoarding(self) -> bool:
        now = time.time()
        return any(each.has_waiting(now) for each in self.owned if each.lanes is self.lanes)

    async def fetch(self) -> bool:
        """Say whether anything came."""
        owned = self.owned
        cursors = {p.slot: Cursor(p.reading, p.position) for p in owned if not p.is_throttled}
        wait = _WAIT if len(cursors) == len(owned) else _WAIT_WHILE_THROTTLED
        try:
            messages = await self._fetcher.fetch(cursors, wait)
            for message, arrival in zip(messages, await self._read_all(messages), strict=True):
                self._receive(message, arrival, cursors)
        except Exception:
            # What it has handed out and we have not taken in must be fetched again.
            self._fetcher.close()
            self._fetcher = self._new_fetcher()
            raise
        for partition in owned:
            partition.throttle()
        return bool(messages)

    def stop_fetching(self) -> None:
        self._fetcher.close()

    def _receive(
        self, message: Message, arrival: codec.Arrival | None, cursors: dict[Slot, Cursor]
    ) -> None:
        slot, error = slot_of(message), message.error()
        if error is not None and not is_end(message):
            if error.code() in MISSING:
                raise QueueMissing(self._spec.name)
            if error.code() != KafkaError._AUTO_OFFSET_RESET:
                raise self._fetcher.client.explain(error, slot.topic)
            self.close()  # Opening them again finds out what is left.
        elif slot in cursors and self.partitions[slot].reading is cursors[slot].reading:
            if error is None:
                self.partitions[slot].receive(offset_of(message), arrival)
            else:  # The last offsets may hold only a transaction's markers.
                self.partitions[slot].receive(offset_of(message) - 1, None)

    async def _read_all(self, messages: list[Message]) -> list[codec.Arrival | None]:
        arrivals = [self._read(message) for message in messages]
        others = [at for at, each in enumerate(messages) if not (arrivals[at] or each.error())]
        if others:  # Passing over is for good, and a deploy may have subscribed to them just now.
            known = self._catalog.state(self._spec.name).spec
            await self._catalog.refresh()
            if self._catalog.state(self._spec.name).spec != known:
                for at in others:
                    arrivals[at] = self._read(messages[at])
        return arrivals

    def _read(self, message: Message) -> codec.Arrival | None:
        if message.error() is not None:
            return None
        # The stored spec has the events that a later deploy has added, too.
        spec = self._catalog.state(self._spec.name).spec or self._spec
        arrival = codec.to_arrival(message, spec, self._catalog.events)
        is_logged = bool(spec.events) and message.topic() == self.topics.lead
        return None if is_logged and not codec.is_for(spec, arrival.envelope) else arrival

    def _partition(self, slot: Slot) -> Partition:
        if slot not in self.partitions:
            lanes = self.delays if slot.topic == self.topics.delay else self.lanes
            self.partitions[slot] = Partition(slot, lanes, self._holder)
        return self.partitions[slot]

    def _new_fetcher(self) -> Fetcher:
        return Fetcher(self._cluster.settings, self._cluster.layout.group(self._spec.name))
