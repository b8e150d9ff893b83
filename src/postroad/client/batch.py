"""`app.batch()`: many sends are on their way at once, and all are confirmed by the block's end."""

import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from types import TracebackType

from postroad.client.send_buffer import PendingSend, SendBuffer
from postroad.core.envelope import Outgoing
from postroad.core.errors import PostroadError
from postroad.runtime.callers import ASYNC, BLOCKING, Caller, run_sync

_MAX_UNCONFIRMED = 3
"""How many `PendingSend`s, each of many messages, a batch may have before its sender waits. This
bounds the batch's memory."""

open_batches: ContextVar[tuple["BatchSends", ...]] = ContextVar("postroad.batches", default=())
"""The `app.batch()` blocks that the calling code is inside, innermost first."""


class Batch:
    """The block of `app.batch()`, for `with` or `async with`.

    Asyncio tasks and threads that inherit the block's context variables send through it too.
    """

    def __init__(self, get_buffer: Callable[[], SendBuffer]) -> None:
        self._get_buffer = get_buffer

    def __enter__(self) -> None:
        self._sends = BatchSends(self._get_buffer())
        self._token = open_batches.set((self._sends, *open_batches.get()))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        run_sync(self._exit(BLOCKING, error))

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self._exit(ASYNC, error)

    async def _exit(self, caller: Caller, error: BaseException | None) -> None:
        open_batches.reset(self._token)
        try:
            await self._sends.close(caller)
        except PostroadError:
            if error is None:  # Otherwise the block's own exception is the one to report.
                raise


class BatchSends:
    """The sends of one `with` block that the broker has not confirmed yet."""

    def __init__(self, buffer: SendBuffer) -> None:
        self.buffer = buffer
        self._lock = threading.Lock()
        self._is_closed = False
        self._unconfirmed: deque[PendingSend] = deque()
        self._last: dict[SendBuffer, PendingSend] = {}

    def is_open(self) -> bool:
        return not self._is_closed

    def add(self, message: Outgoing, buffer: SendBuffer) -> bool:
        """Queue a message. Returns False if the block has ended, since nobody would confirm it."""
        with self._lock:
            if self._is_closed:
                return False
            last = self._last.get(buffer)
            pending = buffer.add(message, last)
            if pending is not last:
                self._last[buffer] = pending
                self._unconfirmed.append(pending)
            return True

    def is_backed_up(self) -> bool:
        return len(self._unconfirmed) > _MAX_UNCONFIRMED

    async def catch_up(self, caller: Caller, allowed: int = _MAX_UNCONFIRMED) -> None:
        """Wait until at most `allowed` pending sends are unconfirmed."""
        while pending := self._oldest_beyond(allowed):
            await pending.buffer.confirm(caller, pending)

    async def close(self, caller: Caller) -> None:
        with self._lock:
            self._is_closed = True
        await self.catch_up(caller, allowed=0)

    def _oldest_beyond(self, allowed: int) -> PendingSend | None:
        # A failed send stays in the queue, so the block's exit raises even if the user caught it.
        with self._lock:
            while self._unconfirmed and self._unconfirmed[0].is_confirmed():
                self._unconfirmed.popleft()
            return self._unconfirmed[0] if len(self._unconfirmed) > allowed else None


def add_to_open_batch(main: SendBuffer, buffer: SendBuffer, message: Outgoing) -> BatchSends | None:
    """Send the message through `buffer` in the innermost open batch of its app, if there is one.

    `main` is the app's ordinary send buffer, which identifies the app's batches.
    """
    for batch in open_batches.get():
        if batch.buffer is main and batch.add(message, buffer):
            return batch
    return None
