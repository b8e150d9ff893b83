"""Consuming one partition of an ordered queue.

Every worker subscribes to every partition, but RabbitMQ delivers only to its single active
consumer. That worker is the partition's owner.
"""

import asyncio
import secrets
import time
from dataclasses import dataclass, field

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.catalog import CatalogChange, RabbitMQCatalog
from postroad.backends.rabbitmq.channel import Channel, Incoming
from postroad.backends.rabbitmq.codec import is_marker, times_requeued, to_delivery
from postroad.backends.rabbitmq.connection import AMQPConnector
from postroad.backends.rabbitmq.handovers import HandoverLog, HandoverNote
from postroad.backends.rabbitmq.reader import ConsumerSession, QueueReader
from postroad.backends.rabbitmq.router import route_dead
from postroad.backends.shared.lanes import EntryState, LaneEntry, Lanes
from postroad.core.outcomes import Dead
from postroad.core.specs import QueueSpec

PREFETCH = 64
"""This must be the same for every owner, in every release. RabbitMQ requeues an owner's messages
behind those that the previous owner requeued. So each owner must fetch all of the previous owner's
messages at once, or they would be reordered."""
_QUIET_TIME = 2.0
"""How long a partition must deliver nothing before we check whether another worker waits for it."""


@dataclass
class OrderedQueueState:
    """What the readers of one ordered queue share."""

    spec: QueueSpec
    connector: AMQPConnector
    """The connection for declaring, not the one for consuming."""
    catalog: RabbitMQCatalog
    handovers: HandoverLog
    lanes: Lanes["PartitionReader"] = field(default_factory=Lanes)
    wanted: bool = False
    """Whether the worker is asking for messages from this queue."""


class PartitionReader(QueueReader):
    """Reads a partition's history queue to its end, if it has one, and then its live queue.

    Each worker subscribes with a random priority, which spreads partitions over the workers.
    RabbitMQ moves a partition to a higher priority only when its owner has acked all that it holds,
    so the order is kept.
    """

    def __init__(self, session: ConsumerSession, shared: OrderedQueueState, number: int) -> None:
        super().__init__(session, shared.spec.name)
        self._shared = shared
        self._lanes = shared.lanes
        self._live = layout.partition(shared.spec.name, number)
        self._history = layout.history(shared.spec.name, number)
        self._in_history = self._history_ended = self._history_deleted = False
        self._priority = secrets.randbelow(2**30)
        self._is_subscribed = False
        self._received_at = 0.0
        self._awaiting_notes: list[Incoming] = []
        """A redelivered message and all that follow it wait here until handover notes are read."""
        self._requeue_counts: dict[int, int] = {}
        """The delivery count of each redelivered message, by delivery tag."""
        self._unwritten_notes: list[HandoverNote] = []

    def has_work(self, by: float) -> bool:
        return bool(self._awaiting_notes) or self._lanes.has_work(self, by)

    def unblocked_queues(self, by: float) -> list[str]:
        """The RabbitMQ queues whose ready messages could be handled by that time.

        There are none if later retries, and the messages behind them, block the whole partition.
        """
        held = len(self._lanes.entries(self))
        if held and not self.has_work(by) and (held >= PREFETCH or self._in_history):
            return []
        return [self._history, self._live] if self._has_history() else [self._live]

    def ack(self, entry: LaneEntry["PartitionReader"]) -> None:
        if self._channel is not None and not entry.revoked:
            self._channel.ack(entry.position)
            self._requeue_counts.pop(entry.position, None)
        self._lanes.remove(entry)
        if self._history_ended or not self._shared.wanted:
            self.wake()

    def dead_letter(self, entry: LaneEntry["PartitionReader"], dead: Dead) -> None:
        """Store the dead letter. Only then ack the original and let its key go on."""

        def unblock_key() -> None:
            self.ack(entry)
            self._session.listener.wake()

        if self._channel is not None:
            self._session.republish(route_dead(dead, self._shared.spec), self._channel, unblock_key)

    async def _reconcile(self) -> None:
        if self._unwritten_notes:
            notes, self._unwritten_notes = self._unwritten_notes, []
            await self._shared.handovers.write(notes)
        if self._history_deleted:
            await self._record_caught_up()
            self._history_deleted = False
        await self._admit_with_notes()
        channel = self._channel
        if not self._shared.wanted:
            if channel is not None and not self._lanes.is_busy(self):
                await self._hand_over(channel)
        elif channel is None or not self._is_subscribed:
            self._in_history = self._has_history()
            await self._subscribe(await self._open_channel())
        elif self._history_ended and not self._lanes.entries(self):
            # Deleting the history queue cancels every worker's consumer, including ours. That moves
            # them all on to the live queue.
            await self._shared.connector.call("queue_delete", self._history)
        elif await self._is_outranked():
            await self._hand_over(channel)

    @property
    def _current_queue(self) -> str:
        return self._history if self._in_history else self._live

    def _has_history(self) -> bool:
        return self._history in self._shared.catalog.contents.histories

    async def _record_caught_up(self) -> None:
        catalog, history = self._shared.catalog, self._history
        known = await catalog.read()
        if history in known.histories and await self._shared.connector.find_queue(history) is None:
            await catalog.record([CatalogChange(layout.VERSION, caught_up=history)])

    async def _subscribe(self, channel: Channel) -> None:
        await channel.consume(self._current_queue, PREFETCH, self._receive, priority=self._priority)
        self._is_subscribed = channel is self._channel

    def _receive(self, message: Incoming) -> None:
        self._received_at = time.monotonic()
        if message.method.redelivered or self._awaiting_notes:
            self._awaiting_notes.append(message)
            self.wake()
        else:
            self._admit(message)

    async def _admit_with_notes(self) -> None:
        while arrivals := self._awaiting_notes:
            count = len(arrivals)
            if any(message.method.redelivered for message in arrivals):
                await self._shared.handovers.catch_up()
            # If the channel was lost during the wait, the list has been emptied.
            for message in arrivals[:count]:
                self._admit(message)
            del arrivals[:count]

    def _admit(self, message: Incoming) -> None:
        """Add a message to its lane, with its counters restored from any handover note."""
        if self._in_history and is_marker(message):
            self._history_ended = True
            self.wake()
            return
        delivery = to_delivery(message, self._shared.spec)
        tag, due = message.method.delivery_tag, 0.0
        if message.method.redelivered:
            returns = self._requeue_counts[tag] = times_requeued(message)
            if note := self._shared.handovers.find(delivery.envelope.id):
                new_crashes = max(returns - note.returns, 0)
                delivery.attempt, delivery.crashes = note.attempt, note.crashes + new_crashes
                delivery.redelivered = note.redelivered or bool(new_crashes)
                due = note.due and time.monotonic() + note.due - time.time()
        self._lanes.add(self, tag, delivery, due)
        self._session.listener.wake()

    async def _is_outranked(self) -> bool:
        """Whether a worker with a higher priority is waiting for us to ack what we hold.

        A key's retries could keep it waiting for hours, and meanwhile the partition delivers
        nothing.
        """
        entries = self._lanes.entries(self)
        if (
            time.monotonic() - self._received_at < _QUIET_TIME
            or len(entries) >= PREFETCH
            or not any(entry.due for entry in entries)
        ):
            return False
        asked_at = self._received_at = time.monotonic()
        if not await self._shared.connector.count_ready(self._current_queue):
            return False
        await asyncio.sleep(_QUIET_TIME / 10)
        # We have prefetch to spare and the queue has messages. If none came, we are outranked.
        return self._received_at == asked_at

    async def _hand_over(self, channel: Channel) -> None:
        """Write handover notes, then close the channel, which requeues our messages in order."""
        await channel.flush_acks()
        written: list[HandoverNote] = []
        clock_offset = time.time() - time.monotonic()
        # More messages may arrive while notes are written, so repeat until none are new.
        while True:
            await self._admit_with_notes()
            if channel is not self._channel or self._lanes.is_busy(self):
                return
            if (notes := self._notes(clock_offset)) == written:
                break
            await self._shared.handovers.write(written := notes)
        self._lanes.revoke(self)
        self._reset()
        self._close_channel()
        await channel.closed()
        self.wake()

    def _notes(self, clock_offset: float) -> list[HandoverNote]:
        """Notes for the waiting messages, which cannot have caused a crash."""
        return [
            HandoverNote(
                entry.delivery.envelope.id,
                self._requeue_counts.get(entry.position, 0) + 1,
                entry.delivery.attempt,
                entry.delivery.crashes,
                entry.delivery.redelivered,
                entry.due and entry.due + clock_offset,
            )
            for entry in self._lanes.entries(self)
            if entry.state is EntryState.WAITING
        ]

    def _on_queue_deleted(self) -> None:
        if self._in_history:
            self._in_history, self._history_deleted = False, True
        else:
            super()._on_queue_deleted()

    def _on_messages_lost(self) -> None:
        self._unwritten_notes += self._notes(time.time() - time.monotonic())
        lost = self._lanes.revoke(self)
        self._reset()
        if lost:
            self._session.listener.lost(lost)

    def _reset(self) -> None:
        self._is_subscribed = self._history_ended = False
        self._awaiting_notes.clear()
        self._awaiting_notes, self._requeue_counts = [], {}
