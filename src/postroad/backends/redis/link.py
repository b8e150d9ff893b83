"""One connection that runs scripts: in bounded time, with the ports' errors, and reconnecting."""

import asyncio
from collections.abc import Sequence
from typing import Any

import hiredis
import msgspec
from redis.asyncio import Connection

from postroad.backends.redis.failures import FAILURES
from postroad.backends.redis.scripts import Call, Script, milliseconds
from postroad.backends.redis.server import Server
from postroad.core.errors import Unavailable

PATIENCE = 5.0
_TRANSFER_PATIENCE = 30.0
"""For the rest of a reply once it has begun: it may hold megabytes."""
_SLOWEST_BYTES_PER_SECOND = 500_000

Command = tuple[Any, ...]


class Link:
    """Calls take turns, so whatever must not wait behind another gets a link of its own."""

    def __init__(self, server: Server, patience: float = PATIENCE) -> None:
        self._server = server
        self._patience = patience
        self._turn = asyncio.Lock()
        self._connection: Connection | None = None
        self._loaded: set[Script] = set()

    async def run(self, call: Call, *, durably: bool = False) -> Any:
        return (await self.run_all([call], durably=durably))[0]

    async def run_all(self, calls: Sequence[Call], *, durably: bool = False) -> list[Any]:
        """Run scripts in one round trip. After an error, any of them may have taken effect.

        `durably` also waits for the replicas and the fsync that the URL asks for.
        """
        waits = self._waits() if durably else []
        async with self._turn:
            try:
                connection = await self._connect()
                replies = await self._converse(connection, [*map(self._command, calls), *waits])
                self._check_waits(replies[len(calls) :])
            except BaseException as error:
                # Replies may still be on their way, or the server may be the primary no more.
                await self.close()
                if isinstance(error, FAILURES) and not isinstance(error, Unavailable):
                    raise self._server.explain(error) from None
                raise
        return replies[: len(calls)]

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.disconnect(nowait=True)

    async def _connect(self) -> Connection:
        if self._connection is not None and await _was_closed(self._connection):
            await self.close()
        if self._connection is None:
            self._loaded.clear()
            self._connection = await self._server.connect(self._patience)
        return self._connection

    def _command(self, call: Call) -> Command:
        script = call.script
        named = msgspec.json.encode(call.named | {"database": self._server.settings.database})
        if script in self._loaded:
            return ("EVALSHA", script.digest, 0, named, *call.raw)
        self._loaded.add(script)
        return ("EVAL", script.source, 0, named, *call.raw)

    async def _converse(self, connection: Connection, commands: list[Command]) -> list[Any]:
        # The short reply to PING comes first, and tells a slow transfer from a dead connection.
        packed = b"".join(map(hiredis.pack_command, [("PING",), *commands]))
        upload = len(packed) / _SLOWEST_BYTES_PER_SECOND
        async with asyncio.timeout(self._patience + upload) as timeout:
            await connection.send_packed_command(packed)
            await connection.read_response()
            timeout.reschedule(asyncio.get_running_loop().time() + _TRANSFER_PATIENCE + upload)
            return [await connection.read_response() for _ in commands]

    def _waits(self) -> list[Command]:
        settings, limit = self._server.settings, milliseconds(self._patience)
        if settings.fsync:
            return [("WAITAOF", 1, settings.replicas, limit)]
        return [("WAIT", settings.replicas, limit)] if settings.replicas else []

    def _check_waits(self, replies: list[Any]) -> None:
        url, wanted = self._server.url, self._server.settings.replicas
        for reply in replies:
            is_synced, replicas = reply if isinstance(reply, list) else (True, reply)
            if not is_synced:
                raise Unavailable(f"{url} did not write to its disk in time.")
            if replicas < wanted:
                raise Unavailable(
                    f"The URL asks for replicas={wanted}, but {replicas} of {url} confirmed the"
                    " write. Check that they are up."
                )


async def _was_closed(connection: Connection) -> bool:
    """Servers drop idle clients. Noticing it before a write spares a send an unknown fate."""
    try:
        # redis-py 8 renamed it.
        can_read = getattr(connection, "can_read", None) or connection.can_read_destructive
        return bool(await can_read())
    except FAILURES:
        return True
