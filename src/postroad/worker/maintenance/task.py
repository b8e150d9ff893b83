"""Work that a worker does for the whole fleet, beside handling messages."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from postroad.core.envelope import new_id
from postroad.core.errors import Unavailable
from postroad.ports.store import LockResult, Store
from postroad.runtime.backoff import Backoff

_LEASE = 5.0


class MaintenanceTask(ABC):
    def __init__(self, activity: str) -> None:
        self._backoff = Backoff(activity)
        self._owner = new_id()

    @abstractmethod
    async def step(self) -> float:
        """Do what is due, and say how long to wait before the next look."""

    @abstractmethod
    async def is_done(self) -> bool:
        """Whether a burst may end."""

    async def run(self) -> None:
        while True:
            try:
                wait = await self.step()
            except Exception as error:
                await self._backoff.wait(error)
            else:
                self._backoff.reset()
                await asyncio.sleep(wait)

    @asynccontextmanager
    async def _elected(self, store: Store, name: str) -> AsyncIterator[bool]:
        """Whether this worker is the one to act. The block is cut short if it ceases to be."""

        async def hold() -> bool:
            asked_at = loop.time()
            if await store.lock(self._owner, {name: _LEASE}) != [LockResult.OURS]:
                return False
            term.reschedule(asked_at + _LEASE)
            return True

        async def renew() -> None:
            while True:
                await asyncio.sleep(_LEASE / 4)
                with suppress(Exception):  # Then the term simply runs out.
                    await hold()

        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as term:
                if not await hold():
                    yield False
                    return
                renewing = asyncio.create_task(renew())
                try:
                    yield True
                finally:
                    renewing.cancel()
        except TimeoutError:
            raise Unavailable(f"The lock on {name} could not be renewed in time.") from None
        await store.unlock(self._owner, {name: None})
