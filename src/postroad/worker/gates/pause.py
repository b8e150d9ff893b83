"""Keeps a worker in step with the fleet's pauses."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress

from postroad.core.log import log
from postroad.ports.store import PAUSES, Store
from postroad.runtime.backoff import Backoff
from postroad.worker.local_queue import LocalQueue

_LOOK_EVERY = 0.5
_FIRST_LOOK_PATIENCE = 3.0


class PausePoller:
    def __init__(
        self, store: Store, intakes: Collection[LocalQueue], wake: Callable[[], None]
    ) -> None:
        self._store = store
        self._intakes = {intake.source.spec.name: intake for intake in intakes}
        self._wake = wake
        self._backoff = Backoff("Checking the store for paused queues")

    async def first_look(self) -> None:
        """Before any message is taken. Yet a store that is down must not stop every queue."""
        with suppress(Exception):
            await asyncio.wait_for(self._read_pauses(), _FIRST_LOOK_PATIENCE)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            try:
                await self._read_pauses()
            except Exception as error:
                await self._backoff.wait(error)
            else:
                self._backoff.reset()

    async def _read_pauses(self) -> None:
        paused = (await self._store.marks(PAUSES)).values
        for queue, intake in self._intakes.items():
            if intake.paused != (queue in paused):
                intake.paused = queue in paused
                log.info("%s is %s", queue, "paused" if intake.paused else "resumed")
                self._wake()
