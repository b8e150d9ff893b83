"""Reading and writing a consumer group's offsets without being a member."""

from collections.abc import Callable, Collection, Iterable, Mapping

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from postroad.backends.kafka.client import KafkaClient
from postroad.backends.kafka.errors import is_transient
from postroad.backends.kafka.layout import PartitionId
from postroad.backends.kafka.settings import KafkaSettings

Commit = tuple[int, str]
"""A committed offset and its metadata."""

_MAX_CLIENTS = 16
"""Each client has threads and sockets, so the least recently used is closed beyond this number."""


class GroupOffsets:
    """Access to the offsets of any group, through one librdkafka consumer per group.

    One admin client could serve all groups. But it can hang forever or abort the process when its
    connection to the coordinator breaks during such a request.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._clients: dict[str, KafkaClient[Consumer]] = {}

    async def committed(
        self, group: str, partitions: Collection[PartitionId]
    ) -> dict[PartitionId, Commit]:
        if not partitions:
            return {}
        asked, timeout = (
            [TopicPartition(*partition) for partition in partitions],
            self._settings.timeout,
        )
        answers = await self._request(group, lambda consumer: consumer.committed(asked, timeout))
        return {
            PartitionId(each.topic, each.partition): (each.offset, each.metadata or "")
            for each in answers
            if each.offset >= 0
        }

    async def commit(self, group: str, commits: Mapping[PartitionId, Commit]) -> None:
        """Write offsets. Kafka allows this only for a group that has no members."""
        offsets = to_offsets(commits)
        await self._request(
            group, lambda client: client.commit(offsets=offsets, asynchronous=False)
        )

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()

    async def _request(
        self, group: str, request: Callable[[Consumer], list[TopicPartition]]
    ) -> list[TopicPartition]:
        def ask(consumer: Consumer) -> list[TopicPartition]:
            try:
                answers = request(consumer)
            # Without permission for the group, the request only times out. The real cause arrives
            # as a separate message.
            finally:
                for message in consumer.consume(100, 0):
                    if (cause := message.error()) is not None and not is_transient(cause):
                        raise KafkaException(cause)
            for error in errors_in(answers):
                raise KafkaException(error)
            return answers

        return await self._client_of(group).call(ask, group)

    def _client_of(self, group: str) -> KafkaClient[Consumer]:
        self._clients[group] = client = self._clients.pop(group, None) or KafkaClient(
            self._settings, Consumer, self._settings.non_member(group), Consumer.close
        )
        if len(self._clients) > _MAX_CLIENTS:
            self._clients.pop(next(iter(self._clients))).close()
        return client


def to_offsets(commits: Mapping[PartitionId, Commit]) -> list[TopicPartition]:
    return [
        TopicPartition(*partition, offset, text) for partition, (offset, text) in commits.items()
    ]


def errors_in(answers: Iterable[TopicPartition]) -> list[KafkaError]:
    """The errors of single partitions, which can occur in a request that succeeds as a whole."""
    return [each.error for each in answers if each.error is not None]
