"""`max_depth`: refusing or delaying a send while its queue is too long."""

import asyncio
import time
from itertools import count

from postroad.client.send_buffer import SendBuffer
from postroad.core.errors import QueueFull, Unavailable
from postroad.core.options import Options
from postroad.core.specs import QueueSpec
from postroad.runtime.callers import Caller

_MEASUREMENT_TTL = 0.25
_POLL_INTERVAL = 0.05
_UNKNOWN = -1


class DepthLimit:
    """Enforces one queue's `max_depth` for the sends of this process.

    It estimates the depth by adding this process's sends to the depth that the broker last
    reported. Other processes send in the meantime too, so the queue can exceed the limit.
    """

    def __init__(self, buffer: SendBuffer, queue: QueueSpec, options: Options) -> None:
        self._buffer = buffer
        self._queue = queue
        self._max_depth = options.max_depth or 0
        self._blocks = options.when_full == "block"
        self._measuring = asyncio.Lock()
        self._measured_at = 0.0
        self._depth = _UNKNOWN
        self._estimate = count(self._max_depth)  # `next` on a count is safe between threads.

    async def reserve(self, caller: Caller) -> None:
        """Take room for one message, or raise `QueueFull`."""
        if not self._reserve_without_asking():
            await caller.on_io_thread(self._wait_for_room())

    def _reserve_without_asking(self) -> bool:
        is_fresh = time.monotonic() - self._measured_at < _MEASUREMENT_TTL
        return is_fresh and next(self._estimate) < self._max_depth

    async def _wait_for_room(self) -> None:
        try:
            async with asyncio.timeout(self._buffer.timeout), self._measuring:
                while not self._reserve_without_asking():
                    await self._measure()
                    if self._is_full and not self._blocks:
                        raise self._full_error()
                    if self._is_full or self._depth == _UNKNOWN:
                        await asyncio.sleep(_POLL_INTERVAL)
        except TimeoutError:
            raise self._full_error() if self._is_full else self._buffer.timeout_error() from None

    @property
    def _is_full(self) -> bool:
        return self._depth >= self._max_depth

    async def _measure(self) -> None:
        await self._buffer.flushed()  # Otherwise the sends still on their way would not count.
        try:
            (stats,) = await self._buffer.connection.broker.inspector.stats([self._queue])
        except Unavailable:
            self._depth = _UNKNOWN
        else:
            self._depth = (stats.ready or 0) + (stats.delayed or 0)
            self._estimate, self._measured_at = count(self._depth), time.monotonic()

    def _full_error(self) -> QueueFull:
        return QueueFull(
            f"{self._queue.name} has {self._depth:,} messages waiting, and"
            f" max_depth={self._max_depth:,}. Nothing was sent. Try again later, or add workers."
        )
