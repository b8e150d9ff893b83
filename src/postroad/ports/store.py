"""The port for what workers share beside queues. The rules of `ports.py` hold here too."""

from collections.abc import Container, Coroutine, Sequence
from enum import IntEnum
from typing import Any, Literal, Protocol, TypeVar

from msgspec import Struct

from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec

T = TypeVar("T")

Row = Sequence[Any]
Dialect = Literal["SQLite", "PostgreSQL"]


class LockResult(IntEnum):
    OURS = 0
    BUSY = 1
    DONE = 2
    """The work that the name stands for has been recorded as done."""

    @classmethod
    def of(cls, name: str, ours: Container[str], done: Container[str]) -> "LockResult":
        return cls.DONE if name in done else cls.OURS if name in ours else cls.BUSY


class Marks(Struct):
    values: dict[str, str]
    now: float
    """The store's clock, which all workers share."""


class Reservation(Struct):
    """Turns at a rate limit: `count` of them an interval apart, the first in `wait` seconds."""

    count: int
    wait: float
    """With a count of 0: how long until there is any point in asking again."""


class OutboxEntry(Struct):
    seq: int
    content: bytes


class OutboxBacklog(Struct):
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

    `backend` names the kind of broker that an entry is for, so that no other kind relays it.
    """

    dialect: Dialect | None
    """None leaves it to `join` to say which sessions it takes."""

    async def join(self, session: Session) -> bool:
        """Make the session ready. False if it is on another database."""

    async def record(self, session: Session, name: str, keep: float, token: str) -> bool:
        """Record work as done. False if it already is, under another token."""

    async def send(
        self, session: Session, subscriptions: Sequence[QueueSpec], message: Outgoing
    ) -> None:
        """Where the store is the broker too: put a message straight into its queues."""

    async def add(self, session: Session, backend: str, content: bytes) -> None: ...

    async def read(self, backend: str) -> list[OutboxEntry]:
        """A page of the committed entries, earliest first."""

    async def delete(self, backend: str, entries: Sequence[OutboxEntry]) -> None: ...

    async def has_entries(self, backend: str) -> bool: ...

    async def backlog(self, backend: str) -> OutboxBacklog: ...


class Store(Protocol):
    outbox: Outbox | None

    async def lock(self, owner: str, leases: dict[str, float]) -> list[LockResult]:
        """Take or renew locks by name, each for its lease, unless the name is done."""

    async def unlock(self, owner: str, names: dict[str, float | None]) -> None:
        """Free locks. A name that comes with a duration is first recorded as done for that long."""

    async def reserve(self, name: str, count: int, interval: float, horizon: float) -> Reservation:
        """Take the next free turns, up to `count`, that begin within `horizon` seconds."""

    async def marks(self, kind: str) -> Marks:
        """The small named values of a kind that have not expired."""

    async def mark(
        self, kind: str, name: str, value: str | None, keep: float | None = None
    ) -> None:
        """Set a value, for `keep` seconds or for ever. None deletes it."""

    async def add_history(self, page: str, labels: list[str], keep: float) -> None:
        """Keep a text for `keep` seconds, to be found by each of its distinct labels."""

    async def find_history(self, label: str, limit: int) -> list[str]:
        """The pages with this label, the latest first."""

    async def prune(self) -> None:
        """Drop what has expired."""


PAUSES = "pause"
"""By queue."""
TICKS = "cron"
"""By queue: the moment up to which its ticks have been sent."""
WORKERS = "worker"
"""By app and process, with a space between: its latest `Report`."""
PUBLISHERS = "publisher"
"""By app and event, with a space between: that the one has published the other."""
