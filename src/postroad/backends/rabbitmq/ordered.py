"""Consuming a queue in key order. The readers of all its partitions feed one set of lanes."""

import asyncio
import math
import time
from functools import partial

from postroad.backends.rabbitmq.channel import Channel, Incoming
from postroad.backends.rabbitmq.codec import due_of, to_envelope
from postroad.backends.rabbitmq.partition import PREFETCH, OrderedQueueState, PartitionReader
from postroad.backends.rabbitmq.reader import IDLE_TIMEOUT, ConsumerSession, QueueReader
from postroad.backends.rabbitmq.router import route
from postroad.core.envelope import Delivery
from postroad.core.outcomes import Dead, Outcome
from postroad.ports.broker import Credit


class OrderedQueue:
    """Hands the worker the next message of each key, and passes outcomes to their partitions."""

    def __init__(self, session: ConsumerSession, shared: OrderedQueueState) -> None:
        self._session = session
        self._shared = shared
        self._lanes = shared.lanes
        self._requested_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        numbers = range(shared.spec.partitions)
        self._partitions = [PartitionReader(session, shared, number) for number in numbers]
        self.readers = [*self._partitions, _ForeignMessageReader(session, shared)]

    def take(self, credit: Credit) -> list[Delivery]:
        self._requested_at = time.monotonic()
        if not self._shared.wanted:
            self._shared.wanted = True
            self._wake_readers()
        taken = self._lanes.take(credit.count, credit.bytes, time.monotonic())
        self._set_timer()
        return taken

    def settle(self, outcome: Outcome) -> None:
        entry = self._lanes.settle(outcome, time.monotonic())
        if entry is None:
            self._set_timer()
            if not self._shared.wanted:
                outcome.delivery.receipt.partition.wake()
        elif isinstance(outcome, Dead):
            entry.partition.dead_letter(entry, outcome)
        else:
            entry.partition.ack(entry)

    def check_demand(self) -> None:
        """Give up the partitions if the worker has stopped taking their ready messages.

        This also has each owned partition check whether another worker is waiting for it.
        """
        now = time.monotonic()
        owned = [each for each in self._partitions if self._lanes.entries(each)]
        is_idle = now - self._requested_at > IDLE_TIMEOUT
        if (
            is_idle
            and not any(self._lanes.is_busy(each) for each in owned)
            and any(each.has_work(now - IDLE_TIMEOUT) for each in owned)
        ):
            self.stop()
            self._session.listener.wake()
        for partition in owned:
            partition.wake()

    def stop(self) -> None:
        """Hand over each partition once none of its messages is running. `take` resumes."""
        self._shared.wanted = False
        self._wake_readers()

    def has_work(self, by: float) -> bool:
        return any(partition.has_work(by) for partition in self._partitions)

    def unblocked_queues(self, by: float) -> list[str]:
        names = [name for partition in self._partitions for name in partition.unblocked_queues(by)]
        return [self._shared.spec.name, *names]

    def _wake_readers(self) -> None:
        for reader in self.readers:
            reader.wake()

    def _set_timer(self) -> None:
        """Arrange to wake the worker when the earliest retry is due."""
        if (due := self._lanes.next_due) < self._timer_due:
            if self._timer is not None:
                self._timer.cancel()
            delay = max(due - time.monotonic(), 0.001)
            self._timer = asyncio.get_running_loop().call_later(delay, self._on_timer)
            self._timer_due = due

    def _on_timer(self) -> None:
        self._timer_due = math.inf
        self._session.listener.wake()


class _ForeignMessageReader(QueueReader):
    """Moves messages that were published to the queue itself into the partition of their key."""

    def __init__(self, session: ConsumerSession, shared: OrderedQueueState) -> None:
        super().__init__(session, shared.spec.name)
        self._shared = shared
        self._closing = False

    async def _reconcile(self) -> None:
        if self._shared.wanted and self._channel is None:
            channel = await self._open_channel()
            await channel.consume(self._queue, PREFETCH, partial(self._receive, channel))
        elif not self._shared.wanted and self._channel is not None:
            self._closing = True
            await self._session.flush_copies()
            self._close_channel()
            self._closing = False

    def _receive(self, channel: Channel, message: Incoming) -> None:
        # Closing the channel requeues this message and all later ones, in order.
        if self._closing:
            return
        spec = self._shared.spec
        copy = route(to_envelope(message, spec), spec, due_of(message))
        self._session.republish(copy, channel, partial(channel.ack, message.method.delivery_tag))

    def _on_messages_lost(self) -> None:
        """Nothing to forget: the republisher drops the copies from a closed channel."""
