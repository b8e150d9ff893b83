"""A worker's own publishing: retries, dead letters and what it gives back."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from postroad.backends.rabbitmq.channel import Channel
from postroad.backends.rabbitmq.courier import Consignment, Courier
from postroad.runtime.backoff import Backoff

_MOST_AT_ONCE = 500


class _Errand(NamedTuple):
    consignment: Consignment
    origin: Channel | None
    then: Callable[[], None] | None

    @property
    def is_moot(self) -> bool:
        """The original has gone back to its queue, so a copy would be one too many."""
        return self.origin is not None and self.origin.error is not None


class Relay:
    """Works in the background and in order, so that a blocked broker holds up no consuming."""

    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._waiting: list[_Errand] = []
        self._task: asyncio.Task[None] | None = None
        self._backoff = Backoff("Storing a retry or dead letter")

    @property
    def is_idle(self) -> bool:
        return self._task is None or self._task.done()

    @property
    def is_held_up(self) -> bool:
        return self._backoff.error is not None or self._courier.publisher.backpressure is not None

    def forward(
        self,
        consignment: Consignment,
        origin: Channel | None = None,
        then: Callable[[], None] | None = None,
    ) -> None:
        """Publish a copy of a message from `origin`. Only once it is durable, call `then`."""
        self._waiting.append(_Errand(consignment, origin, then))
        if self.is_idle:
            self._task = asyncio.create_task(self._run())

    async def finish(self) -> None:
        """Wait for all that can be done now."""
        while self._task is not None and not self.is_idle and not self.is_held_up:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._task), 0.05)

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _run(self) -> None:
        while self._waiting:
            errands = [each for each in self._waiting[:_MOST_AT_ONCE] if not each.is_moot]
            del self._waiting[:_MOST_AT_ONCE]
            try:
                refused = await self._courier.send([each.consignment for each in errands])
            except Exception as error:
                self._waiting[:0] = errands
                await self._backoff.wait(error)
                continue
            for index, errand in enumerate(errands):
                if index in refused:
                    self._waiting.append(errand)
                elif errand.then is not None:
                    errand.then()
            if refused:
                await self._backoff.wait(next(iter(refused.values())))
            else:
                self._backoff.reset()
