"""One connection to PostgreSQL: opened on demand, with the schema in place, and never hanging."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import psycopg

from postroad.backends.postgres import libpq, schema
from postroad.backends.postgres.failures import explain, spares_connection
from postroad.backends.shared.records import check_version, to_json
from postroad.backends.shared.sql import load_statements
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.urls import BrokerURL
from postroad.ports.store import Row

SQL = load_statements(__package__, "session.sql")

PATIENCE = 10.0
_MOST_PATIENCE = 120.0
_SLOWEST_UPLOAD = 2**20
"""Bytes a second. A large request gets that much longer."""
_OLDEST_SERVER = 14


class Link:
    """Callers take turns. Each statement is its own transaction, and the session has no state."""

    def __init__(self, url: BrokerURL, patience: float = PATIENCE) -> None:
        self.url = url
        self._usual_patience = self._patience = patience
        self._connection: psycopg.AsyncConnection[Any] | None = None
        self._turn = asyncio.Lock()
        self._is_out = False
        self._regained_at = -math.inf

    @property
    def steady_for(self) -> float:
        """Seconds since the server was last out of our reach."""
        if self._connection is not None and not _is_open(self._connection):
            return 0
        return 0 if self._is_out else time.monotonic() - self._regained_at

    async def call(self, operation: str, request: object = None) -> str:
        """Run `postroad.<operation>(request)` and commit it durably. Return its answer as text."""
        answer, _ = await self.run(operation, to_json(request))
        return answer

    async def run(self, operation: str, request: str) -> tuple[str, bytes]:
        """The same, given JSON, and also returning the bodies of any messages handed out."""
        async with self._connected():
            extra = len(request) / _SLOWEST_UPLOAD
            ((answer, bodies),) = await self._execute(SQL["run"], (operation, request), extra)
        return answer, bodies or b""

    async def query(self, sql: str, *parameters: object) -> list[Row]:
        """For reading. What writes goes through `call`."""
        async with self._connected():
            return await self._execute(sql, parameters)

    async def is_pooled(self) -> bool:
        """Whether a pooler is in between, which makes up the process id that it greets us with."""
        async with self._connected() as connection:
            ((pid,),) = await self._execute(SQL["backend_pid"])
            return bool(pid != connection.info.backend_pid)

    async def listen(self, hear: Callable[[str], None], seconds: float) -> None:
        """Pass on the payload of each notification, for this long."""
        async with self._connected() as connection:
            await self._execute(SQL["listen"])
            async for notification in connection.notifies(timeout=seconds):
                hear(notification.payload)

    async def close(self) -> None:
        async with self._turn:
            self._drop()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[psycopg.AsyncConnection[Any]]:
        async with self._turn:
            try:
                if self._connection is not None and not _is_open(self._connection):
                    self._drop()
                yield self._connection or await self._connect()
            except psycopg.Error as error:
                failure = explain(error, self.url)
                self._is_out |= isinstance(failure, Unavailable)
                if not spares_connection(error):
                    self._drop()
                raise failure from error
            self._patience = self._usual_patience
            if self._is_out:
                self._is_out, self._regained_at = False, time.monotonic()

    async def _connect(self) -> psycopg.AsyncConnection[Any]:
        connection = self._connection = await psycopg.AsyncConnection.connect(
            psycopg.conninfo.make_conninfo("", **_settings(self.url)), autocommit=True
        )
        try:
            _check_server(connection.info, self.url)
            await self._ensure_schema()
        except BaseException:
            self._drop()
            raise
        return connection

    async def _ensure_schema(self) -> None:
        ((exists,),) = await self._execute(schema.SQL["has_schema"])
        version = (await self._execute(schema.SQL["version"]))[0][0] if exists else 0
        check_version(self.url, version, schema.VERSION)
        if version < schema.VERSION:
            await self._execute(schema.migration_script(), extra_time=_MOST_PATIENCE / 4)

    async def _execute(
        self, sql: str, parameters: Sequence[object] = (), extra_time: float = 0
    ) -> list[Row]:
        assert self._connection is not None
        patience = self._patience + extra_time
        try:
            async with asyncio.timeout(patience):
                return await libpq.execute(self._connection, sql, parameters)
        except asyncio.CancelledError:
            self._drop()
            raise
        except TimeoutError:
            self._drop()
            # The server may be slow and not gone, and then the same wait would never be enough.
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
            raise Unavailable(f"{self.url} did not answer within {patience:.1f} s.") from None

    def _drop(self) -> None:
        connection, self._connection, self._is_out = self._connection, None, True
        if connection is not None:
            connection.pgconn.finish()


def _is_open(connection: psycopg.AsyncConnection[Any]) -> bool:
    """False if the server hung up while we were idle."""
    try:
        connection.pgconn.consume_input()  # Its farewell,
        connection.pgconn.consume_input()  # and then the end of the stream.
    except psycopg.OperationalError:
        return False
    return True


def _settings(url: BrokerURL) -> dict[str, str]:
    """libpq's parameters. What the URL leaves out comes from the PG* variables, as in psql."""
    ports = [str(port or "") for _, port in url.hosts]
    given = {
        "host": ",".join(host for host, _ in url.hosts),
        "port": ",".join(ports) if any(ports) else None,
        "user": url.user,
        "password": url.password,
        "dbname": url.path,
    }
    defaults = {
        "fallback_application_name": "postroad",
        "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "5"),
    }
    if len(url.hosts) > 1:
        defaults["target_session_attrs"] = "read-write"
    named = {name: value for name, value in given.items() if value}
    return defaults | named | url.query | {"client_encoding": "UTF8"}


def _check_server(info: psycopg.ConnectionInfo, url: BrokerURL) -> None:
    if (major := info.server_version // 10_000) < _OLDEST_SERVER:
        raise ConfigError(
            f"{url} is PostgreSQL {major}, and Postroad needs {_OLDEST_SERVER} or later."
            " Upgrade it, or use another broker."
        )
    if (encoding := info.parameter_status("server_encoding")) != "UTF8":
        raise ConfigError(
            f"{url} has the encoding {encoding}, which cannot hold every key and error text."
            " Use a database created with ENCODING 'UTF8'."
        )
