"""The changes to a message's record.

Each function ends with the parameters `record` and `now`, and returns the new record, or the same
one if nothing changes. It may be applied again after a conflict or a lost answer, so applying it
twice does no more than applying it once.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any

from msgspec.structs import replace

from postroad.core.results.record import (
    NO_STEPS,
    Claim,
    ClosedWorkflow,
    ProgressFields,
    Result,
    Send,
    State,
    StoredValue,
    Workflow,
    once_record_name,
)

Transition = Callable[[Result | None, float], Result | None]

FOLLOW_UP_TIMEOUT = 5.0
"""How long the process that changed a record gets for the follow-up, before another does it."""
_MAX_SENDS = 100
"""How many earlier sends under one id a record remembers."""


def new_record(send: Send, now: float) -> Result:
    return Result(
        queue=send.queue,
        id=send.id,
        send=send.token,
        keep=send.keep,
        enqueued_at=send.enqueued_at,
        queued_at=now + send.delay,
        expiry=send.expiry,
        once=send.once,
    )


# The sender's changes.


def announce(send: Send, record: Result | None, now: float) -> Result:
    """The message is about to go to the broker."""
    if record is None:
        return new_record(send, now)
    known = record.send, *record.other_sends, *record.cancelled_sends, *record.ended_sends
    if send.token in known or record.step or _will_be_skipped(send, record, now):
        return record
    if record.has_ended:
        return restart(send, record, now)
    return replace(record, other_sends=_with(record.other_sends, send.token))


def retract(send: Send, record: Result | None, now: float) -> Result | None:
    """The broker has refused the message that was announced."""
    if record is None:
        return None
    if record.send != send.token or record.started_at or record.other_sends:
        return _forget(send, record)
    return end(replace(record, keep=0, queued_at=None), now, "cancelled")


def cancel(record: Result | None, now: float) -> Result | None:
    if record is None or record.has_ended:
        return record
    workflow = record.workflow
    if workflow and workflow.is_returning:
        return record
    if not record.is_claimed(now) and not (workflow and workflow.has_begun):
        return cancel_now(record, now)
    if record.is_cancel_requested:
        return record
    record = replace(record, is_cancel_requested=True)
    if workflow is None:
        return record
    record = with_workflow(record, steps_to_cancel=workflow.steps)
    return wake(record, now) if workflow.is_suspended else schedule_follow_up(record, now)


def cancel_now(record: Result, now: float) -> Result:
    """End the record, and remember to drop each of its messages that arrives later."""
    queued = (*record.other_sends, *([record.send] if record.queued_at else []))
    record = replace(record, other_sends=(), cancelled_sends=record.cancelled_sends + queued)
    return end(close_workflow(record, cancels_steps=True), now, "cancelled")


# The worker's changes.


class Verdict(Enum):
    """What a job must do, once it has tried to claim its record."""

    RUN = 1
    WAIT = 2
    """Another job is running under this id."""
    SKIP = 3
    DEAD_LETTER = 4
    """The message was given up, but the broker may not have been told."""


def claim(
    send: Send,
    owner: str,
    attempt: int,
    crashes: int,
    lease: float,
    record: Result | None,
    now: float,
) -> Result | None:
    """A job is about to start. `verdict` then says whether it may."""
    if record is None:
        if send.run:
            return None
        record = new_record(send, now)
    if record.is_owned_by(owner):
        return record
    if _is_obsolete(send, record, now):
        return _forget(send, record)
    is_ours = record.send == send.token
    if is_ours and record.has_ended:
        return record
    # A higher crash count is the broker's word that the claim's owner has lost the message.
    has_lost_it = is_ours and record.claim is not None and crashes > record.claim.crashes
    if record.is_claimed(now) and not has_lost_it:
        return record
    if not is_ours:
        record = restart(send, record, now)
    workflow = record.workflow or (Workflow() if send.is_workflow else None)
    if record.is_cancel_requested and not (workflow and workflow.has_begun):
        return _forget(send, cancel_now(record, now))
    if workflow:
        ended = workflow.ended | workflow.reported
        workflow = replace(workflow, must_wake=False, ended=ended, reported=NO_STEPS)
    followers = record.followers
    if record.once and (once := (once_record_name(record.once), send.token)) not in followers:
        followers += (once,)
    return replace(
        record,
        state="running",
        attempt=attempt,
        started_at=record.started_at or now,
        claim=Claim(owner, now, now + lease, crashes),
        followers=followers,
        workflow=workflow,
    )


def verdict(send: Send, owner: str, record: Result | None, now: float) -> Verdict:
    if record is None:
        return Verdict.DEAD_LETTER
    if record.is_owned_by(owner):
        return Verdict.RUN
    if _is_obsolete(send, record, now):
        return Verdict.SKIP
    if record.send == send.token and record.has_ended:
        return Verdict.DEAD_LETTER if record.state == "dead" else Verdict.SKIP
    return Verdict.WAIT


def renew(
    owner: str, lease: float, progress: ProgressFields | None, record: Result | None, now: float
) -> Result | None:
    if record is None or record.claim is None or record.claim.owner != owner:
        return record
    progress = progress or record.progress
    if progress == record.progress and record.claim.until - now > lease * 2 / 3:
        return record
    return replace(record, progress=progress, claim=replace(record.claim, until=now + lease))


def succeed(
    owner: str,
    value: StoredValue | None,
    progress: ProgressFields | None,
    record: Result | None,
    now: float,
) -> Result | None:
    if record is None or not record.is_owned_by(owner):
        return record
    if record.workflow and record.workflow.cancelled_at is not None:
        return end(record, now, "cancelled")
    if progress is not None:
        record = replace(record, progress=progress)
    return end(record, now, "done", value=value, error=None)


def fail(
    owner: str,
    error: str | None,
    delay: float | None,
    progress: ProgressFields | None,
    record: Result | None,
    now: float,
) -> Result | None:
    """The call did not succeed. The next is due after `delay`, or never if that is None."""
    if record is None or not record.is_owned_by(owner):
        return record
    record = replace(record, error=error or record.error, progress=progress or record.progress)
    if record.is_cancel_requested and not (record.workflow and record.workflow.has_begun):
        return cancel_now(replace(record, queued_at=None), now)
    if delay is None:
        return end(record, now, "dead")
    return replace(record, state="waiting", claim=None, queued_at=now + delay)


# How duplicates get the first message's outcome.


def take_once(send: Send, record: Result | None, now: float) -> Result:
    """Make the `once` record stand for this send, unless it is a duplicate."""
    if record is not None and record.state == "done":
        return record
    # A task holds the `once` lock, so it comes before a duplicate that is waiting for a retry.
    # A workflow has no lock. It keeps this record until it ends instead.
    if record and not record.has_ended and (record.send == send.token or send.is_workflow):
        return record
    fresh = replace(new_record(send, now), keep=send.once_for, queued_at=None, once=None)
    return replace(fresh, followers=record.followers) if record else fresh


def add_follower(send: Send, record: Result | None, now: float) -> Result | None:
    follower = send.name, send.token
    if record is None or follower in record.followers:
        return record
    if record.send == send.token and record.state != "done":  # It did the work itself.
        return record
    return schedule_follow_up(replace(record, followers=(*record.followers, follower)), now)


def become_follower(owner: str, record: Result | None, now: float) -> Result | None:
    if record is None or not record.is_owned_by(owner):
        return record
    return replace(record, state="waiting", claim=None, queued_at=None, workflow=None)


def end_like(first: Result, token: str, record: Result | None, now: float) -> Result | None:
    if record is None or record.send != token or record.has_ended:
        return record
    record = replace(record, workflow=None, started_at=first.started_at, attempt=first.attempt)
    return end(record, now, first.state, value=first.value, error=first.error)


# Parts of the changes above, which those to workflows use too.


def end(record: Result, now: float, state: State, **fields: Any) -> Result:
    # A dead workflow keeps its state for as long as the broker keeps its dead letter.
    is_kept = state == "dead" and record.workflow is not None
    if not is_kept:
        record = close_workflow(record)
    record = replace(
        record,
        state=state,
        finished_at=now,
        claim=None,
        must_report=record.step is not None,
        queued_at=now if is_kept else record.queued_at if record.cancelled_sends else None,
        **fields,
    )
    return schedule_follow_up(record, now)


def close_workflow(record: Result, cancels_steps: bool = False) -> Result:
    workflow = record.workflow
    if workflow is None:
        return record
    to_cancel = workflow.steps if cancels_steps else workflow.steps_to_cancel
    closed = ClosedWorkflow(record.send, workflow.steps, workflow.sent, to_cancel)
    return replace(
        record,
        workflow=None,
        closed=(*record.closed, closed) if workflow.steps else record.closed,
        progress=(len(workflow.ended | workflow.reported), workflow.steps, None),
        other_sends=(),
        ended_sends=_with(record.ended_sends, *record.other_sends),
    )


def restart(send: Send, record: Result, now: float) -> Result:
    """Make the record describe another send under its id."""
    others = tuple(token for token in record.other_sends if token != send.token)
    ended, workflow = record.ended_sends, None
    if not record.has_ended and not send.is_workflow:
        others = _with(others, record.send)
    elif record.state != "dead" or record.workflow or record.step:
        ended = _with(ended, record.send)  # Only an ordinary dead letter can still be redriven.
    if not record.has_ended:
        workflow = record.workflow  # It has not begun, but it may have been signalled.
    else:
        record = close_workflow(record)
    superseded = record.superseded
    if record.has_ended and record.followers:
        superseded += (replace(record, superseded=()),)
    restarted = replace(
        new_record(send, now),
        other_sends=others,
        cancelled_sends=record.cancelled_sends,
        ended_sends=ended,
        superseded=superseded,
        step=record.step,
        workflow=workflow,
        closed=record.closed,
    )
    return schedule_follow_up(restarted, now)


def wake(record: Result, now: float) -> Result:
    """Have the workflow's function run again."""
    assert record.workflow is not None
    record = with_workflow(record, run=record.workflow.run + 1, must_wake=True, is_suspended=False)
    return schedule_follow_up(replace(record, queued_at=now), now)


def with_workflow(record: Result, **fields: Any) -> Result:
    assert record.workflow is not None
    return replace(record, workflow=replace(record.workflow, **fields))


def schedule_follow_up(record: Result, now: float) -> Result:
    due = now + FOLLOW_UP_TIMEOUT if record.needs_follow_up else None
    return record if due == record.follow_up_at else replace(record, follow_up_at=due)


def hand_over_follow_up(record: Result | None, now: float) -> Result | None:
    """Leave the follow-up to the workers, without the usual wait."""
    return replace(record, follow_up_at=now) if record and record.follow_up_at else record


def _is_obsolete(send: Send, record: Result, now: float) -> bool:
    """Whether the message must not run, whatever the state of the record's own send."""
    if send.token in record.cancelled_sends or send.token in record.ended_sends:
        return True
    workflow = record.workflow
    if send.token == record.send:
        return workflow is not None and (workflow.is_suspended or send.run != workflow.run)
    # Two workflows cannot be open under one id, so the second send joins the first.
    joins = workflow and not record.has_ended and record.started_at is not None
    return bool(send.run or record.step or joins or _will_be_skipped(send, record, now))


def _will_be_skipped(send: Send, record: Result, now: float) -> bool:
    """Whether `once` makes the send a duplicate of the one that the record describes."""
    if record.state != "done" or send.once is None or send.once != record.once:
        return False
    return now < (record.finished_at or 0) + send.once_for


def _forget(send: Send, record: Result) -> Result:
    """The broker no longer has this send's message."""
    token = send.token
    if token not in record.other_sends and token not in record.cancelled_sends:
        return record
    cancelled = tuple(each for each in record.cancelled_sends if each != token)
    return replace(
        record,
        other_sends=tuple(each for each in record.other_sends if each != token),
        cancelled_sends=cancelled,
        ended_sends=_with(record.ended_sends, token),
        queued_at=record.queued_at
        if cancelled or record.workflow or not record.has_ended
        else None,
    )


def _with(tokens: tuple[str, ...], *more: str) -> tuple[str, ...]:
    return (*tokens, *more)[-_MAX_SENDS:]
