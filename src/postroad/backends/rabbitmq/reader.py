"""What all of a worker's readers share: a connection, and a loop that mends their consumers."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from postroad.backends.rabbitmq.address import Address
from postroad.backends.rabbitmq.channel import NOT_FOUND, Channel, Refused
from postroad.backends.rabbitmq.link import Line, Link
from postroad.backends.rabbitmq.relay import Relay
from postroad.core.errors import Unavailable
from postroad.core.log import log
from postroad.ports.broker import ConsumerListener, ConsumerSpec
from postroad.runtime.backoff import Backoff

PATIENCE = 1.0
"""How long fetched messages may lie undemanded before other workers should have them."""


class Session:
    def __init__(
        self,
        address: Address,
        sources: Sequence[ConsumerSpec],
        listener: ConsumerListener,
        relay: Relay,
    ) -> None:
        # The broker takes messages back after two silent heartbeats at the earliest.
        self.heartbeat = min(math.ceil(min(source.lease for source in sources) / 2), 2**16 - 1)
        self.line = Line(address, "consumer", self.heartbeat)
        self.listener = listener
        self.relay = relay
        self.missing: set[str] = set()
        """Queues that were deleted, until the worker has declared them again."""
        self._connecting = asyncio.Lock()
        self._backoff = Backoff("Consuming")

    async def link(self) -> Link:
        """Waits for as long as the broker is away. One reader tries, on behalf of all."""
        async with self._connecting:
            if self.line.current is not None and self.line.current.error is not None:
                await self._backoff.wait(self.line.current.error)
            while True:
                try:
                    link = await self.line.link()
                except Exception as error:
                    await self._backoff.wait(error)
                else:
                    self._backoff.reset()
                    return link

    def report_missing(self, queue: str) -> None:
        self.missing.add(queue)
        self.listener.wake()


class Reader(ABC):
    """Consumes one RabbitMQ queue on a channel of its own.

    Events only change its state and `poke` it. `_adjust` then does what that state calls for, in
    the background and one step at a time, so that one queue's trouble holds up no other.
    """

    def __init__(self, session: Session, queue: str) -> None:
        self._session = session
        self._queue = queue
        self._channel: Channel | None = None
        self._poked = False
        self._task: asyncio.Task[None] | None = None
        self._backoff = Backoff(f"Consuming from {queue}")

    @property
    def is_adjusting(self) -> bool:
        return self._task is not None and not self._task.done()

    @property
    def is_in_trouble(self) -> bool:
        return self._backoff.error is not None

    def poke(self) -> None:
        self._poked = True
        if not self.is_adjusting:
            self._task = asyncio.create_task(self._run())

    async def let_acks_land(self) -> None:
        if self._channel is not None:
            with suppress(Unavailable):
                await self._channel.let_acks_land()

    def cancel(self) -> None:
        """Close at once. What is unacked goes back to the queue with a crash to its name."""
        if self._task is not None:
            self._task.cancel()
        self._close_channel()

    @abstractmethod
    async def _adjust(self) -> None: ...

    @abstractmethod
    def _forget_messages(self) -> None:
        """The channel has been lost, and with it all that came on it."""

    async def _open_channel(self) -> Channel:
        if self._channel is None:
            channel = await (await self._session.link()).channel()
            channel.check()
            channel.on_close = self._note_lost
            channel.raw.add_on_cancel_callback(lambda _: self._note_cancelled(channel))
            self._channel = channel
        return self._channel

    def _close_channel(self) -> None:
        if self._channel is not None:
            self._channel.on_close = None
            self._channel.close()
            self._channel = None

    def _note_deleted(self) -> None:
        self._session.report_missing(self._queue)

    def _note_cancelled(self, channel: Channel) -> None:
        if channel is self._channel:
            self._close_channel()
            self._forget_messages()
            self._note_deleted()
            self.poke()

    def _note_lost(self) -> None:
        error = self._channel and self._channel.error
        if isinstance(error, Refused) and error.code != NOT_FOUND:
            log.warning("Consuming from %s was interrupted: %s", self._queue, error)
        self._channel = None
        self._forget_messages()
        self.poke()

    async def _run(self) -> None:
        while self._poked and self._queue not in self._session.missing:
            self._poked = False
            try:
                await self._adjust()
            except Exception as error:
                self._poked = True
                link = self._session.line.current
                if isinstance(error, Refused) and error.code == NOT_FOUND:
                    self._note_deleted()
                elif link is not None and link.error is not None:
                    await self._session.link()  # Which reports it once, for all readers.
                else:
                    await self._backoff.wait(error)
            else:
                self._backoff.reset()
