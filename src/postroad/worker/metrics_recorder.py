"""Counting and timing the jobs that a worker has settled, for metrics, heartbeats and history."""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from heapq import nsmallest

from postroad.core.envelope import ready_at
from postroad.core.log import log
from postroad.core.outcomes import Ack, Dead, RetryLater
from postroad.runtime import io_thread
from postroad.telemetry import sentry
from postroad.telemetry.heartbeats import LastFailure, QueueHeartbeat, RunningCall, Totals
from postroad.telemetry.history import Attempt, Ending, HistoryRecorder, stored_outcomes
from postroad.telemetry.logs import log_message
from postroad.worker.job import LARGE_BODY, Job, Tracking
from postroad.worker.local_queue import LocalQueue
from postroad.worker.recent_calls import RecentCallsRecorder

_MAX_ERROR_LENGTH = 300
_MAX_CALLS_SHOWN = 10
_MAX_TENANTS_SHOWN = 100
_SLOW_CALL = 1.0
_LOG_LINES: dict[Ending | None, tuple[int, str]] = {
    "cancelled": (logging.INFO, "Cancelled"),
    "skipped": (logging.DEBUG, "Skipped, since its result no longer depends on this copy"),
    "suspended": (logging.DEBUG, "Suspended until its wait is over"),
    "snoozed": (logging.DEBUG, "Snoozed"),
    "expired": (logging.INFO, "Dropped, since it has expired"),
    "replaced": (logging.DEBUG, "Dropped, since a later message has replaced it"),
}
"""The other endings are logged when their call ends."""


class MetricsRecorder:
    """Keeps the totals of one worker's queues, and adds each attempt to history.

    It counts jobs in batches, and only after the next request to the broker has gone out.
    """

    def __init__(self, queues: Mapping[str, LocalQueue], history: HistoryRecorder | None) -> None:
        self._totals = {queue: Totals() for queue in queues}
        self._recent = {name: RecentCallsRecorder(q.options.priority) for name, q in queues.items()}
        self._failures: dict[str, LastFailure] = {}
        self._history = history
        self._queues = queues
        self._uncounted: list[tuple[str, list[Job], float]] = []

    def add(self, queue: str, jobs: list[Job]) -> None:
        self._uncounted.append((queue, jobs, time.monotonic()))
        if jobs and len(jobs[0].delivery.envelope.body) > LARGE_BODY:
            self.catch_up()  # Until they are counted, their bodies stay in memory.
        elif len(self._uncounted) == 1:
            io_thread.after_next_request(self.catch_up)

    def catch_up(self) -> None:
        """Count the batches that have been added but not counted yet."""
        batches, self._uncounted = self._uncounted, []
        for batch in batches:
            try:
                self._count(*batch)
            except BaseException:
                log.exception("Some calls of %s are missing from metrics and history", batch[0])

    def _count(self, queue: str, jobs: list[Job], now: float) -> None:
        epoch = time.time() - time.monotonic()  # Adding this makes a monotonic time a timestamp.
        totals, endings = self._totals[queue], list(map(_ending, jobs))
        counts = Counter[str](filter(None, endings))
        counts["redelivered"] = sum([job.delivery.redelivered for job in jobs])
        for outcome, count in counts.items():
            totals.outcomes[outcome] = totals.count(outcome) + count
        _observe_times(totals, jobs, now, epoch)
        succeeded, failed = jobs, []
        if counts["ok"] < len(jobs):
            ended = list(zip(jobs, endings, strict=True))
            succeeded = [job for job, how in ended if how in ("ok", "suspended")]
            failed = [(job, _error(job) or "") for job, how in ended if how in ("retried", "dead")]
        if succeeded or failed:
            self._recent[queue].add(succeeded, failed, now + epoch)
        if failed:
            job, error = failed[-1]
            self._failures[queue] = LastFailure(job.delivery.envelope.tid, error, now + epoch)
        if counts["dead"]:
            _report_dead_letters(jobs)
        if not counts.keys().isdisjoint(_LOG_LINES):
            _log_endings(jobs, endings)
        if self._history is not None:
            tenant_of = self._queues[queue].spec.tenant_of
            self._history.add(
                [
                    _attempt(job, how, now, epoch, tenant_of and tenant_of(job.delivery.envelope))
                    for job, how in zip(jobs, endings, strict=True)
                    # A gate may put one message off many times, without any call.
                    if how and (how != "snoozed" or job.duration is not None)
                ]
            )

    def heartbeat(self, queue: LocalQueue) -> QueueHeartbeat:
        self.catch_up()
        now = time.monotonic()
        running = queue.running_jobs(now)
        slowest = [
            RunningCall(job.delivery.envelope.id, job.delivery.envelope.tid, now - job.started_at)
            for job in nsmallest(_MAX_CALLS_SHOWN, running, key=lambda job: job.started_at)
            if now - job.started_at > _SLOW_CALL
        ]
        breaker = queue.breaker.state if queue.breaker else "closed"
        return QueueHeartbeat(
            queue.options.concurrency,
            self._totals[queue.name],
            rate=queue.options.rate,
            held=len(queue.held),
            running=len(running),
            slowest=slowest,
            limited_tenants=nsmallest(_MAX_TENANTS_SHOWN, queue.limited_tenants),
            breaker=None if breaker == "closed" else breaker,
            last_failure=self._failures.get(queue.name),
            batch_size=queue.options.batch_size or 1,
            calls=self._recent[queue.name].calls,
            gated=len(queue.gated),
            lease=queue.options.lease,
            limits_tenants=bool(queue.options.tenant_concurrency or queue.options.tenant_rate),
        )


def _report_dead_letters(jobs: list[Job]) -> None:
    """Tell Sentry of those that were not reported at the end of a call."""
    for job in jobs:
        if isinstance(job.outcome, Dead) and not job.is_reported:
            sentry.report(job.outcome, job.error)


def _log_endings(jobs: list[Job], endings: list[Ending | None]) -> None:
    for job, ending in zip(jobs, endings, strict=True):
        if (line := _LOG_LINES.get(ending)) and log.isEnabledFor(line[0]):
            log_message(line[0], job.delivery, line[1])


def _observe_times(totals: Totals, jobs: list[Job], now: float, epoch: float) -> None:
    ran = [(job, job.duration) for job in jobs if job.duration is not None]
    totals.handling.observe([took for job, took in ran if not job.shares_call])
    totals.worker_wait.observe([job.ended_at - took - job.received_at for job, took in ran])
    totals.to_ack.observe([now - job.received_at for job, _ in ran])
    # Retries are left out, because their wait is a backoff. A negative wait is clock skew.
    waits = [
        job.received_at + epoch - ready_at(job.delivery.envelope)
        for job, _ in ran
        if job.delivery.attempt == 1
    ]
    totals.broker_wait.observe([wait if wait > 0 else 0 for wait in waits])


def _ending(job: Job) -> Ending | None:
    """How the job ended, or None if it went back to the broker without having started."""
    kind = type(job.outcome)
    if kind is Ack:
        if job.dropped_as and (job.tracking is None or job.tracking.state == job.dropped_as):
            return job.dropped_as
        if job.is_duplicate:
            return "duplicate"
        return "ok" if job.tracking is None else _tracked_ending(job, job.tracking)
    if isinstance(job.outcome, RetryLater):
        return "snoozed" if job.outcome.is_snooze else "retried"
    if kind is Dead:
        return "dead"
    return "returned" if job.started_at <= time.monotonic() else None


def _tracked_ending(job: Job, tracking: Tracking) -> Ending:
    """A record can turn any outcome into an ack, so an ack alone does not mean success."""
    if tracking.state == "cancelled":
        return "cancelled"
    has_failed = job.error is not None or job.error_summary is not None
    if job.duration is None or has_failed or job.message._saw_cancellation:
        return "skipped"
    if tracking.run and tracking.run.wait:
        return "suspended" if tracking.state == "waiting" else "skipped"
    return "ok" if tracking.state == "done" else "skipped"


def _error(job: Job) -> str | None:
    if isinstance(job.outcome, Dead):
        return job.outcome.error[:_MAX_ERROR_LENGTH]
    if isinstance(job.outcome, RetryLater) and job.error_summary is not None:
        return job.error_summary[:_MAX_ERROR_LENGTH]
    return job.interruption and f"Cut short, since {job.interruption.value}"


def _attempt(job: Job, ending: Ending, now: float, epoch: float, tenant: str | None) -> Attempt:
    delivery, e = job.delivery, job.delivery.envelope
    if job.duration is None:  # It never started, or it still runs.
        started_at = min(job.started_at, now)
        duration = now - started_at
    else:
        started_at, duration = job.ended_at - job.duration, job.duration
    outcome, exact_outcome = stored_outcomes(ending)
    return Attempt(
        e.tid,
        e.id,
        e.parent_id,
        e.key,
        e.name,
        e.published_at,
        delivery.queue,
        delivery.attempt,
        delivery.redelivered,
        started_at + epoch,
        duration,
        outcome,
        None if ending == "ok" else _error(job),
        job.outcome.delay if type(job.outcome) is RetryLater else None,
        exact_outcome,
        once.value if (once := job.message._once) else None,
        tenant=tenant,
        batch_size=job.batch_size or None,
    )
