"""The kit's store. The outbox and `once` records go to the test's own database, if it names one.

That database may outlive the test, so each kit puts a prefix of its own on the names there.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from postroad.backends.sqlite.broker import SQLiteBroker
from postroad.backends.sub_queues.layout import route
from postroad.client.transaction import OutboxMessage
from postroad.core.envelope import Outgoing, new_id
from postroad.core.errors import ConfigError
from postroad.core.specs import QueueSpec
from postroad.ports.records import Conflicts, RecordWrite
from postroad.ports.store import (
    LockResult,
    Marks,
    Outbox,
    OutboxBacklog,
    OutboxEntry,
    Reservation,
    Session,
    Store,
)
from postroad.runtime import io_thread
from postroad.testing._results import KitRecords, PendingChange, PendingWrite
from postroad.testing._uncommitted import UncommittedEntries

_HAS_ENTRY = {
    "SQLite": "SELECT 1 FROM postroad_outbox WHERE backend = ? AND CAST(content AS TEXT) = ?",
    "PostgreSQL": "SELECT 1 FROM postroad.outbox WHERE backend = ? AND content = ?",
}


class KitStore(Store):
    """Splits a store's work between two databases.

    `shared` is the test's database, and holds the outbox and the `once` locks and records. `own` is
    the kit's temporary file, and holds the rest.
    """

    enforces_rates = False
    is_inline = False
    """In an inline drain the test may have locked its database, so `own` holds all locks."""

    def __init__(self, broker: SQLiteBroker, own: Store, shared: Store) -> None:
        self._own = own
        self._shared = shared
        self._prefix = f"test-{new_id()}:"
        self.records: KitRecords = KitRecords(own.records)
        self.outbox: KitOutbox = KitOutbox(broker, self, shared, self._prefix)

    async def lock(self, owner: str, leases: dict[str, float]) -> list[LockResult]:
        return await self._store_for(leases).lock(owner, self._prefixed(leases))

    async def unlock(self, owner: str, names: dict[str, float | None]) -> None:
        await self._store_for(names).unlock(owner, self._prefixed(names))

    async def reserve(self, name: str, count: int, interval: float, horizon: float) -> Reservation:
        """Ignore the rate limit. Grant one start, because a worker would space out several."""
        return Reservation(1, 0)

    async def marks(self, kind: str) -> Marks:
        return await self._own.marks(kind)

    async def mark(
        self, kind: str, name: str, value: str | None, keep: float | None = None
    ) -> None:
        await self._own.mark(kind, name, value, keep)

    async def add_history(self, page: str, labels: list[str], keep: float) -> None:
        await self._own.add_history(page, labels, keep)

    async def find_history(self, label: str, limit: int) -> list[str]:
        return await self._own.find_history(label, limit)

    async def prune(self) -> None:
        await self._own.prune()

    def _store_for(self, names: dict[str, Any]) -> Store:
        is_own = self.is_inline or all(name.startswith("relay to ") for name in names)
        return self._own if is_own else self._shared

    def _prefixed(self, names: dict[str, Any]) -> dict[str, Any]:
        return {self._prefix + name: value for name, value in names.items()}


class KitOutbox(Outbox):
    """The outbox in the test's database.

    On Django it uses `on_commit` instead of the table, so that database needs no URL and may be in
    memory. A change to a record stays in this process, and the table holds only an id for it.
    """

    dialect = None

    def __init__(self, broker: SQLiteBroker, store: KitStore, shared: Store, prefix: str) -> None:
        assert shared.outbox is not None
        self._broker = broker
        self._store = store
        self._outbox = shared.outbox
        self._prefix = prefix
        self._relayed: dict[int, OutboxEntry] = {}
        self._changes_in_table: dict[str, PendingChange] = {}
        self._once_records_in_table: dict[str, Callable[[], Awaitable[None]]] = {}
        self.uncommitted = UncommittedEntries(prefix, self._deliver)
        # Django drops its commit hooks when the transaction ends, which removes them here too.
        self._changes_in_hooks: WeakValueDictionary[str, PendingChange] = WeakValueDictionary()

    async def join(self, session: Session) -> bool:
        if _commit_hook(session) or (
            session.dialect == self._outbox.dialect and await self._outbox.join(session)
        ):
            return True
        raise ConfigError(
            "The connection given to app.transaction() is not on the test kit's store. Open the kit"
            " as Kit(store=URL), with the URL of the test's database: a SQLite file or PostgreSQL."
        )

    async def record(self, session: Session, name: str, keep: float, token: str) -> bool:
        # The worker holds the name's lock, and found it not done.
        record = partial(self._store.unlock, token, {name: keep})
        if on_commit := _commit_hook(session):
            on_commit(lambda: io_thread.run(record()))
        elif self._store.is_inline:
            self._once_records_in_table[record_id := new_id()] = record
            await self._add_entry(session, record_id.encode())
        else:
            return await self._outbox.record(session, self._prefix + name, keep, token)
        return True

    async def write_records(self, session: Session, writes: Sequence[RecordWrite]) -> Conflicts:
        (write,) = writes
        if not isinstance(write, PendingWrite):
            return {}  # It is a stored schedule, which nothing reads, since the kit sends no ticks.
        pending, change_id = write.pending, new_id()
        if on_commit := _commit_hook(session):
            pending.earlier = [each for _, each in _changes_to(write.name, self._changes_in_hooks)]
            self._changes_in_hooks[change_id] = pending
            on_commit(pending.on_commit)
            return {}
        pending.earlier = [
            each
            for its_id, each in _changes_to(write.name, self._changes_in_table)
            if await session.execute(_HAS_ENTRY[session.dialect], (self._prefix, its_id))
        ]
        self._changes_in_table[change_id] = pending
        await self._add_entry(session, change_id.encode())
        return {}

    async def send(
        self, session: Session, subscriptions: Sequence[QueueSpec], message: Outgoing
    ) -> None:
        raise AssertionError("the kit's broker is never its store")

    async def add(self, session: Session, backend: str, content: bytes) -> None:
        if on_commit := _commit_hook(session):
            on_commit(lambda: io_thread.run(self._deliver(content)))
        else:
            await self._add_entry(session, content)

    async def read(self, backend: str, skip: Collection[int] = ()) -> list[OutboxEntry]:
        """Apply the committed changes to records, and return the messages."""
        messages = []
        for entry in await self._outbox.read(self._prefix, [*skip, *self._relayed]):
            is_undelivered = self.uncommitted.take_committed(entry.content)
            if is_undelivered and not await self._apply(entry.content):
                messages.append(entry)
            else:
                self._relayed[entry.seq] = entry
        return messages

    async def _add_entry(self, session: Session, content: bytes) -> None:
        await self._outbox.add(session, self._prefix, content)
        self.uncommitted.add(session, content)

    async def _apply(self, content: bytes) -> bool:
        """Make the change that an entry stands for. Returns False if it is a message."""
        if pending := self._changes_in_table.get(its_id := content.decode()):
            await pending.apply()
            self._changes_in_table.pop(its_id, None)
        elif record := self._once_records_in_table.pop(its_id, None):
            await record()
        else:
            return False
        return True

    async def _deliver(self, content: bytes) -> None:
        if not await self._apply(content):
            message = msgspec.json.decode(content, type=OutboxMessage).message()
            await self._broker.send([route(message, self._broker.features)])

    async def delete(self, backend: str, entries: Sequence[OutboxEntry]) -> None:
        """Only remember the entries as relayed.

        Deleting them could block, because the test may hold the write lock while it waits for us.
        """
        self._relayed |= {entry.seq: entry for entry in entries}

    async def delete_relayed(self) -> None:
        if entries := list(self._relayed.values()):
            await self._outbox.delete(self._prefix, entries)
            for entry in entries:
                self._relayed.pop(entry.seq, None)

    async def has_entries(self, backend: str, skip: Collection[int] = ()) -> bool:
        return await self._outbox.has_entries(self._prefix, [*skip, *self._relayed])

    async def backlog(self, backend: str) -> OutboxBacklog:
        stored = await self._outbox.backlog(self._prefix)
        return OutboxBacklog(stored.count - len(self._relayed), None)


def _changes_to(name: str, changes: Mapping[str, PendingChange]) -> list[tuple[str, PendingChange]]:
    return [(its_id, each) for its_id, each in list(changes.items()) if each.change[0] == name]


def _commit_hook(session: Session) -> Callable[[Callable[[], object]], None] | None:
    return getattr(session, "on_commit", None)
