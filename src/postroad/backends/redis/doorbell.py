"""Hears at once that a queue has something new. Only a hint: consumers also poll."""

import asyncio
from collections.abc import Callable, Collection

from redis.asyncio import Connection

from postroad.backends.redis.failures import FAILURES
from postroad.backends.redis.link import PATIENCE
from postroad.backends.redis.server import Server
from postroad.core.errors import ConfigError
from postroad.core.log import log

_RECONNECT_AFTER = 0.5


class Doorbell:
    def __init__(
        self, server: Server, queues: Collection[str], ring: Callable[[str], None]
    ) -> None:
        self._server = server
        database = server.settings.database
        self._queues = {f"postroad:{{{name}}}:bell:{database}".encode(): name for name in queues}
        self._ring = ring
        self._listening: asyncio.Task[None] | None = None
        self._has_warned = False

    def start(self) -> None:
        self._listening = self._listening or asyncio.create_task(self._keep_listening())

    async def stop(self) -> None:
        if self._listening is not None:
            self._listening.cancel()
            await asyncio.wait([self._listening])

    async def _keep_listening(self) -> None:
        while True:
            try:
                await self._listen(await self._server.connect(PATIENCE))
            except ConfigError:
                pass  # The consumer's own link fails too, and reports it.
            except FAILURES as error:
                self._warn_if_refused(error)
            await asyncio.sleep(PATIENCE if self._has_warned else _RECONNECT_AFTER)

    async def _listen(self, connection: Connection) -> None:
        """Return when the connection has gone silent."""
        try:
            await connection.send_command("SUBSCRIBE", *self._queues)
            while heard := await _hear(connection):
                # A confirmed subscription rings too, for whatever came before it.
                if queue := self._queues.get(heard[1]):
                    self._ring(queue)
        finally:
            await connection.disconnect(nowait=True)

    def _warn_if_refused(self, error: Exception) -> None:
        refusal = self._server.explain(error)
        if isinstance(refusal, ConfigError) and not self._has_warned:
            self._has_warned = True
            log.warning("New messages are found by polling alone, up to a second late: %s", refusal)


async def _hear(connection: Connection) -> list[bytes] | None:
    heard: list[bytes] | None = await connection.read_response(timeout=PATIENCE)
    if heard is None:
        await connection.send_command("PING")
        heard = await connection.read_response(timeout=PATIENCE)
    return heard
