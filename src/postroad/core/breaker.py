"""The circuit breaker: its settings, and its state in one process."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from postroad.core.durations import Duration, to_seconds
from postroad.core.errors import ConfigError
from postroad.core.log import log

State = Literal["closed", "open", "probing"]
""""closed" lets all calls run, "open" lets none, and "probing" lets one trial call: the probe."""


@dataclass(frozen=True)
class Breaker:
    """A circuit breaker for a handler, given as `breaker=Breaker(...)`.

    When it opens, the worker process takes no messages of that queue. After the cooldown it tries
    one message: success closes the breaker, and failure opens it again.

    Args:
        failures: How many failed attempts in a row open the breaker.
        cooldown: How long it stays open: seconds, a timedelta, or text such as "30s".
    """

    failures: int = 5
    cooldown: Duration = 30

    def __post_init__(self) -> None:
        if type(self.failures) is not int or self.failures < 1:
            raise ConfigError(
                f"failures={self.failures!r} is not allowed. Give a whole number of 1 or more."
            )
        to_seconds("cooldown", self.cooldown, least=0.001)


class CircuitBreaker:
    """The state of one queue's `Breaker` in this process.

    Handler threads update it directly, so that it opens before prefetched messages can fail too.
    `on_open` is called with the cooldown in seconds.
    """

    def __init__(self, queue: str, breaker: Breaker, on_open: Callable[[float], None]) -> None:
        self._on_open = on_open
        self._queue = queue
        self._max_failures = breaker.failures
        self._cooldown = to_seconds("cooldown", breaker.cooldown)
        self._lock = threading.Lock()
        self._failures = 0
        self._open_until: float | None = None
        self._probe: object = None

    @property
    def state(self) -> State:
        open_until = self._open_until
        if open_until is None:
            return "closed"
        return "open" if time.monotonic() < open_until else "probing"

    def cooldown_left(self) -> float:
        return max((self._open_until or 0) - time.monotonic(), 0)

    def skip(self, seconds: float) -> None:
        """For the test kit: act as if this much more time had passed."""
        with self._lock:
            if self._open_until is not None:
                self._open_until -= seconds

    def admit(self, call: object) -> bool:
        """Whether a call may start. If it may, the caller must `report` how it ended."""
        with self._lock:
            state = self.state
            if state == "probing" and self._probe is None:
                log.info("The breaker of %s lets one message through", self._queue)
                self._probe = call
            return state == "closed" or self._probe is call

    def forget(self, call: object) -> None:
        """Let another call be the probe, because this one will never be reported."""
        with self._lock:
            if self._probe is call:
                self._probe = None

    def report(self, call: object, healthy: bool | None) -> None:
        """Count a call that has ended. `healthy` is None if it is neither success nor failure."""
        with self._lock:
            was_probe = self._probe is call
            if was_probe:
                self._probe = None
            if healthy is None or (self._open_until is not None and not was_probe):
                return
            self._failures = 0 if healthy else self._failures + 1
            if self._failures >= self._max_failures:
                self._open_until = time.monotonic() + self._cooldown
                self._on_open(self._cooldown)
                log.warning(
                    "The breaker of %s is open for %g s, after %d failures in a row",
                    self._queue,
                    self._cooldown,
                    self._failures,
                )
            elif was_probe:
                self._open_until = None
                log.info("The breaker of %s is closed again", self._queue)
