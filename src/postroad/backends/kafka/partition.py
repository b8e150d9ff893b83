"""One worker's state for one partition, while it owns it and afterwards. No I/O happens here.

A record is fetched, then admitted to the checkpoint and the lanes, then claimed, and then
delivered. The claim is committed before the delivery. So the partition's next owner knows which
records may still be running and where, and which were held during a crash.
"""

import math
from collections import deque

from postroad.backends.kafka.checkpoint import (
    FRESH,
    MAX_PENDING,
    Checkpoint,
    HolderLease,
    RecordStatus,
)
from postroad.backends.kafka.codec import FetchedRecord
from postroad.backends.kafka.layout import PartitionId
from postroad.backends.shared.lanes import EntryState, LaneEntry, Lanes

_MAX_BUFFERED_BYTES = 4 * 2**20
_MAX_BUFFERED_RECORDS = 1_000


class RecordClaim:
    """This worker's hold on one record. It also serves as the receipt of the record's delivery."""

    __slots__ = ("entry", "expires", "record", "status")

    def __init__(
        self, entry: LaneEntry["PartitionState"], status: RecordStatus, expires: float
    ) -> None:
        assert isinstance(entry.delivery, FetchedRecord)
        self.entry = entry
        self.record = entry.delivery
        self.status = status
        """The record's status before it was claimed."""
        self.expires = expires

    @property
    def partition(self) -> "PartitionState":
        return self.entry.partition

    @property
    def is_ours(self) -> bool:
        """Whether the checkpoint still has this claim. The caller must also check `expires`."""
        return self.partition.claims.get(self.entry.position) is self


_BufferedRecord = tuple[int, FetchedRecord | None]
"""The offset of a record that waits for room in the checkpoint, and the record.

The record is None if it is not for this queue, or if there is none at this offset.
"""


class PartitionState:
    """A partition's checkpoint, with the records that were fetched from it and our claims."""

    def __init__(
        self, partition_id: PartitionId, lanes: Lanes["PartitionState"], holder: str
    ) -> None:
        self.id = partition_id
        self.lanes = lanes
        self._holder = holder
        self._first_claim = RecordStatus(holder)
        self.checkpoint = Checkpoint(0, 0)
        self.claims: dict[int, RecordClaim] = {}
        self.reading: object | None = None
        """A new token each time the partition is opened, and None while we do not own it."""
        self.position = 0
        """The offset to fetch next."""
        self.revision = self.committed = self.reported = 0
        """Counts the checkpoint's changes. The others are its value at the last commit and report.

        The checkpoint has unsaved changes while `revision` is ahead of them.
        """
        self.backed_up = 0
        """The value of `revision` when the checkpoint was last copied to the backup."""
        self.topic_id: str | None = None
        self.has_claimed = False
        self.has_been_read = False
        """Whether a fetch has been answered since the partition was opened."""
        self.is_throttled = False
        self._buffer: deque[_BufferedRecord] = deque()
        self._admitted_to = 0
        self._held_elsewhere: dict[int, FetchedRecord] = {}
        """Records that were fetched while an earlier owner still held them."""
        self._bytes = 0

    def open(self, checkpoint: Checkpoint) -> None:
        """Start as the partition's owner, from the checkpoint that the last owner committed."""
        self.close()
        if checkpoint.epoch == self.checkpoint.epoch:
            checkpoint.copy_statuses(self._holder, self.checkpoint)
        still_ours = set(checkpoint.held_by(self._holder))
        self.claims = {at: claim for at, claim in self.claims.items() if at in still_ours}
        self.checkpoint, self.reading = checkpoint, object()
        self.position = self._admitted_to = checkpoint.offset
        self.has_been_read = False
        self.revision += 1

    def close(self) -> None:
        """Stop being the owner. Our claims stay valid, and lease reports carry their outcomes."""
        self.lanes.revoke(self)
        self._buffer.clear()
        self._held_elsewhere.clear()
        self.reading, self._bytes, self.is_throttled = None, 0, False

    @property
    def needs_report(self) -> bool:
        """Whether we have given the partition up, and have changes to it that are not stored."""
        is_unsaved = self.revision > max(self.committed, self.reported)
        return self.reading is None and self.has_claimed and is_unsaved

    @property
    def has_earlier_claims(self) -> bool:
        """Whether a record that was claimed before we opened the partition may still be running."""
        return any(
            status.holder and (offset not in self.claims or self.claims[offset].entry.revoked)
            for offset, status in self.checkpoint.pending.items()
        )

    def receive(self, offset: int, record: FetchedRecord | None) -> None:
        self.has_been_read = True
        if offset >= self.position:
            self.position = offset + 1
            self._buffer.append((offset, record))
            self._bytes += _size(record)

    def admit(self) -> None:
        """Move fetched records into the lanes, as long as the checkpoint has room for them."""
        checkpoint = self.checkpoint
        for offset in list(self._held_elsewhere):
            self._add_to_lanes(offset, self._held_elsewhere.pop(offset))
        while self._buffer:
            offset, record = self._buffer[0]
            if offset > self._admitted_to:
                self._skip(range(self._admitted_to, offset))
            if offset >= checkpoint.frontier:
                if record is not None and len(checkpoint.pending) >= MAX_PENDING:
                    break
                checkpoint.put(offset, None if record is None else FRESH)
                checkpoint.frontier = offset + 1
                self.revision += 1
            self._buffer.popleft()
            self._admitted_to = offset + 1
            if record is None:
                self._skip(range(offset, offset + 1))
            else:
                self._add_to_lanes(offset, record)

    def throttle(self) -> None:
        """Pause fetching when the buffer is full, and resume when it is half empty."""
        load = max(self._bytes / _MAX_BUFFERED_BYTES, len(self._buffer) / _MAX_BUFFERED_RECORDS)
        is_throttled = load >= (0.5 if self.is_throttled else 1)
        self.revision += is_throttled != self.is_throttled
        self.is_throttled = is_throttled

    def claim(self, entry: LaneEntry["PartitionState"], expires: float) -> RecordClaim:
        """Claim a record. The claim counts only once the checkpoint has been committed."""
        status = self.checkpoint.pending[entry.position]
        claim = self.claims[entry.position] = RecordClaim(entry, status, expires)
        held = self._first_claim if status is FRESH else status._replace(holder=self._holder)
        self.checkpoint.pending[entry.position] = held
        self.has_claimed = True
        self.revision += 1
        return claim

    def end_claim(self, claim: RecordClaim, status: RecordStatus | None) -> None:
        """End a claim. The record waits again with this status, or is finished if it is None."""
        entry = claim.entry
        if claim.is_ours:
            del self.claims[entry.position]
            self.checkpoint.put(entry.position, status)
            self.revision += 1
        if status is not None and not entry.revoked:
            self.lanes.put_back(entry, status.due)
        else:
            self._bytes -= 0 if entry.revoked else _size(claim.record)
            self.lanes.remove(entry)

    @property
    def has_buffered(self) -> bool:
        """Whether fetched records wait for `admit`."""
        return bool(self._buffer)

    def has_waiting(self, now: float) -> bool:
        entries = self.lanes.entries(self)
        return any(entry.state is EntryState.WAITING and entry.due <= now for entry in entries)

    def snapshot(self, lease: HolderLease) -> Checkpoint:
        """Update the checkpoint's leases and summary fields, and return it for writing."""
        checkpoint = self.checkpoint
        checkpoint.leases = {
            holder: checkpoint.leases.get(holder, lease) for holder in checkpoint.holders()
        }
        checkpoint.leases[self._holder] = lease
        is_all_known = len(self.lanes.entries(self)) == len(checkpoint.pending)
        if is_all_known or self.is_throttled:
            checkpoint.idle_until = self.lanes.next_move(self)
        else:
            checkpoint.idle_until = min(
                (status.due for status in checkpoint.pending.values()), default=math.inf
            )
        checkpoint.is_full = self.is_throttled or len(checkpoint.pending) >= MAX_PENDING
        return checkpoint

    def _add_to_lanes(self, offset: int, record: FetchedRecord) -> None:
        status = self.checkpoint.pending.get(offset)
        if status is None:
            self._bytes -= _size(record)
        elif status.holder:
            self._held_elsewhere[offset] = record
        else:
            self.lanes.add(self, offset, record, max(status.due, record.wake))
            self.revision += 1

    def _skip(self, offsets: range) -> None:
        """Finish offsets with nothing to run, as after retention or compaction."""
        for offset in [offset for offset in self.checkpoint.pending if offset in offsets]:
            del self.checkpoint.pending[offset]
            self.claims.pop(offset, None)
            self.revision += 1


def _size(record: FetchedRecord | None) -> int:
    return 0 if record is None else len(record.envelope.body)
