"""Consuming a queue that has no key order.

To retry or give back a message, the worker publishes a copy and then acks the original. A nack
would be cheaper, but it raises the delivery count, which is how crashes are counted.
"""

import asyncio
import time
from collections import deque
from contextlib import suppress
from functools import partial

from postroad.backends.rabbitmq.channel import Channel, Incoming
from postroad.backends.rabbitmq.codec import due_of, progress_headers, to_delivery
from postroad.backends.rabbitmq.reader import IDLE_TIMEOUT, ConsumerSession, QueueReader
from postroad.backends.rabbitmq.router import RoutedMessage, route, route_dead
from postroad.core.envelope import Delivery
from postroad.core.errors import Unavailable
from postroad.core.outcomes import Ack, Dead, Outcome, RetryLater
from postroad.ports.broker import ConsumerSpec, Credit
from postroad.runtime.loops import SupervisedLoop

_MAX_PENDING_COPIES = 5_000
"""How many copies may wait for a blocked broker before consuming pauses too."""
_SMOOTHING = 0.05
_COUNT_INTERVAL = 0.02


class PrefetchEstimator:
    """Turns a worker's limits on messages and bytes into a prefetch count.

    RabbitMQ can only limit the number of messages, so this tracks their typical size.
    """

    def __init__(self) -> None:
        self.depth = 0
        self.requested_at = 0.0
        self._max_bytes = 0
        self._typical_size = 0.0

    def record_credit(self, credit: Credit, held: int) -> None:
        self.depth = credit.depth
        self.requested_at = time.monotonic()
        self._max_bytes = credit.bytes + int(held * self._typical_size)

    def record_size(self, size: int) -> None:
        # The estimate rises at once and falls slowly, because only an underestimate does harm.
        if size > self._typical_size:
            self._typical_size = size
        else:
            self._typical_size += (size - self._typical_size) * _SMOOTHING

    def within_bytes(self, count: int) -> int:
        """Reduce `count` to the number of typical messages that fit the byte limit."""
        return max(1, min(count, int(self._max_bytes / max(self._typical_size, 1))))


class BacklogCheck:
    """Tells whether a queue has messages that RabbitMQ has yet to push to a worker."""

    def __init__(self, session: ConsumerSession, queue: str) -> None:
        self._connector = session.connector
        self._queue = queue
        self.has_backlog = True
        self.is_stale = True
        self.loop = SupervisedLoop(f"Counting the messages in {queue}", self._count)

    def latest(self) -> bool:
        """The last answer. If it may be out of date, a new one is fetched in the background."""
        if self.is_stale or self.has_backlog:
            self.loop.wake()
        return self.has_backlog

    async def _count(self) -> None:
        self.is_stale = False
        if self._connector.is_open:
            with suppress(Unavailable):  # The session reports a lost connection.
                self.has_backlog = await self._connector.count_ready(self._queue) > 0
        await asyncio.sleep(_COUNT_INTERVAL)


class UnorderedQueue(QueueReader):
    """Buffers prefetched messages, hands them to the worker, and settles their outcomes.

    A delivery's receipt is its delivery tag, which is valid while the delivery is in `_delivered`.
    """

    def __init__(self, session: ConsumerSession, source: ConsumerSpec) -> None:
        super().__init__(session, source.spec.name)
        self._spec = source.spec
        self.ack_first = source.ack_first
        self._estimator = PrefetchEstimator()
        self._backlog = BacklogCheck(session, source.spec.name)
        self._wanted = False
        """Whether the worker is asking for messages from this queue."""
        self._consumer: str | None = None
        self._prefetch = 0
        self._buffer: deque[Delivery] = deque()
        self._delivered: set[Delivery] = set()
        self._delivered_acked = 0
        """How many messages the worker has that are already acked, because of `ack="before"`."""
        self._pending_copies = 0
        """How many originals are unacked because their copies are not stored yet."""
        self._inherited_copies = 0
        """How many of those predate the current consumer, and so do not use up its prefetch."""
        self.readers = [self]

    @property
    def _in_flight(self) -> int:
        return len(self._delivered) + self._delivered_acked

    def take(self, credit: Credit) -> list[Delivery]:
        self._estimator.record_credit(credit, self._in_flight)
        # The prefetch count grows at once. It shrinks only in `check_demand`, so that it does not
        # swing with every call.
        if not self._wanted or (self._consumer and self._target_prefetch() >= 2 * self._prefetch):
            self._wanted = True
            self.wake()
        taken: list[Delivery] = []
        bytes_left = credit.bytes
        while self._buffer and len(taken) < credit.count and bytes_left > 0:
            taken.append(self._buffer.popleft())
            bytes_left -= len(taken[-1].envelope.body)
        self._delivered.update(taken)
        return taken

    def has_more(self) -> bool:
        return bool(self._buffer) or self._backlog.latest()

    def cancel(self) -> None:
        self._backlog.loop.cancel()
        super().cancel()

    async def take_and_ack(self, credit: Credit) -> list[Delivery]:
        """Take messages for a handler with `ack="before"`.

        They are returned only once the broker has read their acks. Otherwise they could run twice.
        """
        taken = self.take(credit)
        if taken and (channel := self._channel):
            self._delivered.clear()
            for delivery in taken:
                channel.ack(delivery.receipt)
                delivery.receipt, delivery.crashes = None, 0
            try:
                await channel.ping()
            except Unavailable:
                return []
        self._delivered_acked += len(taken)
        return taken

    def settle(self, outcome: Outcome) -> None:
        delivery = outcome.delivery
        if delivery in self._delivered and self._channel is not None:
            self._delivered.remove(delivery)
            if isinstance(outcome, Ack):
                self._channel.ack(delivery.receipt)
            else:
                self._replace(delivery, self._copy_for(outcome))
        elif delivery.receipt is None:
            self._delivered_acked -= 1
            if not isinstance(outcome, Ack):
                self._session.republisher.publish(self._copy_for(outcome))

    def check_demand(self) -> None:
        """Give back messages that the worker is not taking, or correct the prefetch count."""
        is_idle = time.monotonic() - self._estimator.requested_at > IDLE_TIMEOUT
        # A new consumer's prefetch does not count what the old one still holds, so the buffer can
        # reach twice the prefetch count.
        max_buffered = self._in_flight if is_idle else 2 * self._prefetch
        if len(self._buffer) > max_buffered and not self._session.cannot_republish:
            self.stop()
            self._session.listener.wake()
        elif self._consumer and self._needs_new_consumer():
            self.wake()

    def stop(self) -> None:
        """Give back the buffered messages, and fetch no more until the next `take`."""
        self._backlog.has_backlog = True
        self._wanted = False
        self.wake()

    def has_work(self, _: float) -> bool:
        return bool(self._buffer or self._delivered)

    def unblocked_queues(self, _: float) -> list[str]:
        return [self._spec.name]

    async def _reconcile(self) -> None:
        if self._channel and self._consumer and (not self._wanted or self._needs_new_consumer()):
            consumer, self._consumer = self._consumer, None
            await self._channel.cancel_when_quiet(consumer, self._queue, self._prefetch)
        keep = self._target_prefetch() if self._wanted else 0
        while len(self._buffer) > keep and not (self._wanted and self._session.cannot_republish):
            self._give_back(self._buffer.pop() if keep else self._buffer.popleft())
        if self._wanted and self._consumer is None:
            channel = await self._open_channel()
            self._prefetch = self._target_prefetch()
            self._inherited_copies = self._pending_copies
            consumer = await channel.consume(self._queue, self._prefetch, self._receive)
            self._consumer = consumer if channel is self._channel else None

    def _target_prefetch(self) -> int:
        return self._estimator.within_bytes(self._estimator.depth)

    def _needs_new_consumer(self) -> bool:
        # Originals whose copies cannot be stored stay unacked and use up the prefetch. A new
        # consumer starts with a fresh allowance.
        occupied = self._pending_copies - self._inherited_copies
        if occupied * 2 >= self._prefetch and self._session.cannot_republish:
            return self._pending_copies < self._estimator.within_bytes(_MAX_PENDING_COPIES)
        wanted = self._target_prefetch()
        # Jobs that wait at a gate can fill the prefetch for a long time, so it must grow at once.
        # If the byte limit is what caps it, only a large step is taken, because a new consumer's
        # messages come on top of those that are held already.
        if wanted > self._in_flight >= self._prefetch:
            return wanted == self._estimator.depth or wanted >= 1.5 * self._prefetch
        # Changing the prefetch count takes a new consumer, so small changes are not worth it.
        return wanted >= 2 * self._prefetch or self._prefetch >= 2 * wanted

    def _receive(self, message: Incoming) -> None:
        delivery = to_delivery(message, self._spec)
        delivery.receipt = message.method.delivery_tag
        due = due_of(message)
        if due is not None and due > time.time():
            self._give_back(delivery, due)
            return
        self._backlog.is_stale = True
        self._estimator.record_size(len(message.body))
        if not self._buffer:
            self._session.listener.wake()
        self._buffer.append(delivery)

    def _copy_for(self, outcome: Outcome) -> RoutedMessage:
        """The retry, released message or dead letter that takes the original's place."""
        assert not isinstance(outcome, Ack)
        if isinstance(outcome, Dead):
            return route_dead(outcome, self._spec)
        delivery = outcome.delivery
        if isinstance(outcome, RetryLater):
            headers = progress_headers(outcome.next_attempt, 0, redelivered=False)
        else:
            headers = progress_headers(delivery.attempt, delivery.crashes, redelivered=True)
        return route(delivery.envelope, self._spec, time.time() + outcome.delay, headers)

    def _give_back(self, delivery: Delivery, due: float | None = None) -> None:
        headers = progress_headers(delivery.attempt, delivery.crashes, delivery.redelivered)
        self._replace(delivery, route(delivery.envelope, self._spec, due, headers))

    def _replace(self, delivery: Delivery, copy: RoutedMessage) -> None:
        """Publish the copy, and ack the original once the copy is stored."""
        if channel := self._channel:
            self._pending_copies += 1
            self._session.republish(copy, channel, partial(self._ack_original, channel, delivery))

    def _ack_original(self, channel: Channel, original: Delivery) -> None:
        if channel is self._channel:
            channel.ack(original.receipt)
            self._pending_copies -= 1
            self._inherited_copies = min(self._inherited_copies, self._pending_copies)

    def _on_messages_lost(self) -> None:
        lost, self._delivered = list(self._delivered), set()
        self._buffer.clear()
        self._consumer, self._pending_copies = None, 0
        if lost:
            self._session.listener.lost(lost)
