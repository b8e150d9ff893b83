"""The interface of a store: the state that workers share, other than queues.

The rules at the top of broker.py hold here too.
"""

from collections.abc import Collection, Container, Coroutine, Sequence
from enum import IntEnum
from typing import Any, Literal, Protocol, TypeVar

from msgspec import Struct

from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.records import Conflicts, Records, RecordWrite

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
TIMINGS = "cron-timing"
"""Named by queue. The value is the `Timing` with which its task was last declared, as JSON."""
LAST_TICKS = "cron-last"
"""Named by queue. The value is the time of the last tick that was sent."""
SCHEDULED_QUEUES = "stored-schedules"
"""Named by queue. The mark says that a schedule has been saved or deleted for that queue, which the
broker may not know yet."""
WORKERS = "worker"
"""Named "<app> <process>". The value is that process's latest `Heartbeat`."""
LAST_REPORTS = "last-report"
"""Named by `Heartbeat.identity`. The value is a recent `Heartbeat`, which outlives its process."""
USUAL_TIMES = "usual-time"
"""Named by queue. The value is the queue's `UsualTime`."""
PUBLISHERS = "publisher"
"""Named "<app> <event>". The mark says that the app has published that event."""
SUBSCRIPTIONS = "subscription"
"""Named by queue. The value is a JSON object that says since when it subscribes to each event."""
SKIP_RULES = "skip-rules"
"""Named by queue. The value is the `SkipRules` of the subscription's latest worker."""
LOGOUTS = "logout"
"""Named by the id of a dashboard's session. The mark says that the session has logged out."""
RELAYS = "relay"
"""Named "<app>". The value is the broker URL of the app's latest worker, as in `Origin.broker`."""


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
        """Run one statement, and return its rows.

        On SQLite, placeholders are written as usual. On PostgreSQL a statement takes at most one
        parameter, written as `?`.
        """

    async def on_io_thread(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the I/O thread, where the store's own connection lives."""


class Outbox(Protocol):
    """The part of a SQL store that can join a user's transaction.

    `backend` names the kind of broker that an entry is for. Only workers of that kind read it.
    """

    dialect: Dialect | None
    """The kind of database that a session must be on. If None, `join` alone decides."""

    async def join(self, session: Session) -> bool:
        """Prepare the session for the calls below. False if it is not on the store's database."""

    async def record(self, session: Session, name: str, keep: float, token: str) -> bool:
        """Record `once` work as done, for `keep` seconds. False if another token has done so."""

    async def write_records(self, session: Session, writes: Sequence[RecordWrite]) -> Conflicts:
        """Like `Records.write`, but inside the session's transaction, and without notifications.

        It waits for a record that another open transaction has changed.
        """

    async def send(
        self, session: Session, subscriptions: Sequence[QueueSpec], message: Outgoing
    ) -> None:
        """Put a message straight into its queues. This is for a store that is also the broker."""

    async def add(self, session: Session, backend: str, content: bytes) -> None:
        """Add an encoded message to the outbox, inside the session's transaction."""

    async def read(self, backend: str, skip: Collection[int] = ()) -> list[OutboxEntry]:
        """A page of the committed entries, earliest first, without those numbered in `skip`."""

    async def delete(self, backend: str, entries: Sequence[OutboxEntry]) -> None:
        """Delete entries that have been relayed."""

    async def has_entries(self, backend: str, skip: Collection[int] = ()) -> bool: ...

    async def backlog(self, backend: str) -> OutboxBacklog: ...


class Store(Protocol):
    """Locks, dedup records, rate limits, marks, history and records."""

    outbox: Outbox | None
    records: Records

    enforces_rates: bool = True
    """False only in the test kit, where no test should wait for a rate limit."""

    async def lock(self, owner: str, leases: dict[str, float]) -> list[LockResult]:
        """Take or renew locks for `owner`, and return a result for each, in order.

        `leases` maps each lock's name to the seconds for which to hold it. A name that is recorded
        as done cannot be locked.
        """

    async def unlock(self, owner: str, names: dict[str, float | None]) -> None:
        """Free locks. A name that maps to seconds is first recorded as done for that long."""

    async def reserve(self, name: str, count: int, interval: float, horizon: float) -> Reservation:
        """Reserve start times for up to `count` calls under the rate limit `name`.

        They are `interval` seconds apart, and all fall within the next `horizon` seconds.
        """

    async def marks(self, kind: str) -> Marks:
        """The marks of one kind that have not expired."""

    async def mark(
        self, kind: str, name: str, value: str | None, keep: float | None = None
    ) -> None:
        """Set a mark, for `keep` seconds or for ever. A `value` of None deletes it."""

    async def add_history(self, page: str, labels: list[str], keep: float) -> None:
        """Keep a page of history for `keep` seconds.

        The labels are the distinct texts, such as TIDs and keys, by which `find_history` finds it.
        """

    async def find_history(self, label: str, limit: int) -> list[str]:
        """The pages with this label, the latest first."""

    async def prune(self) -> None:
        """Delete what has expired."""
