"""How a queue's latest calls went, and how long its calls usually take.

`doctor` watches for seconds, which is too short to see a quiet queue fail, or to tell a slow call
from a usual one. So workers keep these figures in the store, where they outlive a restart. They are
JSON that other releases read, so never remove, rename or reorder a field.
"""

import math
from heapq import nlargest

from msgspec import Struct, field

PERIOD = 5.0
"""Calls are counted in periods of this many seconds. Older periods are merged."""
HORIZON = 900.0
"""A period is forgotten after this many seconds."""
_MAX_PERIODS = 16
_MAX_RETRIES = 5

MIN_USUAL_CALLS = 20
"""With fewer calls than this, it is not known yet what is usual."""
_SLOWDOWN_FACTOR = 2
_MIN_SLOWDOWN_SECONDS = 0.02
_STANDARD_ERRORS = 3
_MAX_SAMPLE_CALLS, _MAX_USUAL_CALLS = 50, 10_000
"""One sample has little weight in the usual time, which therefore takes hours to drift."""
_SLOW_BECOMES_USUAL_AFTER = 86_400.0


class CallTimes(Struct, frozen=True, array_like=True):
    """The durations of calls that succeeded. Failures are left out, as many are instant."""

    calls: float = 0
    seconds: float = 0
    squares: float = 0
    """The sum of each duration's square, which gives the variance."""
    messages: float = 0
    """More than `calls` if the handler takes batches."""

    def __add__(self, other: "CallTimes") -> "CallTimes":
        return CallTimes(
            self.calls + other.calls,
            self.seconds + other.seconds,
            self.squares + other.squares,
            self.messages + other.messages,
        )

    def __mul__(self, weight: float) -> "CallTimes":
        parts = self.calls, self.seconds, self.squares, self.messages
        return CallTimes(*(part * weight for part in parts))

    @property
    def mean(self) -> float:
        return self.seconds / self.calls if self.calls else 0

    @property
    def variance(self) -> float:
        return max(self.squares / self.calls - self.mean**2, 0) if self.calls else 0

    def weighing_at_most(self, calls: float) -> "CallTimes":
        """The same mean and variance, as if from no more than this many calls."""
        return self * (calls / self.calls) if self.calls > calls else self

    def is_slower_than(self, usual: "CallTimes") -> bool:
        """Whether the time has doubled. A call that is longer for a larger batch does not count."""
        return (
            self.mean > max(_SLOWDOWN_FACTOR * usual.mean, usual.mean + _MIN_SLOWDOWN_SECONDS)
            and self.seconds * usual.messages > _SLOWDOWN_FACTOR * usual.seconds * self.messages
        )

    def is_surely_slower_than(self, usual: "CallTimes") -> bool:
        """Whether it is slower, and by more than a few long calls would explain by chance."""
        if not self.is_slower_than(usual):
            return False
        error = math.sqrt((self.variance + usual.variance) / self.calls)
        return self.mean - usual.mean > _STANDARD_ERRORS * error


class UsualTime(Struct, frozen=True):
    """How long a queue's calls take when all is well. Its times are by the store's clock."""

    timing: CallTimes = field(default_factory=CallTimes)
    updated_at: float = 0
    slow_since: float | None = None

    def after(self, sample: CallTimes, now: float) -> "UsualTime":
        """Add a sample of calls. Unusually slow ones are ignored, unless that lasts for a day."""
        kept = self.timing
        if kept.calls >= MIN_USUAL_CALLS and sample.is_surely_slower_than(kept):
            slow_since = self.slow_since or now
            if now - slow_since < _SLOW_BECOMES_USUAL_AFTER:
                return UsualTime(kept, now, slow_since)
            kept = CallTimes()
        timing = kept + sample.weighing_at_most(_MAX_SAMPLE_CALLS)
        return UsualTime(timing.weighing_at_most(_MAX_USUAL_CALLS), now)


class Period(Struct, frozen=True, array_like=True):
    """The attempts that ended from `since` until the next period."""

    since: float
    succeeded: int = 0
    failed: int = 0
    retries_succeeded: int = 0
    retries_failed: int = 0
    """Of `succeeded` and `failed`, these two count the attempts that were not a message's first."""
    timing: CallTimes = field(default_factory=CallTimes)
    low_priority: int = 0
    """How many of those that succeeded had the lowest priority."""

    def __add__(self, other: "Period") -> "Period":
        return Period(
            min(self.since, other.since),
            self.succeeded + other.succeeded,
            self.failed + other.failed,
            self.retries_succeeded + other.retries_succeeded,
            self.retries_failed + other.retries_failed,
            self.timing + other.timing,
            self.low_priority + other.low_priority,
        )

    @property
    def attempts(self) -> int:
        return self.succeeded + self.failed


class PendingRetry(Struct, frozen=True):
    """A message whose latest attempt failed, and whose next one is due at `due_at`."""

    id: str
    tid: str
    error: str
    attempt: int
    due_at: float
    amid_successes: bool
    """Whether other messages succeeded while this one waited for the attempt that failed."""


class RecentCalls(Struct, omit_defaults=True):
    """One process's latest attempts on one queue. The times are by that machine's clock."""

    periods: list[Period] = []
    """The oldest first. Those without an attempt are left out."""
    timing: CallTimes = field(default_factory=CallTimes)
    """All calls since the process started."""
    succeeded_at: float = 0
    failed_in_a_row: int = 0
    """How many different messages have failed since `succeeded_at`. Counting stops at a limit."""
    retries: list[PendingRetry] = []
    """A few of the retries that this process has scheduled: those that are due last."""

    def add(self, period: Period) -> None:
        self.timing += period.timing
        if self.periods and self.periods[-1].since >= period.since:
            self.periods[-1] += period
            return
        now = period.since
        self.periods = periods = [p for p in self.periods if p.since > now - HORIZON] + [period]
        if len(periods) > _MAX_PERIODS:
            # Merging the pair that is shortest for its age keeps the most detail in the newest.
            first = min(
                range(len(periods) - 2),
                key=lambda n: (periods[n + 2].since - periods[n].since) / (now - periods[n].since),
            )
            periods[first : first + 2] = [periods[first] + periods[first + 1]]

    def replace_retries(self, ended: set[str], scheduled: list[PendingRetry], now: float) -> None:
        """Forget the retries of the messages in `ended`, which ran again, and note new ones."""
        kept = [r for r in self.retries if r.id not in ended and r.due_at > now - PERIOD]
        self.retries = nlargest(_MAX_RETRIES, kept + scheduled, key=lambda retry: retry.due_at)
