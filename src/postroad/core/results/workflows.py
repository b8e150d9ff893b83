"""The changes to a workflow's record, and to those of its steps. See `transitions` for the rules.

A run of the function is stored in four parts, and a crash between any two is harmless:

1. `record_run` stores what the function saw, and how many steps it has sent.
2. `record_step` stores each new step.
3. The broker confirms the steps' messages.
4. `confirm_steps`, and then `suspend` or an ordinary success or failure.
"""

from msgspec import Struct
from msgspec.structs import replace

from postroad.core.envelope import Outgoing
from postroad.core.results.lifecycle import (
    cancel_now,
    forget,
    new_record,
    restart,
    schedule_follow_up,
    wake,
    with_workflow,
)
from postroad.core.results.record import (
    NO_STEPS,
    Result,
    Send,
    Signal,
    Start,
    Step,
    StepSet,
    Wait,
    Workflow,
)
from postroad.core.results.transitions import cancel, fail


class UnsentStep(Struct):
    """A step that the broker is not known to have."""

    message: Outgoing
    send: Send
    step: Step
    is_event: bool
    redrive: int = 0
    """The number of the workflow's redrive that sends this step again, or 0 for its first send."""


class Run(Struct):
    """What one run of a workflow's function did."""

    workflow: Workflow
    """The workflow as the run found it, updated with what the function saw and sent."""
    unsent: list[UnsentStep]
    knew_of_cancel: bool
    """Whether a cancellation had been requested when the run began."""
    wait: Wait | None = None
    """The wait that suspended it. Its `deadline` is None until it is first stored."""
    timeout: float | None = None
    start: Start | None = None


def record_run(owner: str, run: Run, record: Result | None, now: float) -> Result | None:
    """Store what the function saw. Only then may anything that depends on it be sent."""
    if record is None or record.workflow is None or not record.is_owned_by(owner):
        return record
    if record.is_cancel_requested and not run.knew_of_cancel:
        # The run has had no effect yet, so it is discarded for one that sees the cancellation.
        return fail(owner, None, 0, None, record, now)
    stored, seen = record.workflow, run.workflow
    taken = {signal.id for signal in seen.taken[len(stored.taken) :]}
    has_just_seen_cancel = seen.cancelled_at != stored.cancelled_at
    record = with_workflow(
        record,
        start=stored.start or run.start,
        is_returning=seen.is_returning,
        steps=seen.steps,
        ended=seen.ended,
        waits=seen.waits,
        failures=seen.failures,
        taken=seen.taken,
        cancelled_at=seen.cancelled_at,
        signals=tuple(signal for signal in stored.signals if signal.id not in taken),
        # The request to cancel missed any step that was not stored yet, so cancel them all again.
        steps_to_cancel=seen.cancelled_at if has_just_seen_cancel else stored.steps_to_cancel,
        uncaught=seen.uncaught,
        went_on=seen.went_on,
    )
    return schedule_follow_up(record, now) if has_just_seen_cancel else record


def record_step(
    unsent: UnsentStep, is_cancelled: bool, record: Result | None, now: float
) -> Result:
    """Create a step's record, or reopen a failed step for a redrive of its workflow."""
    if record is None:
        record = replace(new_record(unsent.send, now), step=unsent.step, rerun=unsent.redrive)
        if is_cancelled or unsent.is_event:
            state = "cancelled" if is_cancelled else "done"
            return replace(record, state=state, finished_at=now, queued_at=None)
        return record
    if is_cancelled:
        return cancel(record, now) or record
    if record.step is None or record.rerun >= unsent.redrive:
        return record
    must_rerun = is_due_for_rerun(unsent.redrive, record)
    record = replace(record, rerun=unsent.redrive)
    if not must_rerun:  # An operator has redriven the step itself.
        return record
    if not record.has_begun:
        return restart(unsent.send, record, now)
    # Starting a dead workflow afresh would repeat its steps, so it is redriven instead.
    record = redrive(unsent.send, record, now)
    if record.has_ended:  # It cannot be redriven, so it reports the same end once more.
        return schedule_follow_up(replace(record, must_report=True), now)
    return wake(record, now)


def is_due_for_rerun(redrive: int, step: Result) -> bool:
    """Whether a step has failed, and the redrive with this number has not reached it yet."""
    return step.has_ended and step.state != "done" and step.rerun < redrive


def must_send(unsent: UnsentStep, record: Result) -> bool:
    """Whether to send a step's message, now that its record is stored."""
    if unsent.is_event:
        return record.state == "done"
    # The record of a cancelled send is kept until its message arrives, so that must be sent too.
    token = unsent.send.token
    is_untouched = record.send == token and not record.has_ended and record.started_at is None
    return is_untouched or token in record.cancelled_sends


def confirm_steps(owner: str, run: Run, record: Result | None, now: float) -> Result | None:
    """Note that the broker has all the run's steps, so that later runs do not send them again."""
    if record is None or record.workflow is None or not record.is_owned_by(owner):
        return record
    # An event, or a step that was cancelled before it was stored, has no worker to report its end.
    cancelled_at, workflow = run.workflow.cancelled_at or 0, record.workflow
    ended = (
        each.step.position
        for each in run.unsent
        if each.is_event or each.step.position < cancelled_at
    )
    reported = workflow.reported | StepSet.of(ended)
    return with_workflow(record, sent=workflow.steps, reported=reported, steps_to_rerun=NO_STEPS)


def suspend(owner: str, run: Run, record: Result | None, now: float) -> Result | None:
    """Release the claim and suspend the workflow. Wake it at once if its wait is already over."""
    if record is None or run.wait is None or not record.is_owned_by(owner):
        return record
    wait = run.wait
    if wait.deadline is None and run.timeout is not None:
        wait = replace(wait, deadline=now + run.timeout)
    record = replace(record, state="waiting", claim=None, queued_at=None, error=None)
    return wake_if_ready(with_workflow(record, is_suspended=True, wait=wait), now)


def report(send: str, steps: StepSet, record: Result | None, now: float) -> Result | None:
    """Note that these steps have ended, and wake the workflow if its wait is over."""
    if record is None or record.workflow is None or record.send != send:
        return record
    if not steps - record.workflow.reported:
        return record
    return wake_if_ready(with_workflow(record, reported=record.workflow.reported | steps), now)


def add_signal(signal: Signal, record: Result | None, now: float) -> Result | None:
    """Keep a signal until the workflow takes it. A dead workflow keeps it for its redrive."""
    if record is None or (record.has_ended and record.workflow is None):
        return record
    if record.duplicate_of and record.workflow is None:
        signals = (*record.signals_to_pass, signal)
        return schedule_follow_up(replace(record, signals_to_pass=signals), now)
    workflow = record.workflow or Workflow()
    if any(each.id == signal.id for each in workflow.signals + workflow.taken):
        return record
    signals = (*workflow.signals, replace(signal, sent_at=now))
    return wake_if_ready(replace(record, workflow=replace(workflow, signals=signals)), now)


def wake_if_ready(record: Result, now: float) -> Result:
    """Wake a suspended workflow if its wait is over."""
    workflow = record.workflow
    if workflow is None or not workflow.is_suspended or workflow.wait is None:
        return record
    wait = workflow.wait
    is_ready = (
        (wait.steps and not wait.steps - workflow.reported)
        or any(signal.name == wait.signal for signal in workflow.signals)
        or (wait.deadline is not None and wait.deadline <= now)
        or (record.is_cancel_requested and workflow.cancelled_at is None)
    )
    return wake(record, now) if is_ready else record


def release_step(must_cancel: bool, record: Result | None, now: float) -> Result | None:
    """Turn a step into an ordinary message, because its workflow has ended."""
    if record is None or record.step is None:
        return record
    record = schedule_follow_up(replace(record, step=None, must_report=False), now)
    return cancel(record, now) if must_cancel else record


def release_unsent_step(
    send: Send, must_cancel: bool, record: Result | None, now: float
) -> Result | None:
    """Like `release_step`, for a step whose message may never have reached the broker."""
    if record is None:
        # A worker that has lost its claim may still try to store this step. This record stops it.
        return replace(new_record(send, now), state="cancelled", finished_at=now, queued_at=None)
    if record.step is None:
        return record
    if not record.has_ended and record.started_at is None:
        record = cancel_now(record, now)
    for token in record.cancelled_sends:
        record = forget(token, record, now)
    return release_step(must_cancel, record, now)


def redrive(send: Send, record: Result | None, now: float) -> Result:
    """Reopen a dead record for a redrive. A workflow forgets the wait that failed."""
    if record is None:
        return new_record(send, now)
    if record.state != "dead" or not can_redrive(record):
        return record
    record = replace(
        record, state="waiting", attempt=0, error=None, finished_at=None, queued_at=now
    )
    workflow = record.workflow
    if workflow is None or not workflow.uncaught:
        return record
    return with_workflow(
        record,
        wait=None,
        waits=workflow.waits[:-1],
        failures={
            at: each for at, each in workflow.failures.items() if at not in workflow.uncaught
        },
        uncaught=NO_STEPS,
        redrives=workflow.redrives + 1,
        steps_to_rerun=workflow.uncaught,
    )


def can_redrive(record: Result) -> bool:
    """False for a workflow that caught a step's failure, did more work, and raised it again.

    That work may have been a compensation, such as a refund, so the step must not run again.
    """
    return record.workflow is None or not record.workflow.went_on
