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
    """Sends on a socket of its own. It cannot follow a failover, so it is not for Sentinel."""

    def __init__(
        self, server: RedisServer, to_script: Callable[[Sequence[Outgoing]], ScriptCall]
    ) -> None:
        self._server = server
        self._to_script = to_script
        self._wait_commands = wait_commands(server.settings, DEFAULT_TIMEOUT)
        """The WAIT or WAITAOF that follows each send, if the URL asks for replicas or fsync."""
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
        await self._round_trip(ASYNC, commands, time.monotonic() + DEFAULT_TIMEOUT, is_first=True)

    async def send(self, caller: Caller, message: Outgoing, deadline: float) -> bool:
        command = to_command(self._to_script([message]), self._server.settings, is_loaded=True)
        # Redis may take a whole `DEFAULT_TIMEOUT` to answer a wait command, so allow for that too.
        timeout = DEFAULT_TIMEOUT * (1 + len(self._wait_commands))
        deadline = min(deadline, time.monotonic() + timeout)
        commands = [command, *self._wait_commands]
        is_stored, *wait_replies = await self._round_trip(caller, commands, deadline)
        check_waits(self._server, wait_replies)
        return bool(is_stored)

    async def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    async def _round_trip(
        self, caller: Caller, commands: list[Command], deadline: float, *, is_first: bool = False
    ) -> list[Any]:
        assert self._socket is not None
        replies: list[Any] = []
        try:
            if not is_first:  # On a new connection, TLS session tickets arrive unasked.
                self._socket.check_idle()
            self._socket.write(b"".join(map(hiredis.pack_command, commands)))
            while len(replies) < len(commands):
                self._reader.feed(await self._socket.read(caller, deadline))
                while (reply := self._reader.gets()) is not False:
                    if isinstance(reply, hiredis.ReplyError):
                        raise reply
                    replies.append(reply)
        except BaseException as error:
            await self.close()  # The next send would take a late reply for its own.
            if isinstance(error, hiredis.HiredisError):
                reason = self._server.settings.redact(str(error))
                raise Unavailable(f"{self._server.url} is not available: {reason}") from None
            raise
        return replies
