"""Piecing a flow together from history: which message led to which, and what became of each."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec import Struct

from postroad.admin.observe import Snapshot, look
from postroad.client.connections import Connections
from postroad.core.envelope import is_label
from postroad.ports.store import Store
from postroad.telemetry.history import Attempt, Ending, Page, Sent

MOST_FLOWS = 10
_MOST_PAGES = 300
_MOST_RECORDS = 5_000

State = Literal["done", "dead", "running", "retrying", "delayed", "waiting", "unknown"]
_Entry = tuple[str, Sent | Attempt]
"""A record, and the process that wrote it."""

_decode_page = msgspec.json.Decoder(Page).decode


class Run(Struct):
    attempt: int
    started_at: datetime
    duration: float
    outcome: Ending | Literal["running"]
    error: str | None
    redelivered: bool
    worker: str


class Handling(Struct):
    """What one queue made of a message."""

    queue: str
    state: State
    due: datetime | None
    attempts: list[Run]


class Traced(Struct):
    id: str
    parent_id: str | None
    name: str
    is_event: bool
    key: str | None
    sender: str | None
    published_at: datetime
    unconfirmed: bool
    """It was sent in a transaction and has not been handled, so it may have been rolled back."""
    queues: list[Handling]


class Flow(Struct):
    tid: str
    messages: list[Traced]
    """In the order in which they were sent."""
    truncated: bool

    def outline(self) -> Iterator[tuple[Traced, Handling | None, int]]:
        """The causal tree as lines, each with its depth: an event alone, or a queue's handling.

        Without recursion, since a task that enqueues itself makes a flow of any depth.
        """
        left = {message.id: message for message in self.messages}
        children: dict[tuple[str | None, str | None], list[Traced]] = defaultdict(list)
        for message in self.messages:
            parent = left.get(message.parent_id or "")
            place = (parent.id, _sending_queue(parent, message)) if parent else (None, None)
            children[place].append(message)
        # After the roots come all the rest, since ids that users chose can form a ring.
        stack: list[tuple[Traced, Handling | None, int]] = [
            (message, None, 0) for message in reversed([*children[None, None], *self.messages])
        ]
        while stack:
            message, handling, depth = stack.pop()
            if handling is None and left.pop(message.id, None) is None:
                continue
            if handling is not None or message.is_event:
                yield message, handling, depth
                depth += 1
            sent = children[message.id, handling.queue if handling else None]
            stack += ((child, None, depth) for child in reversed(sent))
            if handling is None:
                stack += ((message, each, depth) for each in reversed(message.queues))


async def find_flows(connections: Connections, label: str) -> list[Flow]:
    """The flow with this TID or message id, or the latest ones with this key."""
    store = connections.require_store("Tracing")
    tids: dict[str, None] = {}
    for text in await store.find_history(label, _MOST_PAGES) if is_label(label) else ():
        records = reversed(_decode_page(text).records)
        tids |= {r.tid: None for r in records if label in (r.tid, r.id, r.key)}
        if label in tids or len(tids) >= MOST_FLOWS:
            break
    if not tids:
        return []
    now = await look(connections)
    wanted = [label] if label in tids else list(tids)[:MOST_FLOWS]
    return [await _read_flow(store, tid, now) for tid in wanted]


async def _read_flow(store: Store, tid: str, now: Snapshot) -> Flow:
    texts = await store.find_history(tid, _MOST_PAGES)
    by_id: dict[str, list[_Entry]] = defaultdict(list)
    seen = 0
    for page in map(_decode_page, dict.fromkeys(texts)):  # A write may have been repeated.
        for record in page.records:
            if record.tid == tid and (seen := seen + 1) <= _MOST_RECORDS:
                by_id[record.id].append((page.process, record))
        if seen > _MOST_RECORDS:
            break
    messages = [_piece_together(entries, now) for entries in by_id.values()]
    messages.sort(key=lambda message: message.published_at)
    return Flow(tid, messages, len(texts) == _MOST_PAGES or seen > _MOST_RECORDS)


def _piece_together(entries: Sequence[_Entry], now: Snapshot) -> Traced:
    sent = next((record for _, record in entries if isinstance(record, Sent)), None)
    first = sent or entries[0][1]
    attempts: dict[str, list[tuple[str, Attempt]]] = defaultdict(list)
    for process, record in entries:
        if isinstance(record, Attempt):
            attempts[record.queue].append((process, record))
    subscribers = [
        queue.name
        for queue in now.catalog.queues.values()
        if any(event.name == first.name for event in queue.events)
    ]
    is_event = sent.queue is None if sent else not attempts.keys().isdisjoint(subscribers)
    expected = subscribers if is_event else [sent.queue] if sent and sent.queue else []
    due = sent.due if sent else None
    queues = [
        _handling(queue, first.id, due, attempts.get(queue, []), now)
        for queue in sorted({*expected, *attempts})
    ]
    return Traced(
        id=first.id,
        parent_id=first.parent_id,
        name=first.name,
        is_event=is_event,
        key=first.key,
        sender=sent.app if sent else None,
        published_at=_moment(first.published_at),
        unconfirmed=bool(sent and sent.in_transaction and not attempts),
        queues=queues,
    )


def _handling(
    queue: str, message_id: str, due: float | None, made: list[tuple[str, Attempt]], now: Snapshot
) -> Handling:
    made.sort(key=lambda entry: entry[1].started_at)
    runs = [
        Run(a.attempt, _moment(a.started_at), a.duration, a.outcome, a.error, a.redelivered, worker)
        for worker, a in made
    ]
    last = made[-1][1] if made else None
    if running := _running(queue, message_id, last, now):
        return Handling(queue, "running", None, [*runs, running])
    if last and last.outcome in ("ok", "duplicate", "dead"):
        return Handling(queue, "dead" if last.outcome == "dead" else "done", None, runs)
    status = now.queues.get(queue)
    is_empty = status is None or (status.ready, status.unacked, status.delayed) == (0, 0, 0)
    if is_empty and not now.outbox.count:
        return Handling(queue, "unknown", None, runs)
    if last and last.retry_in is not None:
        due = last.started_at + last.duration + last.retry_in
    if due is not None and due > time.time():
        return Handling(queue, "retrying" if last else "delayed", _moment(due), runs)
    return Handling(queue, "waiting", None, runs)


def _running(queue: str, message_id: str, last: Attempt | None, now: Snapshot) -> Run | None:
    for report in now.reports:
        for call in report.queues[queue].slowest if queue in report.queues else ():
            # The report may be older than the record of that very call's end.
            if call.id == message_id and not (last and last.started_at + last.duration > report.at):
                number = last.attempt + (last.outcome == "retried") if last else 1
                started_at = _moment(report.at - call.seconds)
                return Run(number, started_at, call.seconds, "running", None, False, report.process)
    return None


def _sending_queue(parent: Traced, child: Traced) -> str | None:
    """Whose handler sent the child: the one of its app that had last started by then."""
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


def _moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(min(max(timestamp, 0), 2**37), UTC)
