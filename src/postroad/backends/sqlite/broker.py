"""Declaring, sending and cleaning up."""

import sqlite3
import time
from collections.abc import Sequence
from functools import cache
from itertools import chain

from postroad.backends.shared.records import decode_queue, merged, to_json
from postroad.backends.sqlite.consumer import SQLiteConsumer
from postroad.backends.sqlite.database import Database
from postroad.backends.sqlite.file import File
from postroad.backends.sqlite.inspector import SQLiteInspector
from postroad.backends.sqlite.sending import SQL, statements_for
from postroad.backends.sqlite.store import SQLiteStore
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Broker, ConsumerListener, ConsumerSpec, Features

_SPARE_PAGES = 2_500
"""Free pages to keep for reuse, and the most to give back in one transaction."""
_ROWS_AT_ONCE = 250


class SQLiteBroker(Broker):
    features = Features(remote=False)

    def __init__(self, path: str) -> None:
        self._database = Database(path)
        self.inspector = SQLiteInspector(self._database)
        self.store = SQLiteStore(self._database, path)

    async def declare(self, queues: Sequence[QueueSpec]) -> None:
        while queues:
            queues = await self._database.write(_declare, queues)

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        await self._database.write(_send, messages)
        return {}

    def consumer(
        self, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> SQLiteConsumer:
        return SQLiteConsumer(self._database, sources, listener)

    async def prune(self) -> None:
        while await self._database.run(_prune):
            pass

    async def close(self) -> None:
        await self._database.close()


def _send(db: sqlite3.Connection, messages: Sequence[Outgoing]) -> None:
    for statement, rows in statements_for(messages):
        # Many rows a statement, since each statement must win the GIL back from a busy sender.
        whole = len(rows) - len(rows) % _ROWS_AT_ONCE
        for start in range(0, whole, _ROWS_AT_ONCE):
            values = list(chain.from_iterable(rows[start : start + _ROWS_AT_ONCE]))
            db.execute(_widened(statement), values)
        db.executemany(statement, rows[whole:])


@cache
def _widened(insert: str) -> str:
    head, row = insert.rstrip("; \n").split("VALUES ")
    return f"{head}VALUES {', '.join([row] * _ROWS_AT_ONCE)}"


def _declare(db: sqlite3.Connection, queues: Sequence[QueueSpec]) -> list[QueueSpec]:
    """Return those that have more of the log to copy, in a transaction of their own."""
    unfinished = []
    for queue in queues:
        copied = None if queue.start is None else 0
        if known := db.execute(SQL["find_queue"], (queue.name,)).fetchone():
            queue, copied = merged(decode_queue(known[0]), queue), known[1]
        if copied is not None:
            copied = _copy_history(db, queue, after=copied)
        db.execute(SQL["save_queue"], (queue.name, to_json(queue), queue.ordered, copied))
        if copied is not None:
            unfinished.append(queue)
            continue
        # Only now, with the copy at the log's end, so that no live event can get ahead of it.
        for event in queue.events:
            db.execute(SQL["save_event"], (event.name, to_json(event)))
            db.execute(SQL["subscribe"], (event.name, queue.name))
    return unfinished


def _copy_history(db: sqlite3.Connection, queue: QueueSpec, after: int) -> int | None:
    """Copy the next stretch of the log. Say where it ended, or None if the log did."""
    (until,) = db.execute(SQL["log_window"], (after,)).fetchone()
    db.execute(
        SQL["copy_history"],
        {
            "queue": queue.name,
            "ordered": queue.ordered,
            "events": to_json([event.name for event in queue.events]),
            "start": queue.start,
            "after": after,
            "until": until,
            "now": time.time(),
        },
    )
    return None if until in (None, db.execute(SQL["log_end"]).fetchone()[0]) else int(until)


def _prune(file: File) -> bool:
    """One short step. Say whether there is more to do."""
    with file.writing() as db:
        db.execute(SQL["expire_consumers"], (time.time(),))
        expired = db.execute(SQL["expire_log"], (time.time(),)).rowcount
        before = _free_pages(db)
        for _ in range(min(before - _SPARE_PAGES, _SPARE_PAGES)):
            db.execute("PRAGMA incremental_vacuum(1)").fetchall()
        more = bool(expired) or _free_pages(db) < before
    if not more:
        file.checkpoint()
    return more


def _free_pages(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA freelist_count").fetchone()[0])
