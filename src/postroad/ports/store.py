"""The interface of a store: the state that workers share, other than queues.

The rules at the top of broker.py hold here too.
"""

from collections.abc import Container, Coroutine, Sequence
from enum import IntEnum
from typing import Any, Literal, Protocol, TypeVar

from msgspec import Struct

from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec

T = TypeVar("T")

Row = Sequence[Any]
Dialect = Literal["SQLite", "PostgreSQL"]


# The kinds of marks. A mark is a small named text in the store, which may expire.
PAUSES = "pause"
"""Named by queue. The queue is paused while its mark exists."""
TICKS = "cron"
"""Named by queue. The value is the time up to which the queue's cron ticks have been sent."""
SCHEDULES = "cron-schedule"
"""Named by queue. The value is the fingerprint of the schedule that its `TICKS` mark is for."""
WORKERS = "worker"
"""Named "<app> <process>". The value is that process's latest `Heartbeat`."""
PUBLISHERS = "publisher"
"""Named "<app> <event>". The mark says that the app has published that event."""


class LockResult(IntEnum):
    """The store's answer to a request for a lock."""

    OURS = 0
    BUSY = 1
    DONE = 2
    """The work that the name stands for has been recorded as done."""

    @classmethod
    def of(cls, name: str, ours: Container[str], done: Container[str]) -> "LockResult":
        return cls.DONE if name in done else cls.OURS if name in ours else cls.BUSY


class Marks(Struct):
    """The marks of one kind, by name."""

    values: dict[str, str]
    now: float
    """The store's clock, which all workers share."""


class Reservation(Struct):
    """Permission to start `count` calls under a rate limit, the first in `wait` seconds."""

    count: int
    wait: float
    """If `count` is 0, this is how long to wait before asking again."""


class OutboxEntry(Struct):
    """A committed message that has not been relayed to the broker yet."""

    seq: int
    content: bytes


class OutboxBacklog(Struct):
    """How many entries the outbox holds, and the number of the oldest."""

    count: int
    first_seq: int | None


class Session(Protocol):
    """A user's own connection, in their open transaction, on their thread or event loop."""

    dialect: Dialect

    async def execute(self, sql: str, parameters: Any = ()) -> list[Row]:
        """Run one statement. Write its parameters as SQLite does; PostgreSQL takes one `?`."""

    async def on_io_thread(self, work: Coroutine[Any, Any, T]) -> T:
        """Run something that needs our own connection."""


class Outbox(Protocol):
    """The part of a SQL store that can join a user's transaction.

    `backend` names the kind of broker that an entry is for. Only workers of that kind relay it.
    """

    dialect: Dialect | None
    """The kind of database that a session must be on. If None, `join` alone decides."""

    async def join(self, session: Session) -> bool:
        """Make the session ready. False if it is on another database."""

    async def record(self, session: Session, name: str, keep: float, token: str) -> bool:
        """Record work as done. False if it already is, under another token."""

    async def send(
        self, session: Session, subscriptions: Sequence[QueueSpec], message: Outgoing
    ) -> None:
        """Put a message straight into its queues. This is for a store that is also the broker."""

    async def add(self, session: Session, backend: str, content: bytes) -> None: ...

    async def read(self, backend: str) -> list[OutboxEntry]:
        """A page of the committed entries, earliest first."""

    async def delete(self, backend: str, entries: Sequence[OutboxEntry]) -> None: ...

    async def has_entries(self, backend: str) -> bool: ...

    async def backlog(self, backend: str) -> OutboxBacklog: ...


class Store(Protocol):
    """Locks, dedup records, rate limits, marks and history."""

    outbox: Outbox | None

    async def lock(self, owner: str, leases: dict[str, float]) -> list[LockResult]:
        """Take or renew locks by name, each for its lease, unless the name is done."""

    async def unlock(self, owner: str, names: dict[str, float | None]) -> None:
        """Free locks. A name that comes with a duration is first recorded as done for that long."""

    async def reserve(self, name: str, count: int, interval: float, horizon: float) -> Reservation:
        """Reserve up to `count` starts, `interval` apart, that fall within `horizon` seconds."""

    async def marks(self, kind: str) -> Marks:
        """The marks of one kind that have not expired."""

    async def mark(
        self, kind: str, name: str, value: str | None, keep: float | None = None
    ) -> None:
        """Set a mark, for `keep` seconds or for ever. None deletes it."""

    async def add_history(self, page: str, labels: list[str], keep: float) -> None:
        """Keep a text for `keep` seconds, to be found by each of its distinct labels."""

    async def find_history(self, label: str, limit: int) -> list[str]:
        """The pages with this label, the latest first."""

    async def prune(self) -> None:
        """Delete what has expired."""
