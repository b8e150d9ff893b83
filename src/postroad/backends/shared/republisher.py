"""Publishing the retries and dead letters of brokers that cannot move a message themselves."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Generic, NamedTuple, TypeVar

from postroad.runtime.loops import SupervisedLoop

M = TypeVar("M")

_MAX_BATCH = 500


class _Copy(NamedTuple, Generic[M]):
    message: M
    on_stored: Callable[[], None] | None
    is_obsolete: Callable[[], bool] | None


class Republisher(Generic[M]):
    """Publishes copies in the background, so that a broker which blocks sends is still consumed.

    Each copy is tried until it is stored. When a whole batch fails, it keeps its place. A copy that
    the broker refuses goes to the back, so that one full queue does not hold up the others.
    """

    def __init__(self, send: Callable[[list[M]], Awaitable[dict[int, Exception]]]) -> None:
        """`send` stores messages durably, and returns the errors of refused ones by index."""
        self._send = send
        self._waiting: list[_Copy[M]] = []
        self._loop = SupervisedLoop("Storing a retry or dead letter", self._publish_batch)

    @property
    def is_idle(self) -> bool:
        return self._loop.is_idle

    @property
    def is_failing(self) -> bool:
        """Whether the latest attempt to publish failed or was refused."""
        return self._loop.backoff.error is not None

    def publish(
        self,
        message: M,
        on_stored: Callable[[], None] | None = None,
        is_obsolete: Callable[[], bool] | None = None,
    ) -> None:
        """Queue a copy. `on_stored` runs once it is durable, and may then ack the original.

        The copy is dropped if `is_obsolete` says that the original has gone back to its queue.
        """
        self._waiting.append(_Copy(message, on_stored, is_obsolete))
        self._loop.wake()

    async def flush(self, is_blocked: Callable[[], bool]) -> None:
        """Wait until every copy is stored, or until publishing fails or is blocked."""
        while not (self.is_idle or self.is_failing or is_blocked()):
            await asyncio.sleep(0.002)

    def cancel(self) -> None:
        self._loop.cancel()

    async def _publish_batch(self) -> None:
        batch = [c for c in self._waiting[:_MAX_BATCH] if not (c.is_obsolete and c.is_obsolete())]
        del self._waiting[:_MAX_BATCH]
        try:
            refused = await self._send([copy.message for copy in batch]) if batch else {}
        except BaseException:
            self._waiting[:0] = batch
            raise
        self._waiting += (copy for index, copy in enumerate(batch) if index in refused)
        with ExitStack() as callbacks:  # Each is called, even if an earlier one raises.
            for index, copy in reversed(list(enumerate(batch))):
                if index not in refused and copy.on_stored is not None:
                    callbacks.callback(copy.on_stored)
        for error in refused.values():
            raise error
        if self._waiting:
            self._loop.wake()
