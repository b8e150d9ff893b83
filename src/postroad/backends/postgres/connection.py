"""A connection to PostgreSQL that opens on demand, migrates the schema and never hangs."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import psycopg

from postroad.backends.postgres import conninfo, libpq, schema
from postroad.backends.postgres.errors import keeps_connection_usable, translate_error
from postroad.backends.shared.migrations import missing_steps
from postroad.backends.shared.records import to_json
from postroad.backends.shared.sql import load_statements
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.urls import BrokerURL
from postroad.ports.store import Row
from postroad.runtime import io_thread
from postroad.runtime.callers import Caller
from postroad.runtime.loops import spawn

SQL = load_statements(__package__, "connection.sql")

DEFAULT_TIMEOUT = 10.0
_MAX_TIMEOUT = 120.0
_MIN_UPLOAD_RATE = 2**20
"""In bytes a second. A large request gets enough extra time to upload at this rate."""
_MIN_SERVER_VERSION = 14
_CANCEL_TIMEOUT = 5.0
_MIGRATION = "migration"


class PostgresConnection:
    """Runs one statement at a time, each in its own transaction.

    Whatever must not wait behind another caller needs a connection of its own. Apart from `listen`,
    nothing leaves state in the session, so the connection works through a pooler.
    """

    def __init__(self, url: BrokerURL, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.url = url
        self._base_timeout = timeout
        self._timeouts: dict[str, float] = {}
        """Twice the time that each operation or query took when it last ran."""
        self._is_unreplicated = False
        self._connection: psycopg.AsyncConnection[Any] | None = None
        self._lock = asyncio.Lock()
        self._is_down = False
        self._recovered_at = -math.inf

    @property
    def seconds_since_outage(self) -> float:
        """How long the server has been reachable without a break."""
        if self._connection is not None and not _is_open(self._connection):
            return 0
        return 0 if self._is_down else time.monotonic() - self._recovered_at

    async def call(self, operation: str, request: object = None) -> str:
        """Run `postroad.<operation>(request)` and commit it durably. Return its answer as text."""
        answer, _ = await self.run(operation, to_json(request))
        return answer

    async def run(self, operation: str, request: str, procedure: str = "run") -> tuple[str, bytes]:
        """Like `call`, but takes JSON text, and also returns the bodies of any claimed messages."""
        async with self._connected():
            extra = len(request) / _MIN_UPLOAD_RATE
            self._is_unreplicated = False
            rows = await self._execute(SQL[procedure], (operation, request), extra, operation)
            self._check_replicated()
        ((answer, bodies),) = rows
        return answer, bodies or b""

    async def open(self) -> None:
        async with self._connected():
            pass

    async def call_directly(
        self, caller: Caller, sql: str, parameters: Sequence[object], deadline: float
    ) -> Row:
        """Call a procedure on the caller's thread, while nothing else uses the connection.

        This does not connect, and every failure is `Unavailable`.
        """
        connection, self._is_unreplicated = self._connection, False
        if connection is None or not _is_open(connection):
            raise Unavailable(f"{self.url} has closed the connection.")
        deadline = min(deadline, time.monotonic() + self._base_timeout)
        try:
            (row,) = await libpq.execute_directly(connection, sql, parameters, caller, deadline)
        except Unavailable:
            self._connection = None
            io_thread.submit(_cancel_and_close(connection))
            raise
        except psycopg.Error as error:
            if not keeps_connection_usable(error):
                self._drop()
            raise Unavailable(str(translate_error(error, self.url))) from error
        except BaseException:
            self._drop()
            raise
        self._check_replicated()
        return row

    async def query(self, sql: str, *parameters: object) -> list[Row]:
        """Run a statement that only reads. Writes go through `call`, which makes them durable."""
        async with self._connected():
            return await self._execute(sql, parameters)

    async def is_pooled(self) -> bool:
        """Whether a pooler is in between. A pooler reports a made-up process id at login."""
        async with self._connected() as connection:
            ((pid,),) = await self._execute(SQL["backend_pid"])
            return bool(pid != connection.info.backend_pid)

    async def listen(
        self,
        on_notify: Callable[[str], None],
        seconds: float,
        channel: str = "postroad",
        on_start: Callable[[], None] = lambda: None,
    ) -> None:
        """Call `on_notify` with the payload of each notification that arrives within `seconds`."""
        async with self._connected() as connection:
            await self._execute(SQL["listen"].format(channel=channel))
            on_start()
            # psycopg would not look at those that came during a statement until another one came.
            while early := connection.pgconn.notifies():
                on_notify(early.extra.decode())
            async for notification in connection.notifies(timeout=seconds):
                on_notify(notification.payload)

    async def close(self) -> None:
        async with self._lock:
            self._drop()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[psycopg.AsyncConnection[Any]]:
        async with self._lock:
            try:
                if self._connection is not None and not _is_open(self._connection):
                    self._drop()
                yield self._connection or await self._connect()
            except psycopg.Error as error:
                failure = translate_error(error, self.url)
                self._is_down |= isinstance(failure, Unavailable)
                if not keeps_connection_usable(error):
                    self._drop()
                raise failure from error
            if self._is_down:
                self._is_down, self._recovered_at = False, time.monotonic()

    async def _connect(self) -> psycopg.AsyncConnection[Any]:
        connection = self._connection = await conninfo.connect(self.url)
        connection.add_notice_handler(self._on_notice)
        try:
            _check_server(connection.info, self.url)
            await self._ensure_schema()
        except BaseException:
            self._drop()
            raise
        return connection

    async def _ensure_schema(self) -> None:
        ((exists,),) = await self._execute(schema.SQL["has_schema"])
        rows = await self._execute(schema.SQL["versions"]) if exists else []
        if missing_steps(schema.STEPS, [version for (version,) in rows], self.url):
            await self._execute(schema.migration_script(), (), _MAX_TIMEOUT / 4, _MIGRATION)

    async def _execute(
        self, sql: str, parameters: Sequence[object] = (), extra_time: float = 0, name: str = ""
    ) -> list[Row]:
        connection, name, started = self._connection, name or sql, time.monotonic()
        assert connection is not None
        timeout = max(self._base_timeout, self._timeouts.get(name, 0)) + extra_time
        try:
            async with asyncio.timeout(timeout):
                return await libpq.execute(connection, sql, parameters)
        except asyncio.CancelledError:
            self._drop()
            raise
        except TimeoutError:
            if name == _MIGRATION:  # Do not cancel a migration, however long it takes.
                self._drop()
            else:
                self._connection, self._is_down = None, True
                spawn(f"Cancelling a statement on {self.url}", _cancel_and_close(connection))
            raise Unavailable(f"{self.url} did not answer within {timeout:.1f} s.") from None
        finally:
            # If the server is only slow, the same timeout would fail every time. So the next run
            # gets twice as long as this one took.
            self._timeouts[name] = min(2 * (time.monotonic() - started), _MAX_TIMEOUT)

    def _check_replicated(self) -> None:
        if self._is_unreplicated:
            self._is_down = True
            raise Unavailable(
                f"{self.url} stopped waiting for its synchronous standby to confirm a write."
                " Check that the standby is up."
            )

    def _on_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        # A commit whose wait for a standby is cancelled succeeds, with only a warning. The warning
        # has no code of its own and its text is translated, so go by the function that raised it.
        if notice.source_function == "SyncRepWaitForLSN":
            self._is_unreplicated = True

    def _drop(self) -> None:
        connection, self._connection, self._is_down = self._connection, None, True
        if connection is not None:
            connection.pgconn.finish()


async def _cancel_and_close(connection: psycopg.AsyncConnection[Any]) -> None:
    """The server does not notice a closed connection while a statement runs, so tell it."""
    try:
        with suppress(psycopg.Error):
            await connection.cancel_safe(timeout=_CANCEL_TIMEOUT)
    finally:
        connection.pgconn.finish()


def _is_open(connection: psycopg.AsyncConnection[Any]) -> bool:
    """False if the server closed the connection while it was idle."""
    try:
        # The first read takes the server's last error message. The second finds the stream's end.
        connection.pgconn.consume_input()
        connection.pgconn.consume_input()
    except psycopg.OperationalError:
        return False
    return True


def _check_server(info: psycopg.ConnectionInfo, url: BrokerURL) -> None:
    if (major := info.server_version // 10_000) < _MIN_SERVER_VERSION:
        raise ConfigError(
            f"{url} is PostgreSQL {major}, and Postroad needs {_MIN_SERVER_VERSION} or later."
            " Upgrade it, or use another broker."
        )
    if (encoding := info.parameter_status("server_encoding")) != "UTF8":
        raise ConfigError(
            f"{url} has the encoding {encoding}, which cannot hold every key and error text."
            " Use a database created with ENCODING 'UTF8'."
        )
