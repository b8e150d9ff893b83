"""Being in a queue's consumer group, which says who owns a partition and fences its commits."""

import time
from collections.abc import Mapping

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from postroad.backends.kafka.client import Client
from postroad.backends.kafka.failures import MISSING
from postroad.backends.kafka.groups import Commit, errors_in, to_offsets
from postroad.backends.kafka.layout import Slot
from postroad.backends.kafka.settings import Settings
from postroad.core.errors import ConfigError, QueueMissing

_REBALANCING = {
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError.STALE_MEMBER_EPOCH,
    KafkaError._ASSIGNMENT_LOST,
}

Tenures = dict[int, object]
"""Our partitions. One that we lost and got back has another value, as others may have had it."""


class Member:
    """It fetches nothing, so polling is quick and a commit never waits for a fetch.

    Kafka takes a member's commit for any partition. But ours go elsewhere only after a `poll` has
    let go of them, so a commit that succeeds for those of the last `poll` is their owner's.
    """

    def __init__(self, settings: Settings, group: str, topic: str, lease: float) -> None:
        self._group = group
        self._topic = topic
        config = settings.member(group, lease)
        self._client: Client[Consumer] = Client(settings, Consumer, config, Consumer.close)
        self._tenures: Tenures = {}
        self._subscribed = False
        self._session = settings.session(lease)
        self._quiet_until = 0.0
        """A commit that waits behind our joining comes too late, and can cost us our partitions."""
        self._refusal: ConfigError | None = None
        """Why it may not join. The client says so once, and then keeps trying in silence."""

    @property
    def is_broken(self) -> bool:
        return self._client.is_broken

    async def poll(self) -> Tenures:
        tenures, errors = await self._client.call(self._poll, self._group)
        for error in errors:
            self._client.is_broken |= error.fatal()
            explained = self._client.explain(error, self._group)
            if error.code() in MISSING:
                raise QueueMissing(self._topic)
            if isinstance(explained, ConfigError):
                self._refusal = explained
            if error.fatal() or explained is self._refusal:
                raise explained
        if self._refusal is not None and not tenures:
            raise self._refusal.with_traceback(None)
        return tenures

    async def commit(self, commits: Mapping[Slot, Commit]) -> bool:
        """False if the group is changing. Some may have been stored then, or after an error."""

        def commit(consumer: Consumer) -> bool:
            if time.monotonic() < self._quiet_until:
                return False
            try:
                errors = errors_in(consumer.commit(offsets=to_offsets(commits), asynchronous=False))
            except KafkaException as failure:
                errors = [failure.args[0]]
            if errors and errors[0].code() not in _REBALANCING:
                raise KafkaException(errors[0])
            if errors and errors[0].code() == KafkaError.REBALANCE_IN_PROGRESS:
                self._quiet_until = time.monotonic() + self._session
            return not errors

        return await self._client.call(commit, self._group)

    def leave(self) -> None:
        self._client.close()

    async def left(self) -> None:
        await self._client.closed()

    def _poll(self, consumer: Consumer) -> tuple[Tenures, list[KafkaError]]:
        if not self._subscribed:
            consumer.subscribe([self._topic], on_assign=self._gain, on_revoke=self._lose)
            self._subscribed = True
        errors = [error for each in consumer.consume(100, 0) if (error := each.error()) is not None]
        return dict(self._tenures), errors

    def _gain(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._tenures |= {each.partition: object() for each in partitions}
        self._refusal = None
        self._quiet_until = 0
        consumer.incremental_assign([])

    def _lose(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        for each in partitions:
            self._tenures.pop(each.partition, None)
        consumer.incremental_unassign([])
