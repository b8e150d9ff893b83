"""The PostgreSQL broker: declaring queues, sending messages and pruning what has expired."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakSet

from msgspec import json

from postroad.backends.postgres.connection import PostgresConnection
from postroad.backends.postgres.consumer import PostgresConsumer
from postroad.backends.postgres.direct import PostgresDirectSender
from postroad.backends.postgres.inspector import SQL, PostgresInspector
from postroad.backends.postgres.notify import PostgresNotifier
from postroad.backends.postgres.records import PostgresRecords
from postroad.backends.postgres.sender import PostgresSender
from postroad.backends.postgres.store import PostgresStore
from postroad.backends.shared.records import decode_queue, merged, to_json
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker, ConsumerListener, ConsumerSpec, Features
from postroad.runtime import io_thread

_BACKLOG_BATCH = 5_000
"""How many rows one call of `postroad.order_backlog` reads."""


class PostgresBroker(Broker):
    features = Features(remote=True, tenant_turns=True)

    def __init__(self, url: BrokerURL) -> None:
        self._url = url
        self._connection = PostgresConnection(url)
        # Slow queries, such as counting a deep queue, must not hold up sends.
        self._slow = PostgresConnection(url, timeout=30)
        # A lock must be renewed within its lease, so this one gives up and reconnects quickly.
        self._locking = PostgresConnection(url, timeout=2)
        self._records = PostgresRecords(url)
        self._sender = PostgresSender(self._connection)
        self._notifier = PostgresNotifier(self._connection)
        self._consumers: WeakSet[PostgresConsumer] = WeakSet()
        self.direct_sender = PostgresDirectSender(
            url, self._sender, self._notifier, self._wake_consumers_threadsafe
        )
        self.inspector = PostgresInspector(self._slow)
        declare = partial(self.declare, by_sender=True)
        self.store = PostgresStore(
            self._locking, self._connection, self._slow, self._records, declare
        )

    async def declare(self, queues: Sequence[QueueSpec], *, by_sender: bool = False) -> None:
        operation = "declare_queues" if by_sender else "declare_for_worker"
        backlogs: dict[str, int] = {}
        replaying = None
        # The answer is null if another process has changed a queue since we read it.
        while replaying is None:
            known = {row[0]: row[1] for row in await self._connection.query(SQL["queues"])}
            if not by_sender:
                backlogs = {q.name: 0 for q in queues if _gains_order(q, known.get(q.name))}
            # Order the backlog before the queue is marked as ordered, or a crash in between would
            # leave it unordered for good. The call after the loop orders what arrived meanwhile.
            await self._order_backlogs(backlogs)
            declared = [_declaration(q, known.get(q.name), by_sender) for q in queues]
            replaying = json.decode(await self._connection.call(operation, declared))
        await self._order_backlogs(backlogs)
        # A new subscription with a `start` copies past events from the log, one batch at a time.
        for queue in replaying:
            while json.decode(await self._connection.call("copy_history", {"queue": queue})):
                pass

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        queues = await self._sender.send(messages)
        self._wake_consumers(queues)
        self._notifier.notify(queues)
        return {}

    def consumer(
        self, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> PostgresConsumer:
        consumer = PostgresConsumer(self._url, sources, listener)
        self._consumers.add(consumer)
        return consumer

    async def prune(self) -> None:
        # The released schema calls pruning "tidy".
        while json.decode(await self._connection.call("tidy")):
            pass

    async def close(self) -> None:
        self._notifier.close()
        await self._connection.close()
        await self._slow.close()
        await self._locking.close()
        await self._records.close()

    def _wake_consumers(self, queues: list[str]) -> None:
        """Wake this process's own consumers without a notification.

        Notifications are spaced out, which would slow each step of a chain of messages.
        """
        for consumer in self._consumers:
            consumer.wake_for(queues)

    def _wake_consumers_threadsafe(self, queues: list[str]) -> None:
        if self._consumers:
            io_thread.loop().call_soon_threadsafe(self._wake_consumers, queues)

    async def _order_backlogs(self, positions: dict[str, int]) -> None:
        """Put waiting events in key order. `positions` has the last seq done for each queue."""
        for queue in positions:
            # A short batch has reached the end. Messages stored since then are in order already.
            after = -_BACKLOG_BATCH
            while positions[queue] - after >= _BACKLOG_BATCH:
                after = positions[queue]
                request = {"queue": queue, "after": after}
                positions[queue] = int(await self._connection.call("order_backlog", request))


def _gains_order(queue: QueueSpec, known: str | None) -> bool:
    return bool(queue.events and queue.ordered and known and not decode_queue(known).ordered)


def _declaration(queue: QueueSpec, known: str | None, by_sender: bool) -> dict[str, object]:
    """A queue as `postroad.declare_queues` reads it. `known` is its stored spec, if it has one."""
    if known is not None:
        queue = merged(decode_queue(known), queue, by_sender=by_sender)
    return {
        "name": queue.name,
        "known": known,
        "spec": to_json(queue),
        "ordered": queue.ordered,
        "replays": queue.start is not None,
        "events": {event.name: to_json(event) for event in queue.events},
    }
