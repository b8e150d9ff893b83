"""The thread on which a SQLite file is used, since every call to it blocks."""

import asyncio
import os
import queue
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from postroad.backends.sqlite.file import File
from postroad.core.errors import PostroadError

P = ParamSpec("P")
T = TypeVar("T")

_LOCK_PATIENCE = 30.0
_SHORTEST_POLL, _LONGEST_POLL = 0.003, 0.025
_POLL_GROWTH = 1.1
"""Messages come in runs, so look often after a change, and ever less often without one."""

_Call = tuple[Callable[[], Any], asyncio.Future[Any]]


class Database:
    def __init__(self, path: str) -> None:
        self._file = File(path)
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._in_use = threading.Lock()
        self.watchers: set[Callable[[], None]] = set()
        """Called on the I/O thread when there may be new work in the file."""
        self.last_held_up = 0.0
        """When we last had to wait long for the write lock."""
        _databases.add(self)

    async def run(
        self, work: Callable[Concatenate[File, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `work(file, ...)` on the thread, again and again while the file is locked."""
        loop = asyncio.get_running_loop()
        if self._thread is None:
            # A daemon of our own: an executor would refuse a send made while Python exits.
            self._thread = threading.Thread(
                target=self._serve, args=[loop], name="postroad-sqlite", daemon=True
            )
            self._thread.start()
        result: asyncio.Future[T] = loop.create_future()
        self._calls.put((lambda: work(self._file, *args, **kwargs), result))
        return await result

    async def commit(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Call `work(db)` in a write transaction."""

        def transact(file: File) -> T:
            with file.writing() as db:
                return work(db)

        return await self.run(transact)

    async def write(
        self,
        work: Callable[Concatenate[sqlite3.Connection, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """`commit`, and tell this process's consumers."""
        result = await self.commit(lambda db: work(db, *args, **kwargs))
        self.notify()
        return result

    async def change(self, sql: str, parameters: Any) -> int:
        """Commit one statement, and say how many rows it changed."""
        return await self.commit(lambda db: db.execute(sql, parameters).rowcount)

    async def read(self, sql: str, parameters: Any = ()) -> list[Any]:
        return await self.run(lambda file: file.connection().execute(sql, parameters).fetchall())

    def notify(self) -> None:
        for watcher in self.watchers:
            watcher()

    async def close(self) -> None:
        if self._thread is not None:
            await self.run(File.close)
            self._calls.put(None)
            self._thread = None

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        poll = _SHORTEST_POLL
        while True:
            try:
                call = self._calls.get(timeout=poll if self.watchers else None)
            except queue.Empty:
                poll = min(poll * _POLL_GROWTH, _LONGEST_POLL)
                with self._in_use, suppress(sqlite3.Error, PostroadError):
                    if self._file.has_changed():
                        poll = _SHORTEST_POLL
                        loop.call_soon_threadsafe(self.notify)
                continue
            if call is None:
                return
            self._answer(loop, *call)
            del call  # Or the last batch would stay in memory for as long as we idle.

    def _answer(
        self, loop: asyncio.AbstractEventLoop, work: Callable[[], Any], result: asyncio.Future[Any]
    ) -> None:
        try:
            value = self._persist(work, result)
        except Exception as error:
            loop.call_soon_threadsafe(_resolve, result, result.set_exception, error)
        else:
            loop.call_soon_threadsafe(_resolve, result, result.set_result, value)

    def _persist(self, work: Callable[[], Any], result: asyncio.Future[Any]) -> Any:
        started = time.monotonic()
        while True:
            try:
                with self._in_use:
                    return work()
            except sqlite3.Error as error:
                waited = time.monotonic() - started
                busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or waited > _LOCK_PATIENCE or result.cancelled():
                    raise self._file.explain(error) from error
                if waited > 0.2:
                    self.last_held_up = time.time()
                time.sleep(0.001)  # Some refusals come at once, without SQLite's own wait.


def _resolve(result: asyncio.Future[Any], settle: Callable[[Any], None], value: object) -> None:
    if not result.cancelled():
        settle(value)


# SQLite keeps its locks per process, and a fork would inherit the belief in them without the
# locks. Even its own new connections would be unsafe, so no connection is open across a fork.
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_forking = threading.Lock()
_paused: list[Database] = []


def _before_fork() -> None:
    _forking.acquire()
    _paused.extend(_databases)
    for database in _paused:
        database._in_use.acquire()
        database._file.close()


def _after_fork() -> None:
    while _paused:
        _paused.pop()._in_use.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
