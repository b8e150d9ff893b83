"""Consuming a queue that has no order. Whatever must come again is published anew, then acked.

A nack would be cheaper, but it raises the delivery count, which is how crashes are told.
"""

import time
from collections import deque
from functools import partial

from postroad.backends.rabbitmq.appetite import Appetite, is_far_off
from postroad.backends.rabbitmq.channel import Channel, Incoming
from postroad.backends.rabbitmq.codec import due_of, progress_headers, to_delivery
from postroad.backends.rabbitmq.courier import Consignment, consign, consign_dead
from postroad.backends.rabbitmq.reader import PATIENCE, Reader, Session
from postroad.core.envelope import Delivery
from postroad.core.errors import Unavailable
from postroad.core.outcomes import Ack, Dead, Outcome, RetryLater
from postroad.ports.broker import ConsumerSpec, Credit

_MOST_STRANDED = 5_000
"""Copies that may wait for a blocked broker before consuming waits too."""


class PlainQueue(Reader):
    """A receipt is the delivery tag, which counts for as long as its delivery is in `_out`."""

    def __init__(self, session: Session, source: ConsumerSpec) -> None:
        super().__init__(session, source.spec.name)
        self._spec = source.spec
        self.ack_first = source.ack_first
        self._appetite = Appetite()
        self._wanted = False
        self._consumer: str | None = None
        self._prefetch = 0
        self._buffer: deque[Delivery] = deque()
        self._out: set[Delivery] = set()
        self._acked_out = 0
        """With the worker too, but acked on receipt."""
        self._forwarding = 0
        self._made_up_for = 0
        self.readers = [self]

    def take(self, demand: Credit) -> list[Delivery]:
        self._appetite.note_demand(demand, len(self._out) + self._acked_out)
        # It grows at once, but shrinks only when tended, so that it cannot swing with each call.
        if not self._wanted or (self._consumer and self._prefetch_wanted() >= 2 * self._prefetch):
            self._wanted = True
            self.poke()
        taken: list[Delivery] = []
        room = demand.bytes
        while self._buffer and len(taken) < demand.count and room > 0:
            taken.append(self._buffer.popleft())
            room -= len(taken[-1].envelope.body)
        self._out.update(taken)
        return taken

    async def take_and_ack(self, demand: Credit) -> list[Delivery]:
        """They may run only once the broker has read their acks, or they could run twice."""
        taken = self.take(demand)
        if taken and (channel := self._channel):
            self._out.clear()
            for delivery in taken:
                channel.ack(delivery.receipt)
                delivery.receipt, delivery.crashes = None, 0
            try:
                await channel.ping()
            except Unavailable:
                return []
        self._acked_out += len(taken)
        return taken

    def settle(self, outcome: Outcome) -> None:
        delivery = outcome.delivery
        if delivery in self._out and self._channel is not None:
            self._out.remove(delivery)
            if isinstance(outcome, Ack):
                self._channel.ack(delivery.receipt)
            else:
                self._replace(delivery, self._successor(outcome))
        elif delivery.receipt is None:
            self._acked_out -= 1
            if not isinstance(outcome, Ack):
                self._session.relay.forward(self._successor(outcome))

    def tend(self) -> None:
        """Called now and then: notice what no event announces."""
        undemanded = time.monotonic() - self._appetite.demanded_at > PATIENCE
        # A new consumer's prefetch ignores what the old one holds, so up to as many again are due.
        allowance = len(self._out) + self._acked_out if undemanded else 2 * self._prefetch
        if len(self._buffer) > allowance and not self._session.relay.is_held_up:
            self.stop()
            self._session.listener.wake()
        elif self._consumer and self._needs_new_consumer():
            self.poke()

    def stop(self) -> None:
        """Give back what is buffered, and fetch nothing until the next demand."""
        self._wanted = False
        self.poke()

    def has_work(self, _: float) -> bool:
        return bool(self._buffer or self._out)

    def queues_that_flow(self, _: float) -> list[str]:
        return [self._spec.name]

    async def _adjust(self) -> None:
        if self._channel and self._consumer and (not self._wanted or self._needs_new_consumer()):
            consumer, self._consumer = self._consumer, None
            await self._channel.cancel_at_rest(consumer, self._queue, self._prefetch)
        keep = self._prefetch_wanted() if self._wanted else 0
        while len(self._buffer) > keep and not (self._wanted and self._session.relay.is_held_up):
            self._give_back(self._buffer.pop() if keep else self._buffer.popleft())
        if self._wanted and self._consumer is None:
            channel = await self._open_channel()
            self._prefetch, self._made_up_for = self._prefetch_wanted(), self._forwarding
            consumer = await channel.consume(self._queue, self._prefetch, self._receive)
            self._consumer = consumer if channel is self._channel else None

    def _prefetch_wanted(self) -> int:
        return self._appetite.within_bytes(self._appetite.depth)

    def _needs_new_consumer(self) -> bool:
        # Originals whose copies cannot be stored stay unacked, and use up the prefetch.
        stranded = self._forwarding - self._made_up_for
        if stranded * 2 >= self._prefetch and self._session.relay.is_held_up:
            return self._forwarding < self._appetite.within_bytes(_MOST_STRANDED)
        return is_far_off(self._prefetch, self._prefetch_wanted())

    def _receive(self, message: Incoming) -> None:
        delivery = to_delivery(message, self._spec)
        delivery.receipt = message.method.delivery_tag
        due = due_of(message)
        if due is not None and due > time.time():
            self._give_back(delivery, due)
            return
        self._appetite.note_size(len(message.body))
        if not self._buffer:
            self._session.listener.wake()
        self._buffer.append(delivery)

    def _successor(self, outcome: Outcome) -> Consignment:
        assert not isinstance(outcome, Ack)
        if isinstance(outcome, Dead):
            return consign_dead(outcome, self._spec)
        delivery = outcome.delivery
        if isinstance(outcome, RetryLater):
            headers = progress_headers(delivery.attempt + 1, 0, redelivered=False)
        else:
            headers = progress_headers(delivery.attempt, delivery.crashes, redelivered=True)
        return consign(delivery.envelope, self._spec, time.time() + outcome.delay, headers)

    def _give_back(self, delivery: Delivery, due: float | None = None) -> None:
        headers = progress_headers(delivery.attempt, delivery.crashes, delivery.redelivered)
        self._replace(delivery, consign(delivery.envelope, self._spec, due, headers))

    def _replace(self, delivery: Delivery, copy: Consignment) -> None:
        if channel := self._channel:
            self._forwarding += 1
            self._session.relay.forward(copy, channel, partial(self._retire, channel, delivery))

    def _retire(self, channel: Channel, original: Delivery) -> None:
        if channel is self._channel:
            channel.ack(original.receipt)
            self._forwarding -= 1
            self._made_up_for = min(self._made_up_for, self._forwarding)

    def _forget_messages(self) -> None:
        lost, self._out = list(self._out), set()
        self._buffer.clear()
        self._consumer, self._forwarding = None, 0
        if lost:
            self._session.listener.lost(lost)
