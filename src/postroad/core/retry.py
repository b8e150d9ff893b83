"""Deciding what follows a call that raised: a snooze, a retry after a backoff, or a dead letter."""

import time
from datetime import datetime

from postroad.core.durations import Duration, to_delay
from postroad.core.envelope import Delivery, expires_at, ready_at
from postroad.core.errors import (
    ChildDied,
    InvalidMessage,
    InvalidResult,
    PostroadError,
    QueueFull,
    Reject,
    Unavailable,
    WorkerKilled,
)
from postroad.core.options import Options
from postroad.core.outcomes import Dead, Release, RetryLater
from postroad.core.results.replay import NotDeterministic
from postroad.core.results.status import TaskFailed
from postroad.core.rng import rng
from postroad.core.text import format_traceback, leaves_of, summarise

_PERMANENT = Reject, InvalidMessage, InvalidResult, TaskFailed, WorkerKilled
"""Errors for which another attempt cannot help, so the message is dead-lettered at once."""
_MIN_WAIT_FOR_ROOM, _MAX_WAIT_FOR_ROOM = 1.0, 30.0
_PAST_EXPIRY = 0.01
"""A margin for brokers that round delays. A message that came back too early would start."""


class Retry(Exception):
    """Raise in a handler to try the message again later. It counts as a failed attempt.

    Args:
        delay: How long to wait instead of the usual backoff: seconds, a timedelta, or text. It may
            also be a datetime with a time zone.
    """

    # A subclass that does not call this __init__ gets the usual backoff.
    _retry_after: float | None = None

    def __init__(self, delay: Duration | datetime) -> None:
        # A subclass may be a frozen dataclass, which refuses plain assignment.
        object.__setattr__(self, "_retry_after", to_delay("delay", delay))
        super().__init__(delay)

    def __str__(self) -> str:
        when = "later" if self._retry_after is None else f"in {self._retry_after:g} s"
        return f"the handler asked to try again {when}"


class Snooze(Exception):
    """Raise in a handler to run the message later. This is not a failure, and uses no attempt.

    Args:
        delay: How long to wait: seconds, a timedelta, text, or a datetime with a time zone.
    """

    _retry_after: float = 1  # For a subclass that does not call this __init__.

    def __init__(self, delay: Duration | datetime) -> None:
        object.__setattr__(self, "_retry_after", to_delay("delay", delay))
        super().__init__(delay)

    def __str__(self) -> str:
        return f"the handler asked to run in {self._retry_after:g} s instead"


_ALWAYS_RETRIED = Retry, Snooze, TimeoutError, ChildDied, NotDeterministic, Unavailable
"""`retry_on` is about the handler's own errors. These come from time limits or from the worker."""


def unwrap_group(error: BaseException) -> BaseException:
    """The `Retry`, `Snooze` or `Reject` that an exception group stands for, as from a `TaskGroup`.

    A group that holds any other exception is an ordinary failure, and is returned as it is. Of
    several, the longest `Retry` wins, or else the longest `Snooze`, because part of the work can
    still succeed.
    """
    leaves = leaves_of(error)
    if not all(isinstance(leaf, Retry | Snooze | Reject) for leaf in leaves):
        return error
    later = [leaf for leaf in leaves if isinstance(leaf, Retry | Snooze)]
    return max(
        later, key=lambda each: (isinstance(each, Retry), each._retry_after or 0), default=leaves[0]
    )


def snooze(delivery: Delivery, options: Options, delay: float) -> RetryLater:
    return RetryLater(delivery, _until_expiry(delay, delivery, options), is_snooze=True)


def refuse_snooze(error: Snooze) -> Reject:
    """The error that takes the place of a `Snooze` for a message that cannot go back."""
    refusal = Reject(
        f'{error}, but with ack="before" the message has already left its queue. Remove ack, or'
        " enqueue the task again with using(delay=...)."
    )
    refusal.__cause__ = error
    return refusal


def after_failure(delivery: Delivery, options: Options, error: BaseException) -> RetryLater | Dead:
    """The outcome of a failed attempt: a retry and its delay, or a dead letter."""
    attempt, allowed = delivery.attempt, options.attempts
    if not _is_worth_retrying(error, options) or (allowed is not None and attempt >= allowed):
        made = attempt - 1 if is_exhausted(delivery, options) else attempt
        return Dead(delivery, summarise(error), format_traceback(error), made)
    if isinstance(error, Retry) and error._retry_after is not None:
        delay = error._retry_after
    else:
        delay = backoff(attempt, options, rng.random())
    return RetryLater(delivery, _until_expiry(delay, delivery, options))


def _is_worth_retrying(error: BaseException, options: Options) -> bool:
    return not isinstance(error, _PERMANENT) and not is_outside_retry_on(error, options)


def is_outside_retry_on(error: BaseException, options: Options) -> bool:
    """Whether `retry_on` is what keeps this error from being tried again."""
    if options.retry_on is None or isinstance(error, _PERMANENT):
        return False
    kinds = options.retry_on + _ALWAYS_RETRIED
    return not isinstance(error, kinds) and not all(
        isinstance(leaf, kinds) for leaf in leaves_of(error)
    )


def _until_expiry(delay: float, delivery: Delivery, options: Options) -> float:
    """Shorten a delay to the message's expiry, so that it does not block its key after that."""
    now = time.time()
    if not has_expired_by(now + delay, delivery, options):
        return delay
    return max(expires_at(delivery.envelope, options.expires) - now, 0) + _PAST_EXPIRY


def has_expired_by(moment: float, delivery: Delivery, options: Options) -> bool:
    """Whether the message will have expired by then. False for a workflow, which may have begun."""
    return not options.is_workflow and moment > expires_at(delivery.envelope, options.expires)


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


def explains_itself(error: BaseException | None) -> bool:
    """Whether the error's text is enough for the log, without a traceback."""
    return isinstance(error, Retry | Reject | PostroadError | TaskFailed)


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
