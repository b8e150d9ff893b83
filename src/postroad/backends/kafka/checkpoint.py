"""A queue's progress in one partition, which is stored as a commit's offset and metadata.

The offset is that of the first unfinished record, so a client that ignores the metadata loses
nothing. The metadata says which later records are finished, and which worker holds the others.
"""

import base64
import math
import zlib
from typing import NamedTuple

import msgspec
from msgspec import Struct

from postroad.backends.kafka.layout import VERSION
from postroad.backends.shared.records import check_version

MAX_PENDING = 256
"""The limit on pending records in a checkpoint. This many fit, however far apart they are."""
MAX_METADATA_BYTES = 4_096
"""Kafka's default for `offset.metadata.max.bytes`."""
_TAG = "postroad"


class RecordStatus(NamedTuple):
    """The status of a record that has been read and is not finished."""

    holder: str | None = None
    """The worker that has claimed the record, if any."""
    crashes: int = 0
    redelivered: bool = False
    retries: int = 0
    """Failed attempts that were retried without a copy, and so are not counted in its headers."""
    due: float = 0

    def crashed(self) -> "RecordStatus":
        return self._replace(holder=None, crashes=self.crashes + 1, redelivered=True)


FRESH = RecordStatus()


class HolderLease(NamedTuple):
    """A holder's latest sign of life. It covers all of that holder's records in a partition."""

    serial: int
    """It rises with every commit and report that the holder writes."""
    seconds: float
    ends: float
    """When the lease ends, by the holder's clock."""
    ack_first: bool
    """Whether the holder acks on delivery, so that its records must never be delivered again."""


class Checkpoint(Struct):
    """Which records of a partition are finished, and the status of those that are pending."""

    epoch: int
    """How many times the queue had been removed. A checkpoint of an earlier epoch is ignored."""
    frontier: int
    """The first offset not yet tracked. Earlier records are finished, unless they are `pending`."""
    pending: dict[int, RecordStatus] = {}
    leases: dict[str, HolderLease] = {}
    idle_until: float = 0
    """The earliest time at which a pending record can run."""
    is_full: bool = False
    """Whether the records from the frontier on must wait until pending ones finish."""

    @property
    def offset(self) -> int:
        """The offset to commit, which is that of the first unfinished record."""
        return min(self.pending, default=self.frontier)

    def status_of(self, offset: int) -> RecordStatus | None:
        """The record's status, or None if it is finished."""
        return FRESH if offset >= self.frontier else self.pending.get(offset)

    def put(self, offset: int, status: RecordStatus | None) -> None:
        """Set a record's status. None finishes the record."""
        if status is None:
            self.pending.pop(offset, None)
        else:
            self.pending[offset] = status

    def holders(self) -> set[str]:
        return {status.holder for status in self.pending.values() if status.holder}

    def held_by(self, holder: str) -> list[int]:
        return [offset for offset, status in self.pending.items() if status.holder == holder]

    def skip_to(self, floor: int) -> None:
        """Finish every record before this offset, except those that a worker holds."""
        self.pending = {
            at: status for at, status in self.pending.items() if at >= floor or status.holder
        }
        self.frontier = max(self.frontier, floor)

    def apply_report(self, holder: str, report: "Checkpoint") -> bool:
        """Apply a holder's lease report if it is newer than what is known, and say if it was."""
        lease = report.leases.get(holder)
        if lease is None or lease.serial <= self.leases[holder].serial:
            return False
        self.leases[holder] = lease
        self.copy_statuses(holder, report)
        return True

    def copy_statuses(self, holder: str, report: "Checkpoint") -> None:
        """Copy from `report` the status of each record that the holder has here."""
        for offset in self.held_by(holder):
            self.put(offset, report.status_of(offset))

    def expire_holder(self, holder: str) -> None:
        """Release the records of a holder that has vanished, and count a crash for each."""
        is_acked = self.leases[holder].ack_first
        for offset in self.held_by(holder):
            self.put(offset, None if is_acked else self.pending[offset].crashed())


class _StoredCheckpoint(Struct, array_like=True):
    """A checkpoint as it is stored. It is an array, so fields may only be added at the end."""

    epoch: int
    offset: int
    frontier: int
    gaps: list[int]
    """The distance of each pending offset from the one before it."""
    states: list[int]
    """For each pending offset, the index of its status in `marks`, the distinct statuses."""
    marks: list[RecordStatus]
    leases: dict[str, HolderLease]
    idle_until: float
    is_full: bool


_decode = msgspec.msgpack.Decoder(_StoredCheckpoint).decode


def encode(checkpoint: Checkpoint) -> tuple[int, str]:
    """Return the offset and the metadata to commit.

    If the metadata is too long, retry counts and due times are dropped, and then crash counts. The
    holders are always kept.
    """
    pending = checkpoint.pending
    text = _pack(checkpoint, pending)
    if len(text) > MAX_METADATA_BYTES:
        text = _pack(checkpoint, {at: m._replace(retries=0, due=0) for at, m in pending.items()})
    if len(text) > MAX_METADATA_BYTES:
        text = _pack(
            checkpoint, {at: RecordStatus(status.holder) for at, status in pending.items()}
        )
    return checkpoint.offset, text


def decode(offset: int, text: str, epoch: int) -> Checkpoint:
    """Read a commit. If another client or an operator's reset wrote it, only its offset counts."""
    tag, version, packed = [*text.split(":", 2), "", ""][:3]
    if tag == _TAG and version.isdecimal():
        check_version("A consumer group's commit", int(version), VERSION)
        try:
            stored = _decode(zlib.decompress(base64.b85decode(packed)))
            if stored.offset == offset:
                return _unpack(stored)
        except (ValueError, IndexError, zlib.error):
            pass
    return Checkpoint(epoch, offset, idle_until=math.inf)


def _pack(checkpoint: Checkpoint, pending: dict[int, RecordStatus]) -> str:
    distinct: dict[RecordStatus, int] = {}
    gaps, states, last = [], [], checkpoint.offset
    for offset in sorted(pending):
        gaps.append(offset - last)
        states.append(distinct.setdefault(pending[offset], len(distinct)))
        last = offset
    stored = _StoredCheckpoint(
        checkpoint.epoch,
        checkpoint.offset,
        checkpoint.frontier,
        gaps,
        states,
        list(distinct),
        checkpoint.leases,
        checkpoint.idle_until,
        checkpoint.is_full,
    )
    packed = base64.b85encode(zlib.compress(msgspec.msgpack.encode(stored)))
    return f"{_TAG}:{VERSION}:{packed.decode()}"


def _unpack(stored: _StoredCheckpoint) -> Checkpoint:
    pending, offset = {}, stored.offset
    for gap, state in zip(stored.gaps, stored.states, strict=True):
        offset += gap
        pending[offset] = stored.marks[state]
    return Checkpoint(
        stored.epoch, stored.frontier, pending, stored.leases, stored.idle_until, stored.is_full
    )
