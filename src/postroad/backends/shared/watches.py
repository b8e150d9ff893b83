"""Keeping track of the records that this process watches. All stores share this code."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping

from postroad.core.errors import PostroadError
from postroad.runtime.loops import SupervisedLoop

_ROUND = 5.0
_RETRY_INTERVAL = 0.5
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.002, 0.25
_POLL_GROWTH = 1.3


class Watches:
    """Callbacks by record name. Iterating over this gives the names."""

    def __init__(self) -> None:
        self._callbacks: dict[str, dict[object, Callable[[], None]]] = {}
        self._versions: dict[str, int | None] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._callbacks)

    def __len__(self) -> int:
        return len(self._callbacks)

    def add(self, name: str, on_change: Callable[[], None]) -> Callable[[], None]:
        """Return the function that removes the callback. Calling that twice does no harm."""
        token = object()
        callbacks = self._callbacks.setdefault(name, {})
        callbacks[token] = on_change

        def remove() -> None:
            if callbacks.pop(token, None) is not None and not callbacks:
                del self._callbacks[name]
                self._versions.pop(name, None)

        return remove

    def notify(self, names: Iterable[str]) -> None:
        # A callback may end a watch, so both loops go over copies.
        for name in self._callbacks.keys() & names:
            for on_change in list(self._callbacks.get(name, {}).values()):
                on_change()

    def notify_changed(self, versions: Mapping[str, int | None]) -> None:
        """Notify each name that is new, or whose version has changed since the last poll."""
        changed = {
            name: version
            for name, version in versions.items()
            if name in self._callbacks and self._versions.get(name, -1) != version
        }
        self._versions |= changed
        self.notify(changed)


class RemoteWatcher(ABC):
    """Listens for a server's notifications while records are watched, or polls if it cannot.

    It listens in rounds. The first watch opens the connection, and a whole round without any watch
    closes it.
    """

    def __init__(self) -> None:
        self.watches = Watches()
        self._loop = SupervisedLoop("Watching records", self._step)
        self._can_listen = True
        self._was_used = False
        self._poll_interval = _MIN_POLL_INTERVAL

    @abstractmethod
    async def listen(self, seconds: float) -> bool:
        """Pass notifications to `watches` for this long. False if the server will send none.

        Notify all watches once the server is known to listen. That covers what they have missed.
        """

    @abstractmethod
    async def disconnect(self) -> None: ...

    @abstractmethod
    async def versions(self, names: list[str]) -> dict[str, int | None]: ...

    def watch(self, name: str, on_change: Callable[[], None]) -> Callable[[], None]:
        self._was_used = True
        self._poll_interval = _MIN_POLL_INTERVAL
        self._loop.wake()
        return self.watches.add(name, on_change)

    async def stop(self) -> None:
        await self._loop.stop()
        await self.disconnect()

    async def _step(self) -> float | None:
        try:
            return await (self._listen_for_a_round() if self._can_listen else self._poll())
        except PostroadError:
            # The outage is not logged here, because the caller that watches a record also reads it.
            # This sleeps instead of returning a delay, which a new watch would cut short.
            await asyncio.sleep(_RETRY_INTERVAL)
            return 0

    async def _listen_for_a_round(self) -> float | None:
        if not self.watches and not self._was_used:
            await self.disconnect()
            return None
        self._was_used = bool(self.watches)
        self._can_listen = await self.listen(_ROUND)
        if not self._can_listen:
            await self.disconnect()
        return 0

    async def _poll(self) -> float | None:
        if not self.watches:
            return None
        self.watches.notify_changed(await self.versions(list(self.watches)))
        self._poll_interval = min(self._poll_interval * _POLL_GROWTH, _MAX_POLL_INTERVAL)
        return self._poll_interval
