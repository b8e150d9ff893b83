"""One worker's dealings with one partition, while it owns it and after. No I/O happens here.

A record is claimed in the ledger before it is delivered. So whoever owns the partition next knows
what may still be running and with whom, and what was held in a crash.
"""

import math
from collections import deque
from typing import NamedTuple

from postroad.backends.kafka.codec import Arrival
from postroad.backends.kafka.layout import Slot
from postroad.backends.kafka.ledger import WINDOW, Lease, Ledger, Mark
from postroad.backends.shared.lanes import EntryState, LaneEntry, Lanes

_MOST_BYTES = 4 * 2**20
_MOST_UNADMITTED = 1_000


class Claim:
    """Our hold on a record, and the receipt of its delivery."""

    __slots__ = ("arrival", "expires", "mark", "place")

    def __init__(self, place: LaneEntry["Partition"], mark: Mark, expires: float) -> None:
        assert isinstance(place.delivery, Arrival)
        self.place = place
        self.arrival = place.delivery
        self.mark = mark
        """As it was before the claim."""
        self.expires = expires

    @property
    def partition(self) -> "Partition":
        return self.place.partition

    @property
    def is_ours(self) -> bool:
        """As far as the ledger is known. Whether the lease has lasted is for the caller to say."""
        return self.partition.claims.get(self.place.position) is self


class _Unadmitted(NamedTuple):
    offset: int
    arrival: Arrival | None
    """None for a record that is not for this queue, or an offset that has none."""


class Partition:
    def __init__(self, slot: Slot, lanes: Lanes["Partition"], holder: str) -> None:
        self.slot = slot
        self.lanes = lanes
        self._holder = holder
        self.ledger = Ledger(0, 0)
        self.claims: dict[int, Claim] = {}
        self.reading: object | None = None
        """Another value each time that it is opened, and None while it is not ours."""
        self.position = 0
        """The offset to fetch next."""
        self.revision = self.committed = self.reported = 0
        """A count of the ledger's changes, and how far each kind of write has got."""
        self.has_claimed = False
        self.is_throttled = False
        self._unadmitted: deque[_Unadmitted] = deque()
        self._admitted_to = 0
        self._elsewhere: dict[int, Arrival] = {}
        """Records that were read while an earlier owner still held them."""
        self._bytes = 0

    def open(self, ledger: Ledger) -> None:
        """Begin as its owner, from what the last one committed."""
        self.close()
        if ledger.epoch == self.ledger.epoch:
            ledger.take_from(self._holder, self.ledger)
        still_ours = set(ledger.held_by(self._holder))
        self.claims = {at: claim for at, claim in self.claims.items() if at in still_ours}
        self.ledger, self.reading = ledger, object()
        self.position = self._admitted_to = ledger.offset
        self.revision += 1

    def close(self) -> None:
        """What we hold stays ours, and is reported on until it ends."""
        self.lanes.revoke(self)
        self._unadmitted.clear()
        self._elsewhere.clear()
        self.reading, self._bytes, self.is_throttled = None, 0, False

    @property
    def owes_report(self) -> bool:
        is_unsaved = self.revision > max(self.committed, self.reported)
        return self.reading is None and self.has_claimed and is_unsaved

    @property
    def is_shared(self) -> bool:
        """Whether something of it may still be running from before it was opened."""
        return any(
            mark.holder and (offset not in self.claims or self.claims[offset].place.revoked)
            for offset, mark in self.ledger.marks.items()
        )

    def receive(self, offset: int, arrival: Arrival | None) -> None:
        if offset >= self.position:
            self.position = offset + 1
            self._unadmitted.append(_Unadmitted(offset, arrival))
            self._bytes += _size(arrival)

    def admit(self) -> None:
        """Move what has been read into the lanes, as far as the ledger has room."""
        ledger = self.ledger
        for offset in list(self._elsewhere):
            self._place(offset, self._elsewhere.pop(offset))
        while self._unadmitted:
            offset, arrival = self._unadmitted[0]
            if offset > self._admitted_to:
                self._pass_over(range(self._admitted_to, offset))
            if offset >= ledger.frontier:
                if arrival is not None and len(ledger.marks) >= WINDOW:
                    break
                ledger.put(offset, None if arrival is None else Mark())
                ledger.frontier = offset + 1
                self.revision += 1
            self._unadmitted.popleft()
            self._admitted_to = offset + 1
            if arrival is None:
                self._pass_over(range(offset, offset + 1))
            else:
                self._place(offset, arrival)

    def throttle(self) -> None:
        """Stop fetching when much is waiting, and go on when half of that is left."""
        load = max(self._bytes / _MOST_BYTES, len(self._unadmitted) / _MOST_UNADMITTED)
        is_throttled = load >= (0.5 if self.is_throttled else 1)
        self.revision += is_throttled != self.is_throttled
        self.is_throttled = is_throttled

    def claim(self, place: LaneEntry["Partition"], expires: float) -> Claim:
        """It counts once the ledger has been committed."""
        mark = self.ledger.marks[place.position]
        claim = self.claims[place.position] = Claim(place, mark, expires)
        self.ledger.put(place.position, mark._replace(holder=self._holder))
        self.has_claimed = True
        self.revision += 1
        return claim

    def conclude(self, claim: Claim, mark: Mark | None) -> None:
        """End a claim: its record is finished, or waits again with this mark."""
        place = claim.place
        if claim.is_ours:
            del self.claims[place.position]
            self.ledger.put(place.position, mark)
            self.revision += 1
        if mark is not None and not place.revoked:
            self.lanes.put_back(place, mark.due)
        else:
            self._bytes -= 0 if place.revoked else _size(claim.arrival)
            self.lanes.remove(place)

    def has_waiting(self, now: float) -> bool:
        places = self.lanes.entries(self)
        return any(place.state is EntryState.WAITING and place.due <= now for place in places)

    def snapshot(self, lease: Lease) -> Ledger:
        """The ledger, ready to be written."""
        ledger = self.ledger
        ledger.leases = {holder: ledger.leases.get(holder, lease) for holder in ledger.holders()}
        ledger.leases[self._holder] = lease
        is_all_known = len(self.lanes.entries(self)) == len(ledger.marks)
        if is_all_known or self.is_throttled:
            ledger.idle_until = self.lanes.next_move(self)
        else:
            ledger.idle_until = min((mark.due for mark in ledger.marks.values()), default=math.inf)
        ledger.is_full = self.is_throttled or len(ledger.marks) >= WINDOW
        return ledger

    def _place(self, offset: int, arrival: Arrival) -> None:
        mark = self.ledger.marks.get(offset)
        if mark is None:
            self._bytes -= _size(arrival)
        elif mark.holder:
            self._elsewhere[offset] = arrival
        else:
            self.lanes.add(self, offset, arrival, max(mark.due, arrival.wake))
            self.revision += 1

    def _pass_over(self, offsets: range) -> None:
        """There is nothing to run at these: retention or compaction has taken what there was."""
        for offset in [offset for offset in self.ledger.marks if offset in offsets]:
            del self.ledger.marks[offset]
            self.claims.pop(offset, None)
            self.revision += 1


def _size(arrival: Arrival | None) -> int:
    return 0 if arrival is None else len(arrival.envelope.body)
