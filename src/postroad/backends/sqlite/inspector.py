"""Admin operations on SQLite: stats, peek, dead letters, the event log, purge and remove."""

import math
import sqlite3
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import closing

from postroad.backends.shared.records import decode_event, decode_queue, to_json
from postroad.backends.shared.sql import (
    load_statements,
    take_page,
    to_dead_letter,
    to_envelope,
    to_queued,
)
from postroad.backends.sqlite.database import SQLiteDatabase
from postroad.backends.sqlite.file import SQLiteFile
from postroad.backends.sqlite.health import check_health
from postroad.core.envelope import Envelope, StoredLetter
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.broker import (
    Finding,
    Inspector,
    Lookup,
    MessageState,
    QueuedMessage,
    QueueStats,
    TenantBacklog,
)
from postroad.ports.store import Row

SQL = load_statements(__package__, "inspect.sql")

_READY, _LEASED, _PARKED = 0, 1, 2


class SQLiteInspector(Inspector):
    def __init__(self, database: SQLiteDatabase) -> None:
        self._database = database

    async def require_existing(self) -> None:
        await self._database.run(SQLiteFile.require_existing)

    async def catalog(self) -> Catalog:
        queues = [decode_queue(spec) for (spec,) in await self._database.read(SQL["queues"])]
        events = [decode_event(spec) for (spec,) in await self._database.read(SQL["events"])]
        return Catalog({each.name: each for each in queues}, {each.name: each for each in events})

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]:
        names = to_json([queue.name for queue in queues])
        rows = await self._database.read(SQL["stats"], {"queues": names, "now": time.time()})
        return [QueueStats(*row) for row in rows]

    async def tenants(self, queue: QueueSpec, limit: int) -> list[TenantBacklog]:
        rows = await self._database.read(SQL["tenants"], (queue.name, limit))
        return [TenantBacklog(*row) for row in rows]

    async def check_health(self) -> list[Finding]:
        return await self._database.run(lambda file: list(check_health(file)))

    async def peek(
        self, queue: QueueSpec, state: MessageState, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[QueuedMessage], None]:
        now = time.time()
        # Each part is a state of the rows, and the period in which they are due.
        parts = {
            "waiting": [(_READY, -math.inf, now), (_PARKED, -math.inf, math.inf)],
            "delayed": [(_READY, now, math.inf)],
            "running": [(_LEASED, -math.inf, math.inf)],
        }[state]
        is_one_lane = queue.ordered and lookup and not lookup.ids
        statement = "peek_lane" if is_one_lane else "peek_by_due"
        statement = "peek_leased" if state == "running" else statement
        ((end,),) = await self._database.read(SQL["messages_end"])
        for row_state, since, until in parts:
            parameters = _lookup_parameters(lookup) | {"queue": queue.name, "state": row_state}
            parameters |= {"since": since, "until": until, "end": end, "after": 0, "due": since}
            while rows := await self._database.run(_read_page, statement, parameters):
                yield [to_queued(row, state) for row in rows]
                parameters["after"], parameters["due"] = rows[-1][:2]

    async def dead_letters(
        self, queue: QueueSpec, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[StoredLetter], None]:
        parameters = _lookup_parameters(lookup) | {"queue": queue.name}
        async for rows in self._pages("dead", "dead_lookup" if lookup else "dead_page", parameters):
            yield list(map(to_dead_letter, rows))

    async def redrive(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        def move(db: sqlite3.Connection) -> int:
            parameters = {"seqs": _seqs(letters), "ordered": queue.ordered, "now": time.time()}
            db.execute(SQL["redrive"], parameters)
            return db.execute(SQL["discard"], (_seqs(letters),)).rowcount

        return await self._database.write(move)

    async def discard(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        return await self._database.change(SQL["discard"], (_seqs(letters),))

    async def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        events = to_json([event.name for event in queue.events])
        parameters = {"events": events, "since": since, "until": until, "now": time.time()}
        async for rows in self._pages("log", "log_page", parameters):
            yield [to_envelope(row) for row in rows]

    async def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        ((end,),) = await self._database.read(SQL["messages_end"])
        # Parked rows go first, because deleting a key's first message makes its next one ready.
        for state in (_PARKED, _READY):
            parameters = {"queue": queue.name, "state": state, "end": end}
            while deleted := await self._database.change(SQL["purge"], parameters):
                yield deleted

    async def remove(self, queue: QueueSpec) -> None:
        def remove_all(db: sqlite3.Connection) -> None:
            for part in ("subscriptions", "messages", "dead", "turns", "queue"):
                db.execute(SQL[f"remove_{part}"], (queue.name,))

        # Purge first, so that most rows are deleted in short transactions.
        async for _ in self.purge(queue):
            pass
        await self._database.write(remove_all)

    async def _pages(
        self, table: str, statement: str, filters: Mapping[str, object]
    ) -> AsyncGenerator[list[Row], None]:
        """Read pages up to the table's present end. No cursor stays open between pages."""
        ((end,),) = await self._database.read(SQL[f"{table}_end"])
        parameters = {**filters, "after": 0, "end": end}
        while page := await self._database.run(_read_page, statement, parameters):
            yield page
            parameters["after"] = page[-1][0]


def _read_page(file: SQLiteFile, statement: str, parameters: Mapping[str, object]) -> list[Row]:
    with closing(file.connection().execute(SQL[statement], parameters)) as rows:
        return take_page(rows)


def _lookup_parameters(lookup: Lookup | None) -> dict[str, object]:
    return {"ids": lookup and to_json(lookup.ids), "key": lookup and lookup.key}


def _seqs(letters: Sequence[StoredLetter]) -> str:
    return to_json([letter.receipt for letter in letters])
