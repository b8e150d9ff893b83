"""Key order for brokers that give each partition to one worker at a time (RabbitMQ and Kafka).

A lane is the line of messages that share a key. Only the first message of a lane, its head, is ever
delivered, so different keys run side by side while each key runs in order.

Lanes live in the worker's memory, and every message in them is still unacknowledged. So the next
owner of a partition resumes each key where it stood.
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


class EntryState(Enum):
    """How far a message has come since it was added to its lane."""

    WAITING = auto()
    """It waits for its turn, for its due time, or for the worker to fetch it."""
    DELIVERED = auto()
    """The worker has it, and has not reported an outcome yet."""
    SETTLING = auto()
    """It is being acked or dead-lettered. Its key waits until the backend removes it."""
    REMOVED = auto()


class LaneEntry(Generic[P]):
    """One message in a lane. The entry is also the receipt of that message's deliveries."""

    __slots__ = ("delivery", "due", "key", "partition", "position", "revoked", "state")

    def __init__(
        self, partition: P, position: int, delivery: Delivery, due: float, key: str | None
    ) -> None:
        self.partition = partition
        self.position = position
        self.delivery = delivery
        self.due = due
        self.key = key
        """None if the message waits for no other, and so needs no lane."""
        self.state = EntryState.WAITING
        self.revoked = False


class Lanes(Generic[P]):
    """The lanes of one queue. The caller passes in all times, and may use any one clock."""

    def __init__(self, *, keyed: bool = True) -> None:
        """With `keyed=False`, keys are ignored and no message waits for another."""
        self._keyed = keyed
        self._lanes: dict[str, deque[LaneEntry[P]]] = {}
        self._partitions: dict[P, dict[int, LaneEntry[P]]] = {}
        self._ready: deque[LaneEntry[P]] = deque()
        self._delayed: list[tuple[float, int, LaneEntry[P]]] = []
        self._tiebreak = count()

    @property
    def next_due(self) -> float:
        """When the earliest delayed head may be taken."""
        return self._delayed[0][0] if self._delayed else math.inf

    def add(self, partition: P, position: int, delivery: Delivery, due: float = 0) -> None:
        """Append a message, in its partition's order. `position` is the broker's tag or offset."""
        key = delivery.envelope.key if self._keyed else None
        entry = delivery.receipt = LaneEntry(partition, position, delivery, due, key)
        self._partitions.setdefault(partition, {})[position] = entry
        if key is not None:
            lane = self._lanes.setdefault(key, deque())
            lane.append(entry)
            if len(lane) > 1:
                return
        self._schedule(entry)

    def take(self, max_count: int, max_bytes: int, now: float) -> list[Delivery]:
        """Deliver heads that are due, and stop as soon as either limit is reached."""
        while self.next_due <= now:
            self._ready.append(heapq.heappop(self._delayed)[2])
        taken: list[Delivery] = []
        while self._ready and len(taken) < max_count and max_bytes > 0:
            entry = self._ready.popleft()
            if entry.state is EntryState.WAITING:
                entry.state = EntryState.DELIVERED
                taken.append(entry.delivery)
                max_bytes -= len(entry.delivery.envelope.body)
        return taken

    def settle(self, outcome: Outcome, now: float) -> LaneEntry[P] | None:
        """Apply an outcome. A retried or released message stays at the head of its lane.

        If an entry is returned, the backend must ack or dead-letter it, and then `remove` it.
        """
        delivery = outcome.delivery
        entry: LaneEntry[P] = delivery.receipt
        if entry.state is not EntryState.DELIVERED or entry.delivery is not delivery:
            return None
        if entry.revoked:
            self.remove(entry)
            return None
        if isinstance(outcome, RetryLater):
            attempt = outcome.next_attempt
            entry.delivery = replace(delivery, attempt=attempt, crashes=0, redelivered=False)
        elif isinstance(outcome, Release):
            entry.delivery = replace(delivery, redelivered=True)
        else:
            entry.state = EntryState.SETTLING
            return entry
        self.put_back(entry, now + outcome.delay)
        return None

    def put_back(self, entry: LaneEntry[P], due: float) -> None:
        """Make a head that was taken wait again, until `due`."""
        entry.state, entry.due = EntryState.WAITING, due
        self._schedule(entry)

    def remove(self, entry: LaneEntry[P]) -> None:
        """Take a message out of its lane, so that its key can go on to the next one."""
        if entry.state is EntryState.REMOVED:
            return
        entry.state = EntryState.REMOVED
        # Deliveries are not tracked by the garbage collector, so this cycle would never be freed.
        del entry.delivery
        if not entry.revoked:
            del self._partitions[entry.partition][entry.position]
        if entry.key is None:
            return
        lane = self._lanes[entry.key]
        was_head = lane[0] is entry
        lane.remove(entry)
        if not lane:
            del self._lanes[entry.key]
        elif was_head:
            self._schedule(lane[0])

    def revoke(self, partition: P) -> list[Delivery]:
        """Forget a partition, and return those of its deliveries that the worker still has.

        Each of them blocks its key until its outcome arrives, in case the partition comes back.
        """
        delivered = []
        for entry in self._partitions.pop(partition, {}).values():
            entry.revoked = True
            if entry.state is EntryState.DELIVERED:
                delivered.append(entry.delivery)
            else:
                self.remove(entry)
        self._delayed = [item for item in self._delayed if not item[2].revoked]
        heapq.heapify(self._delayed)
        self._ready = deque(entry for entry in self._ready if not entry.revoked)
        return delivered

    def entries(self, partition: P) -> Collection[LaneEntry[P]]:
        """Every message that is held from a partition, in the partition's order."""
        return self._partitions.get(partition, {}).values()

    def is_busy(self, partition: P) -> bool:
        """Whether giving up the partition now could make one of its messages run twice."""
        return any(entry.state is not EntryState.WAITING for entry in self.entries(partition))

    def has_work(self, partition: P, by: float) -> bool:
        """Whether the head of any of the partition's lanes is due by that time."""
        return self.next_move(partition) <= by

    def next_move(self, partition: P) -> float:
        """When the earliest head among the partition's lanes is due."""
        earliest = math.inf
        for entry in self.entries(partition):
            head = entry if entry.key is None else self._lanes[entry.key][0]
            earliest = min(earliest, head.due)
            if not earliest:
                break
        return earliest

    def _schedule(self, entry: LaneEntry[P]) -> None:
        if entry.due:
            heapq.heappush(self._delayed, (entry.due, next(self._tiebreak), entry))
        else:
            self._ready.append(entry)
