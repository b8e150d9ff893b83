"""Looking through a queue, which AMQP allows only by taking each message and giving it back."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import NamedTuple

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.channel import Channel, Incoming
from postroad.backends.rabbitmq.link import Line, locked
from postroad.core.errors import Unavailable

_PAGE = 500
_PAGE_BYTES = 16 * 2**20
_RETURN_TIME = 2.0


class Taken(NamedTuple):
    channel: Channel
    message: Incoming

    def delete(self) -> None:
        self.channel.ack(self.message.method.delivery_tag)


async def browse(line: Line, queue: str) -> AsyncGenerator[list[Taken], None]:
    """What the queue has now. All that is not deleted goes back in order at the end."""
    if await line.look_up(queue) is None:
        return
    # One at a time, since each hides from the others what it has taken.
    async with locked(line.address, [layout.lock(queue)]) as link:
        channel = await link.channel()
        left = await line.ready_in(queue)
        try:
            while left and (page := await _take_page(channel, queue, min(left, _PAGE))):
                left -= len(page)
                yield page
        finally:
            with suppress(Unavailable):
                await _put_back(line, channel, queue)


async def _take_page(channel: Channel, queue: str, most: int) -> list[Taken]:
    page: list[Taken] = []
    room = _PAGE_BYTES
    while len(page) < most and room > 0 and (message := await channel.get(queue)):
        page.append(Taken(channel, message))
        room -= len(message.body)
    return page


async def _put_back(line: Line, channel: Channel, queue: str) -> None:
    """The broker does not say when they are back, and the next reader must find them."""
    # A close would drop the acks that the broker's channel holds back while its queue is behind.
    # The queue answers a get in turn: after the first they go on, after the second they are in.
    for _ in range(2):
        await channel.ping()
        await channel.get(queue)
    returned = channel.unacked
    expected = returned + await line.ready_in(queue)
    channel.requeue_all()
    deadline = time.monotonic() + _RETURN_TIME
    while returned and await line.ready_in(queue) < expected and time.monotonic() < deadline:
        await asyncio.sleep(0.005)
