"""The helpers that the transitions share: starting and ending a record, and waking a workflow."""

from typing import Any

from msgspec.structs import replace

from postroad.core.results.record import ClosedWorkflow, Result, Send, State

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
        is_workflow=send.is_workflow,
        queued_at=now + send.delay,
        expiry=send.expiry,
        once=send.once,
    )


def restart(send: Send, record: Result, now: float) -> Result:
    """Make the record describe another send under its id."""
    others = without(record.other_sends, send.token)
    ended, workflow = record.ended_sends, None
    if not record.has_ended and not send.is_workflow:
        others = remember(others, record.send)
    elif record.state != "dead" or record.workflow or record.step:
        ended = remember(ended, record.send)  # An ordinary dead letter may yet be redriven.
    if record.has_ended:
        record = close_workflow(record)
    else:
        workflow = record.workflow  # It has not begun, but it may have been signalled.
        record = replace(record, state="replaced", finished_at=now, workflow=None)
    superseded = record.superseded
    if record.followers:
        superseded += (replace(record, superseded=()),)
    restarted = replace(
        new_record(send, now),
        other_sends=others,
        cancelled_sends=record.cancelled_sends,
        ended_sends=ended,
        superseded=superseded,
        step=record.step,
        rerun=record.rerun,
        workflow=workflow,
        closed=record.closed,
    )
    return schedule_follow_up(restarted, now)


def end(record: Result, now: float, state: State, **fields: Any) -> Result:
    """End the record's own send, and have its workflow and its followers told."""
    # A dead workflow keeps its state for as long as the broker keeps its dead letter.
    if state != "dead":
        record = close_workflow(record)
    waits_for_broker = record.workflow or record.cancelled_sends
    record = replace(
        record,
        state=state,
        finished_at=now,
        claim=None,
        must_report=record.step is not None,
        queued_at=max(record.queued_at or now, now) if waits_for_broker else None,
        **fields,
    )
    return schedule_follow_up(record, now)


def cancel_now(record: Result, now: float) -> Result:
    """End the record's own send, and remember to drop its message if that arrives later."""
    if record.queued_at and not (record.workflow and record.workflow.must_wake):
        record = replace(record, cancelled_sends=(*record.cancelled_sends, record.send))
    return end(close_workflow(record, cancels_steps=True), now, "cancelled")


def cancel_other_sends(record: Result) -> Result:
    cancelled = record.cancelled_sends + record.other_sends
    return replace(record, other_sends=(), cancelled_sends=cancelled)


def forget(token: str, record: Result, now: float) -> Result:
    """Mark another send or a cancelled one as ended, because its message is leaving the broker."""
    if token not in record.other_sends and token not in record.cancelled_sends:
        return record
    cancelled = without(record.cancelled_sends, token)
    waits_for_broker = cancelled or record.workflow or not record.has_ended
    return replace(
        record,
        other_sends=without(record.other_sends, token),
        cancelled_sends=cancelled,
        ended_sends=remember(record.ended_sends, token),
        queued_at=record.queued_at if waits_for_broker else None,
        skipped_at=now,
    )


def close_workflow(record: Result, cancels_steps: bool = False) -> Result:
    """Drop the workflow's state, and leave it to the follow-up to release its steps."""
    workflow = record.workflow
    if workflow is None:
        return record
    to_cancel = workflow.steps if cancels_steps else workflow.steps_to_cancel
    closed = ClosedWorkflow(record.send, workflow.steps, workflow.unsent, to_cancel)
    return replace(
        record,
        workflow=None,
        closed=(*record.closed, closed) if workflow.steps else record.closed,
        progress=(len(workflow.ended | workflow.reported), workflow.steps, None),
        other_sends=(),
        ended_sends=remember(record.ended_sends, *record.other_sends),
    )


def wake(record: Result, now: float) -> Result:
    """Have the workflow's function run again."""
    assert record.workflow is not None
    record = with_workflow(record, run=record.workflow.run + 1, must_wake=True, is_suspended=False)
    return schedule_follow_up(replace(record, queued_at=now), now)


def with_workflow(record: Result, **fields: Any) -> Result:
    assert record.workflow is not None
    return replace(record, workflow=replace(record.workflow, **fields))


def schedule_follow_up(record: Result, now: float) -> Result:
    """Give the process that stores this change `FOLLOW_UP_TIMEOUT` to do any follow-up."""
    due = now + FOLLOW_UP_TIMEOUT if record.needs_follow_up else None
    return record if due == record.follow_up_at else replace(record, follow_up_at=due)


def remember(tokens: tuple[str, ...], *more: str) -> tuple[str, ...]:
    return (*tokens, *more)[-_MAX_SENDS:]


def without(tokens: tuple[str, ...], token: str) -> tuple[str, ...]:
    return tuple(each for each in tokens if each != token)
