"""The kit's broker: SQLite, extended to record messages, deliver them twice, and skip time."""

import math
import time
from collections.abc import Sequence

from msgspec.structs import replace

from postroad.backends.sqlite.broker import SQLiteBroker
from postroad.backends.sqlite.consumer import SQLiteConsumer
from postroad.backends.sub_queues.layout import queue_of
from postroad.core.envelope import EXPIRES_AT, Delivery, Outgoing, expires_at
from postroad.core.outcomes import Ack, Dead, Outcome, Release
from postroad.core.results.record import RUN_HEADER
from postroad.core.specs import QueueSpec
from postroad.ports.broker import ConsumerListener, ConsumerSpec, Credit

_NEXT_DUE = (
    "SELECT queue, min(due) FROM postroad_messages WHERE state = 0 GROUP BY queue ORDER BY 2 DESC"
)
_NOT_EMPTY = "SELECT DISTINCT queue FROM postroad_messages"
_BRING_FORWARD = "UPDATE postroad_messages SET due = due - ? WHERE state <> 1"
_BRING_RECORDS_FORWARD = "UPDATE postroad_records SET due = due - ? WHERE due IS NOT NULL"


class KitBroker(SQLiteBroker):
    """Keeps lists of what was sent and dead-lettered, for `Kit.sent` and `Kit.dead`."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.sent: list[Outgoing] = []
        """The messages sent so far, except those that only wake a workflow."""
        self.dead: list[Dead] = []
        self.deliveries = 0
        self.consumers: set[SQLiteConsumer] = set()
        self.twice = False
        self.expires: dict[str, float | None] = {}
        """The `expires` option of each queue that has been drained."""
        self._repeated: set[int] = set()
        self._skipped = 0.0
        self._skipped_at_send: dict[tuple[str, float], float] = {}
        """How much had been skipped when each message was sent, by its id and `published_at`. The
        clock cannot tell which skips came later, because a test may freeze it."""

    async def open(self) -> None:
        await self._database.read("PRAGMA synchronous = OFF")

    async def declare(self, queues: Sequence[QueueSpec], *, by_sender: bool = False) -> None:
        # A subscription starts at the beginning of the log, as if deployed before the test began.
        await super().declare(
            [replace(queue, start=queue.start or 0) if queue.events else queue for queue in queues],
            by_sender=by_sender,
        )

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        for envelope in (each.envelope for each in messages):
            self._skipped_at_send.setdefault((envelope.id, envelope.published_at), self._skipped)
        refused = await super().send(messages)
        self.sent += [each for each in messages if RUN_HEADER not in (each.envelope.headers or ())]
        return refused

    def consumer(
        self, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> SQLiteConsumer:
        return _Consumer(self, sources, listener)

    async def waits(self) -> dict[str, float]:
        """The seconds until each queue's next message is due. Messages in a worker do not count."""
        rows, now = await self._database.read(_NEXT_DUE), time.time()
        # Of a queue's sub-queues, the one that is due first comes last, and so gives the value.
        return {queue_of(queue): due - now for queue, due in rows}

    async def queues_with_messages(self) -> list[str]:
        return [queue_of(queue) for (queue,) in await self._database.read(_NOT_EMPTY)]

    async def skip(self, seconds: float) -> None:
        """Make all messages and records due earlier by the same amount, which keeps their order."""
        self._skipped += seconds
        await self._database.change(_BRING_FORWARD, (seconds,))
        await self._database.change(_BRING_RECORDS_FORWARD, (seconds,))
        self._database.notify()

    def bring_expiry_forward(self, delivery: Delivery) -> None:
        """Make a delivered message expire earlier, by the time that was skipped since its send."""
        envelope = delivery.envelope
        expiry = expires_at(envelope, self.expires.get(queue_of(delivery.queue)))
        if expiry < math.inf:
            sent = envelope.id, envelope.published_at
            skipped = self._skipped - self._skipped_at_send.get(sent, self._skipped)
            envelope.add_headers({EXPIRES_AT: f"{max(expiry - skipped, 0) * 1_000:.0f}"})

    def settled_as(self, outcome: Outcome) -> Outcome:
        """The outcome to store. With `twice`, a message's first ack is turned into a release."""
        delivery = outcome.delivery
        if isinstance(outcome, Dead):
            self.dead.append(
                replace(outcome, delivery=replace(delivery, queue=queue_of(delivery.queue)))
            )
        if delivery.receipt is None or not isinstance(outcome, Ack | Dead):
            return outcome
        seq = delivery.receipt[0]
        if self.twice and isinstance(outcome, Ack) and seq not in self._repeated:
            # This acts as a lost ack would, so the message keeps its place in its key's order.
            self._repeated.add(seq)
            return Release(delivery)
        self._repeated.discard(seq)  # SQLite gives the number to a later row.
        return outcome


class _Consumer(SQLiteConsumer):
    """Passes each outcome through `KitBroker.settled_as`, and counts deliveries."""

    def __init__(
        self, broker: KitBroker, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> None:
        super().__init__(broker._database, sources, listener)
        self._broker = broker
        broker.consumers.add(self)

    async def close(self) -> None:
        self._broker.consumers.discard(self)
        await super().close()

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        deliveries = await super().settle_and_fetch(
            list(map(self._broker.settled_as, outcomes)), credits
        )
        for delivery in deliveries:
            self._broker.bring_expiry_forward(delivery)
        self._broker.deliveries += len(deliveries)
        return deliveries
