"""Writing in a user's transaction, through functions that any driver can call."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from postroad.backends.postgres.batch import to_batch
from postroad.backends.postgres.link import Link
from postroad.backends.shared.records import to_json
from postroad.backends.shared.sql import PAGE_BYTES, load_statements
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.store import Outbox, OutboxBacklog, OutboxEntry, Session

SQL = load_statements(__package__, "store.sql")

Declare = Callable[[Sequence[QueueSpec]], Coroutine[Any, Any, None]]


class PostgresOutbox(Outbox):
    dialect = "PostgreSQL"

    def __init__(self, link: Link, declare: Declare) -> None:
        self._link = link
        self._declare = declare
        self._identity: str | None = None
        self._declared: set[QueueSpec] = set()

    async def join(self, session: Session) -> bool:
        ((theirs,),) = await session.execute(SQL["identity"])
        if theirs != self._identity:  # At first, and after a restart. It brings the schema too.
            ((self._identity,),) = await session.on_io_thread(self._link.query(SQL["identity"]))
        return bool(theirs == self._identity)

    async def record(self, session: Session, name: str, keep: float, token: str) -> bool:
        request = to_json({"name": name, "keep": keep, "token": token})
        return bool((await session.execute(SQL["record"], (request,)))[0][0])

    async def send(
        self, session: Session, subscriptions: Sequence[QueueSpec], message: Outgoing
    ) -> None:
        # On our own connection: the catalog's lock must not be held for as long as theirs lasts.
        if new := [queue for queue in subscriptions if queue not in self._declared]:
            await session.on_io_thread(self._declare(new))
            self._declared.update(new)
        await session.execute(SQL["store"], (to_batch([message]),))

    async def add(self, session: Session, backend: str, content: bytes) -> None:
        await session.execute(SQL["add_to_outbox"], (f"{backend} {content.decode()}",))

    async def read(self, backend: str) -> list[OutboxEntry]:
        rows = await self._link.query(SQL["read_outbox"], backend, PAGE_BYTES)
        return [OutboxEntry(seq, content.encode()) for seq, content in rows]

    async def delete(self, backend: str, entries: Sequence[OutboxEntry]) -> None:
        seqs = [entry.seq for entry in entries]
        await self._link.call("delete_from_outbox", {"backend": backend, "seqs": seqs})

    async def has_entries(self, backend: str) -> bool:
        return bool(await self._link.query(SQL["peek_into_outbox"], backend))

    async def backlog(self, backend: str) -> OutboxBacklog:
        return OutboxBacklog(*(await self._link.query(SQL["count_outbox"], backend))[0])
