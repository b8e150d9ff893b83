"""Moving committed messages from the outbox to the broker."""

import msgspec

from postroad.client.connections import Connections
from postroad.client.transaction import OutboxMessage
from postroad.core.specs import QueueSpec
from postroad.ports.store import Outbox, OutboxEntry, Store
from postroad.worker.maintenance.task import MaintenanceTask

_POLL_INTERVAL = 0.1
SLOW_POLL_INTERVAL = 5.0
"""If the broker is the store, a transaction writes straight to the queues. The outbox is then used
only by a sender whose broker and store URLs name that database in two different ways."""

_decode = msgspec.json.Decoder(OutboxMessage).decode


class OutboxRelay(MaintenanceTask):
    """Only one worker relays at a time, so that the messages stay in order."""

    def __init__(self, connections: Connections, store: Store, outbox: Outbox) -> None:
        super().__init__(f"Relaying the outbox to {connections.connection.url}")
        self._broker = connections.connection.broker
        self._backend = connections.backend
        self._store = store
        self._outbox = outbox
        self._poll_interval = SLOW_POLL_INTERVAL if connections.broker_is_store else _POLL_INTERVAL
        self._declared: set[QueueSpec] = set()

    async def step(self) -> float:
        if await self._outbox.has_entries(self._backend):
            async with self._leadership(self._store, f"relay to {self._backend}") as is_leader:
                while is_leader and (entries := await self._outbox.read(self._backend)):
                    await self._relay(entries)
        return self._poll_interval

    async def is_done(self) -> bool:
        return not await self._outbox.has_entries(self._backend)

    async def _relay(self, entries: list[OutboxEntry]) -> None:
        messages = [_decode(entry.content) for entry in entries]
        if new := {queue for each in messages for queue in each.subscriptions} - self._declared:
            await self._broker.declare(list(new), by_sender=True)
            self._declared |= new
        refused = await self._broker.send([each.message() for each in messages])
        # Deleting comes last. After a crash before it, they are sent again under the same ids.
        sent = [entry for at, entry in enumerate(entries) if at not in refused]
        await self._outbox.delete(self._backend, sent)
        for error in refused.values():
            raise error
