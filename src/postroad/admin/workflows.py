"""Reads workflows from their records: the open ones, and one workflow with all its steps."""

from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal, NamedTuple

from postroad.admin.existing import read_catalog, store_exists
from postroad.client.connections import Connections
from postroad.client.records import PAGE, pages
from postroad.client.results.store import ResultStore
from postroad.core.results import workflows
from postroad.core.results.record import (
    Result,
    State,
    Wait,
    Workflow,
    is_once_record,
    record_name,
    step_names,
)
from postroad.core.results.status import status_of
from postroad.core.text import counted

MAX_LISTED = 20_000
"""How many open workflows of one queue are read for the list."""
_RECORDS_SAMPLED = 20
_MAX_STEPS_NUMBERED = 3
_ARGUMENTS_LENGTH = 200

WorkflowState = Literal[State, "suspended"]


class WorkflowStatus(NamedTuple):
    """What a workflow's own record says about it."""

    queue: str
    id: str
    state: WorkflowState
    enqueued_at: float
    finished_at: float | None
    steps: int
    steps_ended: int
    wait: Wait | None
    """What it waits for while it is suspended. `wait.steps` has only those that have not ended."""
    error: str | None
    is_being_cancelled: bool


class StepStatus(NamedTuple):
    """One step, without its result."""

    position: int
    id: str
    destination: str
    """The task's queue, or the event's name."""
    kind: Literal["task", "event", "workflow"]
    arguments: str
    """The start of their JSON. It is empty once the workflow has ended."""
    state: State
    attempt: int
    error: str | None
    enqueued_at: float
    started_at: float | None
    finished_at: float | None


@dataclass
class WorkflowDetails:
    """A workflow with the steps whose records are still kept."""

    status: WorkflowStatus
    record: Result
    steps: list[StepStatus]
    parent: Result | None
    """The workflow of which this one is a step."""
    now: float

    @property
    def waits_for(self) -> str | None:
        if (wait := self.status.wait) is None:
            return None
        return describe_wait(wait, [step for step in self.steps if step.position in wait.steps])

    @property
    def can_redrive(self) -> bool:
        return self.record.state == "dead" and workflows.can_redrive(self.record)

    def select(self, state: str, destination: str) -> list[StepStatus]:
        """The steps with this state and destination. An empty text stands for any."""
        return [
            step
            for step in self.steps
            if state in ("", step.state) and destination in ("", step.destination)
        ]


class OpenWorkflows(NamedTuple):
    """The workflows that have not ended or are dead letters, the oldest first."""

    workflows: list[WorkflowStatus]
    truncated: list[str]
    """The queues that have more than `MAX_LISTED`."""

    def select(self, state: str, queue: str) -> list[WorkflowStatus]:
        """The workflows with this state and queue. An empty text stands for any."""
        return [w for w in self.workflows if state in ("", w.state) and queue in ("", w.queue)]


async def list_open(connections: Connections) -> OpenWorkflows:
    store, found = _store_of(connections), OpenWorkflows([], [])
    if not await store_exists(connections):
        return found
    catalog = await read_catalog(connections.connection)
    for queue in sorted(spec.name for spec in catalog.queues.values() if not spec.events):
        listed: list[WorkflowStatus] = []
        async with aclosing(scan_open(connections, queue)) as records:
            async for page in records:
                listed += (workflow_status(record, store.now()) for record in page)
                if len(listed) > MAX_LISTED:
                    found.truncated.append(queue)
                    break
        found.workflows.extend(listed[:MAX_LISTED])
    found.workflows.sort(key=lambda workflow: workflow.enqueued_at)
    return found


async def scan_open(connections: Connections, queue: str) -> AsyncGenerator[list[Result], None]:
    """Yield the records of a queue's open and dead workflows, in pages that may be empty."""
    store, after = _store_of(connections), ""
    if not await _has_workflows(store, queue):
        return
    while names := await store.records.names(queue, after, PAGE):
        records = await store.read([name for name in names if not is_once_record(name)])
        yield [r for r in records if r and r.is_workflow and (r.workflow or not r.has_ended)]
        after = names[-1]


async def _has_workflows(store: ResultStore, queue: str) -> bool:
    """Judge a queue by a few of its records, because a task may have millions."""
    names = await store.records.names(queue, "", _RECORDS_SAMPLED)
    records = filter(None, await store.read(names))
    return any(record.is_workflow or _is_event(record) for record in records)


def _is_event(record: Result) -> bool:
    """Whether this step publishes an event. Such a record is listed under its workflow's queue."""
    return record.step is not None and record.step.destination != record.queue


async def read_workflow(connections: Connections, queue: str, id: str) -> WorkflowDetails | None:
    """None if the store has no such workflow."""
    store, name = _store_of(connections), record_name(queue, id)
    (record,) = await store.read([name])
    if record is None or not record.is_workflow or record.queue != queue:
        return None
    status = workflow_status(record, store.now())
    steps = await read_steps(store, record, range(status.steps))
    parent = (await store.read([record.step.workflow]))[0] if record.step else None
    return WorkflowDetails(status, record, steps, parent, store.now())


def workflow_status(record: Result, now: float) -> WorkflowStatus:
    status, workflow = status_of(record, now), record.workflow or Workflow()
    assert status.state != "unknown"
    if wait := workflow.wait if workflow.is_suspended else None:
        wait = Wait(wait.index, wait.steps - workflow.reported, wait.signal, wait.deadline)
    return WorkflowStatus(
        record.queue,
        record.id,
        "suspended" if workflow.is_suspended else status.state,
        record.enqueued_at,
        record.finished_at,
        steps=int(status.progress.total or 0) if status.progress else 0,
        steps_ended=int(status.progress.done) if status.progress else 0,
        wait=wait,
        error=record.error,
        is_being_cancelled=record.is_cancel_requested and not record.has_ended,
    )


async def read_steps(
    store: ResultStore, workflow: Result, positions: Iterable[int]
) -> list[StepStatus]:
    """Read steps a page at a time, because each record also holds the step's arguments."""
    wanted, steps = list(positions), []
    name = record_name(workflow.queue, workflow.id)
    names = step_names(name, workflow.send, max(wanted, default=-1) + 1)
    for page in pages(wanted):
        records, now = await store.read([names[at] for at in page]), store.now()
        found = zip(page, records, strict=True)
        steps += [_step_status(at, record, workflow, now) for at, record in found if record]
    return steps


def _step_status(position: int, record: Result, workflow: Result, now: float) -> StepStatus:
    # A step's record loses its `step` when the workflow ends, and with that an event's name.
    is_event = record.queue == workflow.queue and not record.is_workflow
    if record.step:
        destination = record.step.destination
    elif is_event:
        destination = "(an event)" if record.state == "done" else "(never sent)"
    else:
        destination = record.queue
    has_lost_its_worker = record.state == "running" and not record.is_claimed(now)
    return StepStatus(
        position,
        record.id,
        destination,
        "event" if is_event else "workflow" if record.is_workflow else "task",
        record.step.arguments.body[:_ARGUMENTS_LENGTH] if record.step else "",
        "waiting" if has_lost_its_worker else record.state,
        record.attempt,
        record.error,
        record.enqueued_at,
        record.started_at,
        record.finished_at,
    )


def describe_wait(wait: Wait, steps: Sequence[StepStatus] = ()) -> str:
    """The wait in words, such as "waits for 3 steps". `steps` are some of those it waits for."""
    if not (total := len(wait.steps)):
        return f"waits for the signal {wait.signal}" if wait.signal else "sleeps"
    if len(steps) == total <= _MAX_STEPS_NUMBERED:
        each = (f"step {step.position + 1}, {step.destination} ({step.state})" for step in steps)
        return f"waits for {' and '.join(each)}"
    groups = Counter((step.destination, step.state) for step in steps).most_common(5)
    parts = [f"{count:,} of {to} ({state})" for (to, state), count in groups]
    if groups and (rest := total - sum(count for _, count in groups)):
        parts.append(f"and {rest:,} more")
    return f"waits for {counted(total, 'step')}" + (f": {', '.join(parts)}" if parts else "")


def _store_of(connections: Connections) -> ResultStore:
    return ResultStore(connections.require_store("Showing workflows").records)
