"""Consuming an ordered queue: its partitions feed one set of lanes."""

import asyncio
import math
import time
from functools import partial

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.catalog import Entry, StoredCatalog
from postroad.backends.rabbitmq.channel import Channel, Incoming
from postroad.backends.rabbitmq.codec import due_of, to_envelope
from postroad.backends.rabbitmq.courier import consign
from postroad.backends.rabbitmq.handovers import Handovers
from postroad.backends.rabbitmq.link import Line
from postroad.backends.rabbitmq.partition import PREFETCH, Partition
from postroad.backends.rabbitmq.reader import PATIENCE, Reader, Session
from postroad.backends.shared.lanes import Lanes
from postroad.core.envelope import Delivery
from postroad.core.outcomes import Dead, Outcome
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Credit


class OrderedQueue:
    def __init__(
        self,
        session: Session,
        spec: QueueSpec,
        line: Line,
        catalog: StoredCatalog,
        handovers: Handovers,
    ) -> None:
        self._session = session
        self.spec = spec
        self.line = line
        self.catalog = catalog
        self.handovers = handovers
        self.lanes: Lanes[Partition] = Lanes()
        self.wanted = False
        self._demanded_at = 0.0
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._partitions = [Partition(session, self, n) for n in range(spec.partitions)]
        self.readers: list[Reader] = [*self._partitions, _Inlet(session, self)]

    def take(self, demand: Credit) -> list[Delivery]:
        self._demanded_at = time.monotonic()
        if not self.wanted:
            self.wanted = True
            self._poke_all()
        taken = self.lanes.take(demand.count, demand.bytes, time.monotonic())
        self._set_alarm()
        return taken

    def settle(self, outcome: Outcome) -> None:
        place = self.lanes.settle(outcome, time.monotonic())
        if place is None:
            self._set_alarm()
            if not self.wanted:
                outcome.delivery.receipt.partition.poke()
        elif isinstance(outcome, Dead):
            place.partition.bury(place, outcome)
        else:
            place.partition.ack(place)

    def tend(self) -> None:
        """Called now and then: notice what no event announces."""
        now = time.monotonic()
        holders = [each for each in self._partitions if self.lanes.entries(each)]
        undemanded = now - self._demanded_at > PATIENCE
        if (
            undemanded
            and not any(self.lanes.is_busy(each) for each in holders)
            and any(each.has_work(now - PATIENCE) for each in holders)
        ):
            self.stop()
            self._session.listener.wake()
        for partition in holders:
            partition.poke()

    def stop(self) -> None:
        """Hand each partition over once nothing of it runs, until the next demand."""
        self.wanted = False
        self._poke_all()

    def has_work(self, by: float) -> bool:
        return any(partition.has_work(by) for partition in self._partitions)

    def queues_that_flow(self, by: float) -> list[str]:
        return [self.spec.name, *(q for p in self._partitions for q in p.queues_that_flow(by))]

    async def note_caught_up(self, history: str) -> None:
        known = await self.catalog.read()
        if history in known.histories and await self.line.look_up(history) is None:
            await self.catalog.record([Entry(layout.VERSION, caught_up=history)])

    def _poke_all(self) -> None:
        for reader in self.readers:
            reader.poke()

    def _set_alarm(self) -> None:
        if (due := self.lanes.next_due) < self._alarm_at:
            if self._alarm is not None:
                self._alarm.cancel()
            delay = max(due - time.monotonic(), 0.001)
            self._alarm = asyncio.get_running_loop().call_later(delay, self._ring)
            self._alarm_at = due

    def _ring(self) -> None:
        self._alarm_at = math.inf
        self._session.listener.wake()


class _Inlet(Reader):
    """Moves what foreign producers put in the queue itself to the partition of its key."""

    def __init__(self, session: Session, owner: OrderedQueue) -> None:
        super().__init__(session, owner.spec.name)
        self._owner = owner
        self._leaving = False

    async def _adjust(self) -> None:
        if self._owner.wanted and self._channel is None:
            channel = await self._open_channel()
            await channel.consume(self._queue, PREFETCH, partial(self._receive, channel))
        elif not self._owner.wanted and self._channel is not None:
            self._leaving = True
            await self._session.relay.finish()
            self._close_channel()
            self._leaving = False

    def _receive(self, channel: Channel, message: Incoming) -> None:
        if self._leaving:  # It goes back at the close, as do all after it.
            return
        spec = self._owner.spec
        copy = consign(to_envelope(message, spec), spec, due_of(message))
        self._session.relay.forward(
            copy, channel, partial(channel.ack, message.method.delivery_tag)
        )

    def _forget_messages(self) -> None:
        """The relay drops the errands of a closed channel."""
