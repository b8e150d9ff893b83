"""Deleting the blobs that no message can need any more. When in doubt, a blob is kept."""

import asyncio
import time
from contextlib import aclosing, suppress

from postroad.client.blobs import Blob, Blobs
from postroad.client.connections import Connections
from postroad.core.blob_refs import PREFIX, read_reference
from postroad.core.errors import InvalidMessage
from postroad.core.rng import rng
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.broker import Inspector
from postroad.runtime.threads import run_blocking
from postroad.worker.maintenance.task import MaintenanceTask

_KEEP_AFTER_HANDLING = 3_600.0
"""A duplicate of a message that has been handled may still be on its way."""
_KEEP_UNHANDLED = 86_400.0
"""A blob that no queue has handled may belong to a transaction that is still open."""


class BlobCleaner(MaintenanceTask):
    def __init__(self, connections: Connections, blobs: Blobs) -> None:
        super().__init__("Deleting old blobs")
        self._connections = connections
        self._inspector = connections.connection.broker.inspector
        self._blobs = blobs
        self._has_run = False

    async def step(self) -> float:
        self._has_run = True
        await self.sweep(time.time(), self._connections.features.count_lag)
        return _KEEP_AFTER_HANDLING * rng.uniform(0.5, 1)

    async def is_done(self) -> bool:
        return self._has_run

    async def sweep(self, now: float, count_lag: float = 0) -> None:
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
        queues_of = {blob.address: _queues_of(blob, catalog) for blob in blobs}
        pending = {
            blob.address: {q for q in queues_of[blob.address] if not _is_finished(blob, q, now)}
            for blob in blobs
        }
        # A message that a queue has not finished is known to be gone only if the queue is empty.
        # Then it was purged, rolled back, or sent before the queue existed.
        blobs = [
            blob
            for blob in blobs
            if (blob.handled_at and not pending[blob.address])
            or (relayed and now > blob.stored_at + _KEEP_UNHANDLED)
        ]
        # Queues are checked before and after their dead letters, since messages move between them.
        empty = await self._empty({queue for blob in blobs for queue in pending[blob.address]})
        blobs = [blob for blob in blobs if pending[blob.address] <= empty]
        await asyncio.sleep(count_lag if empty else 0)
        queues = {queue for blob in blobs for queue in queues_of[blob.address]}
        dead = {queue: await _dead_blobs(self._inspector, queue) for queue in queues}
        await asyncio.sleep(count_lag if empty else 0)
        empty = await self._empty(empty)
        for blob in blobs:
            found = (dead[queue] for queue in queues_of[blob.address])
            may_be_dead = any(each is None or blob.address in each for each in found)
            if pending[blob.address] <= empty and not may_be_dead:
                await run_blocking(self._blobs.delete, blob)

    async def _empty(self, queues: set[QueueSpec]) -> set[QueueSpec]:
        return {queue for queue in queues if await _is_empty(self._inspector, queue)}


def _is_finished(blob: Blob, queue: QueueSpec, now: float) -> bool:
    return now > blob.handled_at.get(queue.name, now) + _KEEP_AFTER_HANDLING


def _queues_of(blob: Blob, catalog: Catalog) -> list[QueueSpec]:
    if not blob.is_event:
        return [queue for name, queue in catalog.queues.items() if name == blob.destination]
    queues = catalog.queues.values()
    return [queue for queue in queues if any(e.name == blob.destination for e in queue.events)]


async def _is_empty(inspector: Inspector, queue: QueueSpec) -> bool:
    (stats,) = await inspector.stats([queue])
    return stats.ready == stats.unacked == stats.delayed == 0


async def _dead_blobs(inspector: Inspector, queue: QueueSpec) -> set[str] | None:
    """The addresses that the queue's dead letters refer to, or None if a letter was missed.

    On SQS, two readers that start together each hide some of the letters from the other.
    """
    (stats,) = await inspector.stats([queue])
    addresses, seen = set(), 0
    async with aclosing(inspector.dead_letters(queue)) as pages:
        async for page in pages:
            seen += len(page)
            for letter in page:
                if letter.envelope.body.startswith(PREFIX):
                    with suppress(InvalidMessage):
                        addresses.add(read_reference(letter.envelope.body).address)
    return addresses if seen >= (stats.dead or 0) else None
