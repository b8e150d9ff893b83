"""Deciding when a claim on a queue with keys may park the messages that it cannot take yet.

Parking lets a claim reach the keys behind those messages, but it triples the updates that each one
takes. While a worker gets plenty from the front of the queue, it is quicker to leave them ready
until their turn. Either way, a claim takes only the head of a lane.
"""

_PLENTY = 250
"""A claim of this many messages pauses parking. With fewer, the extra claims would cost more."""
_PAUSE = 0.1
"""In seconds, and as much work as a worker prefetches. A worker that takes longer over a claim has
slow calls, so it parks again to reach more keys."""


class ParkingPause:
    """One consumer's pause from parking in one queue. The caller passes in the time."""

    def __init__(self) -> None:
        self._ends_at = 0.0

    def is_over(self, now: float) -> bool:
        return now >= self._ends_at

    def note_claim(self, taken: int, now: float, *, has_settled: bool) -> None:
        if taken >= _PLENTY:
            self._ends_at = now + _PAUSE
        elif has_settled and not taken:
            # Settling freed nothing at the front of the queue, so the keys there may be stuck.
            self._ends_at = now
