"""`--max-messages` and `--max-memory`: telling when a process should be replaced."""

import time
from collections.abc import Callable
from itertools import count

SUCCESSOR_WAIT = 1.0
"""A process at its limit starts no calls for this long, while its successor (the process that will
replace it) starts. If that takes longer, the old process handles messages again meanwhile."""
_MEMORY_CHECK_INTERVAL = 0.01


class ProcessLimits:
    """Calls `on_reached` with the reason, from any thread, when this process reaches a limit."""

    def __init__(
        self, max_messages: int | None, max_memory: int | None, on_reached: Callable[[str], None]
    ) -> None:
        import psutil

        self._max_messages = max_messages
        self._max_memory = max_memory
        self._on_reached = on_reached
        self._process = psutil.Process()
        self._calls = count(1)  # `next` on a count is safe between threads.
        self._memory_checked_at = 0.0
        self._reached_at: float | None = None

    @property
    def is_reached(self) -> bool:
        return self._reached_at is not None

    @property
    def is_waiting_for_successor(self) -> bool:
        return self._reached_at is not None and time.monotonic() < self._reached_at + SUCCESSOR_WAIT

    def count_call(self) -> bool:
        """Count a call that is about to start, and return whether it may."""
        number = next(self._calls)
        if self._max_messages and number <= self._max_messages and not self.is_reached:
            if number == self._max_messages:
                self._reach(f"it has started {number:,} calls, which is --max-messages")
            return True
        return not self.is_waiting_for_successor

    def check_memory(self) -> None:
        """Call after a handler. An idle process is never replaced, however low the limit is."""
        now = time.monotonic()
        if self._max_memory and now > self._memory_checked_at + _MEMORY_CHECK_INTERVAL:
            self._memory_checked_at = now
            if (used := self._process.memory_info().rss) > self._max_memory:
                self._reach(f"it uses {used / 2**20:,.0f} MiB, which is over --max-memory")

    def _reach(self, reason: str) -> None:
        if self._reached_at is None:
            self._reached_at = time.monotonic()
            self._on_reached(reason)
