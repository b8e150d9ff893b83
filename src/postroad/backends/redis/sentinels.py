"""Asking the Sentinels which server is the primary, and whether that is about to change.

Every Sentinel is asked once a second. Their `+switch-master` event would come too late: it marks
the end of a failover, and all that the old primary takes after the promotion is lost.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from postroad.backends.redis.errors import CLIENT_ERRORS, translate_error
from postroad.backends.redis.settings import Address, RedisSettings
from postroad.core.errors import ConfigError, PostroadError, Unavailable
from postroad.core.urls import BrokerURL
from postroad.runtime.loops import SupervisedLoop

_POLL_INTERVAL = 1.0
_POLL_TIMEOUT = 5.0
_STRAGGLER_TIMEOUT = 0.5
"""How long to wait for the other Sentinels once one has answered."""


class SentinelView(NamedTuple):
    """What one Sentinel knows. Of two views, the greater is the one to act on."""

    epoch: int
    """Sentinel's configuration epoch, which rises with each failover."""
    is_failing_over: bool
    """Whether a replica is about to be promoted. Only the Sentinel that does it knows."""
    replicas: int
    """How many replicas are in sync, and not yet known to be down."""
    connected_replicas: int
    """How many of those the Sentinel is connected to."""
    is_complete: bool
    """False if the login may only ask for the primary's address."""
    primary: Address


class Sentinels:
    """Keeps `view` up to date, from the first `refresh` until `close`."""

    def __init__(
        self,
        url: BrokerURL,
        settings: RedisSettings,
        new_connection: Callable[[Address], AbstractConnection],
    ) -> None:
        self.view = SentinelView(0, False, 0, 0, True, ("", 0))
        """The most up-to-date of the Sentinels' views. It stays as it is while none answers."""
        self.demoted: Address | None = None
        """The last supposed primary that turned out to be a replica. Of two views with the same
        epoch, the one that names this address loses."""
        self._url = url
        self._settings = settings
        self._new_connection = new_connection
        self._pollers: list[_SentinelPoller] = []
        self._answered = asyncio.Condition()

    async def refresh(self, timeout: float) -> SentinelView:
        """Ask every Sentinel now. Raise if none of them can say."""
        pollers = self._pollers = self._pollers or [
            _SentinelPoller(
                self._url, self._settings, partial(self._new_connection, address), self._update
            )
            for address in self._settings.addresses
        ]
        now = time.monotonic()
        for poller in pollers:
            poller.loop.wake()

        def has_view() -> bool:
            return any(each.asked_at >= now and not each.error for each in pollers)

        await self._wait(timeout, lambda: has_view() or all(p.asked_at >= now for p in pollers))
        if not has_view():
            silent = Unavailable(f"No Sentinel of {self._url} answered in time.")
            errors = [(each.asked_at >= now and each.error) or silent for each in pollers]
            # Prefer an error that is retried: a Sentinel that was down may yet know the primary.
            raise next((error for error in errors if isinstance(error, Unavailable)), errors[0])
        await self._wait(
            _STRAGGLER_TIMEOUT, lambda: all(p.asked_at >= now or p.error for p in pollers)
        )
        return self.view

    async def close(self) -> None:
        pollers, self._pollers = self._pollers, []
        for poller in pollers:
            await poller.stop()

    async def _wait(self, timeout: float, condition: Callable[[], bool]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._answered:
                await self._answered.wait_for(condition)

    async def _update(self) -> None:
        self.view = max(
            (poller.view for poller in self._pollers if poller.view),
            key=lambda view: (view.epoch, view.primary != self.demoted, view),
            default=self.view,
        )
        async with self._answered:
            self._answered.notify_all()


class _SentinelPoller:
    """Asks one Sentinel again and again, and holds its latest answer: a `view` or an `error`."""

    def __init__(
        self,
        url: BrokerURL,
        settings: RedisSettings,
        new_connection: Callable[[], AbstractConnection],
        on_answer: Callable[[], Awaitable[None]],
    ) -> None:
        self.view: SentinelView | None = None
        self.error: PostroadError | None = None
        self.asked_at = 0.0
        self.loop = SupervisedLoop(f"Asking a Sentinel of {url}", self._poll)
        self._url = url
        self._settings = settings
        self._new_connection = new_connection
        self._connection: AbstractConnection | None = None
        self._on_answer = on_answer

    async def stop(self) -> None:
        await self.loop.stop()
        await self._disconnect()

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.disconnect(nowait=True)

    async def _poll(self) -> float:
        asked_at = time.monotonic()
        try:
            async with asyncio.timeout(_POLL_TIMEOUT):
                self.view, self.error = await self._ask(), None
        except ConfigError as error:
            self.view, self.error = None, error
        except CLIENT_ERRORS as error:
            await self._disconnect()
            text = self._settings.redact(str(error))
            self.view, self.error = None, translate_error(error, self._url, text)
        self.asked_at = asked_at
        await self._on_answer()
        return _POLL_INTERVAL

    async def _ask(self) -> SentinelView:
        # The address is asked for last. Otherwise a promotion between two questions could pair
        # the old address with the new epoch.
        is_complete, state, replicas = True, {}, []
        try:
            replicas = list(map(_to_fields, await self._call("REPLICAS")))
            state = _to_fields(await self._call("MASTER"))
        except ResponseError:
            is_complete = False
        address = await self._call("GET-MASTER-ADDR-BY-NAME")
        if address is None:
            raise ConfigError(
                f"The Sentinels of {self._url} monitor no primary named"
                f" {self._settings.service!r}. Use the name that `sentinel monitor` gives it."
            )
        primary = address[0].decode(), int(address[1])
        in_sync = [
            replica["flags"]
            for replica in replicas
            if replica["master-link-status"] == "ok"
            and "s_down" not in replica["flags"]
            and _address_of(replica) != primary
        ]
        # From the promotion to the end of the failover, `state` still describes the old primary.
        is_failing_over = "failover_in_progress" in state.get("flags", "")
        return SentinelView(
            int(state.get("config-epoch", 0)),
            is_failing_over and _address_of(state) == primary,
            len(in_sync),
            sum("disconnected" not in flags for flags in in_sync),
            is_complete,
            primary,
        )

    async def _call(self, subcommand: str) -> Any:
        self._connection = self._connection or self._new_connection()
        await self._connection.send_command("SENTINEL", subcommand, self._settings.service)
        return await self._connection.read_response()


def _to_fields(pairs: list[bytes]) -> dict[str, str]:
    texts = [each.decode(errors="replace") for each in pairs]
    return dict(zip(texts[::2], texts[1::2], strict=True))


def _address_of(fields: dict[str, str]) -> Address:
    return fields["ip"], int(fields["port"])
