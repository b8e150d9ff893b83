"""Reading partitions from given offsets, without joining a consumer group."""

import time
from collections.abc import AsyncGenerator, Hashable, Mapping
from functools import partial
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from postroad.backends.kafka.client import KafkaClient
from postroad.backends.kafka.layout import PartitionId
from postroad.backends.kafka.settings import KafkaSettings

_PAGE_SIZE = 500
_WAIT = 0.1


class FetchCursor(NamedTuple):
    """Where to read one partition."""

    reading: Hashable
    """While this value stays the same, the fetcher continues where it was and ignores `offset`."""
    offset: int


class RecordFetcher:
    """Reads whichever partitions each call names, with a librdkafka consumer of its own."""

    def __init__(self, settings: KafkaSettings, group: str) -> None:
        self._timeout = settings.timeout
        config = settings.fetcher(group)
        self.client: KafkaClient[Consumer] = KafkaClient(settings, Consumer, config, Consumer.close)
        self._readings: dict[PartitionId, Hashable] = {}

    async def fetch(
        self, cursors: Mapping[PartitionId, FetchCursor], wait: float = _WAIT
    ) -> list[Message]:
        """Return records, end-of-partition markers and errors of these partitions only."""
        return await self.client.call(partial(self._fetch, cursors, wait))

    async def scan(
        self, ranges: Mapping[PartitionId, range]
    ) -> AsyncGenerator[list[Message], None]:
        """Yield pages of the records in these ranges of offsets, in each partition's order."""
        reading = object()
        left = {at: FetchCursor(reading, each.start) for at, each in ranges.items() if each}
        progressed_at = time.monotonic()
        while left:
            page = []
            for message in await self.fetch(dict(left)):
                partition, offset = partition_of(message), offset_of(message)
                error = message.error()
                if error is not None and not is_end(message):
                    raise self.client.explain(error, partition.topic)
                if error is None and offset in ranges[partition]:
                    page.append(message)
                if offset + (error is None) >= ranges[partition].stop:
                    left.pop(partition, None)
            if page:
                yield page
                progressed_at = time.monotonic()
            elif left and time.monotonic() - progressed_at > self._timeout:
                raise self.client.timeout_error()
        await self.fetch({}, wait=0)

    def close(self) -> None:
        self.client.close()

    def _fetch(
        self, cursors: Mapping[PartitionId, FetchCursor], wait: float, consumer: Consumer
    ) -> list[Message]:
        readings = {partition: cursor.reading for partition, cursor in cursors.items()}
        if ended := self._readings.items() - readings.items():
            consumer.incremental_unassign([TopicPartition(*partition) for partition, _ in ended])
        if begun := readings.items() - self._readings.items():
            consumer.incremental_assign([TopicPartition(*s, cursors[s].offset) for s, _ in begun])
        self._readings = readings
        # `consume` alone would wait for a full page.
        first = consumer.poll(wait)
        page = [] if first is None else [first, *consumer.consume(_PAGE_SIZE - 1, 0)]
        return [each for each in page if each.error() is None or not _is_group_refusal(each)]


def partition_of(message: Message) -> PartitionId:
    return PartitionId(message.topic() or "", message.partition() or 0)


def offset_of(message: Message) -> int:
    return message.offset() or 0


def is_end(message: Message) -> bool:
    """Whether this is an end-of-partition marker. Its offset is that of the next record to come."""
    error = message.error()
    return error is not None and error.code() == KafkaError._PARTITION_EOF


def _is_group_refusal(message: Message) -> bool:
    """Whether the user may not use the reader's group, which does no harm.

    librdkafka always looks for its group's coordinator, but fetching works without one.
    """
    error = message.error()
    return error is not None and error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED
