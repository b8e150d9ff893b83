"""LISTEN and NOTIFY, which wake a worker as soon as a message is sent to one of its queues.

Notifications are only hints. If one is lost, the worker finds the message at its next poll.
"""

import asyncio
import time
from collections.abc import Callable, Container, Iterable

from postroad.backends.postgres.connection import PostgresConnection
from postroad.core.errors import PostroadError
from postroad.core.urls import BrokerURL
from postroad.runtime.loops import SupervisedLoop

_MIN_NOTIFY_INTERVAL = 0.01
_RETRY_INTERVAL = 1.0
_CONNECTION_CHECK_INTERVAL = 10.0


class PostgresNotifier:
    """Announces which queues have new messages. One call covers many sends, after their commit."""

    def __init__(self, connection: PostgresConnection) -> None:
        self._connection = connection
        self._queues: set[str] = set()
        self._next_notify_at = 0.0
        self._loop = SupervisedLoop("Notifying workers", self._flush)

    def notify(self, queues: Iterable[str]) -> None:
        """Announce the queues soon. Any thread may call this."""
        self._queues.update(queues)
        if self._queues:
            self._loop.wake_threadsafe()

    def reserve_notification(self) -> bool:
        """Whether a direct send may notify workers itself. If so, the next one has to wait."""
        if (now := time.monotonic()) < self._next_notify_at:
            return False
        self._next_notify_at = now + _MIN_NOTIFY_INTERVAL
        return True

    def close(self) -> None:
        self._loop.cancel()

    async def _flush(self) -> None:
        queues = self._queues.copy()  # Other threads may add to the set meanwhile.
        self._queues -= queues
        self._next_notify_at = time.monotonic() + _MIN_NOTIFY_INTERVAL
        # The pauses are part of the step, because a `wake()` would cut a returned delay short.
        try:
            await self._connection.call("ring", queues)
        except PostroadError:
            await asyncio.sleep(_RETRY_INTERVAL)
        else:
            await asyncio.sleep(_MIN_NOTIFY_INTERVAL)


class PostgresNotifyListener:
    """Calls `wake` whenever one of the queues is announced. It has a connection of its own."""

    def __init__(self, url: BrokerURL, queues: Container[str], wake: Callable[[], None]) -> None:
        self._connection = PostgresConnection(url)
        self._queues = queues
        self._wake = wake
        self._loop = SupervisedLoop("Listening for new messages", self._listen)

    def start(self) -> None:
        self._loop.start()

    async def stop(self) -> None:
        await self._loop.stop()
        await self._connection.close()

    async def _listen(self) -> float | None:
        try:
            # A pooler would lend the session that listens to other clients, so only poll then.
            # Asking in every round also detects a dead connection.
            if await self._connection.is_pooled():
                await self._connection.close()
                return None
            await self._connection.listen(self._on_notify, _CONNECTION_CHECK_INTERVAL)
        except PostroadError:
            # The consumer's own connection meets the same outage, and reports it.
            return _RETRY_INTERVAL
        return 0

    def _on_notify(self, queue: str) -> None:
        if queue in self._queues:
            self._wake()
