"""A record of each send and each attempt, which `postroad trace` reads from the store.

History helps diagnosis and is not a guarantee. It is written in the background, nothing waits for
it, and a crash loses the last moments of it.
"""

import asyncio
import atexit
import os
import socket
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, cast

import msgspec
from msgspec import Struct

from postroad.core.envelope import Outgoing
from postroad.core.results.record import RUN_HEADER
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.tenants import stated_tenant
from postroad.ports.store import PUBLISHERS, SUBSCRIPTIONS, Store
from postroad.runtime import io_thread, native
from postroad.runtime.loops import SupervisedLoop

DEFAULT_KEEP = 86_400.0

_PAGE_SIZE = 1_000
_MAX_UNWRITTEN = 50_000
_WRITE_INTERVAL = 0.25
"""The pause between two writes, so that a trickle of messages does not double the store's load."""
_FLUSH_TIMEOUT = 1.0
_PUBLISHER_TTL = 30 * 86_400.0

FirstEnding = Literal["ok", "duplicate", "retried", "dead", "returned"]
"""The endings that the first release knows. Its tools cannot read a page that has another."""
Ending = Literal[FirstEnding, "cancelled", "skipped", "suspended", "snoozed", "expired", "replaced"]
"""How an attempt ended. "returned" means that the message went back to its queue unfinished, and
"skipped" that its record showed it must not run or count, as for a copy of a finished message."""

SubscriptionTimes = dict[str, dict[str, float]]
"""Since when each queue has received each of its events, as far as history knows."""

_CLOSEST: dict[Ending, FirstEnding] = {
    "cancelled": "returned",
    "skipped": "duplicate",
    "suspended": "returned",
    "snoozed": "returned",
    "expired": "returned",
    "replaced": "duplicate",
}


class HistoryRecord(Struct, array_like=True, gc=False):
    """The fields that all records share.

    A record is stored as a JSON array, so a new field must go at the end and have a default.
    """

    tid: str
    id: str
    parent_id: str | None
    key: str | None
    name: str
    published_at: float


class Sent(HistoryRecord, tag="s", omit_defaults=True):
    """A message was sent."""

    app: str
    queue: str | None
    """None for an event."""
    due: float | None
    in_transaction: bool
    """If True, the user may have rolled the send back afterwards."""
    once_value: str | None = None
    tenant: str | None = None


class Attempt(HistoryRecord, tag="a", omit_defaults=True):
    """A worker handled a message, or tried to."""

    queue: str
    attempt: int
    redelivered: bool
    started_at: float
    duration: float
    outcome: FirstEnding
    error: str | None
    retry_in: float | None
    exact_outcome: str | None = None
    """Set if `outcome` is only the closest that the first release knows."""
    once_value: str | None = None
    tenant: str | None = None
    batch_size: int | None = None
    """How many events the call took, if it took several."""

    @property
    def ending(self) -> Ending:
        # An ending from a later release is read as the closest, too.
        return self.exact_outcome if self.exact_outcome in _CLOSEST else self.outcome


def stored_outcomes(ending: Ending) -> tuple[FirstEnding, str | None]:
    """The `outcome` and `exact_outcome` of an attempt with this ending."""
    closest = _CLOSEST.get(ending)
    return (closest, ending) if closest else (cast(FirstEnding, ending), None)


class Page(Struct):
    """The records that one process wrote to the store in one go."""

    process: str
    records: list[Sent | Attempt]


def labels_of(record: Sent | Attempt) -> tuple[str | None, ...]:
    """The texts by which a record is found."""
    return record.tid, record.id, record.key, record.once_value


async def read_subscription_times(store: Store) -> SubscriptionTimes:
    marks = await store.marks(SUBSCRIPTIONS)
    return {queue: msgspec.json.decode(text) for queue, text in marks.values.items()}


def process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


class HistoryRecorder:
    """Collects one app's records from any thread, and writes them to the store in the background.

    If too many pile up, as when the store is down, it drops the oldest.
    """

    def __init__(self, app: str, store: Store, keep: float) -> None:
        self._app = app
        self._store = store
        self._keep = keep
        self._pid = os.getpid()
        self._unwritten: deque[Sent | Attempt] = deque(maxlen=_MAX_UNWRITTEN)
        self._lock = native.Lock()
        self._is_busy = False
        self._writer = SupervisedLoop("Writing history", self._write_if_any)
        self._writing = asyncio.Lock()
        self._published_events: set[str] = set()
        self._announced_events: set[str] = set()
        self._subscriptions: deque[tuple[QueueSpec, float]] = deque()
        _recorders.add(self)

    def describe(self, message: Outgoing, *, in_transaction: bool = False) -> Sent:
        """Make the record of a send. For an event, also note that the app publishes it."""
        e, to = message.envelope, message.destination
        queue = None if isinstance(to, EventSpec) else to.name
        if queue is None:
            self._published_events.add(to.name)
        ids = e.tid, e.id, e.parent_id, e.key, e.name, e.published_at
        tenant = stated_tenant(e)
        return Sent(*ids, self._app, queue, message.due, in_transaction, message.once_value, tenant)

    def add_sent(self, messages: Iterable[Outgoing]) -> None:
        """Record sends. A message that wakes a workflow is not one: it continues the first."""
        self.add(
            [self.describe(m) for m in messages if RUN_HEADER not in (m.envelope.headers or ())]
        )

    def add_subscriptions(self, queues: Iterable[QueueSpec], since: float) -> None:
        """Record that these queues exist, so that a trace does not expect older events in them."""
        self._subscriptions.extend([(queue, since) for queue in queues if queue.events])
        self.add(())

    def add(self, records: Sequence[Sent | Attempt]) -> None:
        with self._lock:
            self._unwritten.extend(records)
            was_idle = bool(records or self._subscriptions) and not self._is_busy
            self._is_busy |= was_idle
        if was_idle:
            self._writer.wake_threadsafe()

    async def flush(self) -> None:
        """Write the remaining records, unless a failing or slow store would delay the exit."""
        if self._writer.backoff.error is None:
            with suppress(Exception):
                await asyncio.wait_for(self._write(), _FLUSH_TIMEOUT)

    async def _write_if_any(self) -> float | None:
        with self._lock:
            self._is_busy = bool(self._unwritten or self._subscriptions)
            if not self._is_busy:
                return None
        await self._write()
        return _WRITE_INTERVAL

    async def _write(self) -> None:
        async with self._writing:
            for _ in range(0, len(self._unwritten), _PAGE_SIZE):
                await self._write_page()
            # These marks tell the dashboard's service map which app publishes which event.
            for event in self._published_events.copy() - self._announced_events:
                await self._store.mark(PUBLISHERS, f"{self._app} {event}", "", _PUBLISHER_TTL)
                self._announced_events.add(event)
            if self._subscriptions:
                await self._write_subscriptions()

    async def _write_subscriptions(self) -> None:
        stored = await read_subscription_times(self._store)
        while self._subscriptions:
            queue, since = self._subscriptions[0]
            known = stored.get(queue.name, {})
            times = stored[queue.name] = {event.name: since for event in queue.events} | known
            if times != known:
                text = msgspec.json.encode(times).decode()
                await self._store.mark(SUBSCRIPTIONS, queue.name, text)
            self._subscriptions.popleft()

    async def _write_page(self) -> None:
        with self._lock:
            size = min(len(self._unwritten), _PAGE_SIZE)
            records = [self._unwritten.popleft() for _ in range(size)]
        labels = {label for r in records for label in labels_of(r) if label}
        content = msgspec.json.encode(Page(process_name(), records)).decode()
        try:
            await self._store.add_history(content, sorted(labels), self._keep)
        except Exception:
            with self._lock:
                self._unwritten = deque([*records, *self._unwritten], _MAX_UNWRITTEN)
            raise


_recorders: weakref.WeakSet[HistoryRecorder] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    for recorder in list(_recorders):
        if recorder._is_busy and recorder._pid == os.getpid():
            io_thread.run(recorder.flush())
