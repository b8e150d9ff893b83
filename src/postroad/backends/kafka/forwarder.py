"""Writing retries, dead letters and delays that move on, before their originals are finished."""

import asyncio
from collections.abc import Callable

from postroad.backends.kafka.courier import Consignment, Courier
from postroad.runtime.backoff import Backoff

_MOST_AT_ONCE = 500


class Forwarder:
    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._errands: list[tuple[Consignment, Callable[[], None]]] = []
        self._task: asyncio.Task[None] | None = None
        self._backoff = Backoff("Writing a retry or dead letter")

    @property
    def is_idle(self) -> bool:
        return self._task is None or self._task.done()

    def forward(self, copy: Consignment, then: Callable[[], None]) -> None:
        self._errands.append((copy, then))
        if self.is_idle:
            self._task = asyncio.create_task(self._run())

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _run(self) -> None:
        while errands := self._errands[:_MOST_AT_ONCE]:
            del self._errands[:_MOST_AT_ONCE]
            try:
                refused = await self._courier.send([copy for copy, _ in errands])
            except Exception as error:
                refused = dict.fromkeys(range(len(errands)), error)
            for at, (copy, then) in enumerate(errands):
                if at in refused:
                    self._errands.append((copy, then))
                else:
                    then()
            if refused:
                await self._backoff.wait(next(iter(refused.values())))
            else:
                self._backoff.reset()
