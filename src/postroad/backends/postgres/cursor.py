"""Remembering where a claim on a deep queue ended, so that the next one can start there.

Until a vacuum, the front of the queue's index holds an entry for every message that has been
handled, and a claim from the front must read past them all. But messages can still appear there: a
send commits late, a message is released, or a lease lapses. So a cursor lasts only for a moment.
After that, a claim starts at the front again.
"""

Position = tuple[float, int]
"""The `due` and `seq` that a row had when it was claimed."""

_LIFETIME = 0.25
"""The time between polls. An idle worker may take as long to find a message at the front."""
_MIN_CLAIM = 100
"""A smaller claim starts no cursor. Its worker is too slow for many dead entries to build up."""


class ClaimCursor:
    """One consumer's place in one queue. The caller passes in the time."""

    def __init__(self) -> None:
        self._position: Position | None = None
        self._expires_at = 0.0

    def position(self, now: float) -> Position | None:
        """The row after which the next claim starts, or None to start at the front."""
        if now >= self._expires_at:
            self._position = None
        return self._position

    def note_claim(self, count: int, reached: Position | None, now: float) -> None:
        """`reached` is the last row of a claim that got all `count` messages, and else None."""
        if self._position is not None:
            self._position = reached
        elif count >= _MIN_CLAIM:
            self._position, self._expires_at = reached, now + _LIFETIME
