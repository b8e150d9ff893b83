"""A message while a worker holds it."""

import math
from collections.abc import Callable
from enum import Enum

from postroad.core.envelope import Delivery
from postroad.core.message import Message
from postroad.core.outcomes import Dead, Outcome


class Interruption(Enum):
    TIMEOUT = "it ran past its timeout"
    LOST = "its lease is lost"
    STOP = "the worker is stopping"


class Job:
    """Shared by the I/O thread, which watches the clock, and the thread that runs the handler."""

    __slots__ = (
        "cancel",
        "delivery",
        "detour",
        "duration",
        "ended_at",
        "error",
        "interrupted_at",
        "interruption",
        "lease_ends",
        "lock_ends",
        "message",
        "outcome",
        "received_at",
        "started_at",
        "verdict",
    )

    def __init__(self, delivery: Delivery, received_at: float, lease_ends: float) -> None:
        self.delivery = delivery
        self.received_at = received_at
        self.message = Message(delivery)
        self.lease_ends = lease_ends
        self.lock_ends = math.inf
        self.started_at = self.ended_at = math.inf
        self.duration: float | None = None
        self.interruption: Interruption | None = None
        self.interrupted_at = math.inf
        self.cancel: Callable[[], object] | None = None
        # If set before the job starts, it fails with this and its handler is not called.
        self.error: BaseException | None = None
        # Set while `recover` runs, which cannot change it.
        self.verdict: Dead | None = None
        self.outcome: Outcome | None = None
        # Called in place of settling it, by whoever has something to do first.
        self.detour: Callable[[Job], None] | None = None

    @property
    def is_duplicate(self) -> bool:
        """Whether its work was found done, whatever the handler made of that."""
        return self.message._once is not None and self.message._once.is_duplicate

    def interrupt(self, why: Interruption, now: float) -> None:
        if self.interruption is None:
            self.interruption, self.interrupted_at = why, now
            self.message._cancelled = True
            if self.cancel is not None:
                self.cancel()

    def restart_clock(self, now: float) -> None:
        self.started_at, self.interrupted_at = now, math.inf
        self.message._cancelled = False
        self.interruption = None
