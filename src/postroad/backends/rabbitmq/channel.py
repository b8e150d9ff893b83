"""An AMQP channel, with coroutines for pika's callbacks."""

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

from postroad.backends.rabbitmq.client import close_without_cancelling
from postroad.core.errors import ConfigError, PostroadError, Unavailable

ACCESS_REFUSED, NOT_FOUND, RESOURCE_LOCKED, PRECONDITION_FAILED = 403, 404, 405, 406
_ACK_TIME = 0.15


class Refused(Unavailable):
    """The broker closed a channel over something that it was asked, or returned a message."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(f"RabbitMQ answered: {text}")
        self.code = code
        self.text = text


class Incoming(NamedTuple):
    method: Any
    properties: Any
    body: bytes


class Channel:
    def __init__(self, client: Any, explain: Callable[[Exception], PostroadError]) -> None:
        self._explain = explain
        self._answers: set[asyncio.Future[Any]] = set()
        self._closed = asyncio.Event()
        self._unacked: OrderedDict[int, str] = OrderedDict()
        """The consumer of each delivery tag."""
        self._finished: set[int] = set()
        self._acked_at = -math.inf
        self._holding_acks = asyncio.Lock()
        self._nothing_to_get: Callable[[None], None] | None = None
        self.error: PostroadError | None = None
        """Why it is closed or closing."""
        self.on_close: Callable[[], None] | None = None
        self._opening = self._expect()
        self.raw = client.channel(on_open_callback=partial(_resolve, self._opening))
        self.raw.add_on_close_callback(self._note_closed)
        self.raw.add_callback(self._note_empty, [Basic.GetEmpty], one_shot=False)

    async def opened(self) -> None:
        await self._answer(self._opening)

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of pika's channel, and return the broker's answer."""
        self.check()
        answer = self._expect()
        getattr(self.raw, method)(*arguments, callback=partial(_resolve, answer), **options)
        return (await self._answer(answer)).method

    async def ping(self) -> None:
        """Return once the broker has read all that was sent on this channel."""
        async with self._holding_acks:
            self._send_acks()
        await self.call("basic_qos", prefetch_count=1)

    async def consume(
        self, queue: str, prefetch: int, receive: Callable[[Incoming], None], **arguments: Any
    ) -> str:
        """Start a consumer with `x-` arguments, and return its tag."""

        def deliver(_: object, method: Any, properties: Any, body: bytes) -> None:
            self._unacked[method.delivery_tag] = method.consumer_tag
            receive(Incoming(method, properties, body))

        self.check()
        # With nothing awaited in between, so that no ping can change the prefetch.
        self.raw.basic_qos(prefetch_count=prefetch)
        named = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
        started = await self.call("basic_consume", queue, deliver, arguments=named)
        return str(started.consumer_tag)

    async def cancel(self, consumer: str) -> None:
        if consumer in self.raw.consumer_tags:  # Unless the broker has just done so.
            await self.call("basic_cancel", consumer)

    async def cancel_at_rest(self, consumer: str, queue: str, prefetch: int) -> None:
        """Cancel when no delivery is on its way, since one would go back as if from a crash."""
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
        answer = self._expect()
        self._nothing_to_get = partial(_resolve, answer)
        self.raw.basic_get(queue, lambda _, *parts: _resolve(answer, Incoming(*parts)))
        message: Incoming | None = await self._answer(answer)
        if message is not None:
            self._unacked[message.method.delivery_tag] = ""
        return message

    @property
    def unacked(self) -> int:
        return len(self._unacked) - len(self._finished)

    def ack(self, tag: int) -> None:
        """It goes out with the others of this turn of the loop."""
        if not self._finished:
            asyncio.get_running_loop().call_soon(self._send_acks_unless_held)
        self._finished.add(tag)

    async def let_acks_land(self) -> None:
        """The broker's channel holds acks back while its queue is behind, and a close drops those.

        Nothing tells when they have gone on, so this waits for far longer than that should take.
        """
        await self.ping()
        await asyncio.sleep(max(self._acked_at + _ACK_TIME - time.monotonic(), 0))

    def requeue_all(self) -> None:
        """Unlike a close, this leaves no count that follows a message into its next queue."""
        self._send_acks()
        if self._unacked and self.error is None:
            self.raw.basic_nack(next(reversed(self._unacked)), multiple=True, requeue=True)
            self._unacked.clear()

    def close(self) -> None:
        """What is unacked goes back to its queue, in order."""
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
        finished, self._finished = self._finished, set()
        if not finished or self.error is not None or not self.raw.is_open:
            return
        self._acked_at = time.monotonic()
        # A cumulative ack covers all before it, so it may span a finished prefix only.
        prefix_end = 0
        while self._unacked and next(iter(self._unacked)) in finished:
            prefix_end, _ = self._unacked.popitem(last=False)
        if prefix_end:
            self.raw.basic_ack(prefix_end, multiple=True)
        for tag in finished:
            if tag > prefix_end:
                del self._unacked[tag]
                self.raw.basic_ack(tag)

    def _expect(self) -> asyncio.Future[Any]:
        answer = asyncio.get_running_loop().create_future()
        self._answers.add(answer)
        answer.add_done_callback(self._answers.discard)
        return answer

    async def _answer(self, answer: asyncio.Future[Any]) -> Any:
        result = await answer
        if isinstance(result, Exception):
            raise result
        return result

    def _note_empty(self, _: object) -> None:
        if self._nothing_to_get is not None:
            self._nothing_to_get(None)

    def _note_closed(self, _: object, reason: Exception) -> None:
        if not isinstance(reason, ChannelClosedByBroker):
            self.error = self.error or self._explain(reason)
        elif reason.reply_code == ACCESS_REFUSED:
            self.error = ConfigError(
                f"RabbitMQ answered: {reason.reply_text}. Give the user configure, write and read"
                " permission on the names that docs/rabbitmq.md lists."
            )
        else:
            self.error = Refused(reason.reply_code, reason.reply_text)
        self._closed.set()
        for answer in list(self._answers):
            _resolve(answer, self.error)
        if self.on_close is not None:
            self.on_close()


def _resolve(answer: asyncio.Future[Any], result: object) -> None:
    if not answer.done():
        answer.set_result(result)
