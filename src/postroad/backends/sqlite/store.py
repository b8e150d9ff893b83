"""The store on SQLite: locks, dedup records, rate limits, marks and history."""

import math
import sqlite3
import time

from postroad.backends.shared.records import to_json
from postroad.backends.sqlite.database import SQLiteDatabase
from postroad.backends.sqlite.outbox import SQL, SQLiteOutbox
from postroad.backends.sqlite.records import SQLiteRecords
from postroad.ports.store import LockResult, Marks, Reservation, Store

_LOCK_GRACE = 1.0
"""For this long after a long wait for SQLite's write lock, no expired lock is taken over."""


class SQLiteStore(Store):
    def __init__(self, database: SQLiteDatabase, path: str) -> None:
        self._database = database
        self.outbox = SQLiteOutbox(database, path)
        self.records: SQLiteRecords = SQLiteRecords(database)

    async def lock(self, owner: str, leases: dict[str, float]) -> list[LockResult]:
        def take(db: sqlite3.Connection) -> list[LockResult]:
            now = time.time()
            finding = {"names": to_json(list(leases)), "now": now}
            done = {name for (name,) in db.execute(SQL["find_done"], finding)}
            # A long transaction that blocked us has also kept the lock holders from renewing.
            in_grace = now - self._database.last_blocked_at < _LOCK_GRACE
            wanted = to_json({name: lease for name, lease in leases.items() if name not in done})
            ended_by = 0 if in_grace else now
            taking = {"owner": owner, "leases": wanted, "now": now, "ended_by": ended_by}
            ours = {name for (name,) in db.execute(SQL["lock"], taking)}
            return [LockResult.of(name, ours, done) for name in leases]

        return await self._database.commit(take)

    async def unlock(self, owner: str, names: dict[str, float | None]) -> None:
        def free(db: sqlite3.Connection) -> None:
            parameters = {"owner": owner, "names": to_json(names), "now": time.time()}
            db.execute(SQL["record_all"], parameters)
            db.execute(SQL["unlock"], parameters)

        await self._database.commit(free)

    async def reserve(self, name: str, count: int, interval: float, horizon: float) -> Reservation:
        def take(db: sqlite3.Connection) -> Reservation:
            now = time.time()
            (next_at,) = db.execute(SQL["read_rate"], (name,)).fetchone() or (now,)
            # Cap the wait, so that slots reserved under an earlier, stricter rate do not linger.
            wait = min(max(next_at - now, 0), horizon + interval)
            granted = max(0, min(count, math.floor((horizon - wait) / interval) + 1))
            db.execute(SQL["save_rate"], (name, now + wait + granted * interval))
            return Reservation(granted, wait if granted else wait - horizon)

        return await self._database.commit(take)

    async def marks(self, kind: str) -> Marks:
        rows = await self._database.read(SQL["marks"], (kind, time.time()))
        return Marks(dict(rows), time.time())

    async def mark(
        self, kind: str, name: str, value: str | None, keep: float | None = None
    ) -> None:
        if value is None:
            await self._database.change(SQL["unmark"], (kind, name))
        else:
            await self._database.change(
                SQL["mark"], (kind, name, value, keep and time.time() + keep)
            )

    async def add_history(self, page: str, labels: list[str], keep: float) -> None:
        def add(db: sqlite3.Connection) -> None:
            listed = to_json(labels)
            seq = db.execute(SQL["add_history"], (time.time() + keep, listed, page)).lastrowid
            db.execute(SQL["label_history"], (seq, listed))

        await self._database.commit(add)

    async def find_history(self, label: str, limit: int) -> list[str]:
        rows = await self._database.read(SQL["find_history"], (label, time.time(), limit))
        return [page for (page,) in rows]

    async def prune(self) -> None:
        while await self._database.commit(_expire_history):
            pass
        for table in ("done", "locks", "marks", "records"):
            while await self._database.change(SQL[f"expire_{table}"], {"now": time.time()}):
                pass


def _expire_history(db: sqlite3.Connection) -> bool:
    expired = db.execute(SQL["expire_history"], (time.time(),)).fetchall()
    db.executemany(SQL["unlabel_history"], expired)
    return bool(expired)
