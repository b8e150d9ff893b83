"""Telling the state of a partition's unfinished records from its progress."""

from postroad.backends.kafka.checkpoint import RecordStatus
from postroad.backends.kafka.codec import FetchedRecord
from postroad.backends.kafka.progress import PartitionProgress
from postroad.ports.broker import MessageState, QueuedMessage


class PartitionView:
    """One partition of a queue, as it was at the moment `now`."""

    def __init__(self, progress: PartitionProgress, now: float, *, is_delay: bool) -> None:
        self._checkpoint = progress.checkpoint
        self._end = progress.end
        self._now = now
        self._is_delay = is_delay

    def offsets(self, state: MessageState) -> range:
        """The offsets that must be read to find every record in this state."""
        # An unread record is not running. It can be delayed only if it is in the delay topic.
        if state == "waiting" or (state == "delayed" and self._is_delay):
            return range(self._checkpoint.offset, self._end)
        pending = self._checkpoint.pending
        found = [at for at, status in pending.items() if self._state(status, status.due) == state]
        return range(min(found), max(found) + 1) if found else range(0)

    def describe(self, offset: int, record: FetchedRecord) -> QueuedMessage | None:
        """The record with its state, or None if it is finished."""
        if (status := self._checkpoint.status_of(offset)) is None:
            return None
        due, attempt = max(status.due, record.due), record.attempt + status.retries
        state = self._state(status, due)
        return QueuedMessage(record.envelope, state, attempt, due if state == "delayed" else None)

    def _state(self, status: RecordStatus, due: float) -> MessageState:
        # A worker holds a record of the delay topic only in order to copy it onward.
        holder = None if self._is_delay else status.holder
        if holder and self._checkpoint.leases[holder].ends > self._now:
            return "running"
        return "delayed" if due > self._now else "waiting"
