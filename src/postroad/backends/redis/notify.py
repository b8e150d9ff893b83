"""Pub/Sub notifications, which wake a worker as soon as one of its queues has new messages.

Notifications are only hints. If one is lost, the worker finds the message at its next poll.
"""

from collections.abc import Callable, Collection

from redis.asyncio.connection import AbstractConnection

from postroad.backends.redis.connection import DEFAULT_TIMEOUT
from postroad.backends.redis.errors import CLIENT_ERRORS
from postroad.backends.redis.server import RedisServer
from postroad.core.errors import ConfigError
from postroad.core.log import log
from postroad.runtime.loops import SupervisedLoop

_RECONNECT_INTERVAL = 0.5


class RedisNotifyListener:
    """Subscribes to the channel of each queue, and calls `on_notify` with the queue's name.

    Queue stats count these subscriptions as the queue's consumers.
    """

    def __init__(
        self, server: RedisServer, queues: Collection[str], on_notify: Callable[[str], None]
    ) -> None:
        self._server = server
        database = server.settings.database
        self._channels = {f"postroad:{{{name}}}:bell:{database}".encode(): name for name in queues}
        self._on_notify = on_notify
        self._loop = SupervisedLoop("Listening for new messages", self._connect_and_listen)
        self._has_warned = False

    def start(self) -> None:
        self._loop.start()

    async def stop(self) -> None:
        await self._loop.stop()

    async def _connect_and_listen(self) -> float:
        try:
            await self._listen(await self._server.connect(DEFAULT_TIMEOUT))
        except ConfigError:
            pass  # The consumer's own connection fails too, and reports it.
        except CLIENT_ERRORS as error:
            self._warn_if_refused(error)
        return DEFAULT_TIMEOUT if self._has_warned else _RECONNECT_INTERVAL

    async def _listen(self, connection: AbstractConnection) -> None:
        """Return when the server stops answering."""
        try:
            await connection.send_command("SUBSCRIBE", *self._channels)
            while message := await _read_message(connection):
                # The confirmation of a subscription counts too. It covers what was sent before.
                if queue := self._channels.get(message[1]):
                    self._on_notify(queue)
        finally:
            await connection.disconnect(nowait=True)

    def _warn_if_refused(self, error: Exception) -> None:
        refusal = self._server.translate_error(error)
        if isinstance(refusal, ConfigError) and not self._has_warned:
            self._has_warned = True
            log.warning("New messages are found by polling alone, up to a second late: %s", refusal)


async def _read_message(connection: AbstractConnection) -> list[bytes] | None:
    """The next message. None if the connection is silent and does not answer a PING either."""
    message: list[bytes] | None = await connection.read_response(timeout=DEFAULT_TIMEOUT)
    if message is None:
        await connection.send_command("PING")
        message = await connection.read_response(timeout=DEFAULT_TIMEOUT)
    return message
