"""Membership in a queue's consumer group, which assigns partitions and fences commits."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from postroad.backends.kafka.client import KafkaClient
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.errors import MISSING
from postroad.backends.kafka.group_offsets import Commit, errors_in, to_offsets
from postroad.backends.kafka.layout import PartitionId
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.errors import ConfigError, QueueMissing, Unavailable
from postroad.core.log import log
from postroad.ports.broker import ConsumerSpec

_REBALANCING = {
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError.STALE_MEMBER_EPOCH,
    KafkaError._ASSIGNMENT_LOST,
}

_BROKERS_SESSION = "consumer.session.timeout.ms"
_DEFAULT_BROKERS_SESSION_MS = 45_000

OwnershipTokens = dict[int, object]
"""A token for each partition number that this worker owns.

A partition that was lost and regained has a new token, because another worker may have owned it.
"""


class GroupMember:
    """A group member that only polls and commits, so that neither ever waits for a fetch.

    Kafka accepts a member's commit for any partition, even one that it does not own. But a
    partition moves to another member only after our `poll` has given it up. So if a commit succeeds
    for the partitions of the last `poll`, we still owned them.
    """

    def __init__(self, settings: KafkaSettings, group: str, topic: str, lease: float) -> None:
        self._group = group
        self._topic = topic
        config = settings.member(group, lease)
        self._client: KafkaClient[Consumer] = KafkaClient(
            settings, Consumer, config, Consumer.close
        )
        self._tokens: OwnershipTokens = {}
        self._subscribed = False
        self._config_error: ConfigError | None = None
        """Why we may not join. librdkafka reports that once, and then retries silently."""

    @property
    def is_broken(self) -> bool:
        return self._client.is_broken

    async def poll(self) -> OwnershipTokens:
        """Join the group or take part in its rebalance, and return the partitions that we own."""
        tokens, errors = await self._client.call(self._poll, self._group)
        for error in errors:
            self._client.is_broken |= error.fatal()
            explained = self._client.explain(error, self._group)
            if error.code() in MISSING:
                raise QueueMissing(self._topic)
            if isinstance(explained, ConfigError):
                self._config_error = explained
            if error.fatal() or explained is self._config_error:
                raise explained
        if self._config_error is not None and not tokens:
            raise self._config_error.with_traceback(None)
        return tokens

    async def commit(self, commits: Mapping[PartitionId, Commit]) -> bool:
        """Commit offsets, or return False if the group is rebalancing.

        Some of the offsets may have been stored even after False or an error.
        """

        def commit(consumer: Consumer) -> bool:
            try:
                errors = errors_in(consumer.commit(offsets=to_offsets(commits), asynchronous=False))
            except KafkaException as failure:
                errors = [failure.args[0]]
            if errors and errors[0].code() not in _REBALANCING:
                raise KafkaException(errors[0])
            return not errors

        return await self._client.call(commit, self._group)

    def leave(self) -> None:
        self._client.close()

    async def wait_until_left(self) -> None:
        await self._client.wait_closed()

    def _poll(self, consumer: Consumer) -> tuple[OwnershipTokens, list[KafkaError]]:
        if not self._subscribed:
            consumer.subscribe([self._topic], on_assign=self._on_assign, on_revoke=self._on_revoke)
            self._subscribed = True
        errors = [error for each in consumer.consume(100, 0) if (error := each.error()) is not None]
        return dict(self._tokens), errors

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._tokens |= {each.partition: object() for each in partitions}
        self._config_error = None
        consumer.incremental_assign([])

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        for each in partitions:
            self._tokens.pop(each.partition, None)
        consumer.incremental_unassign([])


async def check_sessions(cluster: Cluster, specs: Sequence[ConsumerSpec]) -> None:
    """Warn if a group's session timeout is longer than its queue's lease.

    That can happen with `group.protocol=consumer`, where the brokers choose the timeout.
    """
    if cluster.settings.url.query.get("group.protocol") != "consumer":
        return
    for each in specs:
        group, config = cluster.layout.group(each.spec.name), None
        with suppress(Unavailable):
            config = await cluster.config("group", group)
        session = int((config or {}).get(_BROKERS_SESSION, _DEFAULT_BROKERS_SESSION_MS)) / 1_000
        if session > each.lease:
            log.warning(
                "%s has a lease of %g s, but with group.protocol=consumer the brokers notice a dead"
                " worker only after %g s. Its messages wait that long. Lower %s for the group %s,"
                " raise the lease, or take group.protocol out of the URL.",
                *(each.spec.name, each.lease, session, _BROKERS_SESSION, group),
            )
