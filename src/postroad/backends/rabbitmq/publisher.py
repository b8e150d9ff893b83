"""Pipelined publishing with confirms, on a connection of its own since the broker may block it."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from pika.spec import Basic

from postroad.backends.rabbitmq.address import Address
from postroad.backends.rabbitmq.channel import Channel, Refused
from postroad.backends.rabbitmq.link import Line, Link
from postroad.core.errors import InvalidPayload, QueueFull

_TOO_LARGE = re.compile(r"larger than (?:configured )?max size (\d+)")


class Publication(NamedTuple):
    exchange: str
    routing_key: str
    body: bytes
    properties: Any


class _Batch:
    def __init__(self, publications: Sequence[Publication]) -> None:
        self.publications = publications
        self.unconfirmed = 0
        self.refused: dict[int, Exception] = {}
        self.done = asyncio.Event()


class _Pipeline:
    """A channel in confirm mode, and what it has yet to confirm."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._sent = 0
        self._pending: OrderedDict[int, tuple[_Batch, int]] = OrderedDict()
        channel.on_close = self._give_up
        channel.raw.add_on_return_callback(self._note_returned)

    async def open(self) -> None:
        await self.channel.call("confirm_delivery", self._note_confirmed)

    def add(self, batch: _Batch, index: int) -> None:
        self.channel.raw.basic_publish(*batch.publications[index], mandatory=True)
        self._sent += 1
        self._pending[self._sent] = (batch, index)
        batch.unconfirmed += 1

    def _note_returned(self, _: object, method: Any, properties: Any, body: bytes) -> None:
        # A return comes before its confirm, but does not say which that is.
        route = (method.exchange, method.routing_key)
        for batch, index in self._pending.values():
            sent = batch.publications[index]
            if sent.properties.message_id == properties.message_id and sent[:2] == route:
                batch.refused[index] = Refused(method.reply_code, f"no queue for {_target(sent)}")

    def _note_confirmed(self, frame: Any) -> None:
        method, pending = frame.method, self._pending
        confirmed = []
        while method.multiple and pending and next(iter(pending)) < method.delivery_tag:
            confirmed.append(pending.popitem(last=False)[1])
        if method.delivery_tag in pending:
            confirmed.append(pending.pop(method.delivery_tag))
        refused = isinstance(method, Basic.Nack)
        for batch, index in confirmed:
            if refused:
                batch.refused[index] = QueueFull(
                    f"RabbitMQ refused a message for {_target(batch.publications[index])}: a queue"
                    " is at the length limit of a policy. Let workers catch up, or raise the limit."
                )
            batch.unconfirmed -= 1
            if not batch.unconfirmed:
                batch.done.set()

    def _give_up(self) -> None:
        for batch, _ in self._pending.values():
            batch.done.set()


class Publisher:
    def __init__(self, address: Address) -> None:
        self._line = Line(address, "publisher")
        self._opening = asyncio.Lock()
        self._link: Link | None = None
        self._pipeline: _Pipeline | None = None
        self._blocked = asyncio.Event()
        self._why_blocked = ""
        self._largest = 2**32

    @property
    def backpressure(self) -> str | None:
        if not self._blocked.is_set():
            return None
        return (
            f"RabbitMQ blocks all publishers because it is {self._why_blocked}."
            " Let workers catch up, or give it more room."
        )

    async def publish(self, publications: Sequence[Publication]) -> dict[int, Exception]:
        """Wait until the broker has answered for each. Return the refusals, by index."""
        pipeline = await self._open()
        pipeline.channel.check()
        batch = _Batch(publications)
        for index, publication in enumerate(publications):
            if len(publication.body) <= self._largest:
                pipeline.add(batch, index)
            else:
                batch.refused[index] = self._too_large(publication)
        if batch.unconfirmed:
            await batch.done.wait()
        if batch.unconfirmed:
            error = pipeline.channel.error
            if isinstance(error, Refused) and (limit := _TOO_LARGE.search(error.text)):
                self._largest = int(limit[1])  # The next try refuses the culprit alone.
            pipeline.channel.check()
        return batch.refused

    async def publish_all(self, publications: Sequence[Publication]) -> None:
        for error in (await self.publish(publications)).values():
            raise error

    async def publish_unless_blocked(self, publications: Sequence[Publication]) -> bool:
        """Say whether they are confirmed. If not, they may be stored once the broker has room."""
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
        await self._line.close()

    async def _open(self) -> _Pipeline:
        async with self._opening:
            if self._pipeline is None or self._pipeline.channel.error is not None:
                link = await self._line.link()
                if link is not self._link:
                    self._link = link
                    link.client.add_on_connection_blocked_callback(self._note_blocked)
                    link.client.add_on_connection_unblocked_callback(self._note_unblocked)
                    link.client.add_on_close_callback(self._note_unblocked)
                pipeline = _Pipeline(await link.channel())
                await pipeline.open()
                self._pipeline = pipeline
            return self._pipeline

    def _note_blocked(self, _: object, frame: Any) -> None:
        self._why_blocked = frame.method.reason
        self._blocked.set()

    def _note_unblocked(self, *_: object) -> None:
        self._blocked.clear()

    def _too_large(self, publication: Publication) -> InvalidPayload:
        return InvalidPayload(
            f"The payload for {_target(publication)} is {len(publication.body):,} bytes, over"
            f" RabbitMQ's max_message_size of {self._largest:,}. Raise that, or store the data"
            " elsewhere and send its address."
        )


def _target(publication: Publication) -> str:
    return publication.exchange or publication.routing_key
