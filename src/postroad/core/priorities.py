"""The three levels of `priority`, and which one a message has."""

from typing import Literal, get_args

from postroad.core.envelope import Envelope

Priority = Literal["high", "normal", "low"]
LEVELS: tuple[Priority, ...] = get_args(Priority)
"""Highest first."""

PRIORITY = "prioritylevel"
"""The header that `using(priority=)` sets. A message without it has its task's level."""

TURN_EVERY = 20
"""A lower level with waiting messages gets one start in this many, so that it never starves. The
docs promise only one in 25, because two levels may be due at once, and because calls on different
threads may start out of order."""


def level_of(envelope: Envelope, default: str) -> str:
    stated = envelope.headers.get(PRIORITY) if envelope.headers else None
    return stated if stated in LEVELS else default
