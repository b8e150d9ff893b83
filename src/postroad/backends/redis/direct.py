"""Sending one message to Redis from the caller's own thread."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import hiredis

from postroad.backends.redis.connection import (
    DEFAULT_TIMEOUT,
    Command,
    check_waits,
    to_command,
    wait_commands,
)
from postroad.backends.redis.scripts import ScriptCall
from postroad.backends.redis.server import RedisServer
from postroad.backends.shared.direct_socket import DirectSocket
from postroad.core.envelope import Outgoing
from postroad.core.errors import Unavailable
from postroad.ports.broker import DirectSender
from postroad.runtime.callers import ASYNC, Caller
from postroad.runtime.threads import run_blocking


class RedisDirectSender(DirectSender):
    """It does not check the server or follow a failover, so it cannot be used with Sentinel."""

    def __init__(
        self, server: RedisServer, to_script: Callable[[Sequence[Outgoing]], ScriptCall]
    ) -> None:
        self._server = server
        self._to_script = to_script
        self._waits = wait_commands(server.settings, DEFAULT_TIMEOUT)
        self._socket: DirectSocket | None = None
        self._reader = hiredis.Reader()

    async def open(self) -> None:
        if self._socket is not None:
            return
        settings = self._server.settings
        address = settings.socket_path or settings.addresses[0]
        tls, host = self._server.tls_context(), settings.addresses[0][0]
        self._socket = await run_blocking(DirectSocket, address, DEFAULT_TIMEOUT, tls, host)
        self._reader = hiredis.Reader()
        login = [value for value in settings.login.values() if value is not None]
        commands: list[Command] = [("AUTH", *login)] if login else []
        commands += [("SELECT", settings.database)] if settings.database else []
        commands += [("SCRIPT", "LOAD", self._to_script([]).script.source)]
        await self._round_trip(ASYNC, commands, time.monotonic() + DEFAULT_TIMEOUT)

    async def send(self, caller: Caller, message: Outgoing, deadline: float) -> bool:
        command = to_command(self._to_script([message]), self._server.settings, is_loaded=True)
        # A wait for the disk or the replicas ends by itself after the timeout.
        allowed = DEFAULT_TIMEOUT * (1 + len(self._waits))
        deadline = min(deadline, time.monotonic() + allowed)
        is_stored, *waits = await self._round_trip(caller, [command, *self._waits], deadline)
        check_waits(self._server, waits)
        return bool(is_stored)

    async def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    async def _round_trip(
        self, caller: Caller, commands: list[Command], deadline: float
    ) -> list[Any]:
        assert self._socket is not None
        replies: list[Any] = []
        try:
            self._socket.check_idle()
            self._socket.write(b"".join(map(hiredis.pack_command, commands)))
            while len(replies) < len(commands):
                self._reader.feed(await self._socket.read(caller, deadline))
                while (reply := self._reader.gets()) is not False:
                    if isinstance(reply, hiredis.ReplyError):
                        raise reply
                    replies.append(reply)
        except BaseException as error:
            await self.close()  # Replies may still be on their way.
            if isinstance(error, hiredis.HiredisError):
                reason = self._server.settings.redact(str(error))
                raise Unavailable(f"{self._server.url} is not available: {reason}") from None
            raise
        return replies
