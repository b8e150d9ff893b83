"""Running a statement directly on libpq.

A psycopg cursor takes twice as long, and cannot be abandoned when the server stops answering.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from psycopg import AsyncConnection, OperationalError, abc
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult

from postroad.core.errors import Unavailable
from postroad.ports.store import Row
from postroad.runtime.callers import Caller

_Wait = Callable[[], Awaitable[None]]


async def execute(
    connection: AsyncConnection[Any], sql: str, parameters: Sequence[object]
) -> list[Row]:
    """Return the rows of the last statement. If this is cancelled, close the connection."""
    pgconn, loop = connection.pgconn, asyncio.get_running_loop()
    adapter = _start(connection, sql, parameters)
    while pgconn.flush():
        await _wait_for_socket(pgconn.socket, loop.add_writer, loop.remove_writer)

    async def wait() -> None:
        await _wait_for_socket(pgconn.socket, loop.add_reader, loop.remove_reader)

    return _to_rows(adapter, await _last_result(pgconn, wait))


async def execute_directly(
    connection: AsyncConnection[Any],
    sql: str,
    parameters: Sequence[object],
    caller: Caller,
    deadline: float,
) -> list[Row]:
    """Like `execute`, for a small statement on any thread. Raises `Unavailable` at the deadline."""
    pgconn = connection.pgconn
    adapter = _start(connection, sql, parameters)
    if pgconn.flush():
        raise OperationalError("The statement does not fit into the socket's buffer.")

    async def wait() -> None:
        if time.monotonic() >= deadline:
            raise Unavailable("The server did not answer in time.")
        await caller.wait_for_socket(pgconn.socket, deadline)

    return _to_rows(adapter, await _last_result(pgconn, wait))


def _start(
    connection: AsyncConnection[Any], sql: str, parameters: Sequence[object]
) -> abc.Transformer:
    # Nothing is prepared, because a pooler may not support that. The functions cache their plans.
    pgconn, adapter = connection.pgconn, Transformer(connection)
    # Ask for binary results, so that no server setting can round a float. A script with several
    # statements has no parameters, and can only be sent as a simple query.
    if parameters:
        values = adapter.dump_sequence(parameters, [PyFormat.AUTO] * len(parameters))
        pgconn.send_query_params(
            sql.encode(), values, adapter.types, adapter.formats, Format.BINARY
        )
    else:
        pgconn.send_query(sql.encode())
    return adapter


def _to_rows(adapter: abc.Transformer, result: PGresult) -> list[Row]:
    adapter.set_pgresult(result)
    return adapter.load_rows(0, result.ntuples, tuple)


async def _last_result(pgconn: PGconn, wait: _Wait) -> PGresult:
    results: list[PGresult] = []
    try:
        while (result := await _next_result(pgconn, wait)) is not None:
            results.append(result)
    except OperationalError:
        # An error that the server sent before it hung up says more than the lost connection does.
        if not any(map(_is_error, results)):
            raise
    for result in filter(_is_error, results):
        raise error_from_result(result)
    return results[-1]


async def _next_result(pgconn: PGconn, wait: _Wait) -> PGresult | None:
    while pgconn.is_busy():
        await wait()
        pgconn.consume_input()
    return pgconn.get_result()


def _is_error(result: PGresult) -> bool:
    return result.status == ExecStatus.FATAL_ERROR


async def _wait_for_socket(
    descriptor: int, watch: Callable[..., object], unwatch: Callable[[int], object]
) -> None:
    ready = asyncio.Event()
    watch(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(descriptor)
