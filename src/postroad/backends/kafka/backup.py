"""Copies of the groups' commits, in a compacted topic.

Kafka forgets the commits of a group that has had no members for a week. A queue's records can last
longer, since a segment expires only with its newest record. Without a copy of the commits, the next
worker would run all of those records again. A copy is used only where a commit is missing.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress

import msgspec

from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.group_offsets import Commit
from postroad.backends.kafka.layout import PartitionId
from postroad.backends.kafka.producer import KafkaProducer, ProducerRecord
from postroad.backends.kafka.topic_reader import TopicReader
from postroad.core.errors import ConfigError


class CommitCopy(msgspec.Struct):
    """The copy of one partition's commit. It is stored as JSON, so fields may only be added."""

    topic_id: str
    """A copy must not hide the records of a later topic that has the same name."""
    commit: Commit


class CommitBackup:
    """Writes and reads the copies. A record's key names the group and the partition."""

    def __init__(self, cluster: Cluster, producer: KafkaProducer) -> None:
        self._cluster = cluster
        self._producer = producer
        self._topic = cluster.layout.backup
        self._copies: dict[bytes, bytes] = {}
        self._reader = TopicReader(cluster, self._topic.name, self._apply, self._copies.clear)

    async def create(self) -> None:
        if not await self._cluster.replicas(self._topic.name):
            await self._cluster.create(self._topic)

    async def save(self, group: str, copies: Mapping[PartitionId, CommitCopy]) -> None:
        records = [
            ProducerRecord(self._topic.name, msgspec.json.encode(copy), _key(group, partition))
            for partition, copy in copies.items()
        ]
        for error in (await self._producer.write(records)).values():
            raise error

    async def load(
        self, group: str, partitions: Collection[PartitionId]
    ) -> dict[PartitionId, Commit]:
        if not partitions:
            return {}
        # A user who may not read the copies can still work. Workers warn of that when they write.
        with suppress(ConfigError):
            await self._reader.catch_up()
        copies = {}
        for partition in partitions:
            with suppress(KeyError, msgspec.DecodeError):
                value = self._copies[_key(group, partition)]
                copies[partition] = msgspec.json.decode(value, type=CommitCopy)
        topics = {partition.topic for partition in copies}
        ids = {topic: await self._cluster.topic_id(topic) for topic in topics}
        return {at: copy.commit for at, copy in copies.items() if copy.topic_id == ids[at.topic]}

    def close(self) -> None:
        self._reader.close()

    def _apply(self, key: bytes, value: bytes) -> None:
        self._copies[key] = value


def _key(group: str, partition: PartitionId) -> bytes:
    return msgspec.json.encode([group, *partition])
