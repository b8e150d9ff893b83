"""Writing records in order, and waiting until the cluster has confirmed them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message

from postroad.backends.kafka.client import KafkaClient
from postroad.backends.kafka.errors import is_transient
from postroad.backends.kafka.layout import PartitionId
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.errors import InvalidPayload, PostroadError, Unavailable
from postroad.runtime import native

ANY_PARTITION = -1
_POLL_INTERVAL = 0.1
_KNOWN_FOR = 600.0
"""How long a partition is trusted to remember an idle producer. Kafka's default is a day."""


class ProducerRecord(NamedTuple):
    """A record to write."""

    topic: str
    value: bytes
    key: bytes | None = None
    headers: Sequence[tuple[str, str | bytes | None]] = ()
    partition: int = ANY_PARTITION


class KafkaProducer:
    """Writes one batch at a time, so that the records of a key stay in order.

    librdkafka is set to retry forever, and to stop at a record that is refused. After a timeout or
    an error, the client is discarded with everything that it still holds. Each partition has then
    stored a prefix of what was sent to it, so sending the batch again keeps the order.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._client = self._new_client()
        self._writing = asyncio.Lock()
        self._writing_directly = native.Lock()
        self._confirmed_at: dict[PartitionId, float] = {}
        """When each partition last confirmed a record from the present client."""

    async def write(self, records: Sequence[ProducerRecord]) -> dict[int, PostroadError]:
        """Store records, and return the errors of those that can never be stored, by index."""
        refused: dict[int, PostroadError] = {}
        left = dict(enumerate(records))
        one_by_one = False
        while left:
            async with self._writing:
                if self._client.is_broken:
                    self._replace_client()
                batch = _first_of_each_topic(left) if one_by_one else self._next_batch(left)
                errors = await self._attempt(batch)
            causes = {at: each for at, each in errors.items() if not isinstance(each, Unavailable)}
            if errors and not causes:
                raise errors[min(errors)]
            # A broker refuses a whole request that is too large, and does not say for which record.
            too_large = [at for at, error in causes.items() if isinstance(error, InvalidPayload)]
            if max(Counter(left[at].topic for at in too_large).values(), default=0) > 1:
                one_by_one = True
                causes = {}
            refused |= causes
            # The other records failed only because a refused one stopped the client. They are sent
            # again without it.
            for at in batch:
                if at in causes or at not in errors:
                    del left[at]
        return refused

    def write_directly(self, record: ProducerRecord, deadline: float) -> bool:
        """Store one record from the calling thread. If this returns False, give it to `write`."""
        client, timeout = self._client, min(self._settings.timeout, deadline - time.monotonic())
        is_known = PartitionId(record.topic, record.partition) in self._confirmed_at
        if not is_known or not self._writing_directly.acquire(blocking=False):
            return False
        try:
            producer = client.borrow()
            if producer is None or client.is_broken or self._writing.locked():
                return False
            with suppress(KafkaException):
                if not _produce({0: record}, (), timeout, producer):
                    return True
            client.is_broken = True
            return False
        finally:
            self._writing_directly.release()

    def close(self) -> None:
        self._client.close()

    def _next_batch(self, records: Mapping[int, ProducerRecord]) -> dict[int, ProducerRecord]:
        """All of the records, except that a partition's first one from this client goes alone.

        A partition checks sequence numbers only once it has stored a record from the producer. If
        it refused the first request, it would still store the second, which would break the order.
        """
        known_since = time.monotonic() - _KNOWN_FOR
        batch, new = {}, set()
        for at, record in records.items():
            if (partition := PartitionId(record.topic, record.partition)) not in new:
                batch[at] = record
                is_known = self._confirmed_at.get(partition, known_since) > known_since
                if not is_known and record.partition != ANY_PARTITION:
                    new.add(partition)
        return batch

    async def _attempt(self, records: Mapping[int, ProducerRecord]) -> dict[int, PostroadError]:
        client, errors = self._client, None
        partitions = {PartitionId(each.topic, each.partition) for each in records.values()}
        new_topics = {each.topic for each in partitions if each not in self._confirmed_at}

        def produce(producer: confluent_kafka.Producer) -> dict[int, KafkaError]:
            # Let a direct send finish first. If two threads poll the client, one can take the
            # other's delivery report, and the other then waits out its poll. The wait is limited,
            # since a signal handler may have interrupted the direct send and be waiting for us.
            if self._writing_directly.acquire(timeout=_POLL_INTERVAL):
                self._writing_directly.release()
            try:
                return _produce(records, new_topics, self._settings.timeout, producer)
            except KafkaException:
                _drop_everything(producer)
                raise

        try:
            errors = await client.call(produce)
            return {at: client.explain(error, records[at].topic) for at, error in errors.items()}
        finally:
            if errors == {}:
                self._confirmed_at |= dict.fromkeys(partitions, time.monotonic())
            else:
                self._replace_client()

    def _replace_client(self) -> None:
        self._client.close()
        self._client, self._confirmed_at = self._new_client(), {}

    def _new_client(self) -> KafkaClient[confluent_kafka.Producer]:
        settings = self._settings
        return KafkaClient(
            settings, confluent_kafka.Producer, settings.producer(), _drop_everything
        )


def _first_of_each_topic(records: Mapping[int, ProducerRecord]) -> dict[int, ProducerRecord]:
    firsts: dict[str, int] = {}
    for at, record in records.items():
        firsts.setdefault(record.topic, at)
    return {at: records[at] for at in firsts.values()}


def _produce(
    records: Mapping[int, ProducerRecord],
    new_topics: Collection[str],
    timeout: float,
    client: confluent_kafka.Producer,
) -> dict[int, KafkaError]:
    deadline = time.monotonic() + timeout
    reports: dict[int, KafkaError | None] = {}
    fatal: list[KafkaError] = []

    def report(at: int, error: KafkaError | None, _: Message) -> None:
        reports[at] = error

    def check_deadline() -> None:
        if time.monotonic() > deadline:
            raise KafkaException(KafkaError(KafkaError._MSG_TIMED_OUT))

    # Look new topics up now. The client would wait for its next timer, which takes up to a second.
    for topic in new_topics:
        with suppress(KafkaException):
            client.list_topics(topic, min(timeout / len(new_topics), 1))
    for at, (topic, value, key, headers, partition) in records.items():
        while True:
            try:
                confirm = partial(report, at)
                client.produce(topic, value, key, partition, confirm, headers=list(headers))
            except BufferError:
                fatal += _run_callbacks(client.poll, _POLL_INTERVAL)
                check_deadline()
                continue
            except KafkaException as failure:
                reports[at] = failure.args[0]
            break
    # The batch is complete. The client ignores `linger.ms` only for as long as `flush` waits.
    fatal += _run_callbacks(client.flush, _POLL_INTERVAL)
    while len(reports) < len(records):
        check_deadline()
        if fatal:  # A client that has stopped would keep the records that it meant to retry.
            client.purge(in_flight=False, blocking=False)
        fatal += _run_callbacks(client.poll, _POLL_INTERVAL)
    errors = {at: error for at, error in reports.items() if error is not None}
    # A user who may write to no topic gets no producer id, and no report says so.
    if errors and all(map(is_transient, errors.values())):
        for cause in fatal + _run_callbacks(client.poll, 0):
            if cause.code() == KafkaError.CLUSTER_AUTHORIZATION_FAILED:
                return dict.fromkeys(errors, cause)
    return errors


def _drop_everything(client: confluent_kafka.Producer) -> None:
    client.purge(blocking=False)
    _run_callbacks(client.poll, 0)


def _run_callbacks(wait: Callable[[float], int], seconds: float) -> list[KafkaError]:
    """Run delivery callbacks, and return the fatal error of a client that has stopped, if any.

    If a record stopped it, the delivery reports that follow say which one.
    """
    try:
        wait(seconds)
    except KafkaException as failure:
        return [failure.args[0]]
    return []
