"""How a duplicate that `once` skips gets the first message's outcome.

The *first* message is the one that does the work. A *follower* is a record that ends with the same
state, value and error as the record that it follows. Each `once` name has a record of its own,
which follows the first message. The duplicates follow that `once` record.

See `transitions` for the rules that these functions keep.
"""

from msgspec.structs import replace

from postroad.core.results.lifecycle import end, new_record, schedule_follow_up
from postroad.core.results.record import Result, Send, record_name


def take_once(send: Send, record: Result | None, now: float) -> Result:
    """Name this send as the first message in the `once` record, unless the send is a duplicate."""
    if record is not None and record.state == "done":
        return record
    # A task that gets here holds the `once` lock, so it takes the record over from a send that is
    # waiting for a retry. Workflows hold no lock, so the first one keeps the record until it ends.
    if record and not record.has_ended and (record.send == send.token or send.is_workflow):
        return record
    followers = record.followers if record else ()
    fresh = replace(
        new_record(send, now),
        keep=send.once_for,
        queued_at=None,
        started_at=now,
        once=None,
        followers=tuple(each for each in followers if each != (send.name, send.token)),
        must_follow=True,
    )
    return schedule_follow_up(fresh, now)


def follow(name: str, token: str, record: Result | None, now: float) -> Result | None:
    """Make the `once` record with this name a follower of the send that took it.

    `transitions.claim` has normally done this. But a worker that stalls after its claim may take
    the `once` record after the send has told its followers. If the send has ended by then, this
    changes nothing, and the caller must end the `once` record.
    """
    if record is None or record.send != token or record.has_ended:
        return record
    is_follower = (name, token) in record.followers
    return record if is_follower else replace(record, followers=(*record.followers, (name, token)))


def abandon(token: str, record: Result | None, now: float) -> Result | None:
    """Free the `once` record, because no record describes the send that took it any more."""
    if record is None or record.send != token or record.has_ended:
        return record
    return end(record, now, "replaced")


def add_follower(send: Send, record: Result | None, now: float) -> Result | None:
    """Make a duplicate a follower of the `once` record."""
    follower = send.name, send.token
    if record is None or follower in record.followers:
        return record
    if record.send == send.token and record.state != "done":  # It did the work itself.
        return record
    return schedule_follow_up(replace(record, followers=(*record.followers, follower)), now)


def become_follower(owner: str, first: str, record: Result | None, now: float) -> Result | None:
    """Release a duplicate's claim before its message is acked. `end_like` ends the record later."""
    if record is None or not record.is_owned_by(owner):
        return record
    is_other = first != record_name(record.queue, record.id)  # It may be a resend of the first.
    signals = record.workflow.signals if record.workflow and is_other else ()
    record = replace(
        record,
        state="waiting",
        claim=None,
        queued_at=None,
        workflow=None,
        duplicate_of=first if is_other else None,
        signals_to_pass=record.signals_to_pass + signals,
    )
    if record.is_cancel_requested:
        return end(record, now, "cancelled")
    return schedule_follow_up(record, now)


def end_like(first: Result, token: str, record: Result | None, now: float) -> Result | None:
    """End a follower as `first` has ended, unless it has gone on to do the work itself."""
    if record is None or record.send != token or record.has_ended or record.has_begun:
        return record
    if record.is_cancel_requested:
        return end(record, now, "cancelled")
    return _copy_end(first, record, now)


def end_once_like(first: Result, token: str, record: Result | None, now: float) -> Result | None:
    """Like `end_like`, for the `once` record.

    A recent success ends that record even if another send has taken it over in the meantime.
    """
    has_succeeded = first.state == "done" and first.value is not None
    if record is None or record.state == "done" or not has_succeeded:
        return end_like(first, token, record, now)
    is_recent = now < (first.finished_at or 0) + record.keep
    return _copy_end(first, record, now) if is_recent else end_like(first, token, record, now)


def _copy_end(first: Result, record: Result, now: float) -> Result:
    record = replace(record, workflow=None, started_at=first.started_at, attempt=first.attempt)
    return end(record, now, first.state, value=first.value, error=first.error)
