"""Locks for operators' actions, so that two requests at once do not both act on one message."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from postroad.client.connections import Connections
from postroad.core.envelope import new_id
from postroad.core.errors import Unavailable
from postroad.core.log import log
from postroad.ports.store import LockResult, Store
from postroad.runtime.loops import spawn

_LEASE = 30.0
_POLL_INTERVAL = 0.1

_local_locks: weakref.WeakValueDictionary[tuple[int, str], asyncio.Lock] = (
    weakref.WeakValueDictionary()
)


@dataclass
class HeldLock:
    """What the holder of a lock learns from earlier holders, and leaves for later ones."""

    is_done: bool = False
    """Whether an earlier holder has recorded the work as done."""
    done_for: float | None = None
    """Set this to record the work as done, for so many seconds."""


@asynccontextmanager
async def exclusive(connections: Connections, name: str) -> AsyncIterator[HeldLock]:
    """Wait until nobody else holds `name`, and hold it for the block.

    Other processes are kept out by a lock in the store. If there is no store, or it is down, the
    lock covers only this process, because an operator must be able to act during an outage.
    """
    local = _local_locks.setdefault((id(connections.connection), name), asyncio.Lock())
    async with local:
        store, owner, name = connections.store, new_id(), f"admin:{name}"
        result = await _acquire(store, owner, name) if store else None
        held = HeldLock(is_done=result is LockResult.DONE)
        if store is None or result is not LockResult.OURS:
            yield held
            return
        renewing = spawn(f"Renewing {name}", _renew(lambda: store.lock(owner, {name: _LEASE})))
        try:
            yield held
        finally:
            renewing.cancel()
            with suppress(Unavailable):  # The lease ends by itself.
                await store.unlock(owner, {name: held.done_for})


async def _acquire(store: Store, owner: str, name: str) -> LockResult | None:
    try:
        while (results := await store.lock(owner, {name: _LEASE})) == [LockResult.BUSY]:
            await asyncio.sleep(_POLL_INTERVAL)
    except Unavailable as error:
        log.warning("Going on without the lock that keeps other operators out: %s", error)
        return None
    return results[0]


async def _renew(lock: Callable[[], Awaitable[object]]) -> None:
    while True:
        await asyncio.sleep(_LEASE / 6)
        with suppress(Unavailable):
            await lock()
