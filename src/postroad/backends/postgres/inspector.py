"""Queue figures, dead letters, the log, and deleting."""

from collections.abc import AsyncGenerator, Sequence

from postroad.backends.postgres.checkup import check
from postroad.backends.postgres.link import Link
from postroad.backends.shared.records import decode_event, decode_queue
from postroad.backends.shared.sql import PAGE_BYTES, load_statements, to_envelope
from postroad.core.envelope import DeadLetter, Envelope
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.broker import Finding, Inspector, QueueStats
from postroad.ports.store import Row

SQL = load_statements(__package__, "inspect.sql")


class PostgresInspector(Inspector):
    def __init__(self, link: Link) -> None:
        self._link = link

    async def catalog(self) -> Catalog:
        await self._link.call("absorb_mentions")
        return Catalog(
            {name: decode_queue(spec) for name, spec in await self._link.query(SQL["queues"])},
            {name: decode_event(spec) for name, spec in await self._link.query(SQL["events"])},
        )

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]:
        rows = await self._link.query(SQL["stats"], [queue.name for queue in queues])
        return [QueueStats(*row) for row in rows]

    async def check_health(self) -> list[Finding]:
        return await check(self._link)

    async def dead_letters(self, queue: QueueSpec) -> AsyncGenerator[list[DeadLetter], None]:
        async for rows in self._pages("dead", queue.name):
            yield [DeadLetter(to_envelope(row), *row[1:5], receipt=row[0]) for row in rows]  # type: ignore[misc]

    async def redrive(self, queue: QueueSpec, letters: Sequence[DeadLetter]) -> int:
        request = {"seqs": [letter.receipt for letter in letters], "ordered": queue.ordered}
        return int(await self._link.call("redrive", request))

    async def discard(self, queue: QueueSpec, letters: Sequence[DeadLetter]) -> int:
        request = {"seqs": [letter.receipt for letter in letters]}
        return int(await self._link.call("discard", request))

    async def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        events = [event.name for event in queue.events]
        async for rows in self._pages("log", events, since, until):
            yield [to_envelope(row) for row in rows]

    async def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        ((end,),) = await self._link.query(SQL["messages_end"])
        while deleted := int(await self._link.call("purge", {"queue": queue.name, "end": end})):
            yield deleted

    async def remove(self, queue: QueueSpec) -> None:
        async for _ in self.purge(queue):  # The bulk goes in short transactions.
            pass
        await self._link.call("remove", {"queue": queue.name})

    async def _pages(self, table: str, *filters: object) -> AsyncGenerator[list[Row], None]:
        """Page up to where the table ends now, holding no snapshot in between."""
        ((end,),) = await self._link.query(SQL[f"{table}_end"])
        sql, after = SQL[f"{table}_page"], 0
        while page := await self._link.query(sql, after, end, PAGE_BYTES, *filters):
            yield page
            after = page[-1][0]
