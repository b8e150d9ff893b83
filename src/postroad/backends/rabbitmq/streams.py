"""Appending to a RabbitMQ stream, and reading it to its end.

AMQP 0-9-1 does not tell a reader where a stream ends. A reader that must know appends a marker
message, and reads until it meets that marker.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from datetime import datetime

from pika import BasicProperties

from postroad.backends.rabbitmq.channel import Channel, Incoming
from postroad.backends.rabbitmq.codec import is_marker, marker_properties
from postroad.backends.rabbitmq.connection import AMQPConnector
from postroad.backends.rabbitmq.publisher import ConfirmingPublisher, Publication
from postroad.core.errors import QueueFull, Unavailable

Offset = int | str | datetime

_PAGE_SIZE = 200
_FIRST_MESSAGE_TIMEOUT = 1.0
_READ_TIMEOUT = 20.0


def offset_of(message: Incoming) -> int:
    return int(message.properties.headers["x-stream-offset"])


class Stream:
    """One stream: the catalog, a topic's event log, or a queue's handover notes."""

    def __init__(self, name: str, connector: AMQPConnector, publisher: ConfirmingPublisher) -> None:
        self.name = name
        self._connector = connector
        self._publisher = publisher

    async def append(self, records: Sequence[bytes]) -> bool:
        """Append records. Return False, without waiting, if the broker blocks publishers."""
        properties = BasicProperties(content_type="application/json", delivery_mode=2)
        publications = [Publication("", self.name, record, properties) for record in records]
        return await self._publisher.publish_unless_blocked(publications)

    async def _append_marker(self) -> str | None:
        """Return the new marker's id, or None if the broker blocks publishers."""
        marker = Publication("", self.name, b"", marker_properties())
        stored = await self._publisher.publish_unless_blocked([marker])
        return marker.properties.message_id if stored else None

    async def read(self, start: Offset, *, exact: bool) -> AsyncGenerator[list[Incoming], None]:
        """Yield pages of messages from `start`, without markers.

        An exact read ends at a new marker, so it includes everything that was confirmed before it
        began. Any other read ends when this node has nothing more to send, and may miss the last
        moment's messages. It appends a marker only if the stream seems to be empty.
        """
        async with self._connector.channel() as channel:
            buffer = _StreamBuffer(channel, self.name)
            await channel.consume(self.name, _PAGE_SIZE, buffer.add, stream_offset=start)
            marker = None
            if exact or not await buffer.wait(_FIRST_MESSAGE_TIMEOUT):
                marker = await self._append_marker()
                if marker is None and exact:
                    raise QueueFull(
                        f"{self.name} cannot be read now. {self._publisher.backpressure}"
                    )
            while page := await (buffer.next_page() if marker else buffer.buffered_page()):
                ids = [message.properties.message_id for message in page]
                end = ids.index(marker) if marker and marker in ids else None
                yield [message for message in page[:end] if not is_marker(message)]
                if end is not None:
                    return


class _StreamBuffer:
    """Collects a stream consumer's deliveries, and hands them out in pages."""

    def __init__(self, channel: Channel, name: str) -> None:
        self._channel = channel
        self._name = name
        self._messages: list[Incoming] = []
        self._changed = asyncio.Event()
        channel.on_close = self._changed.set

    def add(self, message: Incoming) -> None:
        self._messages.append(message)
        self._changed.set()

    async def wait(self, timeout: float) -> bool:
        if not self._messages and self._channel.error is None:
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), timeout)
        self._channel.check()
        return bool(self._messages)

    async def next_page(self) -> list[Incoming]:
        if not await self.wait(_READ_TIMEOUT):
            raise Unavailable(f"The stream {self._name} gave nothing for {_READ_TIMEOUT:g} s.")
        return await self.buffered_page()

    async def buffered_page(self) -> list[Incoming]:
        # Once a channel has begun to deliver, it sends all that its prefetch allows before it
        # answers a request. So after the ping, the page is complete.
        await self._channel.ping()
        page, self._messages = self._messages, []
        for message in page:
            self._channel.ack(message.method.delivery_tag)
        return page
