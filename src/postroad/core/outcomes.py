"""The four outcomes of a delivery. Telling the broker the outcome is called settling."""

from msgspec import Struct

from postroad.core.envelope import Delivery


class Ack(Struct, tag=True, gc=False):
    """The message was handled, and leaves its queue."""

    delivery: Delivery


class RetryLater(Struct, tag=True, gc=False):
    """The attempt failed or was put off, and the next one is due after `delay`.

    The crash count returns to 0. Later messages with the same key go on waiting.
    """

    delivery: Delivery
    delay: float
    is_snooze: bool = False
    """Whether the message was put off without a failure, which uses up no attempt."""

    @property
    def next_attempt(self) -> int:
        return self.delivery.attempt + (not self.is_snooze)


class Release(Struct, tag=True, gc=False):
    """The message goes back unfinished. It counts as redelivered, but not as an attempt or a crash.

    With a `delay`, the message must stay hidden for that long, or until this process has gone.
    Either the broker had no room for what its handler sent, or the handler is still running in a
    process that is about to exit.
    """

    delivery: Delivery
    delay: float = 0


class Dead(Struct, tag=True, gc=False):
    """The message is given up. It becomes a dead letter, even if it was acked on receipt."""

    delivery: Delivery
    error: str
    traceback: str
    attempts: int


Outcome = Ack | RetryLater | Release | Dead
