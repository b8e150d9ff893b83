"""Storing one task's message in SQLite from the caller's own thread."""

import sqlite3
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, TypeVar

from postroad.backends.sqlite.database import SQLiteDatabase
from postroad.backends.sqlite.file import SQLiteFile
from postroad.backends.sqlite.sending import SQL, task_row
from postroad.core.envelope import Outgoing
from postroad.core.errors import Unavailable
from postroad.core.specs import QueueSpec
from postroad.ports.broker import DirectSender
from postroad.runtime import io_thread
from postroad.runtime.callers import Caller
from postroad.runtime.threads import run_blocking

T = TypeVar("T")

_INSERTS_PER_WAL_CHECK = 16


class SQLiteDirectSender(DirectSender):
    """Sends tasks but not events, because only a task can be stored with a single statement.

    Between the statements of a transaction, a signal handler or a time limit could interrupt the
    caller while it held the file's write lock.
    """

    def __init__(self, path: str, database: SQLiteDatabase) -> None:
        self._file = SQLiteFile(path)
        self._database = database
        self._inserts = count()

    async def open(self) -> None:
        await run_blocking(self._use_file, self._file.connection)

    async def send(self, caller: Caller, message: Outgoing, deadline: float) -> bool:
        queue = message.destination
        if not isinstance(queue, QueueSpec):
            return False
        parameters = (*task_row(queue, message, time.time()), queue.name)
        insert = partial(self._insert, parameters)
        is_stored: bool = await caller.run_blocking(self._use_file, insert)
        if is_stored and self._database.watchers:
            io_thread.loop().call_soon_threadsafe(self._database.notify)
        return is_stored

    async def close(self) -> None:
        if self._file.is_open:
            await run_blocking(self._use_file, self._file.close)

    def _insert(self, parameters: tuple[Any, ...]) -> bool:
        """Return False if the queue is not declared yet, or if the WAL needs a checkpoint."""
        # A checkpoint needs a transaction, so it is left to the send buffer, which checkpoints
        # after it has committed this message.
        if next(self._inserts) % _INSERTS_PER_WAL_CHECK == 0 and self._file.needs_checkpoint():
            return False
        cursor = self._file.connection().execute(SQL["enqueue_if_declared"], parameters)
        return bool(cursor.rowcount)

    def _use_file(self, work: Callable[[], T]) -> T:
        with self._file.in_use:
            try:
                return work()
            except sqlite3.Error as error:
                raise Unavailable(str(self._file.translate_error(error))) from error
