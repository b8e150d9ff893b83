"""Admin operations on PostgreSQL: stats, peek, dead letters, the event log, purge and remove."""

from collections.abc import AsyncGenerator, Sequence

from postroad.backends.postgres.connection import PostgresConnection
from postroad.backends.postgres.health import check_health
from postroad.backends.shared.records import decode_event, decode_queue
from postroad.backends.shared.sql import (
    PAGE_BYTES,
    load_statements,
    to_dead_letter,
    to_envelope,
    to_queued,
)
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


class PostgresInspector(Inspector):
    def __init__(self, connection: PostgresConnection) -> None:
        self._connection = connection

    async def catalog(self) -> Catalog:
        # Senders only note the new queues and events that they use. Move those into the catalog.
        await self._connection.call("absorb_mentions")
        return Catalog(
            {
                name: decode_queue(spec)
                for name, spec in await self._connection.query(SQL["queues"])
            },
            {
                name: decode_event(spec)
                for name, spec in await self._connection.query(SQL["events"])
            },
        )

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]:
        rows = await self._connection.query(SQL["stats"], [queue.name for queue in queues])
        return [QueueStats(*row) for row in rows]

    async def tenants(self, queue: QueueSpec, limit: int) -> list[TenantBacklog]:
        rows = await self._connection.query(SQL["tenants"], queue.name, limit)
        return [TenantBacklog(*row) for row in rows]

    async def check_health(self) -> list[Finding]:
        return await check_health(self._connection)

    async def peek(
        self, queue: QueueSpec, state: MessageState, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[QueuedMessage], None]:
        ids, key = (list(lookup.ids), lookup.key) if lookup else (None, None)
        if state == "delayed":
            pages = self._delayed_pages(queue.name, ids, key)
        else:
            lane = key if queue.ordered and state == "waiting" and not ids else None
            pages = self._pages("messages", "peek_by_seq", queue.name, ids, key, lane, state)
        async for rows in pages:
            yield [to_queued(row, state) for row in rows]

    async def dead_letters(
        self, queue: QueueSpec, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[StoredLetter], None]:
        if lookup:
            pages = self._pages("dead", "dead_lookup", queue.name, list(lookup.ids), lookup.key)
        else:
            pages = self._pages("dead", "dead_page", queue.name)
        async for rows in pages:
            yield list(map(to_dead_letter, rows))

    async def redrive(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        request = {"seqs": [letter.receipt for letter in letters], "ordered": queue.ordered}
        return int(await self._connection.call("redrive", request))

    async def discard(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        request = {"seqs": [letter.receipt for letter in letters]}
        return int(await self._connection.call("discard", request))

    async def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        events = [event.name for event in queue.events]
        async for rows in self._pages("log", "log_page", events, since, until):
            yield [to_envelope(row) for row in rows]

    async def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        ((end,),) = await self._connection.query(SQL["messages_end"])
        while deleted := int(
            await self._connection.call("purge", {"queue": queue.name, "end": end})
        ):
            yield deleted

    async def remove(self, queue: QueueSpec) -> None:
        # Purge first, so that most rows are deleted in short transactions.
        async for _ in self.purge(queue):
            pass
        await self._connection.call("remove", {"queue": queue.name})

    async def _pages(
        self, table: str, statement: str, *filters: object
    ) -> AsyncGenerator[list[Row], None]:
        """Read pages up to the table's present end. No snapshot is held between pages."""
        ((end,),) = await self._connection.query(SQL[f"{table}_end"])
        sql, after = SQL[statement], 0
        while page := await self._connection.query(sql, after, end, PAGE_BYTES, *filters):
            yield page
            after = page[-1][0]

    async def _delayed_pages(self, *filters: object) -> AsyncGenerator[list[Row], None]:
        """Like `_pages`, in the order in which the messages become due."""
        ((end,),) = await self._connection.query(SQL["messages_end"])
        sql, after, due = SQL["peek_delayed"], 0, 0.0
        while page := await self._connection.query(sql, after, end, PAGE_BYTES, *filters, due):
            yield page
            after, due = page[-1][:2]
