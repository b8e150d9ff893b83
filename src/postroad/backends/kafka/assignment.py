"""The partitions of one queue that are assigned to this worker, and fetching their records."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby

from confluent_kafka import KafkaError, Message

from postroad.backends.kafka import codec
from postroad.backends.kafka.catalog import KafkaCatalog
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.errors import MISSING
from postroad.backends.kafka.fetcher import (
    FetchCursor,
    RecordFetcher,
    is_end,
    offset_of,
)
from postroad.backends.kafka.layout import PartitionId
from postroad.backends.kafka.member import OwnershipTokens
from postroad.backends.kafka.partition import PartitionState
from postroad.backends.kafka.progress import read_progress
from postroad.backends.shared.lanes import Lanes
from postroad.core.errors import QueueMissing
from postroad.core.log import log
from postroad.core.specs import QueueSpec
from postroad.core.text import counted

_WAIT, _WAIT_WHILE_THROTTLED = 0.2, 0.02
"""A fetch cannot be interrupted, so a change of partitions can wait this many seconds."""


class Assignment:
    """Opens, closes and fetches a queue's partitions as the consumer group moves them.

    The group assigns only the partitions of the lead topic. Each of those comes with the partitions
    of the same number in the queue's other topics, and together they are called a share. A replayed
    event and a live event with the same key therefore reach the same worker.
    """

    def __init__(
        self, cluster: Cluster, catalog: KafkaCatalog, spec: QueueSpec, holder: str
    ) -> None:
        self._cluster = cluster
        self._catalog = catalog
        self._spec = spec
        self._holder = holder
        self.topics = cluster.layout.topics(spec)
        self.lanes: Lanes[PartitionState] = Lanes(keyed=spec.ordered)
        self.delays: Lanes[PartitionState] = Lanes(keyed=False)
        self.partitions: dict[PartitionId, PartitionState] = {}
        """Every partition that this worker has ever owned. It may still hold records in them."""
        self._shares: dict[int, tuple[object, list[PartitionState]]] = {}
        """The ownership token and the partitions of each share, by its number."""
        self._fetcher = self._new_fetcher()
        self.partition_counts: Counter[str] = Counter()
        """How many partitions each topic had when a share was last opened."""

    @property
    def owned(self) -> list[PartitionState]:
        return [partition for _, share in self._shares.values() for partition in share]

    @property
    def may_have_peers(self) -> bool:
        """Whether the group may have other members.

        A member that has all of several partitions is alone, or Kafka would have spread them.
        """
        shares = self.partition_counts[self.topics.lead]
        return len(self._shares) < shares or shares == 1

    async def update(self, tokens: OwnershipTokens, is_current: Callable[[], bool]) -> None:
        """Close the partitions that this worker has lost, and open those that it has gained.

        Nothing is opened if `is_current` says that the assignment changed during the lookups.
        """
        self.close(n for n, (token, _) in self._shares.items() if tokens.get(n) is not token)
        if not (gained := tokens.keys() - self._shares.keys()):
            return
        await self._catalog.refresh()
        state = self._catalog.state(self._spec.name)
        ids = await self._cluster.partitions(*self.topics.consumed, fresh=True)
        if state.spec is None or {each.topic for each in ids} != set(self.topics.consumed):
            raise QueueMissing(self._spec.name)
        counts = Counter(each.topic for each in ids)
        if self._shares and self.has_grown(counts):
            self.close()
            gained = set(tokens)
        self.partition_counts = counts
        # Shares use the number of partitions that was first declared, so that workers agree even
        # while partitions are being added.
        numbers = {
            each: each.number if each.topic == self.topics.lead else each.number % len(state.starts)
            for each in ids
        }
        ids = [each for each in ids if numbers[each] in gained]
        topic_ids = {topic: await self._cluster.topic_id(topic) for topic in self.topics.consumed}
        by_partition = await read_progress(self._cluster, self._catalog, self._spec, ids)
        if is_current():
            self._shares |= {number: (tokens[number], []) for number in gained}
            for partition_id, progress in by_partition.items():
                if progress.expired:
                    lost = counted(progress.expired, "record")
                    log.warning(
                        "%s of partition %d of %s expired before %s had them. Raise the topic's"
                        " retention.ms, or keep a worker running.",
                        *(lost, partition_id.number, partition_id.topic, self._spec.name),
                    )
                partition = self._partition(partition_id)
                partition.open(progress.checkpoint)
                partition.topic_id = topic_ids[partition_id.topic]
                self._shares[numbers[partition_id]][1].append(partition)

    def has_grown(self, counts: Mapping[str, int]) -> bool:
        """Whether a topic other than the lead topic has gained partitions.

        Kafka rebalances the group only when the lead topic gains some.
        """
        others = self.partition_counts.keys() - {self.topics.lead}
        return any(counts[topic] > self.partition_counts[topic] for topic in others)

    def close(self, numbers: Iterable[int] | None = None) -> None:
        """Close the shares with these numbers, or all of them."""
        for number in list(self._shares if numbers is None else numbers):
            for partition in self._shares.pop(number)[1]:
                partition.close()

    def admit(self) -> None:
        """Move fetched records into the lanes, where they can be claimed."""
        for _, share in self._shares.values():
            # An ordered share waits for records that an earlier owner is still running, because
            # their keys may not have been read yet.
            must_wait = self._spec.ordered and any(each.has_earlier_claims for each in share)
            for partition in share:
                if not must_wait:
                    partition.admit()
                partition.throttle()

    def has_runnable_records(self) -> bool:
        """Whether a record that could run now is waiting in this worker's memory."""
        now = time.time()
        return any(each.has_waiting(now) for each in self.owned if each.lanes is self.lanes)

    async def fetch(self) -> bool:
        """Fetch once from the partitions that are not throttled. Return whether anything came."""
        owned = self.owned
        cursors = {p.id: FetchCursor(p.reading, p.position) for p in owned if not p.is_throttled}
        wait = _WAIT if len(cursors) == len(owned) else _WAIT_WHILE_THROTTLED
        try:
            messages = await self._fetcher.fetch(cursors, wait)
            pairs = zip(messages, await self._read_all(messages), strict=True)
            runs = groupby(pairs, lambda pair: (pair[0].topic(), pair[0].partition()))
            for (topic, number), run in runs:
                self._receive(PartitionId(topic or "", number or 0), run, cursors)
        except Exception:
            # The fetcher may be past records that we did not process. A new one rereads them.
            self._fetcher.close()
            self._fetcher = self._new_fetcher()
            raise
        for partition in owned:
            partition.throttle()
        return bool(messages)

    def stop_fetching(self) -> None:
        self._fetcher.close()

    def _receive(
        self,
        partition_id: PartitionId,
        run: Iterable[tuple[Message, codec.FetchedRecord | None]],
        cursors: dict[PartitionId, FetchCursor],
    ) -> None:
        """Take consecutive messages of one partition, each with its decoded record."""
        cursor, partition = cursors.get(partition_id), self.partitions.get(partition_id)
        for message, record in run:
            error = message.error()
            if error is not None and not is_end(message):
                self._on_fetch_error(error, partition_id.topic)
            # The partition may have been closed or reopened during the fetch.
            elif cursor and partition and partition.reading is cursor.reading:
                if error is None:
                    partition.receive(offset_of(message), record)
                else:
                    # A partition's last offsets may hold only transaction markers, not records.
                    partition.receive(offset_of(message) - 1, None)

    def _on_fetch_error(self, error: KafkaError, topic: str) -> None:
        if error.code() in MISSING:
            raise QueueMissing(self._spec.name)
        if error.code() != KafkaError._AUTO_OFFSET_RESET:
            raise self._fetcher.client.explain(error, topic)
        # Our offset is out of range. Reopening the partitions finds out what is left.
        self.close()

    async def _read_all(self, messages: list[Message]) -> list[codec.FetchedRecord | None]:
        """Decode messages. Errors, and events that this queue does not take, become None."""
        spec = self._current_spec()
        records = [self._read(message, spec) for message in messages]
        others = [at for at, each in enumerate(messages) if not (records[at] or each.error())]
        # Skipping an event is final, so first check whether a deploy has just subscribed to it.
        if others:
            await self._catalog.refresh()
            if (newer := self._current_spec()) != spec:
                for at in others:
                    records[at] = self._read(messages[at], newer)
        return records

    def _current_spec(self) -> QueueSpec:
        """The catalog's spec, which also has the events that a later deploy has added."""
        return self._catalog.state(self._spec.name).spec or self._spec

    def _read(self, message: Message, spec: QueueSpec) -> codec.FetchedRecord | None:
        if message.error() is not None:
            return None
        record = codec.from_record(message, spec, self._catalog.events)
        is_logged = bool(spec.events) and message.topic() == self.topics.lead
        return None if is_logged and not codec.is_for(spec, record.envelope) else record

    def _partition(self, partition_id: PartitionId) -> PartitionState:
        if partition_id not in self.partitions:
            lanes = self.delays if partition_id.topic == self.topics.delay else self.lanes
            self.partitions[partition_id] = PartitionState(partition_id, lanes, self._holder)
        return self.partitions[partition_id]

    def _new_fetcher(self) -> RecordFetcher:
        return RecordFetcher(self._cluster.settings, self._cluster.layout.group(self._spec.name))
