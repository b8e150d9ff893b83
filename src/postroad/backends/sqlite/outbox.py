"""Sending and recording inside a user's SQLite transaction."""

import time
from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path

from postroad.backends.shared.records import to_json
from postroad.backends.shared.sql import load_statements, take_page
from postroad.backends.sqlite import schema
from postroad.backends.sqlite.database import SQLiteDatabase
from postroad.backends.sqlite.file import SQLiteFile
from postroad.backends.sqlite.records import write_in_session
from postroad.backends.sqlite.sending import statements_for
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.records import Conflicts, RecordWrite
from postroad.ports.store import Outbox, OutboxBacklog, OutboxEntry, Session

SQL = load_statements(__package__, "store.sql")


class SQLiteOutbox(Outbox):
    """Methods that take a `session` use only the user's connection.

    The user's transaction may hold the write lock, so waiting for Postroad's own connection could
    deadlock.
    """

    dialect = "SQLite"

    def __init__(self, database: SQLiteDatabase, path: str) -> None:
        self._database = database
        self._path = path

    async def join(self, session: Session) -> bool:
        (_, _, filename), *_ = await session.execute("PRAGMA database_list")
        if not filename or str(Path(filename).resolve()) != self._path:
            return False
        # Start with a write, which waits for the write lock. A transaction that starts with a read
        # fails at once if the lock is taken when it goes on to write.
        try:
            await session.execute(SQL["take_write_lock"])
        except Exception as error:
            # Each database library raises its own class of error for a missing table.
            if "no such table" not in str(error):
                raise
            await session.execute(schema.ADD_VERSIONS)
        versions = await session.execute(schema.READ_VERSIONS)
        for statement in schema.upgrade(versions, self._path):
            await session.execute(statement)
        return True

    async def record(self, session: Session, name: str, keep: float, token: str) -> bool:
        parameters = {"name": name, "token": token, "keep": keep, "now": time.time()}
        return bool(await session.execute(SQL["record"], parameters))

    async def write_records(self, session: Session, writes: Sequence[RecordWrite]) -> Conflicts:
        return await write_in_session(session, writes)

    async def send(
        self, session: Session, subscriptions: Sequence[QueueSpec], message: Outgoing
    ) -> None:
        for queue in subscriptions:
            copied = None if queue.start is None else 0
            row = queue.name, to_json(queue), queue.ordered, copied
            await session.execute(SQL["add_subscription_queue"], row)
            await session.execute(
                SQL["subscribe_unless_copying"], (message.envelope.name, queue.name)
            )
        for statement, (parameters,) in statements_for([message]):
            await session.execute(statement, parameters)

    async def add(self, session: Session, backend: str, content: bytes) -> None:
        await session.execute(SQL["add_to_outbox"], (backend, content))

    async def read(self, backend: str, skip: Collection[int] = ()) -> list[OutboxEntry]:
        parameters = backend, to_json([*skip])

        def read_page(file: SQLiteFile) -> list[OutboxEntry]:
            with closing(file.connection().execute(SQL["read_outbox"], parameters)) as rows:
                return [OutboxEntry(*row) for row in take_page(rows)]

        return await self._database.run(read_page)

    async def delete(self, backend: str, entries: Sequence[OutboxEntry]) -> None:
        seqs = to_json([entry.seq for entry in entries])
        await self._database.change(SQL["delete_from_outbox"], (seqs,))

    async def has_entries(self, backend: str, skip: Collection[int] = ()) -> bool:
        return bool(
            await self._database.read(SQL["has_outbox_entries"], (backend, to_json([*skip])))
        )

    async def backlog(self, backend: str) -> OutboxBacklog:
        return OutboxBacklog(*(await self._database.read(SQL["count_outbox"], (backend,)))[0])
