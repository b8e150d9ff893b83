"""LISTEN and NOTIFY, to spare workers the wait for their next poll. A lost hint costs only that."""

import asyncio
from collections.abc import Callable, Container, Iterable

from postroad.backends.postgres.link import Link
from postroad.core.errors import PostroadError
from postroad.core.urls import BrokerURL

_QUIET = 0.01
"""The least time between one process's notifications."""
_AFTER_FAILURE = 1.0
_CHECK_EVERY = 10.0


class Bell:
    """Announces the queues that were sent to, after their commit and many sends at a time."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._queues: set[str] = set()
        self._ringing: asyncio.Task[None] | None = None

    def ring(self, queues: Iterable[str]) -> None:
        self._queues.update(queues)
        if self._ringing is None or self._ringing.done():
            self._ringing = asyncio.create_task(self._ring())

    def close(self) -> None:
        if self._ringing is not None:
            self._ringing.cancel()

    async def _ring(self) -> None:
        while self._queues:
            queues, self._queues = self._queues, set()
            try:
                await self._link.call("ring", queues)
            except PostroadError:
                await asyncio.sleep(_AFTER_FAILURE)
            else:
                await asyncio.sleep(_QUIET)


async def listen(url: BrokerURL, queues: Container[str], wake: Callable[[], None]) -> None:
    """Call `wake` whenever one of the queues is announced, until cancelled."""

    def hear(queue: str) -> None:
        if queue in queues:
            wake()

    link = Link(url)
    try:
        while True:
            try:
                # A pooler would leave our LISTEN on a session that it lends to others.
                # Asking each time is also what finds a dead connection.
                if await link.is_pooled():
                    return
                await link.listen(hear, _CHECK_EVERY)
            except PostroadError:  # The consumer meets the same outage, and reports it.
                await asyncio.sleep(_AFTER_FAILURE)
    finally:
        await link.close()
