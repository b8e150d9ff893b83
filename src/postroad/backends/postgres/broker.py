"""Declaring, sending and cleaning up."""

from collections.abc import Sequence

from msgspec import json

from postroad.backends.postgres.batch import to_batch
from postroad.backends.postgres.consumer import PostgresConsumer
from postroad.backends.postgres.inspector import SQL, PostgresInspector
from postroad.backends.postgres.link import Link
from postroad.backends.postgres.store import PostgresStore
from postroad.backends.postgres.wakeups import Bell
from postroad.backends.shared.records import decode_queue, merged, to_json
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker, ConsumerListener, ConsumerSpec, Features


class PostgresBroker(Broker):
    features = Features(remote=True)

    def __init__(self, url: BrokerURL) -> None:
        self._url = url
        self._link = Link(url)
        self._bell = Bell(self._link)
        self._inspecting = Link(url, patience=30)  # Counting a deep queue must not hold up sends.
        self.inspector = PostgresInspector(self._inspecting)
        self._locking = Link(url, patience=2)  # A lock must be renewed within its lease.
        self.store = PostgresStore(self._locking, self._link, self._inspecting, self.declare)

    async def declare(self, queues: Sequence[QueueSpec]) -> None:
        replaying = None
        while replaying is None:  # Another process changed a queue since we read it.
            known = {row[0]: row[1] for row in await self._link.query(SQL["queues"])}
            declared = [_declaration(queue, known.get(queue.name)) for queue in queues]
            replaying = json.decode(await self._link.call("declare_queues", declared))
        for queue in replaying:
            while json.decode(await self._link.call("copy_history", {"queue": queue})):
                pass

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        reached, _ = await self._link.run("send", to_batch(messages))
        self._bell.ring(json.decode(reached))
        return {}

    def consumer(
        self, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> PostgresConsumer:
        return PostgresConsumer(self._url, sources, listener)

    async def prune(self) -> None:
        while json.decode(await self._link.call("tidy")):
            pass

    async def close(self) -> None:
        self._bell.close()
        await self._link.close()
        await self._inspecting.close()
        await self._locking.close()


def _declaration(queue: QueueSpec, known: str | None) -> dict[str, object]:
    if known is not None:
        queue = merged(decode_queue(known), queue)
    return {
        "name": queue.name,
        "known": known,
        "spec": to_json(queue),
        "ordered": queue.ordered,
        "replays": queue.start is not None,
        "events": {event.name: to_json(event) for event in queue.events},
    }
