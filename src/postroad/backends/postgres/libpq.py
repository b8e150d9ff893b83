"""Running a statement directly on libpq.

A psycopg cursor takes twice as long, and cannot be abandoned when the server stops answering.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from psycopg import AsyncConnection, OperationalError
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult

from postroad.ports.store import Row


async def execute(
    connection: AsyncConnection[Any], sql: str, parameters: Sequence[object]
) -> list[Row]:
    """Return the rows of the last statement. If this is cancelled, close the connection."""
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
    loop = asyncio.get_running_loop()
    while pgconn.flush():
        await _wait_for_socket(pgconn.socket, loop.add_writer, loop.remove_writer)
    result = await _last_result(pgconn)
    adapter.set_pgresult(result)
    return adapter.load_rows(0, result.ntuples, tuple)


async def _last_result(pgconn: PGconn) -> PGresult:
    results: list[PGresult] = []
    try:
        while (result := await _next_result(pgconn)) is not None:
            results.append(result)
    except OperationalError:
        # An error that the server sent before it hung up says more than the lost connection does.
        if not any(map(_is_error, results)):
            raise
    for result in filter(_is_error, results):
        raise error_from_result(result)
    return results[-1]


async def _next_result(pgconn: PGconn) -> PGresult | None:
    loop = asyncio.get_running_loop()
    while pgconn.is_busy():
        await _wait_for_socket(pgconn.socket, loop.add_reader, loop.remove_reader)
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
