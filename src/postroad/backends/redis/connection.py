"""A connection to Redis that runs scripts, reconnects on demand and never hangs."""

import asyncio
from collections.abc import Sequence
from typing import Any

import hiredis
import msgspec
from redis.asyncio.connection import AbstractConnection

from postroad.backends.redis.errors import CLIENT_ERRORS
from postroad.backends.redis.failover import FailoverGuard
from postroad.backends.redis.scripts import LuaScript, ScriptCall, milliseconds
from postroad.backends.redis.server import RedisServer, address_of
from postroad.backends.redis.settings import RedisSettings
from postroad.core.errors import Unavailable

DEFAULT_TIMEOUT = 5.0
_TRANSFER_TIMEOUT = 30.0
"""The time allowed for the rest of a reply once it has begun, since it may hold megabytes."""
_MIN_UPLOAD_RATE = 500_000
"""In bytes a second. A large request gets enough extra time to upload at this rate."""

Command = tuple[Any, ...]


class RedisConnection:
    """Serves one caller at a time. A caller that must not wait needs a connection of its own."""

    def __init__(self, server: RedisServer, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._server = server
        self._timeout = timeout
        self._lock = asyncio.Lock()
        self._connection: AbstractConnection | None = None
        self._loaded: set[LuaScript] = set()
        self._guard: FailoverGuard | None = None
        if server.sentinels and server.settings.guards_failover:
            self._guard = FailoverGuard(server.url, server.sentinels, timeout)

    async def run(self, call: ScriptCall, *, durably: bool = False) -> Any:
        return (await self.run_all([call], durably=durably))[0]

    async def run_all(self, calls: Sequence[ScriptCall], *, durably: bool = False) -> list[Any]:
        """Run scripts in one round trip. After an error, any of them may have taken effect.

        `durably` also waits for the replicas and the fsync that the URL asks for, and makes sure
        that no planned failover drops the write.
        """
        guard = self._guard if durably else None
        async with self._lock:
            try:
                connection = await self._connect()
                waits = wait_commands(self._server.settings, self._timeout) if durably else []
                waits += [guard.before_write()] if guard else []
                replies = await self._round_trip(connection, [*map(self._command, calls), *waits])
                if guard:
                    await guard.after_write(address_of(connection), replies.pop())
                check_waits(self._server, replies[len(calls) :])
            except BaseException as error:
                # Start afresh: replies may still be on their way, or the primary may have changed.
                await self.close()
                if isinstance(error, CLIENT_ERRORS) and not isinstance(error, Unavailable):
                    raise self._server.translate_error(error) from None
                raise
        return replies[: len(calls)]

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.disconnect(nowait=True)

    async def _connect(self) -> AbstractConnection:
        if self._connection is not None and (
            await _was_closed(self._connection) or self._server.is_replaced(self._connection)
        ):
            await self.close()
        if self._connection is None:
            self._loaded.clear()
            self._connection = await self._server.connect(self._timeout)
        return self._connection

    def _command(self, call: ScriptCall) -> Command:
        is_loaded = call.script in self._loaded
        self._loaded.add(call.script)
        return to_command(call, self._server.settings, is_loaded=is_loaded)

    async def _round_trip(
        self, connection: AbstractConnection, commands: list[Command]
    ) -> list[Any]:
        # The quick reply to PING shows that the connection is alive, even if the rest is slow.
        packed = b"".join(map(hiredis.pack_command, [("PING",), *commands]))
        upload = len(packed) / _MIN_UPLOAD_RATE
        async with asyncio.timeout(self._timeout + upload) as deadline:
            await connection.send_packed_command(packed)
            await connection.read_response()
            deadline.reschedule(asyncio.get_running_loop().time() + _TRANSFER_TIMEOUT + upload)
            return [await connection.read_response() for _ in commands]


def to_command(call: ScriptCall, settings: RedisSettings, *, is_loaded: bool) -> Command:
    named = msgspec.json.encode(call.named | {"database": settings.database})
    if is_loaded:
        return ("EVALSHA", call.script.digest, 0, named, *call.raw)
    return ("EVAL", call.script.source, 0, named, *call.raw)


def wait_commands(settings: RedisSettings, timeout: float) -> list[Command]:
    """The commands that wait for the fsync and the replicas that the URL asks for."""
    limit = milliseconds(timeout)
    if settings.fsync:
        return [("WAITAOF", 1, settings.replicas, limit)]
    return [("WAIT", settings.replicas, limit)] if settings.replicas else []


def check_waits(server: RedisServer, replies: list[Any]) -> None:
    url, wanted = server.url, server.settings.replicas
    for reply in replies:
        is_synced, replicas = reply if isinstance(reply, list) else (True, reply)
        if not is_synced:
            raise Unavailable(f"{url} did not write to its disk in time.")
        if replicas < wanted:
            raise Unavailable(
                f"The URL asks for replicas={wanted}, but {replicas} of {url} confirmed the"
                " write. Check that they are up."
            )


async def _was_closed(connection: AbstractConnection) -> bool:
    """Whether the server has dropped this idle connection.

    This is checked before a write. After a write, we could not tell whether it had been stored.
    """
    try:
        # redis-py 8 renamed `can_read_destructive` to `can_read`.
        can_read = getattr(connection, "can_read", None) or connection.can_read_destructive
        return bool(await can_read())
    except CLIENT_ERRORS:
        return True
