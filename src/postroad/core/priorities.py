"""The three levels of `priority`, and which one a message has."""

from typing import Literal, get_args

from postroad.core.envelope import Envelope

Priority = Literal["high", "normal", "low"]
LEVELS: tuple[Priority, ...] = get_args(Priority)
"""Highest first."""

PRIORITY = "prioritylevel"
"""The header that `using(priority=)` sets. A message without it has its task's level."""

TURN_EVERY = 20
"""A level with work gets one turn in this many. The promise is one in 25, which leaves room for
two levels that are due at once, and for calls that start out of order on different threads."""


def level_of(envelope: Envelope, default: str) -> str:
    stated = envelope.headers.get(PRIORITY) if envelope.headers else None
    return stated if stated in LEVELS else default
