"""Connections to RabbitMQ, and the locks that live as long as a connection does.

A connection goes to the first host that answers, and is dropped if the broker falls silent.
"""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from pika.exceptions import AMQPError, NoFreeChannels

from postroad.backends.rabbitmq.address import Host, RabbitMQAddress
from postroad.backends.rabbitmq.channel import NOT_FOUND, RESOURCE_LOCKED, AMQPRefusal, Channel
from postroad.backends.rabbitmq.pika_adapter import PikaConnection
from postroad.core.errors import ConfigError, PostroadError, Unavailable

_MAX_SILENT_CHECKS = 4
"""Checks are half a heartbeat apart, so we give up after two silent heartbeats. The broker takes
two to three, so we notice first."""
_CLOSE_TIMEOUT = 0.25
_DENIAL = re.compile(r"(ACCESS_REFUSED|NOT_ALLOWED) - [^\"\\]*")


class AMQPConnection:
    """One connection. It is never reopened: once it has ended, `error` says why."""

    def __init__(self, address: RabbitMQAddress, host: Host, purpose: str, heartbeat: int) -> None:
        self._address = address
        self._heartbeat = heartbeat
        self._handshake_done = asyncio.Event()
        self._closed = asyncio.Event()
        self._liveness_timer: asyncio.TimerHandle | None = None
        self.error: PostroadError | None = None
        self.client = PikaConnection(
            address.parameters(host, purpose, heartbeat),
            on_open_callback=self._on_open,
            on_open_error_callback=self._on_closed,
            on_close_callback=self._on_closed,
        )

    async def opened(self) -> None:
        try:
            await self._handshake_done.wait()
        except asyncio.CancelledError:
            self.abort("it was no longer needed")
            raise
        self.check()

    @property
    def server_version(self) -> str:
        return str((self.client.server_properties or {}).get("version", ""))

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    async def channel(self) -> Channel:
        self.check()
        try:
            channel = Channel(self.client, self._translate_error)
        except NoFreeChannels:
            raise ConfigError(
                f"{self._address} allows too few channels: a worker needs one for each queue and"
                " partition. Raise its channel_max, or split the handlers up with --only."
            ) from None
        except AMQPError as error:
            raise self._translate_error(error) from None
        try:
            await channel.opened()
        except asyncio.CancelledError:
            channel.close()
            raise
        return channel

    def abort(self, reason: str) -> None:
        if self.error is None:
            self.error = Unavailable(f"The connection to {self._address} was dropped: {reason}.")
            self.client.abort(self.error)

    async def close(self) -> None:
        """Close the connection. This cancels consumers, so close ordered queues' channels first."""
        try:
            if self.error is None and self.client.is_open:
                self.client.close()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._closed.wait(), _CLOSE_TIMEOUT)
        finally:
            self.abort("it was closed")

    def _on_open(self, _: object) -> None:
        self._handshake_done.set()
        self._check_liveness(received=0, silent=0)

    def _check_liveness(self, received: int, silent: int) -> None:
        # We count checks instead of seconds, so that a pause of this process is not mistaken for
        # the broker's silence.
        silent = silent + 1 if self.client.bytes_received == received else 0
        if silent >= _MAX_SILENT_CHECKS:
            self.abort(f"it was silent for {2 * self._heartbeat} s")
        else:
            self._liveness_timer = asyncio.get_running_loop().call_later(
                self._heartbeat / 2, self._check_liveness, self.client.bytes_received, silent
            )

    def _on_closed(self, _: object, reason: Exception) -> None:
        self.error = self._translate_error(reason)
        if self._liveness_timer is not None:
            self._liveness_timer.cancel()
        self._handshake_done.set()
        self._closed.set()

    def _translate_error(self, reason: Exception) -> PostroadError:
        if self.error is not None:
            return self.error
        cause = _root_cause(reason)
        if isinstance(cause, ssl.SSLCertVerificationError):
            return ConfigError(
                f"The certificate of {self._address} is not trusted: {cause.verify_message}. Use"
                " the host name that is on it, and name its authority with ?cacertfile=PATH."
            )
        denial = _DENIAL.search(repr(cause))
        if denial and not self._handshake_done.is_set() and "limit" not in denial[0]:
            return ConfigError(
                f"{self._address} refused {self._address.user!r} on the virtual host"
                f" {self._address.vhost!r}: {denial[0].rstrip('. ')}. Check all three in the URL:"
                " user, password and virtual host."
            )
        detail = str(cause) if isinstance(cause, OSError) else repr(cause)
        return Unavailable(f"{self._address} cannot be reached: {detail}.")


def _root_cause(error: BaseException) -> BaseException:
    """Unwrap the original error from the layers of pika's own errors."""
    inner = (*error.args[:1], getattr(error, "exception", None), *getattr(error, "exceptions", ()))
    return next((_root_cause(each) for each in inner if isinstance(each, BaseException)), error)


async def _connect_to_any_host(
    address: RabbitMQAddress, purpose: str, heartbeat: int
) -> AMQPConnection:
    failures = []
    for host in address.hosts:
        connection = AMQPConnection(address, host, purpose, heartbeat)
        try:
            await connection.opened()
        except Unavailable as error:
            failures.append(error)
        else:
            address.prefer(host)
            return connection
    raise failures[-1]


class AMQPConnector:
    """Holds one connection, which it opens on first use and replaces after a loss."""

    def __init__(
        self,
        address: RabbitMQAddress,
        purpose: str,
        heartbeat: int | None = None,
        calls_at_once: int = 1,
    ) -> None:
        self.address = address
        self._purpose = purpose
        self._heartbeat = heartbeat or address.heartbeat
        self._connecting = asyncio.Lock()
        self._calling = asyncio.Semaphore(calls_at_once)
        self._idle_channels: list[Channel] = []
        self.current: AMQPConnection | None = None

    @property
    def is_open(self) -> bool:
        return self.current is not None and self.current.error is None

    @property
    def error(self) -> PostroadError | None:
        """Why the latest connection ended. It is None while that is open, and before the first."""
        return None if self.current is None else self.current.error

    async def connect(self) -> AMQPConnection:
        """Return the open connection, or make one attempt at each host to open a new one."""
        async with self._connecting:
            if self.current is None or self.current.error is not None:
                self.current = await _connect_to_any_host(
                    self.address, self._purpose, self._heartbeat
                )
            return self.current

    @asynccontextmanager
    async def channel(self) -> AsyncIterator[Channel]:
        channel = await (await self.connect()).channel()
        try:
            yield channel
        finally:
            channel.close()

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a channel method and return the broker's reply.

        A channel carries one call at a time, because a refusal closes it.
        """
        async with self._calling:
            channel = self._idle_channels.pop() if self._idle_channels else None
            if channel is None or channel.error is not None:
                channel = await (await self.connect()).channel()
            try:
                return await channel.call(method, *arguments, **options)
            except asyncio.CancelledError:
                # Otherwise the next caller could receive this call's refusal.
                channel.close()
                raise
            finally:
                self._idle_channels.append(channel)

    async def find_queue(self, queue: str) -> Any | None:
        """Return a queue's `message_count` and `consumer_count`, or None if it does not exist."""
        try:
            return await self.call("queue_declare", queue, passive=True)
        except AMQPRefusal as refusal:
            if refusal.code != NOT_FOUND:
                raise
            return None

    async def count_ready(self, queue: str) -> int:
        """The number of messages that wait in a queue. A missing queue has none."""
        found = await self.find_queue(queue)
        return int(found.message_count) if found else 0

    async def close(self) -> None:
        if self.current is not None:
            await self.current.close()


@asynccontextmanager
async def locked(address: RabbitMQAddress, locks: list[str]) -> AsyncIterator[AMQPConnection]:
    """Hold locks across processes, and yield the connection that holds them.

    Each lock is an exclusive queue, which RabbitMQ deletes when that connection ends.
    """
    connector = AMQPConnector(address, "lock")
    try:
        connection = await connector.connect()
        for lock in sorted(locks):
            interval = 0.05
            while not await _try_lock(connector, lock):
                await asyncio.sleep(interval)
                interval = min(interval * 1.5, 2)
        connection.check()
        yield connection
    finally:
        await connector.close()


async def _try_lock(connector: AMQPConnector, lock: str) -> bool:
    try:
        await connector.call(
            "queue_declare", lock, exclusive=True, arguments={"x-queue-type": "classic"}
        )
    except AMQPRefusal as refusal:
        if refusal.code != RESOURCE_LOCKED:
            raise
        return False
    return True
