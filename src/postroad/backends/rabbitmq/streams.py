"""Reading a stream up to its end, which AMQP 0-9-1 does not tell."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from datetime import datetime

from pika import BasicProperties

from postroad.backends.rabbitmq.channel import Channel, Incoming
from postroad.backends.rabbitmq.codec import is_mark, mark_properties
from postroad.backends.rabbitmq.link import Line
from postroad.backends.rabbitmq.publisher import Publication, Publisher
from postroad.core.errors import QueueFull, Unavailable

Offset = int | str | datetime

_PAGE = 200
_SEEMS_EMPTY_AFTER = 1.0
_PATIENCE = 20.0


def offset_of(message: Incoming) -> int:
    return int(message.properties.headers["x-stream-offset"])


class Stream:
    def __init__(self, name: str, line: Line, publisher: Publisher) -> None:
        self.name = name
        self._line = line
        self._publisher = publisher

    async def append(self, records: Sequence[bytes]) -> bool:
        """Say whether they are confirmed, which a blocked broker is not waited for."""
        properties = BasicProperties(content_type="application/json", delivery_mode=2)
        publications = [Publication("", self.name, record, properties) for record in records]
        return await self._publisher.publish_unless_blocked(publications)

    async def mark(self) -> str | None:
        """Append a message that readers skip. Return its id, unless the broker is blocked."""
        mark = Publication("", self.name, b"", mark_properties())
        stored = await self._publisher.publish_unless_blocked([mark])
        return mark.properties.message_id if stored else None

    async def read(self, start: Offset, *, exact: bool) -> AsyncGenerator[list[Incoming], None]:
        """Pages of messages from `start`.

        An exact reading appends a mark and ends there, so it has all that was confirmed before.
        Any other writes nothing, and ends when this node has no more: a moment behind at worst.
        """
        async with self._line.channel() as channel:
            inbox = _Inbox(channel, self.name)
            await channel.consume(self.name, _PAGE, inbox.add, stream_offset=start)
            mark = None
            if exact or not await inbox.wait(_SEEMS_EMPTY_AFTER):
                mark = await self.mark()
                if mark is None and exact:
                    raise QueueFull(
                        f"{self.name} cannot be read now. {self._publisher.backpressure}"
                    )
            while page := await (inbox.next_page() if mark else inbox.page_at_hand()):
                ids = [message.properties.message_id for message in page]
                end = ids.index(mark) if mark and mark in ids else None
                yield [message for message in page[:end] if not is_mark(message)]
                if end is not None:
                    return


class _Inbox:
    def __init__(self, channel: Channel, name: str) -> None:
        self._channel = channel
        self._name = name
        self._messages: list[Incoming] = []
        self._news = asyncio.Event()
        channel.on_close = self._news.set

    def add(self, message: Incoming) -> None:
        self._messages.append(message)
        self._news.set()

    async def wait(self, patience: float) -> bool:
        if not self._messages and self._channel.error is None:
            self._news.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), patience)
        self._channel.check()
        return bool(self._messages)

    async def next_page(self) -> list[Incoming]:
        if not await self.wait(_PATIENCE):
            raise Unavailable(f"The stream {self._name} gave nothing for {_PATIENCE:g} s.")
        return await self.page_at_hand()

    async def page_at_hand(self) -> list[Incoming]:
        # A channel that has begun to deliver sends all that it may before it answers anything.
        await self._channel.ping()
        page, self._messages = self._messages, []
        for message in page:
            self._channel.ack(message.method.delivery_tag)
        return page
