"""Keeping one queue's `RecentCalls` up to date from the jobs that a worker has settled."""

from postroad.core.outcomes import RetryLater
from postroad.core.priorities import level_of
from postroad.telemetry.recent_calls import PERIOD, CallTimes, PendingRetry, Period, RecentCalls
from postroad.worker.job import Job

_MAX_FAILED_IN_A_ROW = 100
_BACKOFF_GROWTH = 2.5
"""A retry's wait is at most this many times the one before it, with jitter."""


class RecentCallsRecorder:
    """Updates `calls`, which goes into the worker's heartbeat."""

    def __init__(self, default_priority: str | None) -> None:
        self._default_priority = default_priority
        self.calls = RecentCalls()
        self._failed_ids: set[str] = set()

    def add(self, succeeded: list[Job], failed: list[tuple[Job, str]], now: float) -> None:
        """Count jobs that were settled together. Each failed one comes with its error."""
        calls = self.calls
        times = [j.duration for j in succeeded if j.duration is not None and not j.shares_call]
        retried = [job.delivery.envelope.id for job in succeeded if job.delivery.attempt > 1]
        timing = CallTimes(len(times), sum(times), sum([t * t for t in times]), len(succeeded))
        calls.add(
            Period(
                now // PERIOD * PERIOD,
                len(succeeded),
                len(failed),
                len(retried),
                sum([job.delivery.attempt > 1 for job, _ in failed]),
                timing,
                self._count_low_priority(succeeded),
            )
        )
        failed_ids = {job.delivery.envelope.id for job, _ in failed}
        if succeeded:
            calls.succeeded_at = now
            self._failed_ids.clear()
        elif len(self._failed_ids) < _MAX_FAILED_IN_A_ROW:
            self._failed_ids |= failed_ids
        calls.failed_in_a_row = len(self._failed_ids)
        if failed or calls.retries:
            scheduled = [
                self._pending_retry(job, error, job.outcome.delay, now)
                for job, error in failed
                if isinstance(job.outcome, RetryLater)
            ]
            calls.replace_retries(failed_ids.union(retried), scheduled, now)

    def _count_low_priority(self, jobs: list[Job]) -> int:
        if (default := self._default_priority) is None:
            return 0
        return sum([level_of(job.delivery.envelope, default) == "low" for job in jobs])

    def _pending_retry(self, job: Job, error: str, delay: float, now: float) -> PendingRetry:
        envelope, attempt = job.delivery.envelope, job.delivery.attempt
        # The wait before this attempt is not known here, so it is estimated from the next one.
        amid_successes = self.calls.succeeded_at >= now - delay / _BACKOFF_GROWTH
        return PendingRetry(envelope.id, envelope.tid, error, attempt, now + delay, amid_successes)
