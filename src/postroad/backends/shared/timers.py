"""Timers for the consumers that fetch by polling: those of SQLite, PostgreSQL and Redis."""

import asyncio
import secrets
from collections.abc import Callable

_MAX_ANNOUNCE_INTERVAL = 5.0


class WakeTimer:
    """Wakes the worker when the next fetch is worth making, such as when a delay ends."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._handle: asyncio.TimerHandle | None = None

    def set(self, seconds: float) -> None:
        """Wake once after `seconds`, instead of at the time that was set before."""
        self.cancel()
        self._handle = asyncio.get_running_loop().call_later(seconds, self._wake)

    def cancel(self) -> None:
        if self._handle is not None:
            self._handle.cancel()


class Presence:
    """Decides when a consumer must announce that it is alive, so that queue stats count it.

    An announcement is a row that expires after `ttl` seconds, which is how a crashed consumer stops
    being counted. It is written as part of a fetch. A consumer that fetches only every
    `poll_interval` seconds when idle therefore needs it to last several such intervals.
    """

    def __init__(self, shortest_lease: float, poll_interval: float = 0) -> None:
        self._interval = min(_MAX_ANNOUNCE_INTERVAL, shortest_lease / 3)
        self.consumer_id = secrets.randbits(63)
        self.ttl = 3 * max(self._interval, poll_interval)
        self.due_at = 0.0

    def is_due(self, now: float) -> bool:
        return now >= self.due_at

    def mark_announced(self, now: float) -> None:
        self.due_at = now + self._interval
