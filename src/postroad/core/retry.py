"""Pure decisions: what follows a failure, how long to wait, how much to prefetch."""

from postroad.core.durations import Duration, to_seconds
from postroad.core.envelope import Delivery
from postroad.core.errors import InvalidMessage, Reject, WorkerKilled
from postroad.core.options import Options
from postroad.core.outcomes import Dead, RetryLater
from postroad.core.rng import rng
from postroad.core.text import format_traceback, summarise

SUSPECT_AFTER = 2
"""A crash marks all that the worker held, so this many marks prove nothing yet."""
CONDEMN_AFTER = 2
"""Deaths of the process that runs a suspect alone. One could be bad luck."""
BACKSTOP = 20
"""Marks at which a message is given up untried, for when it takes the whole container down."""

_HOPELESS = Reject, InvalidMessage, WorkerKilled

MAX_PREFETCH = 2_000
_PREFETCH_SECONDS = 0.1
RATE_HORIZON = 0.2
"""How far ahead a worker takes turns at a rate limit, and holds messages for them."""


class Retry(Exception):
    """Raise in a handler to try again after `delay`. It counts as an attempt."""

    def __init__(self, delay: Duration) -> None:
        self._delay = to_seconds("delay", delay)
        super().__init__(delay)

    def __str__(self) -> str:
        return f"the handler asked to try again in {self._delay:g} s"


def after_failure(delivery: Delivery, options: Options, error: BaseException) -> RetryLater | Dead:
    attempt, allowed = delivery.attempt, options.attempts
    if isinstance(error, _HOPELESS) or (allowed is not None and attempt >= allowed):
        made = attempt - 1 if is_exhausted(delivery, options) else attempt
        return Dead(delivery, summarise(error), format_traceback(error), made)
    if isinstance(error, Retry):
        return RetryLater(delivery, error._delay)
    return RetryLater(delivery, backoff(attempt, options, rng.random()))


def is_healthy(error: BaseException | None) -> bool | None:
    """What the end of a call tells a breaker. None if the fault lay with the message."""
    return None if isinstance(error, _HOPELESS) else error is None


def is_exhausted(delivery: Delivery, options: Options) -> bool:
    return options.attempts is not None and delivery.attempt > options.attempts


def backoff(attempt: int, options: Options, jitter: float) -> float:
    """The wait after a failed attempt. `jitter` is from 0 to 1."""
    doubled = options.min_backoff * 2.0 ** min(attempt - 1, 64)
    return min(doubled, options.max_backoff) * (1 + jitter / 4)


def prefetch_depth(options: Options, handler_time: float | None) -> int:
    """How many messages to hold: those that run, and what they get through in a moment."""
    if options.prefetch is not None:
        return options.prefetch
    if handler_time is None:
        return options.concurrency
    ahead = options.concurrency * _PREFETCH_SECONDS / max(handler_time, 1e-6)
    return max(options.concurrency, min(options.concurrency + int(ahead), MAX_PREFETCH))
