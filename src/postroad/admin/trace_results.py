"""Completes flows from the records of results and workflows.

History lists past attempts, and by default lasts only a day. A record has the present state, such
as that a waiting message was cancelled, or what a month-old workflow is waiting for.
"""

from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from postroad.admin.statuses import find_records
from postroad.admin.trace import (
    Flow,
    State,
    TracedDelivery,
    TracedMessage,
    find_flows,
    to_datetime,
)
from postroad.admin.trace_letters import check_letters
from postroad.admin.workflows import describe_wait, read_steps, workflow_status
from postroad.client.connections import Connections
from postroad.client.debounce import key_name, key_store
from postroad.client.results.store import ResultStore
from postroad.core.results.record import Result, is_step_id, record_name
from postroad.core.results.status import status_of
from postroad.core.text import counted

_MAX_STEPS_READ = 500
"""A step's record holds its arguments, so only this many are read to describe a wait."""
_MAX_MISSING_WORKFLOWS = 10
_SAME_TIME = 0.01
"""A record and a traced message whose times of sending are this close are of the same send."""


@dataclass
class WorkflowSummary:
    """A workflow's state in words."""

    progress: str | None = None
    wait: str | None = None
    until: datetime | None = None
    has_record: bool = False


@dataclass
class Trace:
    """A flow, with a summary of each of its workflows by message id."""

    flow: Flow
    workflows: dict[str, WorkflowSummary]
    letters: set[tuple[str, str]]
    """The queue and id of each dead letter that was seen in the broker."""


async def find_traces(connections: Connections, label: str) -> list[Trace]:
    """Like `find_flows`. An open workflow is found by its id even after its history has expired."""
    flows = await find_flows(connections, label)
    reader = _RecordReader(connections)
    if not flows:
        for record in await find_records(connections, [label]):
            if start := record.workflow and record.workflow.start:
                flows.append(Flow(start.tid, [_message_of(record)], truncated=False))
    return [await reader.complete(flow) for flow in flows]


class _RecordReader:
    """Reads the records of a flow's messages, and adds what they say to the flow."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._store = ResultStore(connections.require_store("Tracing").records)
        self._debounced_keys = key_store(self._store.records)

    async def complete(self, flow: Flow) -> Trace:
        parents = {m.parent_id for m in flow.messages if m.parent_id and is_step_id(m.id)}
        missing = sorted(parents - {message.id for message in flow.messages})
        found = await find_records(self._connections, missing[:_MAX_MISSING_WORKFLOWS])
        flow.messages += map(_message_of, found)
        flow.messages.sort(key=lambda message: message.published_at)

        tasks = [(m, each) for m in flow.messages if not m.is_event for each in m.queues]
        names = [record_name(delivery.queue, message.id) for message, delivery in tasks]
        records = await self._store.read(names)
        workflows = {id: WorkflowSummary() for id in parents}
        for (message, delivery), record in zip(tasks, records, strict=True):
            if any(run.outcome == "suspended" for run in delivery.attempts):
                workflows.setdefault(message.id, WorkflowSummary())
            if record is None or not _is_record_of(message, record):
                continue
            delivery.state = self._state(delivery, record)
            if delivery.state not in ("delayed", "retrying", "snoozed"):
                delivery.due = None
            if record.is_workflow:
                summary = workflows[message.id] = await self._summary(record)
                delivery.due = delivery.due or summary.until
        await self._note_debounced([(m, each) for m, each in tasks if each.state == "waiting"])
        return Trace(flow, workflows, await check_letters(self._connections.connection, flow))

    async def _note_debounced(self, waiting: list[tuple[TracedMessage, TracedDelivery]]) -> None:
        """History does not have the snoozes of `debounce`, so they are read from the keys."""
        keys = await self._debounced_keys.read([key_name(d.queue, m.key) for m, d in waiting])
        for (message, delivery), key in zip(waiting, keys, strict=True):
            if key and key.pending and key.pending[1] == message.id:
                is_quiet = key.due <= self._debounced_keys.now()
                if key.claim or not is_quiet:
                    delivery.state = "snoozed"
                    delivery.due = None if is_quiet else to_datetime(key.due)

    def _state(self, delivery: TracedDelivery, record: Result) -> State:
        if record.workflow and record.workflow.is_suspended:
            return "suspended"
        state = status_of(record, self._store.now()).state
        # History also knows whether a waiting message is delayed, or seems to have been lost.
        if state == "waiting" and delivery.state in ("delayed", "retrying", "snoozed", "unknown"):
            return delivery.state
        return state

    async def _summary(self, record: Result) -> WorkflowSummary:
        status = workflow_status(record, self._store.now())
        summary = WorkflowSummary(_progress(status.steps_ended, status.steps), has_record=True)
        if wait := status.wait:
            steps = await read_steps(self._store, record, islice(wait.steps, _MAX_STEPS_READ))
            summary.wait = describe_wait(wait, steps)
            summary.until = to_datetime(wait.deadline) if wait.deadline else None
        return summary


def _is_record_of(message: TracedMessage, record: Result) -> bool:
    """False if the id has been used again since, for another send."""
    sent_apart = abs(record.enqueued_at - message.published_at.timestamp())
    return is_step_id(message.id) or sent_apart < _SAME_TIME


def _progress(ended: int, steps: int) -> str | None:
    return f"{ended:,} of {counted(steps, 'step')} ended" if steps else None


def _message_of(record: Result) -> TracedMessage:
    """Rebuild a workflow's message from its record, because history no longer has it."""
    start = record.workflow and record.workflow.start
    return TracedMessage(
        id=record.id,
        parent_id=start.parent_id if start else None,
        name=record.queue.partition(".")[2],
        is_event=False,
        key=None,
        sender=None,
        published_at=to_datetime(record.enqueued_at),
        unconfirmed=False,
        queues=[TracedDelivery(record.queue, "waiting", None, [])],
    )
