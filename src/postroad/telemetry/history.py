"""What `trace` reads: a record of each send and attempt, written to the store in the background.

History is a diagnosis, not a guarantee. Nothing waits for it, and a crash loses its last moments.
"""

import asyncio
import atexit
import os
import socket
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context
from typing import Literal

import msgspec
from msgspec import Struct

from postroad.core.envelope import Outgoing
from postroad.core.specs import EventSpec
from postroad.ports.store import PUBLISHERS, Store
from postroad.runtime import io_thread
from postroad.runtime.backoff import Backoff

DEFAULT_KEEP = 86_400.0

_PAGE = 1_000
_MOST_UNWRITTEN = 50_000
_LINGER = 0.25
"""Between two writes, so that a trickle of messages does not double the store's commits."""
_EXIT_PATIENCE = 1.0
_PUBLISHER_KEPT = 30 * 86_400.0

Ending = Literal["ok", "duplicate", "retried", "dead", "returned"]


class Record(Struct, array_like=True, gc=False):
    """Stored as a JSON array, so fields are only ever added at the end, with defaults."""

    tid: str
    id: str
    parent_id: str | None
    key: str | None
    name: str
    published_at: float


class Sent(Record, tag="s"):
    app: str
    queue: str | None
    """None for an event."""
    due: float | None
    in_transaction: bool
    """Whether the user may still have rolled it back."""


class Attempt(Record, tag="a"):
    queue: str
    attempt: int
    redelivered: bool
    started_at: float
    duration: float
    outcome: Ending
    error: str | None
    retry_in: float | None


class Page(Struct):
    process: str
    records: list[Sent | Attempt]


def process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


class HistoryRecorder:
    """Takes records from any thread. While the store is away, it drops the oldest."""

    def __init__(self, app: str, store: Store, keep: float) -> None:
        self._app = app
        self._store = store
        self._keep = keep
        self._pid = os.getpid()
        self._unwritten: deque[Sent | Attempt] = deque(maxlen=_MOST_UNWRITTEN)
        self._lock = threading.Lock()
        self._busy = False
        self._writing: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        self._backoff = Backoff("Writing history")
        self._published: set[str] = set()
        self._announced: set[str] = set()
        _recorders.add(self)

    def describe(self, message: Outgoing, *, in_transaction: bool = False) -> Sent:
        e, to = message.envelope, message.destination
        queue = None if isinstance(to, EventSpec) else to.name
        if queue is None:
            self._published.add(to.name)
        ids = e.tid, e.id, e.parent_id, e.key, e.name, e.published_at
        return Sent(*ids, self._app, queue, message.due, in_transaction)

    def add(self, records: Sequence[Sent | Attempt]) -> None:
        with self._lock:
            self._unwritten.extend(records)
            was_idle = bool(records) and not self._busy
            self._busy |= was_idle
        if was_idle:
            io_thread.loop().call_soon_threadsafe(self._start_writing, context=Context())

    async def flush(self) -> None:
        """Write what is left, unless that would hold up an exit."""
        if self._backoff.error is None:
            with suppress(Exception):
                await asyncio.wait_for(self._write(), _EXIT_PATIENCE)

    def _start_writing(self) -> None:
        self._writing = asyncio.create_task(self._keep_writing())

    async def _keep_writing(self) -> None:
        while True:
            try:
                await self._write()
            except Exception as error:
                await self._backoff.wait(error)
            else:
                self._backoff.reset()
            await asyncio.sleep(_LINGER)
            with self._lock:
                self._busy = bool(self._unwritten)
                if not self._busy:
                    return

    async def _write(self) -> None:
        async with self._turn:
            for _ in range(0, len(self._unwritten), _PAGE):
                await self._write_page()
            for event in self._published.copy() - self._announced:
                await self._store.mark(PUBLISHERS, f"{self._app} {event}", "", _PUBLISHER_KEPT)
                self._announced.add(event)

    async def _write_page(self) -> None:
        with self._lock:
            records = [self._unwritten.popleft() for _ in range(min(len(self._unwritten), _PAGE))]
        labels = {label for r in records for label in (r.tid, r.id, r.key) if label}
        content = msgspec.json.encode(Page(process_name(), records)).decode()
        try:
            await self._store.add_history(content, sorted(labels), self._keep)
        except Exception:
            with self._lock:
                self._unwritten = deque([*records, *self._unwritten], _MOST_UNWRITTEN)
            raise


_recorders: weakref.WeakSet[HistoryRecorder] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    for recorder in list(_recorders):
        if recorder._busy and recorder._pid == os.getpid():
            io_thread.run(recorder.flush())
