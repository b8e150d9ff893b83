"""Sending and recording inside a user's PostgreSQL transaction, with any driver."""

from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any

from postroad.backends.postgres.batch import to_batch
from postroad.backends.postgres.connection import PostgresConnection
from postroad.backends.postgres.records import write_in_session
from postroad.backends.shared.records import to_json
from postroad.backends.shared.sql import PAGE_BYTES, load_statements
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.records import Conflicts, RecordWrite
from postroad.ports.store import Outbox, OutboxBacklog, OutboxEntry, Session

SQL = load_statements(__package__, "store.sql")

Declare = Callable[[Sequence[QueueSpec]], Coroutine[Any, Any, None]]


class PostgresOutbox(Outbox):
    dialect = "PostgreSQL"

    def __init__(self, connection: PostgresConnection, declare: Declare) -> None:
        self._connection = connection
        self._declare = declare
        self._identity: str | None = None
        self._declared: set[QueueSpec] = set()

    async def join(self, session: Session) -> bool:
        ((theirs,),) = await session.execute(SQL["identity"])
        # They differ on the first call and after a server restart. The query on our own connection
        # also creates the schema, if it is missing.
        if theirs != self._identity:
            ((self._identity,),) = await session.on_io_thread(
                self._connection.query(SQL["identity"])
            )
        return bool(theirs == self._identity)

    async def record(self, session: Session, name: str, keep: float, token: str) -> bool:
        request = to_json({"name": name, "keep": keep, "token": token})
        return bool((await session.execute(SQL["record"], (request,)))[0][0])

    async def write_records(self, session: Session, writes: Sequence[RecordWrite]) -> Conflicts:
        return await write_in_session(session, writes)

    async def send(
        self, session: Session, subscriptions: Sequence[QueueSpec], message: Outgoing
    ) -> None:
        # Declare on our own connection. In the user's transaction, the catalog lock would be held
        # until that transaction ends.
        if new := [queue for queue in subscriptions if queue not in self._declared]:
            await session.on_io_thread(self._declare(new))
            self._declared.update(new)
        await session.execute(SQL["store"], (to_batch([message]),))

    async def add(self, session: Session, backend: str, content: bytes) -> None:
        await session.execute(SQL["add_to_outbox"], (f"{backend} {content.decode()}",))

    async def read(self, backend: str, skip: Collection[int] = ()) -> list[OutboxEntry]:
        rows = await self._connection.query(
            SQL["read_outbox"], backend, to_json([*skip]), PAGE_BYTES
        )
        return [OutboxEntry(seq, content.encode()) for seq, content in rows]

    async def delete(self, backend: str, entries: Sequence[OutboxEntry]) -> None:
        seqs = [entry.seq for entry in entries]
        await self._connection.call("delete_from_outbox", {"backend": backend, "seqs": seqs})

    async def has_entries(self, backend: str, skip: Collection[int] = ()) -> bool:
        return bool(
            await self._connection.query(SQL["has_outbox_entries"], backend, to_json([*skip]))
        )

    async def backlog(self, backend: str) -> OutboxBacklog:
        return OutboxBacklog(*(await self._connection.query(SQL["count_outbox"], backend))[0])
