"""Deciding what follows a failed attempt: a retry after a backoff, or a dead letter."""

import time

from postroad.core.durations import Duration, to_seconds
from postroad.core.envelope import Delivery, ready_at
from postroad.core.errors import InvalidMessage, InvalidResult, QueueFull, Reject, WorkerKilled
from postroad.core.options import Options
from postroad.core.outcomes import Dead, Release, RetryLater
from postroad.core.results.status import TaskFailed
from postroad.core.rng import rng
from postroad.core.text import format_traceback, leaves_of, summarise

_PERMANENT = Reject, InvalidMessage, InvalidResult, TaskFailed, WorkerKilled
"""Errors for which another attempt cannot help, so the message is dead-lettered at once."""
_MIN_WAIT_FOR_ROOM, _MAX_WAIT_FOR_ROOM = 1.0, 30.0


class Retry(Exception):
    """Raise in a handler to try the message again later. It counts as a failed attempt.

    Args:
        delay: How long to wait instead of the usual backoff: seconds, a timedelta, or text.
    """

    # A subclass that does not call this __init__ gets the usual backoff.
    _retry_after: float | None = None

    def __init__(self, delay: Duration) -> None:
        # A subclass may be a frozen dataclass, which refuses plain assignment.
        object.__setattr__(self, "_retry_after", to_seconds("delay", delay))
        super().__init__(delay)

    def __str__(self) -> str:
        when = "later" if self._retry_after is None else f"in {self._retry_after:g} s"
        return f"the handler asked to try again {when}"


def unwrap_group(error: BaseException) -> BaseException:
    """The `Retry` or `Reject` that an exception group stands for, as from a `TaskGroup`.

    A group that holds any other exception is an ordinary failure, and is returned as it is. If it
    holds both kinds, the longest `Retry` wins, because part of the work can still succeed.
    """
    leaves = leaves_of(error)
    if not all(isinstance(leaf, Retry | Reject) for leaf in leaves):
        return error
    retries = [leaf for leaf in leaves if isinstance(leaf, Retry)]
    return max(retries, key=lambda retry: retry._retry_after or 0, default=leaves[0])


def after_failure(delivery: Delivery, options: Options, error: BaseException) -> RetryLater | Dead:
    """The outcome of a failed attempt: a retry and its delay, or a dead letter."""
    attempt, allowed = delivery.attempt, options.attempts
    if isinstance(error, _PERMANENT) or (allowed is not None and attempt >= allowed):
        made = attempt - 1 if is_exhausted(delivery, options) else attempt
        return Dead(delivery, summarise(error), format_traceback(error), made)
    if isinstance(error, Retry) and error._retry_after is not None:
        return RetryLater(delivery, error._retry_after)
    return RetryLater(delivery, backoff(attempt, options, rng.random()))


def is_broker_full(error: BaseException) -> bool:
    """Whether a call failed only because the broker had no room for what it sent."""
    return all(isinstance(leaf, QueueFull) and leaf._is_from_broker for leaf in leaves_of(error))


def wait_for_room(delivery: Delivery) -> Release:
    """Give a message back at no cost in attempts.

    Nothing counts these tries, so the wait grows with the message's age instead.
    """
    age = time.time() - ready_at(delivery.envelope)
    wait = min(max(age / 2, _MIN_WAIT_FOR_ROOM), _MAX_WAIT_FOR_ROOM)
    return Release(delivery, wait * (1 + rng.random() / 4))


def is_healthy(error: BaseException | None) -> bool | None:
    """Whether a circuit breaker counts a call as a success.

    None means that the call does not count, because the message was at fault or the broker full.
    """
    if error is None:
        return True
    return None if isinstance(error, _PERMANENT) or is_broker_full(error) else False


def is_exhausted(delivery: Delivery, options: Options) -> bool:
    """Whether the message has already had every attempt that it is allowed."""
    return options.attempts is not None and delivery.attempt > options.attempts


def backoff(attempt: int, options: Options, jitter: float) -> float:
    """The wait after a failed attempt. `jitter` is from 0 to 1."""
    doubled = options.min_backoff * 2.0 ** min(attempt - 1, 64)
    return min(doubled, options.max_backoff) * (1 + jitter / 4)
