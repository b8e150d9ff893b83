"""`postroad pause`: following the store's list of paused queues."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from postroad.core.log import log
from postroad.ports.store import PAUSES, Store
from postroad.runtime import io_thread
from postroad.runtime.loops import SupervisedLoop
from postroad.worker.local_queue import LocalQueue

FIRST_POLL_TIMEOUT = 3.0
_POLL_INTERVAL = 0.5


class PausePoller:
    """Sets `is_paused` on each queue. A paused queue fetches nothing, and starts no job."""

    def __init__(self, store: Store, queues: Collection[LocalQueue]) -> None:
        self._store = store
        self._queues = queues
        self.loop = SupervisedLoop("Checking the store for paused queues", self._poll)

    async def start(self) -> None:
        """Poll once before any message is taken. A store that is down delays that only briefly."""
        with suppress(Exception):
            await asyncio.wait_for(self._poll(), FIRST_POLL_TIMEOUT)
        io_thread.loop().call_later(_POLL_INTERVAL, self.loop.wake)

    async def _poll(self) -> float:
        paused = (await self._store.marks(PAUSES)).values
        for queue in self._queues:
            if queue.is_paused != (queue.name in paused):
                queue.is_paused = queue.name in paused
                log.info("%s is %s", queue.name, "paused" if queue.is_paused else "resumed")
                queue.fetch_in(0)
        return _POLL_INTERVAL
