"""Owning one partition of an ordered queue, as its single active consumer."""

import asyncio
import secrets
import time
from typing import TYPE_CHECKING

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.channel import Channel, Incoming
from postroad.backends.rabbitmq.codec import is_mark, times_returned, to_delivery
from postroad.backends.rabbitmq.courier import consign_dead
from postroad.backends.rabbitmq.handovers import Note
from postroad.backends.rabbitmq.reader import Reader, Session
from postroad.backends.shared.lanes import EntryState, LaneEntry
from postroad.core.outcomes import Dead

if TYPE_CHECKING:
    from postroad.backends.rabbitmq.ordered import OrderedQueue

PREFETCH = 64
"""The same for every owner, in every release. RabbitMQ puts what an owner leaves behind what is
left of the last one's, so each must take all of that at once."""
_QUIET = 2.0


class Partition(Reader):
    """Reads its history queue until that is worked off, and then its live one.

    Every worker subscribes with a priority drawn at random, so partitions spread. The broker moves
    one to a higher priority only when its owner has acked all that it holds, which keeps the order.
    """

    def __init__(self, session: Session, owner: "OrderedQueue", number: int) -> None:
        super().__init__(session, owner.spec.name)
        self._owner = owner
        self._lanes = owner.lanes
        self._live = layout.partition(owner.spec.name, number)
        self._history = layout.history(owner.spec.name, number)
        self._in_history = self._history_ended = self._history_gone = False
        self._rank = secrets.randbelow(2**30)
        self._is_subscribed = False
        self._heard_at = 0.0
        self._unsorted: list[Incoming] = []
        """Arrivals from a redelivered one on, until the last owner's notes have been read."""
        self._returns: dict[int, int] = {}
        self._unwritten: list[Note] = []

    def has_work(self, by: float) -> bool:
        return bool(self._unsorted) or self._lanes.has_work(self, by)

    def queues_that_flow(self, by: float) -> list[str]:
        """None while far retries and their keys' later messages hold the partition up."""
        held = len(self._lanes.entries(self))
        if held and not self.has_work(by) and (held >= PREFETCH or self._in_history):
            return []
        return [self._history, self._live] if self._reads_history() else [self._live]

    def ack(self, place: LaneEntry["Partition"]) -> None:
        if self._channel is not None and not place.revoked:
            self._channel.ack(place.position)
            self._returns.pop(place.position, None)
        self._lanes.remove(place)
        if self._history_ended or not self._owner.wanted:
            self.poke()

    def bury(self, place: LaneEntry["Partition"], dead: Dead) -> None:
        def free_key() -> None:
            self.ack(place)
            self._session.listener.wake()

        self._session.relay.forward(consign_dead(dead, self._owner.spec), self._channel, free_key)

    async def _adjust(self) -> None:
        if self._unwritten:
            notes, self._unwritten = self._unwritten, []
            await self._owner.handovers.write(notes)
        if self._history_gone:
            await self._owner.note_caught_up(self._history)
            self._history_gone = False
        await self._sort_arrivals()
        channel = self._channel
        if not self._owner.wanted:
            if channel is not None and not self._lanes.is_busy(self):
                await self._hand_over(channel)
        elif channel is None or not self._is_subscribed:
            self._in_history = self._reads_history()
            await self._subscribe(await self._open_channel())
        elif self._history_ended and not self._lanes.entries(self):
            # Which cancels every worker's consumer, ours too, and so moves them all on.
            await self._owner.line.ask("queue_delete", self._history)
        elif await self._is_outranked():
            await self._hand_over(channel)

    @property
    def _source(self) -> str:
        return self._history if self._in_history else self._live

    def _reads_history(self) -> bool:
        return self._history in self._owner.catalog.contents.histories

    async def _subscribe(self, channel: Channel) -> None:
        await channel.consume(self._source, PREFETCH, self._receive, priority=self._rank)
        self._is_subscribed = channel is self._channel

    def _receive(self, message: Incoming) -> None:
        self._heard_at = time.monotonic()
        if message.method.redelivered or self._unsorted:
            self._unsorted.append(message)
            self.poke()
        else:
            self._admit(message)

    async def _sort_arrivals(self) -> None:
        while arrivals := self._unsorted:
            count = len(arrivals)
            if any(message.method.redelivered for message in arrivals):
                await self._owner.handovers.catch_up()
            for message in arrivals[:count]:  # None, if the channel was lost meanwhile.
                self._admit(message)
            del arrivals[:count]

    def _admit(self, message: Incoming) -> None:
        if self._in_history and is_mark(message):
            self._history_ended = True
            self.poke()
            return
        delivery = to_delivery(message, self._owner.spec)
        tag, due = message.method.delivery_tag, 0.0
        if message.method.redelivered:
            returns = self._returns[tag] = times_returned(message)
            if note := self._owner.handovers.find(delivery.envelope.id):
                unexplained = max(returns - note.returns, 0)
                delivery.attempt, delivery.crashes = note.attempt, note.crashes + unexplained
                delivery.redelivered = note.redelivered or bool(unexplained)
                due = note.due and time.monotonic() + note.due - time.time()
        self._lanes.add(self, tag, delivery, due)
        self._session.listener.wake()

    async def _is_outranked(self) -> bool:
        """Whether a newcomer waits for our acks, which a key's retries could put off for hours."""
        places = self._lanes.entries(self)
        if (
            time.monotonic() - self._heard_at < _QUIET
            or len(places) >= PREFETCH
            or not any(place.due for place in places)
        ):
            return False
        asked_at = self._heard_at = time.monotonic()
        if not await self._owner.line.ready_in(self._source):
            return False
        await asyncio.sleep(_QUIET / 10)
        return self._heard_at == asked_at  # There is room and there are messages, but none came.

    async def _hand_over(self, channel: Channel) -> None:
        """Leave notes, then close the channel, which gives back all that we hold in order."""
        await channel.let_acks_land()
        written: list[Note] = []
        clock_offset = time.time() - time.monotonic()
        while True:  # More may arrive while notes are written.
            await self._sort_arrivals()
            if channel is not self._channel or self._lanes.is_busy(self):
                return
            if (notes := self._notes(clock_offset)) == written:
                break
            await self._owner.handovers.write(written := notes)
        self._lanes.revoke(self)
        self._reset()
        self._close_channel()
        await channel.closed()
        self.poke()

    def _notes(self, clock_offset: float) -> list[Note]:
        """For all that is not with the worker, and so cannot be to blame for anything."""
        return [
            Note(
                place.delivery.envelope.id,
                self._returns.get(place.position, 0) + 1,
                place.delivery.attempt,
                place.delivery.crashes,
                place.delivery.redelivered,
                place.due and place.due + clock_offset,
            )
            for place in self._lanes.entries(self)
            if place.state is EntryState.WAITING
        ]

    def _note_deleted(self) -> None:
        if self._in_history:
            self._in_history, self._history_gone = False, True
        else:
            super()._note_deleted()

    def _forget_messages(self) -> None:
        self._unwritten += self._notes(time.time() - time.monotonic())
        lost = self._lanes.revoke(self)
        self._reset()
        if lost:
            self._session.listener.lost(lost)

    def _reset(self) -> None:
        self._is_subscribed = self._history_ended = False
        self._unsorted.clear()
        self._unsorted, self._returns = [], {}
