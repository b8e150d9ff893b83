"""What all maintenance tasks share: a supervised loop, its timing, and leader election."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from postroad.core.envelope import new_id
from postroad.core.errors import Unavailable
from postroad.ports.records import DueRecords
from postroad.ports.store import LockResult, Store
from postroad.runtime.loops import SupervisedLoop, spawn

LEADER_LEASE = 5.0
MIN_INTERVAL = 0.01


def time_to_next_poll(due: DueRecords, longest: float) -> float:
    """Wait until the next record is due, but at most `longest`, as an earlier one may be added."""
    if due.next_at is None:
        return longest
    return min(max(due.next_at - due.now, MIN_INTERVAL), longest)


class MaintenanceTask(ABC):
    """Work that every worker repeats in the background, beside handling messages."""

    def __init__(self, activity: str) -> None:
        self.loop = SupervisedLoop(activity, self.step)
        self._owner = new_id()

    @abstractmethod
    async def step(self) -> float | None:
        """Do what is due. Returns the seconds until the next step, or None if there is none."""

    @abstractmethod
    async def is_done(self) -> bool:
        """Whether it has no work left that `--burst` must wait for."""

    def cancel(self) -> None:
        self.loop.cancel()

    @asynccontextmanager
    async def _leadership(self, store: Store, name: str) -> AsyncIterator[bool]:
        """Try to become the one worker that acts, and yield whether we are.

        If the lock cannot be renewed in time, the block is cancelled and `Unavailable` is raised.
        """

        async def lock() -> bool:
            asked_at = asyncio.get_running_loop().time()
            if await store.lock(self._owner, {name: LEADER_LEASE}) != [LockResult.OURS]:
                return False
            lease_timeout.reschedule(asked_at + LEADER_LEASE)
            return True

        async def keep_renewing() -> None:
            while True:
                await asyncio.sleep(LEADER_LEASE / 4)
                with suppress(Exception):  # If every renewal fails, the timeout ends the block.
                    await lock()

        try:
            async with asyncio.timeout(None) as lease_timeout:
                if not await lock():
                    yield False
                    return
                renewing = spawn(f"Renewing the lock on {name}", keep_renewing())
                try:
                    yield True
                finally:
                    renewing.cancel()
        except TimeoutError:
            if not lease_timeout.expired():
                raise
            raise Unavailable(f"The lock on {name} could not be renewed in time.") from None
        await store.unlock(self._owner, {name: None})
