"""Handling items from any thread in batches, on the I/O thread."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from postroad.core.errors import PostroadError
from postroad.runtime.backoff import Backoff
from postroad.runtime.loops import SupervisedLoop, spawn

T = TypeVar("T")

_MAX_HOLD_UP = 0.1
"""The next batch collects items while the previous one is handled, for at most this long."""


class Batcher(Generic[T]):
    """Passes `handle` whatever has been added while the previous batch was being handled.

    A batch that raises a `PostroadError`, as in an outage, is tried again until it succeeds. After
    any other error its items are tried one by one, and `on_error` gets each item that still fails.
    """

    def __init__(
        self,
        activity: str,
        handle: Callable[[list[T]], Awaitable[None]],
        on_error: Callable[[T, BaseException], None],
    ) -> None:
        self.backoff = Backoff(activity)
        self._activity = activity
        self._handle = handle
        self._on_error = on_error
        self._items: deque[T] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_stopped = False
        self._loop = SupervisedLoop(activity, self._start_batch)

    @property
    def is_idle(self) -> bool:
        return not self._items and not self._tasks

    def add(self, item: T) -> None:
        self._items.append(item)
        self._loop.wake_threadsafe()

    async def stop(self) -> None:
        self._is_stopped = True
        await self._loop.stop()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _start_batch(self) -> None:
        if items := [self._items.popleft() for _ in range(len(self._items))]:
            task = spawn(self._activity, self._handle_until_done(items))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await asyncio.wait([task], timeout=_MAX_HOLD_UP)

    async def _handle_until_done(self, items: list[T]) -> None:
        while True:
            try:
                await self._handle(items)
            except PostroadError as error:
                await self.backoff.wait(error)
                continue
            except BaseException as error:
                if self._is_stopped or isinstance(error, GeneratorExit):
                    raise
                if len(items) == 1:
                    self._on_error(items[0], error)
                else:
                    for item in items:
                        await self._handle_until_done([item])
            else:
                self.backoff.reset()
            return
