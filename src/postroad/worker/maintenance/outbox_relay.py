"""Moves committed messages from the outbox to the broker. One worker at a time, to keep order."""

import msgspec

from postroad.client.connections import Connections
from postroad.client.transaction import OutboxMessage
from postroad.core.specs import QueueSpec
from postroad.ports.store import Outbox, OutboxEntry, Store
from postroad.worker.maintenance.task import MaintenanceTask

_decode = msgspec.json.Decoder(OutboxMessage).decode


class OutboxRelay(MaintenanceTask):
    def __init__(self, connections: Connections, store: Store, outbox: Outbox) -> None:
        super().__init__(f"Relaying the outbox to {connections.connection.url}")
        self._broker = connections.connection.broker
        self._backend = connections.backend
        self._store = store
        self._outbox = outbox
        # A sender that spells one database in two ways uses the outbox even then.
        self._look_every = 5.0 if connections.broker_is_store else 0.1
        self._declared: set[QueueSpec] = set()

    async def step(self) -> float:
        if await self._outbox.has_entries(self._backend):
            async with self._elected(self._store, f"relay to {self._backend}") as elected:
                while elected and (entries := await self._outbox.read(self._backend)):
                    await self._relay(entries)
        return self._look_every

    async def is_done(self) -> bool:
        return not await self._outbox.has_entries(self._backend)

    async def _relay(self, entries: list[OutboxEntry]) -> None:
        postings = [_decode(entry.content) for entry in entries]
        if new := {queue for each in postings for queue in each.subscriptions} - self._declared:
            await self._broker.declare(list(new))
            self._declared |= new
        refused = await self._broker.send([posting.message() for posting in postings])
        # Only now: a crash before this sends them again, under the same ids.
        sent = [entry for at, entry in enumerate(entries) if at not in refused]
        await self._outbox.delete(self._backend, sent)
        for error in refused.values():
            raise error
