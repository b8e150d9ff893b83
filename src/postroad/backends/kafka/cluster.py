"""Metadata, offset lookups and administrative requests."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar

from confluent_kafka import (
    Consumer,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from postroad.backends.kafka.client import KafkaClient
from postroad.backends.kafka.errors import (
    MISSING,
    NOT_ALLOWED,
    NOT_CREATED,
    explain_not_created,
    is_transient,
)
from postroad.backends.kafka.group_offsets import GroupOffsets, errors_in
from postroad.backends.kafka.layout import KafkaLayout, PartitionId, TopicSpec
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.errors import PostroadError, Unavailable

T = TypeVar("T")

Replicas = list[int]
"""The number of replicas of each partition of a topic."""

_LATEST, _EARLIEST = -1, -2
"""In Kafka's protocol, these timestamps ask for the end and the beginning of a partition."""
_METADATA_TTL = 10.0
_CREATION_TIMEOUT = 60.0
"""A busy broker lists a new topic long after the controller has confirmed it."""
_REFRESH_TIMEOUT = 1.0
_RETRY_DELAY = 0.1


class Cluster:
    """Looks up, creates and deletes topics and groups. It reads and writes no records."""

    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self.layout = KafkaLayout(settings.namespace)
        self.groups = GroupOffsets(settings)
        self._timeout = settings.timeout
        self._admin = KafkaClient(settings, AdminClient, settings.admin(), lambda _: None)
        # Offsets are looked up with a consumer, because the admin client's `list_offsets` can abort
        # the process when a partition has no leader.
        config = settings.fetcher(self.layout.reader_group)
        self._lookup_client: KafkaClient[Consumer] = KafkaClient(
            settings, Consumer, config, Consumer.close
        )
        self._replicas: dict[str, tuple[float, Replicas]] = {}

    async def replicas(self, topic: str, *, fresh: bool = False) -> Replicas:
        """Empty if the topic does not exist. The answer may be cached, unless `fresh` is set."""
        if fresh or not (replicas := self.cached_replicas(topic)):
            replicas = await self._look_up(partial(_list_replicas, topic, self._timeout), topic)
            self._replicas[topic] = time.monotonic(), replicas
        return replicas

    def cached_replicas(self, topic: str) -> Replicas:
        """Empty unless the topic was seen recently. Any thread may ask."""
        seen_at, replicas = self._replicas.get(topic, (0, []))
        return replicas if time.monotonic() - seen_at <= _METADATA_TTL else []

    async def partitions(self, *topics: str, fresh: bool = False) -> list[PartitionId]:
        counts = {topic: len(await self.replicas(topic, fresh=fresh)) for topic in topics}
        return [PartitionId(topic, number) for topic in topics for number in range(counts[topic])]

    async def beginnings(self, partitions: Collection[PartitionId]) -> dict[PartitionId, int]:
        return await self._offsets(partitions, _EARLIEST)

    async def ends(self, partitions: Collection[PartitionId]) -> dict[PartitionId, int]:
        return await self._offsets(partitions, _LATEST)

    async def offsets_at(
        self, partitions: Collection[PartitionId], moment: float
    ) -> dict[PartitionId, int]:
        """Each partition's first offset at or after a time, or its end if there is none."""
        if moment <= 0:
            return await self.beginnings(partitions)
        # The ends are read first, so that a record that arrives between the two requests is not
        # skipped.
        ends = await self.ends(partitions)
        found = await self._offsets(partitions, int(moment * 1_000))
        return {
            partition: ends[partition] if offset < 0 else offset
            for partition, offset in found.items()
        }

    async def create(self, topic: TopicSpec) -> None:
        """Create a topic, unless it exists, and wait until the cluster lists it."""
        config = topic.config | self.settings.topic_config
        new = NewTopic(topic.name, topic.partitions, self.settings.replicas, config=config)
        tolerated = NOT_CREATED | {KafkaError.TOPIC_ALREADY_EXISTS}
        answer = await self._admin_request(topic.name, AdminClient.create_topics, [new], tolerated)
        if isinstance(answer, KafkaError) and answer.code() in NOT_CREATED:
            # Another user, who has the permission, may have created the topic in the meantime.
            if await self.replicas(topic.name):
                return
            raise explain_not_created(self.settings, answer, topic)
        deadline = time.monotonic() + _CREATION_TIMEOUT
        while not await self.replicas(topic.name):
            if time.monotonic() > deadline:
                url = self.settings.url
                raise Unavailable(f"The topic {topic.name} has not appeared on {url} yet.")
            await asyncio.sleep(0.02)

    async def topic_id(self, topic: str) -> str | None:
        """The id that tells a topic from an earlier one of its name. None if Kafka gives none."""
        request = TopicCollection([topic])
        answer = await self._admin_request(
            topic, AdminClient.describe_topics, request, NOT_ALLOWED | MISSING
        )
        if isinstance(answer, KafkaError) or not answer.topic_id.get_most_significant_bits():
            return None
        return str(answer.topic_id)

    async def delete_topic(self, topic: str) -> bool:
        """Delete a topic if the cluster allows that, and return whether it is gone."""
        answer = await self._admin_request(
            topic, AdminClient.delete_topics, [topic], NOT_ALLOWED | MISSING
        )
        self._replicas.pop(topic, None)
        return not isinstance(answer, KafkaError) or answer.code() in MISSING

    async def delete_group(self, group: str) -> None:
        """Delete a group if it exists, has no members, and the cluster allows that."""
        tolerated = NOT_ALLOWED | {KafkaError.GROUP_ID_NOT_FOUND, KafkaError.NON_EMPTY_GROUP}
        await self._admin_request(group, AdminClient.delete_consumer_groups, [group], tolerated)

    async def members(self, group: str) -> int | None:
        """The number of a group's members, or None if the cluster does not allow asking."""
        tolerated = NOT_ALLOWED | {KafkaError.GROUP_ID_NOT_FOUND}
        answer = await self._admin_request(
            group, AdminClient.describe_consumer_groups, [group], tolerated
        )
        if isinstance(answer, KafkaError):
            return None if answer.code() in NOT_ALLOWED else 0
        return len(answer.members)

    async def config(self, kind: Literal["topic", "group"], name: str) -> dict[str, str] | None:
        """A topic's or a group's settings, or None if the cluster does not allow reading them."""
        request = [ConfigResource(kind, name)]
        answer = await self._admin_request(name, AdminClient.describe_configs, request, NOT_ALLOWED)
        if isinstance(answer, KafkaError):
            return None
        return {name: entry.value for name, entry in answer.items()}

    def close(self) -> None:
        self.groups.close()
        self._admin.close()
        self._lookup_client.close()

    async def _offsets(
        self, partitions: Collection[PartitionId], when: int
    ) -> dict[PartitionId, int]:
        if not partitions:
            return {}
        try:
            return await self._look_up(partial(_list_offsets, partitions, when, self._timeout))
        except Exception:
            self._replicas.clear()  # One of the topics may be gone.
            raise

    async def _look_up(self, lookup: Callable[[Consumer], T], subject: str = "") -> T:
        """Run a lookup, and retry it while a new topic or an election leaves no leader."""

        def ask(consumer: Consumer) -> T:
            deadline = time.monotonic() + self._timeout / 2
            while True:
                try:
                    return lookup(consumer)
                except KafkaException as failure:
                    if not is_transient(failure.args[0]) or time.monotonic() > deadline:
                        raise
                finally:
                    # Polling runs the error callback, which learns why a lookup failed.
                    consumer.consume(100, 0)
                time.sleep(_RETRY_DELAY)

        return await self._lookup_client.call(ask, subject)

    async def _admin_request(
        self,
        subject: str,
        method: Callable[..., Mapping[Any, Future[Any]]],
        request: list[Any] | TopicCollection,
        tolerated: Collection[int] = (),
    ) -> Any:
        """Make an admin request. An error whose code is `tolerated` is returned, not raised."""

        def start(admin: AdminClient) -> Future[Any]:
            admin.poll(0)
            (answer,) = method(admin, request, request_timeout=self._timeout).values()
            return answer

        deadline = time.monotonic() + self._timeout / 2
        while True:
            answer = await self._admin.call(start, subject)
            try:
                async with asyncio.timeout(self._timeout + 1):
                    return await asyncio.wrap_future(answer)
            except TimeoutError:
                await self._refresh_controller()
                raise self._admin.timeout_error() from None
            except KafkaException as failure:
                (error,) = failure.args
            if error.code() in tolerated:
                return error
            if error.code() == KafkaError._TIMED_OUT:
                await self._refresh_controller()
            if not is_transient(error) or time.monotonic() > deadline:
                raise self._admin.explain(error, subject)
            await asyncio.sleep(_RETRY_DELAY)

    async def _refresh_controller(self) -> None:
        """The admin client keeps waiting for a dead controller until it reads metadata again."""
        with suppress(PostroadError):
            await self._admin.call(lambda admin: admin.list_topics(timeout=_REFRESH_TIMEOUT))


def _list_replicas(topic: str, timeout: float, consumer: Consumer) -> Replicas:
    found = consumer.list_topics(topic, timeout).topics[topic]
    if found.error is not None and found.error.code() not in MISSING:
        raise KafkaException(found.error)
    return [len(partition.replicas) for partition in found.partitions.values()]


def _list_offsets(
    partitions: Collection[PartitionId], when: int, timeout: float, consumer: Consumer
) -> dict[PartitionId, int]:
    found = consumer.offsets_for_times(
        [TopicPartition(*partition, when) for partition in partitions], timeout
    )
    for error in errors_in(found):
        raise KafkaException(error)
    # A negative offset must not be returned, or the partition would seem to have shrunk.
    if when < 0 and any(each.offset < 0 for each in found):
        raise KafkaException(KafkaError(KafkaError.OFFSET_NOT_AVAILABLE))
    return {PartitionId(each.topic, each.partition): each.offset for each in found}
