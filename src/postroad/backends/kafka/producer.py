"""Writing records in order, and waiting until the cluster has confirmed them."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message

from postroad.backends.kafka.client import KafkaClient
from postroad.backends.kafka.errors import is_transient
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.errors import PostroadError, Unavailable

ANY_PARTITION = -1
_POLL_INTERVAL = 0.1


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

    async def write(self, records: Sequence[ProducerRecord]) -> dict[int, PostroadError]:
        """Store records, and return the errors of those that can never be stored, by index."""
        refused: dict[int, PostroadError] = {}
        left = dict(enumerate(records))
        while left:
            async with self._writing:
                errors = await self._attempt(left)
            left = {at: left[at] for at in sorted(errors) if isinstance(errors[at], Unavailable)}
            if left and len(left) == len(errors):
                raise errors[min(left)]
            # The remaining records failed only because a refused one stopped the client. They are
            # sent again without it.
            refused |= {at: error for at, error in errors.items() if at not in left}
        return refused

    def close(self) -> None:
        self._client.close()

    async def _attempt(self, records: Mapping[int, ProducerRecord]) -> dict[int, PostroadError]:
        client, errors = self._client, None
        try:
            errors = await client.call(partial(_produce, records, self._settings.timeout))
            return {at: client.explain(error, records[at].topic) for at, error in errors.items()}
        finally:
            if errors != {}:
                client.close()
                self._client = self._new_client()

    def _new_client(self) -> KafkaClient[confluent_kafka.Producer]:
        settings = self._settings
        return KafkaClient(
            settings, confluent_kafka.Producer, settings.producer(), _drop_everything
        )


def _produce(
    records: Mapping[int, ProducerRecord], timeout: float, client: confluent_kafka.Producer
) -> dict[int, KafkaError]:
    deadline = time.monotonic() + timeout
    reports: dict[int, KafkaError | None] = {}
    fatal: list[KafkaError] = []

    def report(at: int, error: KafkaError | None, _: Message) -> None:
        reports[at] = error

    def check_deadline() -> None:
        if time.monotonic() > deadline:
            _drop_everything(client)
            raise KafkaException(KafkaError(KafkaError._MSG_TIMED_OUT))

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
    # The batch is complete, so send it without waiting for `linger.ms`.
    fatal += _run_callbacks(client.flush, 0)
    while len(reports) < len(records):
        check_deadline()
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
