"""The four ways in which a delivery ends."""

from msgspec import Struct

from postroad.core.envelope import Delivery


class Ack(Struct, tag=True, gc=False):
    """Handled: it leaves the queue."""

    delivery: Delivery


class RetryLater(Struct, tag=True, gc=False):
    """Failed: deliver the next attempt after `delay`, with no crashes. It keeps its key waiting."""

    delivery: Delivery
    delay: float


class Release(Struct, tag=True, gc=False):
    """Not finished: deliver it again, as redelivered, at no cost in attempts or crashes.

    A `delay` means that its handler is still running in a process about to exit: it must stay
    hidden for that long or until the process has gone.
    """

    delivery: Delivery
    delay: float = 0


class Dead(Struct, tag=True, gc=False):
    """Given up: it becomes a dead letter, even if it was acked on receipt."""

    delivery: Delivery
    error: str
    traceback: str
    attempts: int


Outcome = Ack | RetryLater | Release | Dead
