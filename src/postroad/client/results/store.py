"""How the records of messages are kept in the store."""

from postroad.client import records
from postroad.client.records import Placement, RecordStore
from postroad.core.results.record import Result
from postroad.ports.records import Records

Change = records.Change[Result]
Updated = records.Updated[Result]


class ResultStore(RecordStore[Result]):
    """Reads and changes the `Result` records of messages."""

    def __init__(self, records: Records) -> None:
        super().__init__(records, Result, _place)


def _place(before: Result | None, after: Result, now: float) -> Placement:
    expires_at = after.expires_at()
    previous_follow_up_at = before.follow_up_at if before else None
    return Placement(
        after.queue.partition(".")[0],
        after.queue,
        keep=None if expires_at is None else max(expires_at - now, 0.001),
        due=after.due_at() if expires_at is None else None,
        notify=after.has_ended and not (before and before.has_ended),
        needs_follow_up=after.follow_up_at not in (None, previous_follow_up_at),
    )
