"""The base class for consuming a RabbitMQ queue, and the session that all readers share."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress

from postroad.backends.rabbitmq.address import RabbitMQAddress
from postroad.backends.rabbitmq.channel import NOT_FOUND, AMQPRefusal, Channel
from postroad.backends.rabbitmq.connection import AMQPConnection, AMQPConnector
from postroad.backends.rabbitmq.router import RabbitMQRouter, RoutedMessage
from postroad.backends.shared.republisher import Republisher
from postroad.core.errors import Unavailable
from postroad.core.log import log
from postroad.ports.broker import ConsumerListener, ConsumerSpec
from postroad.runtime.loops import SupervisedLoop

IDLE_TIMEOUT = 1.0
"""How long prefetched messages may go unrequested before they are given back for other workers."""


class ConsumerSession:
    """What one worker's readers share: the consuming connection and the republisher."""

    def __init__(
        self,
        address: RabbitMQAddress,
        specs: Sequence[ConsumerSpec],
        listener: ConsumerListener,
        router: RabbitMQRouter,
    ) -> None:
        # The broker requeues our messages after two missed heartbeats at the earliest, so a
        # heartbeat is half the shortest lease.
        self.heartbeat = min(math.ceil(min(spec.lease for spec in specs) / 2), 2**16 - 1)
        self.connector = AMQPConnector(address, "consumer", self.heartbeat)
        self.listener = listener
        self.republisher = Republisher(router.send)
        self.missing: set[str] = set()
        """Queues that were deleted, until the worker has declared them again."""
        self._publisher = router.publisher
        self._connected = asyncio.Event()
        self._reconnect_loop = SupervisedLoop("Consuming", self._reconnect)

    @property
    def cannot_republish(self) -> bool:
        """Whether copies cannot be stored now, because publishing is failing or blocked."""
        return self.republisher.is_failing or self._publisher.backpressure is not None

    async def connect(self) -> AMQPConnection:
        """Return the open connection, waiting for as long as the broker is unreachable."""
        while (connection := self.connector.current) is None or connection.error is not None:
            self._connected.clear()
            self._reconnect_loop.wake()
            await self._connected.wait()
        return connection

    def republish(
        self, copy: RoutedMessage, origin: Channel, on_stored: Callable[[], None]
    ) -> None:
        """Publish a copy of a message that is unacked on `origin`, and then call `on_stored`.

        If that channel closes first, the original is requeued and the copy is dropped.
        """
        self.republisher.publish(copy, on_stored, is_obsolete=lambda: origin.error is not None)

    async def flush_copies(self) -> None:
        """Wait until every copy is stored, or until publishing fails or is blocked."""
        await self.republisher.flush(lambda: self.cannot_republish)

    def report_missing(self, queue: str) -> None:
        self.missing.add(queue)
        self.listener.wake()

    async def close(self) -> None:
        self.republisher.cancel()
        self._reconnect_loop.cancel()
        await self.connector.close()

    async def _reconnect(self) -> None:
        if self.connector.error is not None and self._reconnect_loop.backoff.error is None:
            # Failing once makes the loop log the lost connection, and pause before it reconnects.
            raise self.connector.error
        await self.connector.connect()
        self._connected.set()


class QueueReader(ABC):
    """Consumes one RabbitMQ queue on a channel of its own.

    Callbacks only update the reader's state and `wake` it. `_reconcile` then acts on that state in
    the reader's own background loop, so trouble with one queue never holds up another.
    """

    def __init__(self, session: ConsumerSession, queue: str) -> None:
        self._session = session
        self._queue = queue
        self._channel: Channel | None = None
        self._loop = SupervisedLoop(f"Consuming from {queue}", self._step)

    @property
    def is_reconciling(self) -> bool:
        """Whether a change is under way. One that keeps failing does not count."""
        return not self._loop.is_idle and self._loop.backoff.error is None

    def wake(self) -> None:
        self._loop.wake()

    async def flush_acks(self) -> None:
        if self._channel is not None:
            with suppress(Unavailable):
                await self._channel.flush_acks()

    def cancel(self) -> None:
        """Close at once. Unacked messages are requeued, which counts as a crash for each."""
        self._loop.cancel()
        self._close_channel()

    @abstractmethod
    async def _reconcile(self) -> None:
        """Start, replace or stop the consumer, as the reader's state requires."""

    @abstractmethod
    def _on_messages_lost(self) -> None:
        """Forget every message from the channel, which has closed and so requeued them."""

    async def _open_channel(self) -> Channel:
        if self._channel is None:
            channel = await (await self._session.connect()).channel()
            channel.check()
            channel.on_close = self._on_channel_closed
            channel.raw.add_on_cancel_callback(lambda _: self._on_consumer_cancelled(channel))
            self._channel = channel
        return self._channel

    def _close_channel(self) -> None:
        if self._channel is not None:
            self._channel.on_close = None
            self._channel.close()
            self._channel = None

    def _on_queue_deleted(self) -> None:
        self._session.report_missing(self._queue)

    def _on_consumer_cancelled(self, channel: Channel) -> None:
        if channel is self._channel:
            self._close_channel()
            self._on_messages_lost()
            self._on_queue_deleted()
            self.wake()

    def _on_channel_closed(self) -> None:
        error = self._channel and self._channel.error
        if isinstance(error, AMQPRefusal) and error.code != NOT_FOUND:
            log.warning("Consuming from %s was interrupted: %s", self._queue, error)
        self._channel = None
        self._on_messages_lost()
        self.wake()

    async def _step(self) -> None:
        if self._queue in self._session.missing:
            return
        try:
            await self._reconcile()
        except Exception as error:
            if isinstance(error, AMQPRefusal) and error.code == NOT_FOUND:
                self._on_queue_deleted()
            elif self._session.connector.error is not None:
                # The session logs a lost connection once, on behalf of all its readers.
                await self._session.connect()
            else:
                raise
            self.wake()
