"""Reading a topic of one partition in order, to build up some state in memory."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.fetcher import RecordFetcher, offset_of
from postroad.backends.kafka.layout import PartitionId


class TopicReader:
    """Calls `apply` with each record's key and value, and `reset` if the topic was deleted."""

    def __init__(
        self,
        cluster: Cluster,
        topic: str,
        apply: Callable[[bytes, bytes], None],
        reset: Callable[[], None],
    ) -> None:
        self._cluster = cluster
        self._topic = topic
        self._apply = apply
        self._reset = reset
        self._fetcher = RecordFetcher(cluster.settings, cluster.layout.reader_group)
        self._reading = asyncio.Lock()
        self._position = 0

    async def catch_up(self) -> None:
        """Read the records that are new since the last call."""
        async with self._reading:
            partitions = (await self._cluster.partitions(self._topic))[:1]
            end = sum((await self._cluster.ends(partitions)).values())
            if end < self._position:
                self._position = 0
                self._reset()
            if end > self._position:
                await self._read(partitions[0], end)

    def close(self) -> None:
        self._fetcher.close()

    async def _read(self, partition: PartitionId, end: int) -> None:
        start = max(self._position, (await self._cluster.beginnings([partition]))[partition])
        async with aclosing(self._fetcher.scan({partition: range(start, end)})) as pages:
            async for page in pages:
                for message in page:
                    self._apply(message.key() or b"", message.value() or b"")
                    self._position = offset_of(message) + 1
        self._position = end
