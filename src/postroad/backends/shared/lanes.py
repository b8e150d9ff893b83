"""Key order on owned partitions: a lane per key, of which only the head is ever delivered.

The broker gives each partition to one worker, in order. Everything here is in that worker's memory
and still unacknowledged, so whoever owns the partition next resumes each key where it stood.
"""

import heapq
import math
from collections import deque
from collections.abc import Collection, Hashable
from enum import Enum, auto
from itertools import count
from typing import Generic, TypeVar

from msgspec.structs import replace

from postroad.core.envelope import Delivery
from postroad.core.outcomes import Outcome, Release, RetryLater

P = TypeVar("P", bound=Hashable)


class State(Enum):
    WAITING = auto()
    """For its turn, its time, or a demand."""
    OUT = auto()
    """With the worker, whose outcome is still to come."""
    LEAVING = auto()
    """Acked or given up, but keeps its key waiting until the backend vacates it."""
    GONE = auto()


class Place(Generic[P]):
    """A message's place in its lane, and the receipt of its deliveries."""

    __slots__ = ("delivery", "due", "lane", "partition", "position", "revoked", "state")

    def __init__(
        self, partition: P, position: int, delivery: Delivery, due: float, key: str | None
    ) -> None:
        self.partition = partition
        self.position = position
        self.delivery = delivery
        self.due = due
        self.lane: Hashable = (partition, position) if key is None else key
        self.state = State.WAITING
        self.revoked = False


class Lanes(Generic[P]):
    """One queue's lanes. Times are the caller's, on any one clock."""

    def __init__(self, *, keyed: bool = True) -> None:
        """Unless they are `keyed`, each message has a lane to itself."""
        self._keyed = keyed
        self._lanes: dict[Hashable, deque[Place[P]]] = {}
        self._partitions: dict[P, dict[int, Place[P]]] = {}
        self._ready: deque[Place[P]] = deque()
        self._sleeping: list[tuple[float, int, Place[P]]] = []
        self._tiebreak = count()

    @property
    def next_due(self) -> float:
        """When a head that waits for its time may be taken."""
        return self._sleeping[0][0] if self._sleeping else math.inf

    def add(self, partition: P, position: int, delivery: Delivery, due: float = 0) -> None:
        """Call in each partition's order. `position` is the broker's tag or offset."""
        key = delivery.envelope.key if self._keyed else None
        place = delivery.receipt = Place(partition, position, delivery, due, key)
        self._partitions.setdefault(partition, {})[position] = place
        lane = self._lanes.setdefault(place.lane, deque())
        lane.append(place)
        if len(lane) == 1:
            self._schedule(place)

    def take(self, most: int, room: int, now: float) -> list[Delivery]:
        """Heads that are due, until there are `most` or their bodies have used up the room."""
        while self.next_due <= now:
            self._ready.append(heapq.heappop(self._sleeping)[2])
        taken: list[Delivery] = []
        while self._ready and len(taken) < most and room > 0:
            place = self._ready.popleft()
            if place.state is State.WAITING:
                place.state = State.OUT
                taken.append(place.delivery)
                room -= len(place.delivery.envelope.body)
        return taken

    def settle(self, outcome: Outcome, now: float) -> Place[P] | None:
        """Return the place if the backend must now ack or bury its message, and `vacate` it."""
        delivery = outcome.delivery
        place: Place[P] = delivery.receipt
        if place.state is not State.OUT or place.delivery is not delivery:
            return None
        if place.revoked:
            self.vacate(place)
            return None
        if isinstance(outcome, RetryLater):
            attempt = delivery.attempt + 1
            place.delivery = replace(delivery, attempt=attempt, crashes=0, redelivered=False)
        elif isinstance(outcome, Release):
            place.delivery = replace(delivery, redelivered=True)
        else:
            place.state = State.LEAVING
            return place
        self.put_back(place, now + outcome.delay)
        return None

    def put_back(self, place: Place[P], due: float) -> None:
        """Have a head that was taken wait again."""
        place.state, place.due = State.WAITING, due
        self._schedule(place)

    def vacate(self, place: Place[P]) -> None:
        """Let the key go on to its next message."""
        if place.state is State.GONE:
            return
        place.state = State.GONE
        # Deliveries are not tracked by the garbage collector, so this cycle would never be freed.
        del place.delivery
        if not place.revoked:
            del self._partitions[place.partition][place.position]
        lane = self._lanes[place.lane]
        was_head = lane[0] is place
        lane.remove(place)
        if not lane:
            del self._lanes[place.lane]
        elif was_head:
            self._schedule(lane[0])

    def revoke(self, partition: P) -> list[Delivery]:
        """Forget a partition, and return its deliveries that are out.

        Each of those holds its key until its outcome, in case the partition comes back before then.
        """
        out = []
        for place in self._partitions.pop(partition, {}).values():
            place.revoked = True
            if place.state is State.OUT:
                out.append(place.delivery)
            else:
                self.vacate(place)
        self._sleeping = [entry for entry in self._sleeping if not entry[2].revoked]
        heapq.heapify(self._sleeping)
        self._ready = deque(place for place in self._ready if not place.revoked)
        return out

    def places(self, partition: P) -> Collection[Place[P]]:
        """All that is held of a partition, in its order."""
        return self._partitions.get(partition, {}).values()

    def is_busy(self, partition: P) -> bool:
        """Whether giving the partition up now could have a message of it run twice."""
        return any(place.state is not State.WAITING for place in self.places(partition))

    def has_work(self, partition: P, by: float) -> bool:
        """Whether any of its lanes moves by then."""
        return self.next_move(partition) <= by

    def next_move(self, partition: P) -> float:
        """When the first of its lanes is due."""
        dues = (self._lanes[place.lane][0].due for place in self.places(partition))
        return min(dues, default=math.inf)

    def _schedule(self, place: Place[P]) -> None:
        if place.due:
            heapq.heappush(self._sleeping, (place.due, next(self._tiebreak), place))
        else:
            self._ready.append(place)
