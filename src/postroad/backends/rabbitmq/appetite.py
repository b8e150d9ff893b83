"""Turning a worker's demands into a prefetch count, which is all that RabbitMQ takes."""

import time

from postroad.ports.broker import Credit

_SMOOTHING = 0.05


class Appetite:
    def __init__(self) -> None:
        self.depth = 0
        self.demanded_at = 0.0
        self._bytes = 0
        self._typical_size = 0.0

    def note_demand(self, demand: Credit, held: int) -> None:
        self.depth = demand.depth
        self.demanded_at = time.monotonic()
        self._bytes = demand.bytes + int(held * self._typical_size)

    def note_size(self, size: int) -> None:
        # Quick to rise and slow to fall, since only too low a guess does harm.
        if size > self._typical_size:
            self._typical_size = size
        else:
            self._typical_size += (size - self._typical_size) * _SMOOTHING

    def within_bytes(self, count: int) -> int:
        """So many, or fewer if they would not fit the byte bound."""
        return max(1, min(count, int(self._bytes / max(self._typical_size, 1))))


def is_far_off(prefetch: int, wanted: int) -> bool:
    """A change takes a new consumer, so small ones are not worth it."""
    return wanted >= 2 * prefetch or prefetch >= 2 * wanted
