"""The exceptions.

Only `QueueFull` and `Reject` are public. Users catch a private one by the built-in exception that
it extends, such as `ValueError` or `TimeoutError`.
"""

from collections.abc import Iterable


class PostroadError(Exception):
    """An error whose text names the value, the rule and the remedy, so it needs no traceback."""


class ConfigError(PostroadError, ValueError):
    """A name, option, URL or argument breaks a rule. Trying again will not help."""


class MissingDatabase(ConfigError):
    """A command that only reads was given a SQLite file that Postroad has never written to."""


class InvalidPayload(PostroadError, TypeError, ValueError):
    """A send refused its payload, so nothing was sent."""


class InvalidMessage(PostroadError, ValueError):
    """A received body cannot be decoded into the payload that its handler takes."""


class InvalidResult(PostroadError, TypeError, ValueError):
    """A handler returned a value that cannot be stored as its result."""


class WorkerKilled(PostroadError):
    """A message was given up because the processes that ran it died."""


class ChildDied(PostroadError, ChildProcessError):
    """The child process of an isolated call died. It is an ordinary failed attempt."""


class QueueFull(PostroadError):
    """Raised by a send when its queue is at `max_depth`, or when the broker has no room.

    Try the send again later, or add workers.
    """

    _is_from_broker = False
    """True if the broker had no room for the send, and False if `max_depth` refused it."""


class SendTimeout(PostroadError, TimeoutError):
    """A send was not confirmed in time. It may still have been stored."""


class Unavailable(PostroadError, ConnectionError):
    """The broker cannot be reached for now. The same call may work later."""


class QueueMissing(PostroadError):
    """Queues were deleted while they were being consumed. The arguments are their names."""


class Reject(Exception):
    """Raise in a handler to dead-letter the message now, without further attempts.

    Args:
        why: The reason, which is shown with the dead letter.
    """

    def __init__(self, why: str = "rejected by its handler") -> None:
        super().__init__(why)


def did_you_mean(given: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no name is close."""
    from difflib import get_close_matches

    return "".join(f" Did you mean {name!r}?" for name in get_close_matches(given, list(known), 1))
