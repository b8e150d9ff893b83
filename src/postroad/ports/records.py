"""Records: named values in the store that are changed by compare-and-set.

A store does not look inside a record. The rules at the top of broker.py hold here too. All times
are by the store's clock, which all processes share.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct


class Record(Struct, gc=False):
    """A stored value, and the version that a writer must name to replace it."""

    version: int
    """A random number below 2**52 that the last writer chose."""
    value: bytes
    """JSON in UTF-8, without NUL bytes."""


class RecordWrite(Struct, gc=False):
    """Replaces a record, or deletes it, if nobody has changed it since it was read."""

    name: str
    expected: int | None
    """The version that was read. None means that there was no record, or that it had expired."""
    record: Record | None
    """None deletes the record."""
    app: str
    """With `queue`, this says where the record is listed. Neither changes during its life."""
    queue: str
    keep: float | None = None
    """The record expires after this many seconds. `Records.names` lists those that have None."""
    due: float | None = None
    """From this time on, `Records.due` lists the record. A record that expires is never due."""
    notify: bool = False
    """Whether to tell those who `watch` the record."""


class RecordPage(Struct):
    """The records that one read has found, and the store's time at that read."""

    records: list[Record | None]
    now: float


class DueRecords(Struct):
    """The answer of `Records.due`, with the store's time."""

    names: list[str]
    """The records that are due, the earliest first."""
    next_at: float | None
    """When the next record becomes due."""
    now: float


Conflicts = dict[str, Record | None]
"""The writes that were not made, by name, each with the record as it is now."""


class Records(Protocol):
    """A store's records.

    Callers keep each request to about 1,000 names, and no name appears twice in one request.
    A name has at most 2,000 bytes, and no NUL.
    """

    async def read(self, names: Sequence[str]) -> RecordPage:
        """The records with these names, in order. None stands for one that does not exist."""

    async def write(self, writes: Sequence[RecordWrite]) -> Conflicts:
        """Make each write whose expected version is current, durably and independently.

        A record that a user's open transaction has changed counts as a conflict, so that it holds
        up no other write. So may one that another process is writing at that moment. Such a
        conflict carries the last committed record, which may be the expected one. SQLite, which has
        one lock for the whole file, waits instead.

        After an error, any of the writes may have been made. A full Redis refuses a request only if
        it does nothing but add records.
        """

    async def due(self, app: str, limit: int) -> DueRecords:
        """Up to `limit` due records of an app. Those that are not due add nothing to the cost."""

    async def names(self, queue: str, after: str, limit: int) -> list[str]:
        """The names of a queue's records that have no expiry, in the order of their bytes."""

    def watch(self, name: str, on_change: Callable[[], None]) -> Callable[[], None]:
        """Call `on_change` soon after any process writes the record with `notify`.

        Returns the function that ends the watch. A call is only a hint: it may come without a
        change, and an outage may lose it. A store that starts to listen only after `watch` has
        returned calls `on_change` at that moment, so that the caller misses no change in between.
        """
