"""Pipelined sends: many on their way at once, all confirmed by the end."""

import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from types import TracebackType

from postroad.client.send_buffer import PendingSend, SendBuffer
from postroad.core.envelope import Outgoing
from postroad.core.errors import PostroadError

_MOST_UNCONFIRMED = 3
"""Parcels, each of bounded size. A faster producer waits for the oldest."""

open_batches: ContextVar[tuple["Batch", ...]] = ContextVar("postroad.batches", default=())


class Batch:
    """Use with `with` or `async with`. Tasks and threads that inherit it may send through it."""

    def __init__(self, get_sender: Callable[[], SendBuffer]) -> None:
        self._get_sender = get_sender

    def __enter__(self) -> None:
        self._pipeline = Pipeline(self._get_sender())
        self._token = open_batches.set((self, *open_batches.get()))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        open_batches.reset(self._token)
        self._pipeline.close()
        try:
            self._pipeline.confirm(leave=0)
        except PostroadError:
            if error is None:
                raise

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        open_batches.reset(self._token)
        self._pipeline.close()
        try:
            await self._pipeline.aconfirm(leave=0)
        except PostroadError:
            if error is None:
                raise


class Pipeline:
    """The parcels of one batch that are still on their way."""

    def __init__(self, sender: SendBuffer) -> None:
        self.sender = sender
        self._lock = threading.Lock()
        self._closed = False
        self._unconfirmed: deque[PendingSend] = deque()

    def add(self, message: Outgoing) -> bool:
        """Queue a message, unless the batch has ended and could no longer vouch for it."""
        with self._lock:
            if self._closed:
                return False
            last = self._unconfirmed[-1] if self._unconfirmed else None
            parcel = self.sender.add(message, last)
            if parcel is not last:
                self._unconfirmed.append(parcel)
            return True

    def close(self) -> None:
        with self._lock:
            self._closed = True

    def confirm(self, leave: int = _MOST_UNCONFIRMED) -> None:
        while parcel := self._oldest(leave):
            self.sender.confirm(parcel)

    async def aconfirm(self, leave: int = _MOST_UNCONFIRMED) -> None:
        while parcel := self._oldest(leave):
            await self.sender.aconfirm(parcel)

    def _oldest(self, leave: int) -> PendingSend | None:
        # A failed parcel stays, so the batch's exit raises even if a send's error was caught.
        if len(self._unconfirmed) <= leave:
            return None
        with self._lock:
            while self._unconfirmed and self._unconfirmed[0].is_confirmed():
                self._unconfirmed.popleft()
            return self._unconfirmed[0] if len(self._unconfirmed) > leave else None


def add_to_batch(sender: SendBuffer, message: Outgoing) -> Pipeline | None:
    for batch in open_batches.get():
        pipeline = batch._pipeline
        if pipeline.sender is sender and pipeline.add(message):
            return pipeline
    return None
