"""The changes to a message's record.

Each function ends with the parameters `record` and `now`, and returns the new record, or the same
one if nothing changes. It may be applied again after a conflict or a lost answer, so applying it
twice does no more than applying it once.
"""

from collections.abc import Callable
from enum import Enum

from msgspec.structs import replace

from postroad.core.results.lifecycle import (
    cancel_now,
    cancel_other_sends,
    end,
    forget,
    new_record,
    remember,
    restart,
    schedule_follow_up,
    wake,
    with_workflow,
)
from postroad.core.results.record import (
    NO_STEPS,
    Claim,
    ProgressFields,
    Result,
    Send,
    State,
    StoredValue,
    Workflow,
    is_step_id,
    once_record_name,
)

Transition = Callable[[Result | None, float], Result | None]


# The sender's changes.


def announce(send: Send, record: Result | None, now: float) -> Result:
    """Record a send, just before its message goes to the broker."""
    if record is None:
        return new_record(send, now)
    known = record.send, *record.other_sends, *record.cancelled_sends, *record.ended_sends
    if send.token in known or record.step or _will_be_skipped(send, record, now):
        return record
    if record.has_ended:
        return restart(send, record, now)
    return replace(record, other_sends=remember(record.other_sends, send.token))


def retract(send: Send, record: Result | None, now: float) -> Result | None:
    """Undo `announce`, because the broker has refused the message."""
    if record is None:
        return None
    record = forget(send.token, record, now)
    if record.send != send.token or record.started_at or record.other_sends:
        return record
    return end(replace(record, keep=0, queued_at=None), now, "cancelled")


def cancel(record: Result | None, now: float) -> Result | None:
    """End a message that waits. Ask a running one, or a workflow that has begun, to stop."""
    if record is None or record.has_ended:
        return record
    workflow = record.workflow
    if workflow and workflow.is_returning:
        return record
    if record.other_sends:
        record = cancel_other_sends(record)
    if not record.is_claimed(now) and not record.has_begun:
        return cancel_now(record, now)
    if record.is_cancel_requested:
        return record
    record = replace(record, is_cancel_requested=True)
    if workflow is None:
        return record
    record = with_workflow(record, steps_to_cancel=workflow.steps)
    return wake(record, now) if workflow.is_suspended else schedule_follow_up(record, now)


def attach(name: str, value: StoredValue, record: Result | None, now: float) -> Result | None:
    return record and replace(record, attachments=record.attachments | {name: value})


def hand_over_follow_up(record: Result | None, now: float) -> Result | None:
    """Leave the follow-up to the workers, without the usual wait."""
    return replace(record, follow_up_at=now) if record and record.follow_up_at else record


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
    """Try to claim the record for a job that is about to start. `verdict` says if that worked."""
    if record is None:
        if send.run:
            return None
        record = new_record(send, now)
    if record.is_owned_by(owner):
        return record
    if _is_obsolete(send, record, now):
        return forget(send.token, record, now)
    is_ours = record.send == send.token
    if is_ours and record.has_ended:
        return record
    if _is_claim_live(send, crashes, record, now):
        return record
    if record.is_cancel_requested and not record.has_ended and not record.has_begun:
        # The job that was asked to stop has died. A send that came after the request still runs.
        return claim(send, owner, attempt, crashes, lease, cancel_now(record, now), now)
    if not is_ours:
        record = restart(send, record, now)
    elif not record.attempt and not send.run:
        # The command that redrives a dead letter does not know the task's options, so set them now.
        keep = record.keep if is_step_id(send.id) else send.keep
        if (record.once, record.keep) != (send.once, keep):
            record = replace(record, once=send.once, keep=keep)
    workflow = record.workflow or (Workflow() if send.is_workflow else None)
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
        is_workflow=send.is_workflow,
        workflow=workflow,
    )


def revoke_lost_claim(send: Send, crashes: int, record: Result | None, now: float) -> Result | None:
    """Take the claim from a job that has lost this message, so that it cannot store an end."""
    if record is None or record.claim is None or record.send != send.token:
        return record
    if _is_claim_live(send, crashes, record, now):
        return record
    return fail(record.claim.owner, None, 0, None, record, now)


def is_over(send: Send, record: Result, now: float) -> bool:
    """Whether the record rules out any further call for this send."""
    return _is_obsolete(send, record, now) or (record.send == send.token and record.has_ended)


def verdict(send: Send, owner: str, record: Result | None, now: float) -> Verdict:
    """What the job must do, given the record after its claim or after its end was stored."""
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
    """Store the running job's progress, and extend its claim once a third of that is used up."""
    if record is None or record.claim is None or record.claim.owner != owner:
        return record
    progress = progress or record.progress
    if progress == record.progress and record.claim.until - now > lease * 2 / 3:
        return record
    claim = replace(record.claim, until=now + lease, may_be_purged=False)
    return replace(record, progress=progress, claim=claim)


def succeed(
    owner: str,
    value: StoredValue | None,
    progress: ProgressFields | None,
    record: Result | None,
    now: float,
) -> Result | None:
    """End the record as done, or as cancelled if it is a workflow that has seen a cancellation."""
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
    """Record a call that did not succeed. The next is due after `delay`. None means dead."""
    if record is None or not record.is_owned_by(owner):
        return record
    record = replace(record, error=error or record.error, progress=progress or record.progress)
    if record.is_cancel_requested and not record.has_begun:
        return cancel_now(replace(record, queued_at=None), now)
    if delay is None:
        return end(record, now, "dead")
    return replace(record, state="waiting", claim=None, queued_at=now + delay)


def drop(
    claim: Transition, owner: str, state: State, record: Result | None, now: float
) -> Result | None:
    """End a message that has expired or been replaced, without another attempt."""
    claimed = claim(record, now)
    if claimed is None or not claimed.is_owned_by(owner):
        return claimed
    # A claim sets `started_at`, although its job may be dropped before the first call.
    is_first_claim = claimed.claim is not None and claimed.claim.since == claimed.started_at
    if record and not is_first_claim:
        return end(claimed, now, state, attempt=record.attempt, started_at=record.started_at)
    return end(claimed, now, state, attempt=0, started_at=None)


def skip_if_cancelled(send: Send, record: Result | None, now: float) -> Result | None:
    """If the send was cancelled after its job lost the claim, note that the job will ack it."""
    if record is None or send.token not in record.cancelled_sends:
        return record
    return forget(send.token, record, now)


def _is_claim_live(send: Send, crashes: int, record: Result, now: float) -> bool:
    # A higher crash count means that the broker has taken the message from the claim's owner.
    has_lost_it = record.send == send.token and record.claim and crashes > record.claim.crashes
    return record.is_claimed(now) and not has_lost_it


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
