"""Connections: made on demand to the first host that answers, and dropped when they fall silent."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from pika.exceptions import AMQPError, NoFreeChannels

from postroad.backends.rabbitmq.address import Address, Host
from postroad.backends.rabbitmq.channel import NOT_FOUND, RESOURCE_LOCKED, Channel, Refused
from postroad.backends.rabbitmq.client import Client
from postroad.core.errors import ConfigError, PostroadError, Unavailable

_HEARTBEAT = 5
_SILENT_LOOKS = 4
"""Half a heartbeat apart. The broker gives up on us after two to three heartbeats, so later."""
_GOODBYE = 0.25
_DENIAL = re.compile(r"(ACCESS_REFUSED|NOT_ALLOWED) - [^\"\\]*")


class Link:
    """One connection, from its opening to its end."""

    def __init__(self, address: Address, host: Host, purpose: str, heartbeat: int) -> None:
        self._address = address
        self._heartbeat = heartbeat
        self._answered = asyncio.Event()
        self._ended = asyncio.Event()
        self._watch: asyncio.TimerHandle | None = None
        self.error: PostroadError | None = None
        self.client = Client(
            address.parameters(host, purpose, heartbeat),
            on_open_callback=self._note_open,
            on_open_error_callback=self._note_end,
            on_close_callback=self._note_end,
        )

    async def opened(self) -> None:
        try:
            await self._answered.wait()
        except asyncio.CancelledError:
            self.abort("it was no longer needed")
            raise
        self.check()

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    async def channel(self) -> Channel:
        self.check()
        try:
            channel = Channel(self.client, self._explain)
        except NoFreeChannels:
            raise ConfigError(
                f"{self._address} allows too few channels: a worker needs one for each queue and"
                " partition. Raise its channel_max, or split the handlers up with --only."
            ) from None
        except AMQPError as error:
            raise self._explain(error) from None
        try:
            await channel.opened()
        except asyncio.CancelledError:
            channel.close()
            raise
        return channel

    def abort(self, why: str) -> None:
        if self.error is None:
            self.error = Unavailable(f"The connection to {self._address} was dropped: {why}.")
            self.client.abort(self.error)

    async def close(self) -> None:
        """Close channels that consume in order first: this would cancel their consumers."""
        try:
            if self.error is None and self.client.is_open:
                self.client.close()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._ended.wait(), _GOODBYE)
        finally:
            self.abort("it was closed")

    def _note_open(self, _: object) -> None:
        self._answered.set()
        self._look_for_life(received=0, silent=0)

    def _look_for_life(self, received: int, silent: int) -> None:
        # Looks are counted, not seconds, so that a pause of our own is not held against the broker.
        silent = silent + 1 if self.client.bytes_received == received else 0
        if silent >= _SILENT_LOOKS:
            self.abort(f"it was silent for {2 * self._heartbeat} s")
        else:
            self._watch = asyncio.get_running_loop().call_later(
                self._heartbeat / 2, self._look_for_life, self.client.bytes_received, silent
            )

    def _note_end(self, _: object, reason: Exception) -> None:
        self.error = self._explain(reason)
        if self._watch is not None:
            self._watch.cancel()
        self._answered.set()
        self._ended.set()

    def _explain(self, reason: Exception) -> PostroadError:
        if self.error is not None:
            return self.error
        cause = _root(reason)
        if isinstance(cause, ssl.SSLCertVerificationError):
            return ConfigError(
                f"The certificate of {self._address} is not trusted: {cause.verify_message}. Use"
                " the host name that is on it, and name its authority with ?cacertfile=PATH."
            )
        denial = _DENIAL.search(repr(cause))
        if denial and not self._answered.is_set() and "limit" not in denial[0]:
            return ConfigError(
                f"{self._address} refused {self._address.user!r} on the virtual host"
                f" {self._address.vhost!r}: {denial[0].rstrip('. ')}. Check all three in the URL:"
                " user, password and virtual host."
            )
        detail = str(cause) if isinstance(cause, OSError) else repr(cause)
        return Unavailable(f"{self._address} cannot be reached: {detail}.")


def _root(error: BaseException) -> BaseException:
    """pika wraps what went wrong in layers of its own errors."""
    inner = (*error.args[:1], getattr(error, "exception", None), *getattr(error, "exceptions", ()))
    return next((_root(each) for each in inner if isinstance(each, BaseException)), error)


async def connect(address: Address, purpose: str, heartbeat: int = _HEARTBEAT) -> Link:
    failures = []
    for host in address.hosts:
        link = Link(address, host, purpose, heartbeat)
        try:
            await link.opened()
        except Unavailable as error:
            failures.append(error)
        else:
            address.prefer(host)
            return link
    raise failures[-1]


class Line:
    """A connection that is made again whenever it is needed and gone."""

    def __init__(self, address: Address, purpose: str, heartbeat: int = _HEARTBEAT) -> None:
        self.address = address
        self._purpose = purpose
        self._heartbeat = heartbeat
        self._connecting = asyncio.Lock()
        self._asking = asyncio.Lock()
        self._spare: Channel | None = None
        self.current: Link | None = None

    async def link(self) -> Link:
        async with self._connecting:
            if self.current is None or self.current.error is not None:
                self.current = await connect(self.address, self._purpose, self._heartbeat)
            return self.current

    @asynccontextmanager
    async def channel(self) -> AsyncIterator[Channel]:
        channel = await (await self.link()).channel()
        try:
            yield channel
        finally:
            channel.close()

    async def ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        """One call at a time on a spare channel, since a refusal closes it."""
        async with self._asking:
            if self._spare is None or self._spare.error is not None:
                self._spare = await (await self.link()).channel()
            try:
                return await self._spare.call(method, *arguments, **options)
            except asyncio.CancelledError:
                self._spare.close()  # Or the next caller could get this one's refusal.
                raise

    async def look_up(self, queue: str) -> Any | None:
        """A queue's `message_count` and `consumer_count`, if it exists."""
        try:
            return await self.ask("queue_declare", queue, passive=True)
        except Refused as refusal:
            if refusal.code != NOT_FOUND:
                raise
            return None

    async def ready_in(self, queue: str) -> int:
        found = await self.look_up(queue)
        return int(found.message_count) if found else 0

    async def close(self) -> None:
        if self.current is not None:
            await self.current.close()


@asynccontextmanager
async def locked(address: Address, locks: list[str]) -> AsyncIterator[Link]:
    """Hold locks across processes. Each is an exclusive queue, which ends with its connection."""
    line = Line(address, "lock")
    try:
        link = await line.link()
        for lock in sorted(locks):
            pause = 0.05
            while not await _try_lock(line, lock):
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, 2)
        link.check()
        yield link
    finally:
        await line.close()


async def _try_lock(line: Line, lock: str) -> bool:
    try:
        await line.ask("queue_declare", lock, exclusive=True, arguments={"x-queue-type": "classic"})
    except Refused as refusal:
        if refusal.code != RESOURCE_LOCKED:
            raise
        return False
    return True
