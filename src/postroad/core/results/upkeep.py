"""The changes to a record that come from operators and from the passing of time."""

from msgspec.structs import replace

from postroad.core.results import workflows
from postroad.core.results.lifecycle import (
    cancel_now,
    cancel_other_sends,
    close_workflow,
    end,
    forget,
    schedule_follow_up,
    with_workflow,
)
from postroad.core.results.record import Result, Send


def redrive(send: Send, record: Result | None, now: float) -> Result | None:
    """Reopen the record, because an operator is about to redrive this send's dead letter."""
    if record is None:
        return None if send.run else workflows.redrive(send, None, now)
    return workflows.redrive(send, record, now) if is_dead_letter_of(send, record) else record


def discard(send: Send, record: Result | None, now: float) -> Result | None:
    """Cancel the record, because an operator is about to delete this send's dead letter."""
    if record is None or not is_dead_letter_of(send, record):
        return record
    return end(record, now, "cancelled")


def purge(until: float, record: Result | None, now: float) -> Result | None:
    """Cancel a message that was waiting at `until`, because an operator is purging its queue."""
    if record is None or record.has_ended or record.enqueued_at > until:
        return record
    if record.other_sends:
        record = cancel_other_sends(record)
    if record.claim is not None and record.is_claimed(now):
        return replace(record, claim=replace(record.claim, may_be_purged=True))
    return record if record.queued_at is None else cancel_now(record, now)


def forget_purged(record: Result | None, now: float) -> Result | None:
    """The broker has deleted the cancelled messages, so the record need not wait for them."""
    if record is None:
        return None
    for token in record.cancelled_sends:
        record = forget(token, record, now)
    return record


def remove(record: Result | None, now: float) -> Result | None:
    """Cancel the record, because an operator has removed its queue and the queue's dead letters."""
    if record is not None and (record.workflow or not record.has_ended):
        record = cancel_now(cancel_other_sends(record), now)
    return forget_purged(record, now)


def fall_due(record: Result | None, now: float) -> Result | None:
    """Act on whichever of the times in `Result.due_at` have passed."""
    if record is None:
        return None
    if record.claim is not None and record.claim.may_be_purged and not record.is_claimed(now):
        record = cancel_now(replace(record, queued_at=None), now)
    if record.dropped_at is not None and record.dropped_at <= now:
        record = _expire(record, now)
    if record.follow_up_at is not None and record.follow_up_at <= now:
        record = schedule_follow_up(record, now)
    return workflows.wake_if_ready(record, now)


def finish_follow_up(done: Result, record: Result | None, now: float) -> Result | None:
    """Clear the follow-up work that has been carried out, and keep any that was added since.

    `done` is the record as it was when the follow-up began.
    """
    if record is None or record.follow_up_at is None:
        return record
    before, current = done.workflow, record.workflow
    if before and current and done.send == record.send:
        # Steps are cancelled a second time when the function learns of the cancellation.
        is_same_cancel = (
            current.steps_to_cancel == before.steps_to_cancel
            and current.cancelled_at == before.cancelled_at
        )
        record = with_workflow(
            record,
            must_wake=current.must_wake and current.run != before.run,
            steps_to_cancel=0 if is_same_cancel else current.steps_to_cancel,
        )
    # The record may have been redriven and ended again. That later end has yet to be passed on.
    is_same_end = done.has_ended and _end_of(done) == _end_of(record)
    is_same_take = done.must_follow and done.started_at == record.started_at
    record = replace(
        record,
        must_report=record.must_report and not is_same_end,
        must_follow=record.must_follow and not is_same_take,
        followers=tuple(f for f in record.followers if not (is_same_end and f in done.followers)),
        signals_to_pass=tuple(s for s in record.signals_to_pass if s not in done.signals_to_pass),
        superseded=tuple(each for each in record.superseded if each not in done.superseded),
        closed=tuple(each for each in record.closed if each not in done.closed),
    )
    return record if record.needs_follow_up else replace(record, follow_up_at=None)


def _end_of(record: Result) -> tuple[str, float | None, int]:
    return record.send, record.finished_at, record.rerun


def is_dead_letter_of(send: Send, record: Result) -> bool:
    """Whether this send is the dead letter that the record describes."""
    is_current_run = record.workflow is None or record.workflow.run == send.run
    return record.state == "dead" and record.send == send.token and is_current_run


def _expire(record: Result, now: float) -> Result:
    """Close a record whose message or dead letter the broker has dropped as too old."""
    if record.is_claimed(now):
        return replace(record, queued_at=now)
    record = replace(record, cancelled_sends=(), other_sends=(), queued_at=None, claim=None)
    if not record.has_ended:
        return end(close_workflow(record, cancels_steps=True), now, "expired")
    return schedule_follow_up(close_workflow(record), now)
