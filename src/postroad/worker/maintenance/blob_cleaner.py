"""Deleting the blobs that no message can need any more. When in doubt, a blob is kept."""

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
        await self.sweep(time.time())
        return _KEEP_AFTER_HANDLING * rng.uniform(0.5, 1)

    async def is_done(self) -> bool:
        return self._has_run

    async def sweep(self, now: float) -> None:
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
        queues = {queue for each in queues_of.values() for queue in each}
        # Queues are checked before and after their dead letters, since messages move between them.
        empty = {queue for queue in queues if await _is_empty(self._inspector, queue)}
        dead = {address for q in queues for address in await _dead_blobs(self._inspector, q)}
        empty = {queue for queue in empty if await _is_empty(self._inspector, queue)}
        for blob in blobs:
            unhandled = [
                queue
                for queue in queues_of[blob.address]
                if now <= blob.handled_at.get(queue.name, now) + _KEEP_AFTER_HANDLING
            ]
            if blob.handled_at and not unhandled:
                unneeded = True
            else:  # It was purged, rolled back, or sent before the queue existed.
                old = now > blob.stored_at + _KEEP_UNHANDLED
                unneeded = old and relayed and empty.issuperset(unhandled)
            if unneeded and blob.address not in dead:
                await run_blocking(self._blobs.delete, blob)


def _queues_of(blob: Blob, catalog: Catalog) -> list[QueueSpec]:
    if not blob.is_event:
        return [queue for name, queue in catalog.queues.items() if name == blob.destination]
    queues = catalog.queues.values()
    return [queue for queue in queues if any(e.name == blob.destination for e in queue.events)]


async def _is_empty(inspector: Inspector, queue: QueueSpec) -> bool:
    (stats,) = await inspector.stats([queue])
    return stats.ready == stats.unacked == stats.delayed == 0


async def _dead_blobs(inspector: Inspector, queue: QueueSpec) -> set[str]:
    addresses = set()
    async with aclosing(inspector.dead_letters(queue)) as pages:
        async for page in pages:
            for letter in page:
                if letter.envelope.body.startswith(PREFIX):
                    with suppress(InvalidMessage):
                        addresses.add(read_reference(letter.envelope.body).address)
    return addresses
