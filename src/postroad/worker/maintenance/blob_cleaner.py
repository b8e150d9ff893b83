"""Deletes the blobs that nothing can need any more. In doubt a blob is kept."""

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
from postroad.worker.maintenance.task import MaintenanceTask

LINGER = 3_600.0
"""After a queue has handled a blob: time for a duplicate of the message to come through."""
UNCLAIMED_AFTER = 86_400.0
"""Before a blob that a queue never handled may go: its transaction could still be open."""


class BlobCleaner(MaintenanceTask):
    def __init__(self, connections: Connections, blobs: Blobs) -> None:
        super().__init__("Deleting old blobs")
        self._connections = connections
        self._inspector = connections.connection.broker.inspector
        self._blobs = blobs
        self._swept = False

    async def step(self) -> float:
        self._swept = True
        await self.sweep(time.time())
        return LINGER * rng.uniform(0.5, 1)

    async def is_done(self) -> bool:
        return self._swept

    async def sweep(self, now: float) -> None:
        blobs = await asyncio.to_thread(lambda: list(self._blobs.list()))
        blobs = [blob for blob in blobs if now > max(blob.keep_until, blob.stored_at) + LINGER]
        if not blobs:
            return
        outbox = self._connections.outbox
        relayed = outbox is None or not await outbox.has_entries(self._connections.backend)
        catalog = await self._inspector.catalog()
        readers = {blob.address: _readers(blob, catalog) for blob in blobs}
        queues = {queue for each in readers.values() for queue in each}
        # Looked at before and after the dead letters, since messages move between the two.
        empty = {queue for queue in queues if await _is_empty(self._inspector, queue)}
        dead = {address for q in queues for address in await _dead_blobs(self._inspector, q)}
        empty = {queue for queue in empty if await _is_empty(self._inspector, queue)}
        for blob in blobs:
            unhandled = [
                queue
                for queue in readers[blob.address]
                if now <= blob.handled_at.get(queue.name, now) + LINGER
            ]
            if blob.handled_at and not unhandled:
                unneeded = True
            else:  # It was purged, rolled back, or sent before the queue existed.
                old = now > blob.stored_at + UNCLAIMED_AFTER
                unneeded = old and relayed and empty.issuperset(unhandled)
            if unneeded and blob.address not in dead:
                await asyncio.to_thread(self._blobs.delete, blob)


def _readers(blob: Blob, catalog: Catalog) -> list[QueueSpec]:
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
