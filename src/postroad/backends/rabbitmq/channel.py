"""An AMQP channel, with coroutines in place of pika's callbacks."""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from operator import countOf
from typing import Any, NamedTuple

from pika.exceptions import ChannelClosedByBroker
from pika.spec import Basic

from postroad.backends.rabbitmq.pika_adapter import close_without_cancelling
from postroad.core.errors import ConfigError, PostroadError, Unavailable

ACCESS_REFUSED, NOT_FOUND, RESOURCE_LOCKED, PRECONDITION_FAILED = 403, 404, 405, 406
_ACK_FLUSH_TIME = 0.15


class AMQPRefusal(Unavailable):
    """The broker closed a channel because of a request, or returned a message as unroutable."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(f"RabbitMQ answered: {text}")
        self.code = code
        self.text = text


class Incoming(NamedTuple):
    """A message as pika delivers it."""

    method: Any
    properties: Any
    body: bytes


class Channel:
    """Wraps a pika channel, tracks its unacked messages, and sends their acks in batches."""

    def __init__(self, client: Any, translate_error: Callable[[Exception], PostroadError]) -> None:
        self._translate_error = translate_error
        self._replies: set[asyncio.Future[Any]] = set()
        self._closed = asyncio.Event()
        self._unacked: OrderedDict[int, str] = OrderedDict()
        """The consumer tag of each unacked delivery tag, in delivery order."""
        self._pending_acks: set[int] = set()
        self._acked_at = -math.inf
        self._holding_acks = asyncio.Lock()
        self._resolve_empty_get: Callable[[None], None] | None = None
        self.error: PostroadError | None = None
        """Why the channel is closed or closing. It is None while the channel is usable."""
        self.on_close: Callable[[], None] | None = None
        self._opening = self._expect_reply()
        self.raw = client.channel(on_open_callback=partial(_resolve, self._opening))
        self.raw.add_on_close_callback(self._on_closed)
        self.raw.add_callback(self._on_get_empty, [Basic.GetEmpty], one_shot=False)

    async def opened(self) -> None:
        await self._await_reply(self._opening)

    def check(self) -> None:
        """Raise the channel's error if it is closed."""
        if self.error is not None:
            raise self.error

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of pika's channel, and return the broker's reply."""
        self.check()
        reply = self._expect_reply()
        getattr(self.raw, method)(*arguments, callback=partial(_resolve, reply), **options)
        return (await self._await_reply(reply)).method

    async def ping(self) -> None:
        """Return once the broker has read everything that was sent on this channel."""
        async with self._holding_acks:
            self._send_acks()
        await self.call("basic_qos", prefetch_count=1)

    async def consume(
        self, queue: str, prefetch: int, receive: Callable[[Incoming], None], **arguments: Any
    ) -> str:
        """Start a consumer and return its tag. Keywords become `x-` consumer arguments."""

        def deliver(_: object, method: Any, properties: Any, body: bytes) -> None:
            self._unacked[method.delivery_tag] = method.consumer_tag
            receive(Incoming(method, properties, body))

        self.check()
        # A ping also sets the prefetch count, so nothing may be awaited between this call and
        # sending basic_consume.
        self.raw.basic_qos(prefetch_count=prefetch)
        named = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
        started = await self.call("basic_consume", queue, deliver, arguments=named)
        return str(started.consumer_tag)

    async def cancel(self, consumer: str) -> None:
        # The broker may have just cancelled the consumer itself.
        if consumer in self.raw.consumer_tags:
            await self.call("basic_cancel", consumer)

    async def cancel_when_quiet(self, consumer: str, queue: str, prefetch: int) -> None:
        """Cancel a consumer at a moment when no delivery is on its way to it.

        Such a delivery would be requeued and counted as a crash. So acks are held back until the
        consumer's prefetch is full or the queue is empty.
        """
        async with self._holding_acks:
            while (
                countOf(self._unacked.values(), consumer) < prefetch
                and consumer in self.raw.consumer_tags
                and (await self.call("queue_declare", queue, passive=True)).message_count
            ):
                await asyncio.sleep(0.002)
            await self.cancel(consumer)
            self._send_acks()

    async def get(self, queue: str) -> Incoming | None:
        self.check()
        reply = self._expect_reply()
        self._resolve_empty_get = partial(_resolve, reply)
        self.raw.basic_get(queue, lambda _, *parts: _resolve(reply, Incoming(*parts)))
        message: Incoming | None = await self._await_reply(reply)
        if message is not None:
            self._unacked[message.method.delivery_tag] = ""
        return message

    @property
    def unacked(self) -> int:
        return len(self._unacked) - len(self._pending_acks)

    def ack(self, tag: int) -> None:
        """Queue an ack. All acks from one turn of the event loop are sent together."""
        if not self._pending_acks:
            asyncio.get_running_loop().call_soon(self._send_acks_unless_held)
        self._pending_acks.add(tag)

    async def flush_acks(self) -> None:
        """Wait until the acks have reached their queue, so that closing cannot lose them.

        While a queue is overloaded, RabbitMQ buffers acks in the channel, and a close drops that
        buffer. AMQP does not say when the buffer is empty, so this waits far longer than that
        should take.
        """
        await self.ping()
        await asyncio.sleep(max(self._acked_at + _ACK_FLUSH_TIME - time.monotonic(), 0))

    def requeue_all(self) -> None:
        """Nack every unacked message.

        A close would requeue them too, but with a delivery count that follows them into their next
        queue.
        """
        self._send_acks()
        if self._unacked and self.error is None:
            self.raw.basic_nack(next(reversed(self._unacked)), multiple=True, requeue=True)
            self._unacked.clear()

    def close(self) -> None:
        """Close the channel. Unacked messages return to their queue, in order."""
        if self.error is None:
            self._send_acks()
            self.error = Unavailable("The channel to RabbitMQ was closed.")
            if not (self.raw.is_closed or self.raw.is_closing):
                close_without_cancelling(self.raw)

    async def closed(self) -> None:
        await self._closed.wait()

    def _send_acks_unless_held(self) -> None:
        if not self._holding_acks.locked():
            self._send_acks()

    def _send_acks(self) -> None:
        pending, self._pending_acks = self._pending_acks, set()
        if not pending or self.error is not None or not self.raw.is_open:
            return
        self._acked_at = time.monotonic()
        # A cumulative ack covers every earlier message, so it is used only for the unbroken run of
        # finished messages at the front. The others are acked one by one.
        prefix_end = 0
        while self._unacked and next(iter(self._unacked)) in pending:
            prefix_end, _ = self._unacked.popitem(last=False)
        if prefix_end:
            self.raw.basic_ack(prefix_end, multiple=True)
        for tag in pending:
            if tag > prefix_end:
                del self._unacked[tag]
                self.raw.basic_ack(tag)

    def _expect_reply(self) -> asyncio.Future[Any]:
        reply = asyncio.get_running_loop().create_future()
        self._replies.add(reply)
        reply.add_done_callback(self._replies.discard)
        return reply

    async def _await_reply(self, reply: asyncio.Future[Any]) -> Any:
        result = await reply
        if isinstance(result, Exception):
            raise result
        return result

    def _on_get_empty(self, _: object) -> None:
        if self._resolve_empty_get is not None:
            self._resolve_empty_get(None)

    def _on_closed(self, _: object, reason: Exception) -> None:
        if not isinstance(reason, ChannelClosedByBroker):
            self.error = self.error or self._translate_error(reason)
        elif reason.reply_code == ACCESS_REFUSED:
            self.error = ConfigError(
                f"RabbitMQ answered: {reason.reply_text}. Give the user configure, write and read"
                " permission on the names that docs/rabbitmq.md lists."
            )
        else:
            self.error = AMQPRefusal(reason.reply_code, reason.reply_text)
        self._closed.set()
        for reply in list(self._replies):
            _resolve(reply, self.error)
        if self.on_close is not None:
            self.on_close()


def _resolve(reply: asyncio.Future[Any], result: object) -> None:
    if not reply.done():
        reply.set_result(result)
