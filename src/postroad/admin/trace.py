"""Rebuilds flows from history: which message led to which, and what became of each.

A flow is all the messages that share a TID. The fields of the structs here are `--json` output.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import Literal

import msgspec
from msgspec import Struct

from postroad.admin.existing import require_existing_store
from postroad.admin.snapshots import Snapshot, take_snapshot
from postroad.client.connections import Connections
from postroad.core.envelope import is_label
from postroad.core.results.record import State as RecordState
from postroad.core.results.record import is_step_id
from postroad.core.specs import QueueSpec
from postroad.ports.store import Store
from postroad.telemetry.history import (
    Attempt,
    Ending,
    HistoryRecord,
    Page,
    Sent,
    SubscriptionTimes,
    labels_of,
    read_subscription_times,
)

MAX_FLOWS = 10
_MAX_PAGES = 300
_MAX_RECORDS = 5_000
_SAME_MOMENT = 0.1
"""How long after its `published_at` a message is assumed to be in its queue."""

State = Literal[
    RecordState, "retrying", "snoozed", "delayed", "suspended", "skipped", "gone", "unknown"
]
"""A message is "gone" if its dead letter was deleted or redriven, and nothing later is known."""
_FINAL_STATES: dict[Ending, State] = {
    "ok": "done",
    "duplicate": "done",
    "dead": "dead",
    "cancelled": "cancelled",
    "expired": "expired",
    "replaced": "replaced",
    "skipped": "skipped",
    "suspended": "suspended",
}
"""The endings after which the queue no longer holds the message."""
_HistoryEntry = tuple[str, Sent | Attempt]
"""The name of a process, and a history record that it wrote."""

_decode_page = msgspec.json.Decoder(Page).decode


class TracedAttempt(Struct):
    """One call of a handler."""

    attempt: int
    started_at: datetime
    duration: float
    outcome: Ending | Literal["running"]
    error: str | None
    redelivered: bool
    worker: str
    redriven: bool = False
    """Whether the attempt before this one made a dead letter."""
    repeated: bool = False
    """Whether the message was sent or replayed again after it had been handled."""
    batch_size: int | None = None
    """How many events the call took, if it took several."""


class TracedDelivery(Struct):
    """What became of a message in one queue. An event has one for each subscription."""

    queue: str
    state: State
    due: datetime | None
    attempts: list[TracedAttempt]
    tenant: str | None = None
    """An event's tenant is known only once the subscription has made an attempt."""


class TracedMessage(Struct):
    """One task or event, with what became of it in each queue."""

    id: str
    parent_id: str | None
    name: str
    is_event: bool
    key: str | None
    sender: str | None
    published_at: datetime
    unconfirmed: bool
    """It was sent in a transaction and has not been handled, so it may have been rolled back."""
    queues: list[TracedDelivery]


class Flow(Struct):
    """The messages that share a TID. `truncated` means that history has more than was read."""

    tid: str
    messages: list[TracedMessage]
    """In the order in which they were sent."""
    truncated: bool

    def outline(self) -> Iterator[tuple[TracedMessage, TracedDelivery | None, int]]:
        """Yield the causal tree line by line, as a message, a delivery and a depth.

        An event has a line of its own, with no delivery. This does not recurse, because a task that
        enqueues itself makes a flow of any depth.
        """
        unvisited = {message.id: message for message in self.messages}
        children: dict[tuple[str | None, str | None], list[TracedMessage]] = defaultdict(list)
        for message in self.messages:
            parent = unvisited.get(message.parent_id or "")
            origin = (parent.id, _sending_queue(parent, message)) if parent else (None, None)
            children[origin].append(message)
        # Users can choose ids that form a cycle, which has no root. So every message is queued
        # after the roots, and skipped if it has been shown by then.
        stack: list[tuple[TracedMessage, TracedDelivery | None, int]] = [
            (message, None, 0) for message in reversed([*children[None, None], *self.messages])
        ]
        while stack:
            message, delivery, depth = stack.pop()
            if delivery is None and unvisited.pop(message.id, None) is None:
                continue
            if delivery is not None or message.is_event:
                yield message, delivery, depth
                depth += 1
            sent = children[message.id, delivery.queue if delivery else None]
            stack += ((child, None, depth) for child in reversed(sent))
            if delivery is None:
                stack += ((message, each, depth) for each in reversed(message.queues))


async def find_flows(connections: Connections, label: str) -> list[Flow]:
    """Return the flow with this TID or id, or the latest flows with this key or `once` value."""
    store = connections.require_store("Tracing")
    await require_existing_store(connections)
    tids: dict[str, None] = {}
    for text in await store.find_history(label, _MAX_PAGES) if is_label(label) else ():
        records = reversed(_decode_page(text).records)
        tids |= {r.tid: None for r in records if label in labels_of(r)}
        if label in tids or len(tids) >= MAX_FLOWS:
            break
    if not tids:
        return []
    now = await take_snapshot(connections)
    wanted = [label] if label in tids else list(tids)[:MAX_FLOWS]
    subscribed = await read_subscription_times(store)
    return [await _read_flow(store, tid, now, subscribed) for tid in wanted]


async def _read_flow(store: Store, tid: str, now: Snapshot, subscribed: SubscriptionTimes) -> Flow:
    texts = await store.find_history(tid, _MAX_PAGES)
    by_id: dict[str, list[_HistoryEntry]] = defaultdict(list)
    seen = 0
    for page in map(_decode_page, dict.fromkeys(texts)):  # A write may have been repeated.
        for record in page.records:
            if record.tid != tid:
                continue
            seen += 1
            # The few steps that failed explain a large workflow, so they are kept past the limit.
            if seen <= _MAX_RECORDS or (_is_dead_step(record) and len(by_id) < 2 * _MAX_RECORDS):
                by_id[record.id].append((page.process, record))
    messages = [_trace_message(entries, now, subscribed) for entries in by_id.values()]
    messages.sort(key=lambda message: message.published_at)
    return Flow(tid, messages, len(texts) == _MAX_PAGES or seen > _MAX_RECORDS)


def _is_dead_step(record: Sent | Attempt) -> bool:
    return isinstance(record, Attempt) and record.outcome == "dead" and is_step_id(record.id)


def _trace_message(
    entries: Sequence[_HistoryEntry], now: Snapshot, subscribed: SubscriptionTimes
) -> TracedMessage:
    sent = next((record for _, record in entries if isinstance(record, Sent)), None)
    first = sent or entries[0][1]
    attempts: dict[str, list[tuple[str, Attempt]]] = defaultdict(list)
    for process, record in entries:
        if isinstance(record, Attempt):
            attempts[record.queue].append((process, record))
    subscribers = [
        queue
        for queue in now.catalog.queues.values()
        if any(event.name == first.name for event in queue.events)
    ]
    is_event = sent.queue is None if sent else any(each.name in attempts for each in subscribers)
    if is_event:
        expected = [q.name for q in subscribers if _was_sent_to(q, first, now, subscribed)]
    else:
        expected = [sent.queue] if sent and sent.queue else []
    due = sent.due if sent else None
    queues = [
        _trace_delivery(queue, first.id, due, attempts.get(queue, []), now)
        for queue in sorted({*expected, *attempts})
    ]
    tenants = {record.queue: record.tenant for _, record in entries if record.tenant}
    for delivery in queues:
        delivery.tenant = tenants.get(delivery.queue)
    return TracedMessage(
        id=first.id,
        parent_id=first.parent_id,
        name=first.name,
        is_event=is_event,
        key=first.key,
        sender=sent.app if sent else None,
        published_at=to_datetime(first.published_at),
        unconfirmed=bool(sent and sent.in_transaction and not attempts),
        queues=queues,
    )


def _was_sent_to(
    queue: QueueSpec, event: HistoryRecord, now: Snapshot, subscribed: SubscriptionTimes
) -> bool:
    """False if the subscription began after the event, and so never got it."""
    since = subscribed.get(queue.name, {}).get(event.name, 0)
    if queue.start is not None:
        since = min(since, queue.start)
    # A subscription may be older than history knows, as after an upgrade. Its backlog shows that.
    if (status := now.queues.get(queue.name)) and status.oldest_age and len(queue.events) == 1:
        since = min(since, now.at - status.oldest_age - _SAME_MOMENT)
    return event.published_at >= since


def _trace_delivery(
    queue: str,
    message_id: str,
    due: float | None,
    records: list[tuple[str, Attempt]],
    now: Snapshot,
) -> TracedDelivery:
    records.sort(key=lambda entry: entry[1].started_at)
    runs = [
        TracedAttempt(
            a.attempt,
            to_datetime(a.started_at),
            a.duration,
            a.ending,
            a.error,
            a.redelivered,
            worker,
            batch_size=a.batch_size,
        )
        for worker, a in records
    ]
    # A copy that was skipped says nothing of what became of the message.
    attempts = [a for _, a in records if a.ending != "skipped"] or [a for _, a in records]
    last = attempts[-1] if attempts else None
    if running := _running_attempt(queue, message_id, last, now):
        return TracedDelivery(queue, "running", None, _note_restarts([*runs, running]))
    _note_restarts(runs)
    if last and last.ending in _FINAL_STATES:
        return TracedDelivery(queue, _FINAL_STATES[last.ending], None, runs)
    status = now.queues.get(queue)
    is_empty = status is None or (status.ready, status.unacked, status.delayed) == (0, 0, 0)
    if is_empty and not now.outbox.count:
        return TracedDelivery(queue, "unknown", None, runs)
    if last and last.retry_in is not None:
        due = last.started_at + last.duration + last.retry_in
    if due is not None and due > time.time():
        if last and last.ending == "snoozed":
            return TracedDelivery(queue, "snoozed", to_datetime(due), runs)
        return TracedDelivery(queue, "retrying" if last else "delayed", to_datetime(due), runs)
    return TracedDelivery(queue, "waiting", None, runs)


def _note_restarts(runs: list[TracedAttempt]) -> list[TracedAttempt]:
    """Say why the count of attempts starts again, wherever it does."""
    for before, run in pairwise(each for each in runs if each.outcome != "skipped"):
        run.redriven = before.outcome == "dead"
        run.repeated = before.outcome in ("ok", "duplicate") and not run.redelivered
    return runs


def _running_attempt(
    queue: str, message_id: str, last: Attempt | None, now: Snapshot
) -> TracedAttempt | None:
    """Return the attempt that a worker's heartbeat shows as running, if there is one."""
    for heartbeat in now.heartbeats:
        for call in heartbeat.queues[queue].slowest if queue in heartbeat.queues else ():
            # The call may have ended after the heartbeat was written. History then has its end.
            if call.id == message_id and not (
                last and last.started_at + last.duration > heartbeat.at
            ):
                goes_on = last and last.ending not in _FINAL_STATES
                number = last.attempt + (last.outcome == "retried") if last and goes_on else 1
                started_at = to_datetime(heartbeat.at - call.seconds)
                return TracedAttempt(
                    number, started_at, call.seconds, "running", None, False, heartbeat.process
                )
    return None


def _sending_queue(parent: TracedMessage, child: TracedMessage) -> str | None:
    """Infer which of the parent's queues had the handler that sent the child.

    It is the queue of the sending app whose attempt started last before the send.
    """
    app = child.sender or (None if child.is_event else child.queues[0].queue.partition(".")[0])
    own = [each for each in parent.queues if each.queue.partition(".")[0] == app]
    starts = [
        (run.started_at, each.queue)
        for each in own
        for run in each.attempts
        if run.started_at <= child.published_at
    ]
    candidates = own or ([] if parent.is_event else parent.queues)
    return max(starts)[1] if starts else candidates[0].queue if candidates else None


def to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(min(max(timestamp, 0), 2**37), UTC)
