"""Backpressure: holding a sender to a task's `max_depth`."""

import asyncio
import time
from itertools import count

from postroad.client.send_buffer import SendBuffer
from postroad.core.errors import QueueFull, Unavailable
from postroad.core.options import Options
from postroad.core.specs import QueueSpec

_TRUST_FOR = 0.25
_LOOK_EVERY = 0.05
_UNKNOWN = -1


class DepthLimit:
    """Counts this process's sends against the room that the broker last reported.

    Other senders use the same room meanwhile, which is why the bound is soft.
    """

    def __init__(self, sender: SendBuffer, queue: QueueSpec, options: Options) -> None:
        self._sender = sender
        self._queue = queue
        self._most = options.max_depth or 0
        self._block = options.when_full == "block"
        self._measuring = asyncio.Lock()
        self._measured_at = 0.0
        self._depth = _UNKNOWN
        self._places = count(self._most)

    def take_place(self) -> bool:
        """Without asking the broker. Call from any thread."""
        return time.monotonic() - self._measured_at < _TRUST_FOR and next(self._places) < self._most

    async def wait_for_place(self) -> None:
        """Call on the I/O thread."""
        try:
            async with asyncio.timeout(self._sender.timeout), self._measuring:
                while not self.take_place():
                    await self._measure()
                    if self._depth >= self._most and not self._block:
                        raise self._full()
                    if self._depth >= self._most or self._depth == _UNKNOWN:
                        await asyncio.sleep(_LOOK_EVERY)
        except TimeoutError:
            raise self._full() if self._depth >= self._most else self._sender.late() from None

    async def _measure(self) -> None:
        await self._sender.flushed()  # Or the sends that are still on their way would not count.
        try:
            (stats,) = await self._sender.connection.broker.inspector.stats([self._queue])
        except Unavailable:
            self._depth = _UNKNOWN
        else:
            self._depth = (stats.ready or 0) + (stats.delayed or 0)
            self._places, self._measured_at = count(self._depth), time.monotonic()

    def _full(self) -> QueueFull:
        return QueueFull(
            f"{self._queue.name} has {self._depth:,} messages waiting, and"
            f" max_depth={self._most:,}. Nothing was sent. Try again later, or add workers."
        )
