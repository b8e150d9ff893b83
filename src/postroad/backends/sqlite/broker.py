"""The SQLite broker: declaring queues, sending messages and pruning what has expired."""

import sqlite3
import time
from collections.abc import Sequence
from functools import cache
from itertools import chain

from postroad.backends.shared.records import decode_queue, merged, to_json
from postroad.backends.sqlite.consumer import SQLiteConsumer
from postroad.backends.sqlite.database import SQLiteDatabase
from postroad.backends.sqlite.direct import SQLiteDirectSender
from postroad.backends.sqlite.file import SQLiteFile
from postroad.backends.sqlite.inspector import SQLiteInspector
from postroad.backends.sqlite.sending import SQL, statements_for
from postroad.backends.sqlite.store import SQLiteStore
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Broker, ConsumerListener, ConsumerSpec, Features

_SPARE_PAGES = 2_500
"""How many free pages to keep for reuse. It is also the most that one transaction releases."""
_ROWS_PER_INSERT = 250


class SQLiteBroker(Broker):
    features = Features(remote=False, tenant_turns=True)

    def __init__(self, path: str) -> None:
        self._database = SQLiteDatabase(path)
        self.inspector = SQLiteInspector(self._database)
        self.store = self._store = SQLiteStore(self._database, path)
        self.direct_sender = SQLiteDirectSender(path, self._database)

    async def declare(self, queues: Sequence[QueueSpec], *, by_sender: bool = False) -> None:
        while queues:
            queues = await self._database.write(_declare, queues, by_sender)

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
        self._store.records.close()
        await self._database.close()


def _send(db: sqlite3.Connection, messages: Sequence[Outgoing]) -> None:
    for statement, rows in statements_for(messages):
        # Insert many rows with each statement. Every statement releases the GIL, and then has to
        # wait for a busy sending thread to give it back.
        whole = len(rows) - len(rows) % _ROWS_PER_INSERT
        for start in range(0, whole, _ROWS_PER_INSERT):
            values = list(chain.from_iterable(rows[start : start + _ROWS_PER_INSERT]))
            db.execute(_multi_row(statement), values)
        db.executemany(statement, rows[whole:])


@cache
def _multi_row(insert: str) -> str:
    """Turn an INSERT of one row into an INSERT of `_ROWS_PER_INSERT` rows."""
    head, row = insert.rstrip("; \n").split("VALUES ")
    return f"{head}VALUES {', '.join([row] * _ROWS_PER_INSERT)}"


def _declare(
    db: sqlite3.Connection, queues: Sequence[QueueSpec], by_sender: bool
) -> list[QueueSpec]:
    """Declare queues, and return those that need another call.

    A new subscription with a `start` first copies past events from the log. It copies one batch in
    each transaction, so that other writers are not kept waiting.
    """
    unfinished = []
    for queue in queues:
        copied = None if queue.start is None else 0
        if known := db.execute(SQL["find_queue"], (queue.name,)).fetchone():
            queue, copied = merged(decode_queue(known[0]), queue, by_sender=by_sender), known[1]
            _change_order(db, queue)
        if copied is not None:
            copied = _copy_log(db, queue, after=copied)
        db.execute(SQL["save_queue"], (queue.name, to_json(queue), queue.ordered, copied))
        if copied is not None:
            unfinished.append(queue)
            continue
        # Subscribe only once the copy is complete, so that no live event overtakes a past one.
        for event in queue.events:
            db.execute(SQL["save_event"], (event.name, to_json(event)))
            db.execute(SQL["subscribe"], (event.name, queue.name))
    return unfinished


def _change_order(db: sqlite3.Connection, queue: QueueSpec) -> None:
    """Turn key order on or off. Events that are already waiting are put in key order too."""
    change = {"queue": queue.name, "ordered": queue.ordered}
    if db.execute(SQL["change_order"], change).rowcount and queue.ordered and queue.events:
        db.execute(SQL["add_lanes"], (queue.name,))
        db.execute(SQL["park_backlog"], (queue.name,))


def _copy_log(db: sqlite3.Connection, queue: QueueSpec, after: int) -> int | None:
    """Copy the next batch of the log. Return its last `seq`, or None if the copy is complete."""
    (until,) = db.execute(SQL["log_window"], (after,)).fetchone()
    db.execute(
        SQL["copy_log"],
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


def _prune(file: SQLiteFile) -> bool:
    """Prune for one short transaction. Return whether there is more to do."""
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
