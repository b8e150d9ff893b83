"""Publishing with confirms. Many messages can await their confirms at once."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from pika.spec import Basic

from postroad.backends.rabbitmq.address import RabbitMQAddress
from postroad.backends.rabbitmq.channel import AMQPRefusal, Channel
from postroad.backends.rabbitmq.connection import AMQPConnection, AMQPConnector
from postroad.core.errors import InvalidPayload, QueueFull

_TOO_LARGE = re.compile(r"larger than (?:configured )?max size (\d+)")


class Publication(NamedTuple):
    """The arguments of one basic_publish."""

    exchange: str
    routing_key: str
    body: bytes
    properties: Any


class _PublishBatch:
    """The progress of one `publish` call."""

    def __init__(self, publications: Sequence[Publication]) -> None:
        self.publications = publications
        self.unconfirmed = 0
        self.refused: dict[int, Exception] = {}
        self.done = asyncio.Event()


class _ConfirmChannel:
    """A channel in confirm mode, and the messages that it has not confirmed yet."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._sent = 0
        self._pending: OrderedDict[int, tuple[_PublishBatch, int]] = OrderedDict()
        channel.on_close = self._on_closed
        channel.raw.add_on_return_callback(self._on_returned)

    async def open(self) -> None:
        await self.channel.call("confirm_delivery", self._on_confirmed)

    def add(self, batch: _PublishBatch, index: int) -> None:
        self.channel.raw.basic_publish(*batch.publications[index], mandatory=True)
        self._sent += 1
        self._pending[self._sent] = (batch, index)
        batch.unconfirmed += 1

    def _on_returned(self, _: object, method: Any, properties: Any, body: bytes) -> None:
        # A returned message arrives before its confirm and has no sequence number, so it is matched
        # by id and route.
        route = (method.exchange, method.routing_key)
        for batch, index in self._pending.values():
            sent = batch.publications[index]
            if sent.properties.message_id == properties.message_id and sent[:2] == route:
                batch.refused[index] = AMQPRefusal(
                    method.reply_code, f"no queue for {_target(sent)}"
                )

    def _on_confirmed(self, frame: Any) -> None:
        method, pending = frame.method, self._pending
        confirmed = []
        while method.multiple and pending and next(iter(pending)) < method.delivery_tag:
            confirmed.append(pending.popitem(last=False)[1])
        if method.delivery_tag in pending:
            confirmed.append(pending.pop(method.delivery_tag))
        refused = isinstance(method, Basic.Nack)
        for batch, index in confirmed:
            if refused:
                batch.refused[index] = queue_full(batch.publications[index])
            batch.unconfirmed -= 1
            if not batch.unconfirmed:
                batch.done.set()

    def _on_closed(self) -> None:
        for batch, _ in self._pending.values():
            batch.done.set()


class ConfirmingPublisher:
    """Publishes on a connection of its own, because RabbitMQ blocks it during an alarm."""

    def __init__(self, address: RabbitMQAddress) -> None:
        self._connector = AMQPConnector(address, "publisher")
        self._opening = asyncio.Lock()
        self._connection: AMQPConnection | None = None
        self._confirms: _ConfirmChannel | None = None
        self._blocked = asyncio.Event()
        self._blocked_reason = ""
        self._max_message_size = 2**32

    @property
    def backpressure(self) -> str | None:
        return describe_block(self._blocked_reason) if self._blocked.is_set() else None

    async def publish(self, publications: Sequence[Publication]) -> dict[int, Exception]:
        """Wait for the broker's answer to each message. Return the refusals by index."""
        confirms = await self._open()
        confirms.channel.check()
        batch = _PublishBatch(publications)
        for index, publication in enumerate(publications):
            if len(publication.body) <= self._max_message_size:
                confirms.add(batch, index)
            else:
                batch.refused[index] = self._too_large(publication)
        if batch.unconfirmed:
            await batch.done.wait()
        if batch.unconfirmed:
            error = confirms.channel.error
            if isinstance(error, AMQPRefusal) and (limit := _TOO_LARGE.search(error.text)):
                # With the limit known, the next attempt refuses only the oversized message.
                self._max_message_size = int(limit[1])
            confirms.channel.check()
        return batch.refused

    async def publish_all(self, publications: Sequence[Publication]) -> None:
        """Publish, and raise if any message is refused."""
        for error in (await self.publish(publications)).values():
            raise error

    async def publish_unless_blocked(self, publications: Sequence[Publication]) -> bool:
        """Like `publish_all`, but return False as soon as the broker blocks publishers.

        In that case the messages may still be stored when the block ends.
        """
        publishing = asyncio.create_task(self.publish_all(publications))
        blocked = asyncio.create_task(self._blocked.wait())
        try:
            await asyncio.wait([publishing, blocked], return_when=asyncio.FIRST_COMPLETED)
            if publishing.done():
                publishing.result()
            return publishing.done()
        finally:
            publishing.cancel()
            blocked.cancel()

    async def close(self) -> None:
        await self._connector.close()

    async def _open(self) -> _ConfirmChannel:
        async with self._opening:
            if self._confirms is None or self._confirms.channel.error is not None:
                connection = await self._connector.connect()
                if connection is not self._connection:
                    self._connection = connection
                    connection.client.add_on_connection_blocked_callback(self._on_blocked)
                    connection.client.add_on_connection_unblocked_callback(self._on_unblocked)
                    connection.client.add_on_close_callback(self._on_unblocked)
                confirms = _ConfirmChannel(await connection.channel())
                await confirms.open()
                self._confirms = confirms
            return self._confirms

    def _on_blocked(self, _: object, frame: Any) -> None:
        self._blocked_reason = frame.method.reason
        self._blocked.set()

    def _on_unblocked(self, *_: object) -> None:
        self._blocked.clear()

    def _too_large(self, publication: Publication) -> InvalidPayload:
        return InvalidPayload(
            f"The payload for {_target(publication)} is {len(publication.body):,} bytes, over"
            f" RabbitMQ's max_message_size of {self._max_message_size:,}. Raise that, or store"
            " the data elsewhere and send its address."
        )


def queue_full(publication: Publication) -> QueueFull:
    return QueueFull(
        f"RabbitMQ refused a message for {_target(publication)}: a queue is at the length limit of"
        " a policy. Let workers catch up, or raise the limit."
    )


def describe_block(reason: str) -> str:
    return (
        f"RabbitMQ blocks all publishers because it is {reason}. Let workers catch up, or give it"
        " more room."
    )


def _target(publication: Publication) -> str:
    return publication.exchange or publication.routing_key
