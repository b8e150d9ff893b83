"""Running SQLite's blocking calls on a thread, and noticing what other processes commit."""

import asyncio
import queue
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from postroad.backends.sqlite.file import SQLiteFile
from postroad.core.errors import PostroadError, Unavailable
from postroad.runtime import native

P = ParamSpec("P")
T = TypeVar("T")

_LOCK_TIMEOUT = 30.0
_LONG_LOCK_WAIT = 0.2
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.003, 0.025
_POLL_GROWTH = 1.1
"""Messages come in bursts, so poll often after a change and slow down while there is none."""

_Call = tuple[Callable[[], Any], asyncio.Future[Any]]


class SQLiteDatabase:
    """An async interface to a SQLite file, served by one thread.

    Between calls, the thread polls the file for commits by other connections. That is why it is not
    a `ThreadPool`: with a pool, every poll would have to wake the I/O thread too.
    """

    def __init__(self, path: str) -> None:
        self._file = SQLiteFile(path)
        self._calls: queue.SimpleQueue[_Call | None] = native.SimpleQueue()
        self._is_serving = False
        self.watchers: set[Callable[[], None]] = set()
        """Called on the I/O thread when there may be new work in the file."""
        self.last_blocked_at = 0.0
        """When a call last waited long for the write lock."""

    async def run(
        self, work: Callable[Concatenate[SQLiteFile, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `work(file, ...)` on the thread. It is retried while the file is locked."""
        loop = asyncio.get_running_loop()
        if not self._is_serving:
            # The thread is a daemon, so that it still serves sends while Python exits.
            try:
                native.start_thread("postroad-sqlite", lambda: self._serve(loop))
            except (RuntimeError, MemoryError) as error:
                raise Unavailable(f"The thread for SQLite could not be started: {error}") from error
            self._is_serving = True
        result: asyncio.Future[T] = loop.create_future()
        self._calls.put((lambda: work(self._file, *args, **kwargs), result))
        return await result

    async def commit(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Call `work(db)` in a write transaction."""

        def transact(file: SQLiteFile) -> T:
            with file.writing() as db:
                return work(db)

        return await self.run(transact)

    async def write(
        self,
        work: Callable[Concatenate[sqlite3.Connection, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Like `commit`, and then wake this process's consumers."""
        result = await self.commit(lambda db: work(db, *args, **kwargs))
        self.notify()
        return result

    async def change(self, sql: str, parameters: Any) -> int:
        """Commit one statement, and return how many rows it changed."""
        return await self.commit(lambda db: db.execute(sql, parameters).rowcount)

    async def read(self, sql: str, parameters: Any = ()) -> list[Any]:
        return await self.run(lambda file: file.connection().execute(sql, parameters).fetchall())

    def notify(self) -> None:
        for watcher in self.watchers:
            watcher()

    async def close(self) -> None:
        if self._is_serving:
            await self.run(SQLiteFile.close)
            self._calls.put(None)
            self._is_serving = False

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        poll, polled_at = _MIN_POLL_INTERVAL, time.monotonic()
        while True:
            # This goes by the clock, so that a steady stream of calls cannot put the poll off.
            if self.watchers and time.monotonic() >= polled_at + poll:
                poll = min(poll * _POLL_GROWTH, _MAX_POLL_INTERVAL)
                with self._file.in_use, suppress(sqlite3.Error, PostroadError):
                    if self._file.has_changed():
                        poll = _MIN_POLL_INTERVAL
                        loop.call_soon_threadsafe(self.notify)
                polled_at = time.monotonic()
            wait = max(polled_at + poll - time.monotonic(), 0)
            try:
                call = self._calls.get(timeout=wait if self.watchers else None)
            except queue.Empty:
                continue
            if call is None:
                return
            self._run_call(loop, *call)
            # Otherwise the last batch would stay in memory while the thread is idle.
            del call

    def _run_call(
        self, loop: asyncio.AbstractEventLoop, work: Callable[[], Any], result: asyncio.Future[Any]
    ) -> None:
        try:
            value = self._retry_while_locked(work, result)
        except Exception as error:
            loop.call_soon_threadsafe(_resolve, result, result.set_exception, error)
        else:
            loop.call_soon_threadsafe(_resolve, result, result.set_result, value)

    def _retry_while_locked(self, work: Callable[[], Any], result: asyncio.Future[Any]) -> Any:
        started = time.monotonic()
        while True:
            try:
                with self._file.in_use:
                    return work()
            except sqlite3.Error as error:
                waited = time.monotonic() - started
                busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or waited > _LOCK_TIMEOUT or result.cancelled():
                    raise self._file.translate_error(error) from error
                if waited > _LONG_LOCK_WAIT:
                    self.last_blocked_at = time.time()
                # SQLite sometimes reports a lock without waiting first, so pause to avoid spinning.
                time.sleep(0.001)


def _resolve(result: asyncio.Future[Any], settle: Callable[[Any], None], value: object) -> None:
    if not result.cancelled():
        settle(value)
