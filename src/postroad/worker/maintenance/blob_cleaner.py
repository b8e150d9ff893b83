"""Deleting the blobs that no message or record can need any more. When in doubt, a blob is kept."""

import asyncio
import time
from collections.abc import Collection
from contextlib import aclosing

import msgspec

from postroad.client.blobs import Blob, Blobs
from postroad.client.connections import Connections
from postroad.client.records import pages
from postroad.client.results.store import ResultStore
from postroad.core.blob_refs import addresses_in
from postroad.core.results.record import Result
from postroad.core.rng import rng
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Inspector
from postroad.runtime.threads import run_blocking
from postroad.worker.maintenance.task import MaintenanceTask

_KEEP_AFTER_HANDLING = 3_600.0
"""A duplicate of a message that has been handled may still be on its way."""
_KEEP_UNHANDLED = 86_400.0
"""A blob that no queue has handled may belong to a transaction that is still open."""
_KEEP_AFTER_RELEASE = 14 * 86_400.0
"""A deleted message may have a copy, such as one that a worker held during the purge, or one that
was sent from an export of the dead letters. The copy gets this long to finish."""


class BlobCleaner(MaintenanceTask):
    """About once an hour, compares the blobs with the queues, dead letters and records."""

    def __init__(self, connections: Connections, blobs: Blobs, apps: Collection[str] = ()) -> None:
        super().__init__("Deleting old blobs")
        self._connections = connections
        self._inspector = connections.connection.broker.inspector
        self._blobs = blobs
        self._apps = apps
        self._has_run = False

    async def step(self) -> float:
        self._has_run = True
        await self.sweep(time.time(), self._connections.features.count_lag)
        return _KEEP_AFTER_HANDLING * rng.uniform(0.5, 1)

    async def is_done(self) -> bool:
        return self._has_run

    async def sweep(self, now: float, count_lag: float = 0) -> None:
        await self._sweep_messages(now, count_lag)
        if store := self._connections.store:
            # Only this worker's apps are swept, because other apps may use another store.
            for app in self._apps:
                await self._sweep_records(ResultStore(store.records), app, now)

    async def _sweep_records(self, store: ResultStore, app: str, now: float) -> None:
        # A blob is stored before its record refers to it, perhaps in a transaction.
        owners = await run_blocking(self._blobs.owners, app, now - _KEEP_UNHANDLED)
        for addresses in pages(list(owners)):
            names = list({name for address in addresses if (name := owners[address])})
            records = dict(zip(names, await store.read(names), strict=True))
            for address in addresses:
                if not _may_need(records.get(owners[address] or ""), address):
                    await run_blocking(self._blobs.delete, address)

    async def _sweep_messages(self, now: float, count_lag: float) -> None:
        blobs = await run_blocking(lambda: list(self._blobs.list()))
        blobs = [
            blob
            for blob in blobs
            if now > max(blob.keep_until, blob.stored_at) + _KEEP_AFTER_HANDLING
        ]
        if not blobs:
            return
        outbox = self._connections.outbox
        relayed = outbox is None or not await outbox.has_entries(self._connections.backend)
        catalog = await self._inspector.catalog()
        known = catalog.queues.values()
        queues_of = {blob.address: list(filter(blob.is_for, known)) for blob in blobs}
        released = {
            q for blob in blobs for q in queues_of[blob.address] if q.name in blob.released_at
        }
        stalled = {queue for queue in released if await _is_stalled(self._inspector, queue, now)}
        pending = {
            blob.address: {
                q for q in queues_of[blob.address] if not _is_finished(blob, q, now, stalled)
            }
            for blob in blobs
        }
        # A message that a queue has not finished is known to be gone only if the queue is empty.
        # Then it was purged, rolled back, or sent before the queue existed.
        candidates = [
            blob
            for blob in blobs
            if ((blob.handled_at or blob.released_at) and not pending[blob.address])
            or (relayed and now > blob.stored_at + _KEEP_UNHANDLED)
        ]
        # Queues are checked before and after their dead letters, since messages move between them.
        empty = await self._empty({q for blob in candidates for q in pending[blob.address]})
        candidates = [blob for blob in candidates if pending[blob.address] <= empty]
        await asyncio.sleep(count_lag if empty else 0)
        queues = released | {queue for blob in candidates for queue in queues_of[blob.address]}
        dead = {queue: await _dead_blobs(self._inspector, queue) for queue in queues}
        await self._withdraw_releases(blobs, dead)
        await asyncio.sleep(count_lag if empty else 0)
        empty = await self._empty(empty)
        for blob in candidates:
            found = (dead[queue] for queue in queues_of[blob.address])
            may_be_dead = any(each is None or blob.address in each for each in found)
            if pending[blob.address] <= empty and not may_be_dead:
                await run_blocking(self._blobs.delete, blob.address)

    async def _withdraw_releases(
        self, blobs: list[Blob], dead: dict[QueueSpec, set[str] | None]
    ) -> None:
        """Undo the release of each blob that a dead letter refers to, since a redrive needs it."""
        for queue, addresses in dead.items():
            for blob in blobs:
                if queue.name in blob.released_at and blob.address in (addresses or ()):
                    await run_blocking(self._blobs.unmark, blob.address, queue.name)

    async def _empty(self, queues: set[QueueSpec]) -> set[QueueSpec]:
        return {queue for queue in queues if await _is_empty(self._inspector, queue)}


def _may_need(record: Result | None, address: str) -> bool:
    if record is None:
        return False
    return not record.has_ended or address.encode() in msgspec.json.encode(record)


def _is_finished(blob: Blob, queue: QueueSpec, now: float, stalled: set[QueueSpec]) -> bool:
    """Whether the blob's own files say that the queue has no more use for it."""
    if queue.name in blob.handled_at:
        return now > blob.handled_at[queue.name] + _KEEP_AFTER_HANDLING
    released_at = max(blob.released_at.get(queue.name, now), blob.keep_until)
    return now > released_at + _KEEP_AFTER_RELEASE and queue not in stalled


async def _is_empty(inspector: Inspector, queue: QueueSpec) -> bool:
    (stats,) = await inspector.stats([queue])
    return stats.ready == stats.unacked == stats.delayed == 0


async def _is_stalled(inspector: Inspector, queue: QueueSpec, now: float) -> bool:
    """Whether a message has waited in the queue for as long as a released blob is kept."""
    (stats,) = await inspector.stats([queue])
    oldest_age = stats.oldest_age
    return oldest_age is not None and now > time.time() - oldest_age + _KEEP_AFTER_RELEASE


async def _dead_blobs(inspector: Inspector, queue: QueueSpec) -> set[str] | None:
    """The addresses that the queue's dead letters refer to, or None if a letter was missed.

    On SQS, two readers that start together each hide some of the letters from the other.
    """
    (stats,) = await inspector.stats([queue])
    addresses: set[str] = set()
    seen = 0
    async with aclosing(inspector.dead_letters(queue)) as pages:
        async for page in pages:
            seen += len(page)
            addresses |= addresses_in(page)
    return addresses if seen >= (stats.dead or 0) else None
