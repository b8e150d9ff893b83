"""Records on SQLite."""

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from postroad.backends.shared.records import batches_by_size, to_json
from postroad.backends.shared.sql import PAGE_BYTES, load_statements
from postroad.backends.shared.watches import Watches
from postroad.backends.sqlite.database import SQLiteDatabase
from postroad.backends.sqlite.file import SQLiteFile
from postroad.ports.records import Conflicts, DueRecords, Record, RecordPage, Records, RecordWrite
from postroad.ports.store import Row, Session
from postroad.runtime.loops import SupervisedLoop

SQL = load_statements(__package__, "records.sql")

_Statement = tuple[str, dict[str, Any]]


class SQLiteRecords(Records):
    def __init__(self, database: SQLiteDatabase) -> None:
        self._database = database
        self._watches = Watches()
        self._watcher = SupervisedLoop("Watching records", self._check_watched)

    async def read(self, names: Sequence[str]) -> RecordPage:
        def read_page(file: SQLiteFile) -> RecordPage:
            db, now = file.connection(), time.time()
            rows = db.execute(SQL["read"], {"names": to_json(names), "now": now})
            return RecordPage([_to_record(*row) for row in rows], now)

        return await self._database.run(read_page)

    async def write(self, writes: Sequence[RecordWrite]) -> Conflicts:
        def compare_and_set(db: sqlite3.Connection) -> Conflicts:
            conflicts = _to_conflicts(db.execute(*_comparison(writes)))
            for statement in _changes(writes, conflicts):
                db.execute(*statement)
            return conflicts

        conflicts = await self._database.commit(compare_and_set)
        self._watches.notify(w.name for w in writes if w.notify and w.name not in conflicts)
        return conflicts

    async def due(self, app: str, limit: int) -> DueRecords:
        def find(file: SQLiteFile) -> DueRecords:
            db, now = file.connection(), time.time()
            parameters = {"app": app, "now": now, "limit": limit}
            names = [name for (name,) in db.execute(SQL["due"], parameters)]
            ((next_at,),) = db.execute(SQL["next_due"], parameters)
            return DueRecords(names, next_at, now)

        return await self._database.run(find)

    async def names(self, queue: str, after: str, limit: int) -> list[str]:
        return [name for (name,) in await self._database.read(SQL["names"], (queue, after, limit))]

    def watch(self, name: str, on_change: Callable[[], None]) -> Callable[[], None]:
        end_watch = self._watches.add(name, on_change)
        self._database.watchers.add(self._watcher.wake)
        self._watcher.wake()
        return end_watch

    def close(self) -> None:
        self._watcher.cancel()

    async def _check_watched(self) -> None:
        """The file has changed. Find out whether any watched record has."""
        if names := list(self._watches):
            versions = dict(await self._database.read(SQL["versions"], (to_json(names),)))
            self._watches.notify_changed({name: versions.get(name) for name in names})
        else:
            self._database.watchers.discard(self._watcher.wake)


async def write_in_session(session: Session, writes: Sequence[RecordWrite]) -> Conflicts:
    """The session holds the write lock, so no record changes between the two steps."""
    conflicts = _to_conflicts(await session.execute(*_comparison(writes)))
    for statement in _changes(writes, conflicts):
        await session.execute(*statement)
    return conflicts


def _comparison(writes: Sequence[RecordWrite]) -> _Statement:
    expected = to_json({write.name: write.expected for write in writes})
    return SQL["conflicts"], {"expected": expected, "now": time.time()}


def _changes(writes: Sequence[RecordWrite], conflicts: Conflicts) -> Iterator[_Statement]:
    """The statements that make the writes that have no conflict."""
    for batch in batches_by_size([w for w in writes if w.name not in conflicts], PAGE_BYTES):
        rows, deleted, values = {}, [], bytearray()
        for w in batch:
            if w.record is None:
                deleted.append(w.name)
                continue
            due = w.due if w.keep is None else None
            position = len(values) + 1, len(w.record.value)
            rows[w.name] = w.record.version, w.app, w.queue, w.keep, due, *position
            values += w.record.value
        if rows:
            yield SQL["save"], {"rows": to_json(rows), "values": values, "now": time.time()}
        if deleted:
            yield SQL["delete"], {"names": to_json(deleted)}


def _to_conflicts(rows: Iterable[Row]) -> Conflicts:
    return {name: _to_record(version, value) for name, version, value in rows}


def _to_record(version: int | None, value: bytes) -> Record | None:
    return None if version is None else Record(version, value)
