"""How far a queue has got in one partition. It is stored as a commit's offset and metadata.

The offset is that of the first unfinished record, so a client that ignores the metadata loses
nothing. The metadata says what has become of the records after it.
"""

import base64
import math
import zlib
from typing import NamedTuple

import msgspec
from msgspec import Struct

from postroad.backends.kafka.layout import VERSION
from postroad.backends.shared.records import check_version

WINDOW = 256
"""The most unfinished records in a ledger: so many always fit, however far apart they are."""
MOST_METADATA = 4_096
"""Kafka's offset.metadata.max.bytes."""
_TAG = "postroad"


class Mark(NamedTuple):
    """The state of an unfinished record."""

    holder: str | None = None
    crashes: int = 0
    redelivered: bool = False
    retries: int = 0
    """Attempts that failed in place, which its headers cannot tell."""
    due: float = 0

    def crashed(self) -> "Mark":
        return self._replace(holder=None, crashes=self.crashes + 1, redelivered=True)


FRESH = Mark()


class Lease(NamedTuple):
    """A holder's last sign of life."""

    serial: int
    """It rises with everything that the holder writes."""
    seconds: float
    ends: float
    """By the holder's clock."""
    ack_first: bool
    """What it holds is never to be delivered again."""


class Ledger(Struct):
    epoch: int
    """How often the queue had been removed. The ledger of an earlier life does not count."""
    frontier: int
    """Records before this offset are finished, except those in `marks`."""
    marks: dict[int, Mark] = {}
    leases: dict[str, Lease] = {}
    idle_until: float = 0
    """When one of the marked records can next be run."""
    is_full: bool = False
    """Whether the records from the frontier on must wait for the marked ones."""

    @property
    def offset(self) -> int:
        return min(self.marks, default=self.frontier)

    def mark_of(self, offset: int) -> Mark | None:
        """None if it is finished."""
        return FRESH if offset >= self.frontier else self.marks.get(offset)

    def put(self, offset: int, mark: Mark | None) -> None:
        if mark is None:
            self.marks.pop(offset, None)
        else:
            self.marks[offset] = mark

    def holders(self) -> set[str]:
        return {mark.holder for mark in self.marks.values() if mark.holder}

    def held_by(self, holder: str) -> list[int]:
        return [offset for offset, mark in self.marks.items() if mark.holder == holder]

    def skip_to(self, floor: int) -> None:
        """Finish all before this offset that no one holds."""
        self.marks = {at: mark for at, mark in self.marks.items() if at >= floor or mark.holder}
        self.frontier = max(self.frontier, floor)

    def hear(self, holder: str, report: "Ledger") -> bool:
        """Take a holder's word on what it held here, if that word is the later one."""
        lease = report.leases.get(holder)
        if lease is None or lease.serial <= self.leases[holder].serial:
            return False
        self.leases[holder] = lease
        self.take_from(holder, report)
        return True

    def take_from(self, holder: str, report: "Ledger") -> None:
        for offset in self.held_by(holder):
            self.put(offset, report.mark_of(offset))

    def write_off(self, holder: str) -> None:
        """It vanished with what it held."""
        forfeited = self.leases[holder].ack_first
        for offset in self.held_by(holder):
            self.put(offset, None if forfeited else self.marks[offset].crashed())


class _Stored(Struct, array_like=True):
    """Fields are only ever added, at the end."""

    epoch: int
    offset: int
    frontier: int
    gaps: list[int]
    """From each marked offset to the next."""
    states: list[int]
    """For each, its place in `marks`."""
    marks: list[Mark]
    leases: dict[str, Lease]
    idle_until: float
    is_full: bool


_decode = msgspec.msgpack.Decoder(_Stored).decode


def encode(ledger: Ledger) -> tuple[int, str]:
    """If it is too long, retries and then crashes are forgotten, but never who holds what."""
    marks = ledger.marks
    text = _pack(ledger, marks)
    if len(text) > MOST_METADATA:
        text = _pack(ledger, {at: m._replace(retries=0, due=0) for at, m in marks.items()})
    if len(text) > MOST_METADATA:
        text = _pack(ledger, {at: Mark(mark.holder) for at, mark in marks.items()})
    return ledger.offset, text


def decode(offset: int, text: str, epoch: int) -> Ledger:
    """A commit by another client, or by an operator's reset, counts for its offset alone."""
    tag, version, packed = [*text.split(":", 2), "", ""][:3]
    if tag == _TAG and version.isdecimal():
        check_version("A consumer group's commit", int(version), VERSION)
        try:
            stored = _decode(zlib.decompress(base64.b85decode(packed)))
            if stored.offset == offset:
                return _unpack(stored)
        except (ValueError, IndexError, zlib.error):
            pass
    return Ledger(epoch, offset, idle_until=math.inf)


def _pack(ledger: Ledger, marks: dict[int, Mark]) -> str:
    distinct: dict[Mark, int] = {}
    gaps, states, last = [], [], ledger.offset
    for offset in sorted(marks):
        gaps.append(offset - last)
        states.append(distinct.setdefault(marks[offset], len(distinct)))
        last = offset
    stored = _Stored(
        ledger.epoch,
        ledger.offset,
        ledger.frontier,
        gaps,
        states,
        list(distinct),
        ledger.leases,
        ledger.idle_until,
        ledger.is_full,
    )
    packed = base64.b85encode(zlib.compress(msgspec.msgpack.encode(stored)))
    return f"{_TAG}:{VERSION}:{packed.decode()}"


def _unpack(stored: _Stored) -> Ledger:
    marks, offset = {}, stored.offset
    for gap, state in zip(stored.gaps, stored.states, strict=True):
        offset += gap
        marks[offset] = stored.marks[state]
    return Ledger(
        stored.epoch, stored.frontier, marks, stored.leases, stored.idle_until, stored.is_full
    )
