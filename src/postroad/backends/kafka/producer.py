"""Writing records, in order and with confirmation."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message

from postroad.backends.kafka.client import Client
from postroad.backends.kafka.settings import Settings
from postroad.core.errors import PostroadError, Unavailable

ANY_PARTITION = -1
_POLL = 0.1


class Record(NamedTuple):
    topic: str
    value: bytes
    key: bytes | None = None
    headers: Sequence[tuple[str, str | bytes | None]] = ()
    partition: int = ANY_PARTITION


class Producer:
    """Batches go one after another, each as a whole.

    The client retries without end, and stops at a record that fails. When our patience ends it is
    thrown away with all that it holds. So what each partition stored is the start of what was sent,
    and sending it again keeps order.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client = self._new_client()
        self._writing = asyncio.Lock()

    async def write(self, records: Sequence[Record]) -> dict[int, PostroadError]:
        """Return the errors of those that can never be stored, by index."""
        refused: dict[int, PostroadError] = {}
        left = dict(enumerate(records))
        while left:
            async with self._writing:
                errors = await self._attempt(left)
            left = {at: left[at] for at in sorted(errors) if isinstance(errors[at], Unavailable)}
            if left and len(left) == len(errors):
                raise errors[min(left)]
            # The others were only stopped by a refusal, and would be stopped by it again.
            refused |= {at: error for at, error in errors.items() if at not in left}
        return refused

    def close(self) -> None:
        self._client.close()

    async def _attempt(self, records: Mapping[int, Record]) -> dict[int, PostroadError]:
        client, errors = self._client, None
        try:
            errors = await client.call(partial(_produce, records, self._settings.patience))
            return {at: client.explain(error, records[at].topic) for at, error in errors.items()}
        finally:
            if errors != {}:
                client.close()
                self._client = self._new_client()

    def _new_client(self) -> Client[confluent_kafka.Producer]:
        settings = self._settings
        return Client(settings, confluent_kafka.Producer, settings.producer(), _drop_everything)


def _produce(
    records: Mapping[int, Record], patience: float, client: confluent_kafka.Producer
) -> dict[int, KafkaError]:
    deadline = time.monotonic() + patience
    reports: dict[int, KafkaError | None] = {}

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
                _serve(client.poll, _POLL)
                check_deadline()
                continue
            except KafkaException as failure:
                reports[at] = failure.args[0]
            break
    _serve(client.flush, 0)  # No more is coming, so there is no point in lingering.
    while len(reports) < len(records):
        check_deadline()
        _serve(client.poll, _POLL)
    return {at: error for at, error in reports.items() if error is not None}


def _drop_everything(client: confluent_kafka.Producer) -> None:
    client.purge(blocking=False)
    _serve(client.poll, 0)


def _serve(wait: Callable[[float], int], seconds: float) -> None:
    """A client that stops raises that here. The reports follow, and say which record stopped it."""
    with suppress(KafkaException):
        wait(seconds)
