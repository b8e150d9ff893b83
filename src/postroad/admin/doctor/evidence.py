"""Gathers what the doctor knows of one queue: the snapshots, and what its workers remember."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from msgspec.structs import replace

from postroad.admin.snapshots import QueueActivity, Snapshot
from postroad.telemetry.heartbeats import STARTING, STOPPING, Heartbeat, QueueHeartbeat, Totals
from postroad.telemetry.recent_calls import (
    HORIZON,
    PERIOD,
    CallTimes,
    PendingRetry,
    Period,
    RecentCalls,
)

_MIN_WATCH_SECONDS = 3.0
"""A busy worker reports every second. If the doctor watches for less than this, a missing report
means nothing."""
_MAX_IDLE_SILENCE = 8.0
_BUSY_CORE = 0.8
"""The share of one core above which a Python process has no time to spare."""


@dataclass
class Fleet:
    """The worker processes of a deployment, by whether they are alive."""

    live: list[Heartbeat]
    lost: list[Heartbeat]
    """Those that fell silent without stopping: killed, frozen, or cut off from the store."""
    stopped: list[Heartbeat]
    cpu_bound: set[str]
    """The identities of those that keep a core busy."""

    @classmethod
    def of(cls, earlier: Snapshot, later: Snapshot) -> "Fleet":
        fleet = cls([], [], [], set())
        previous = {each.identity: each for each in earlier.heartbeats}
        current = {each.identity: each for each in later.heartbeats}
        for identity, report in {r.identity: r for r in later.last_reports}.items():
            if report.has_stopped:
                fleet.stopped.append(report)
                current.pop(identity, None)
            elif identity not in current:
                fleet.lost.append(report)
        for identity, heartbeat in current.items():
            old = previous.get(identity, heartbeat)
            seconds = heartbeat.at - old.at
            was_watched = identity in previous and later.at - earlier.at >= _MIN_WATCH_SECONDS
            is_silent = was_watched and not seconds and _is_overdue(heartbeat, later.store_time)
            (fleet.lost if is_silent else fleet.live).append(heartbeat)
            if heartbeat.cpu_seconds - old.cpu_seconds > _BUSY_CORE * seconds:
                fleet.cpu_bound.add(identity)
        return fleet


def _is_overdue(heartbeat: Heartbeat, store_time: float) -> bool:
    """Whether a live worker would have replaced this heartbeat while the doctor watched."""
    queues = heartbeat.queues.values()
    if heartbeat.clock_offset is None:  # The first release writes only when its figures change.
        return any(queue.slowest for queue in queues)
    return any(q.held for q in queues) or age_of(heartbeat, store_time) > _MAX_IDLE_SILENCE


def age_of(heartbeat: Heartbeat, store_time: float) -> float:
    return max(store_time - heartbeat.at - (heartbeat.clock_offset or 0), 0)


class QueueEvidence:
    """All that is known of one queue. Every time in it is by the store's clock."""

    def __init__(
        self, activity: QueueActivity, fleet: Fleet, later: Snapshot, midway: Snapshot | None
    ) -> None:
        self.activity, self.name, self.now = activity, activity.name, later.store_time
        self.live = [each for each in fleet.live if self.name in each.queues]
        self.lost = [each for each in fleet.lost if self.name in each.queues]
        self.workers = [each.queues[self.name] for each in self.live]
        self.batch_size = max((worker.batch_size for worker in self.workers), default=1)
        self.is_cpu_bound = any(each.identity in fleet.cpu_bound for each in self.live)
        status = midway and midway.queues.get(self.name)
        self.midway_depth = status.ready if status else None

        stored = later.usual_times.get(self.name)
        self.usual = stored.timing if stored else _timing_of(activity.before)
        stopped = [each for each in fleet.stopped if self.name in each.queues]
        reports = [*self.live, *self.lost, *stopped]
        self.calls = [calls for each in reports for calls in self._calls_of(each)]
        if self.workers and not any(worker.calls for worker in self.workers):
            self.calls.append(self._calls_of_first_release())
        failures = (
            replace(failure, at=failure.at + (each.clock_offset or 0))
            for each in reports
            if (failure := each.queues[self.name].last_failure)
        )
        self.last_failure = max(failures, key=lambda failure: failure.at, default=None)

    @property
    def is_restarting(self) -> bool:
        """Whether each of its workers is starting or stopping, as in a deploy."""
        return bool(self.live) and all(each.trouble in (STARTING, STOPPING) for each in self.live)

    @property
    def is_unattended(self) -> bool:
        """Whether it had no worker for all the time that the doctor watched."""
        queue = self.activity
        if queue.consumers == 0:
            # The broker may have noticed a worker's death only during the watch.
            return not queue.earlier.consumers or bool(self.lost and not self.live)
        # A broker goes on counting a dead worker for a while, and a frozen one for ever.
        is_still = queue.growth >= 0 and queue.status.unacked == queue.earlier.unacked
        only_lost = not self.live and len(self.lost) >= (queue.status.consumers or 1)
        return only_lost and is_still

    @property
    def busy_slots(self) -> float:
        running = sum(worker.running for worker in self.workers)
        return max(running, self.activity.recent.handling.total / self.activity.seconds)

    @property
    def busy_share(self) -> float:
        """The share of its workers' slots that is in use."""
        return self.busy_slots / max(sum(worker.concurrency for worker in self.workers), 1)

    @property
    def pending_retries(self) -> list[PendingRetry]:
        """Some of the messages that wait for another attempt, the most tried first."""
        status = self.activity.status
        if status.ready == status.unacked == status.delayed == 0:  # Someone has purged them.
            return []
        retries = [r for calls in self.calls for r in calls.retries if r.due_at > self.now - PERIOD]
        return sorted(retries, key=lambda retry: retry.attempt, reverse=True)

    def windows(self, horizon: float = HORIZON) -> Iterator[Period]:
        """The attempts of all workers in ever longer stretches of time, each of which ends now."""
        by_start: dict[float, Period] = {}
        for period in (each for calls in self.calls for each in calls.periods):
            if period.since > self.now - horizon:
                start = round(period.since / PERIOD)
                by_start[start] = by_start[start] + period if start in by_start else period
        return accumulate(by_start[start] for start in sorted(by_start, reverse=True))

    def _calls_of(self, heartbeat: Heartbeat) -> Iterator[RecentCalls]:
        offset = heartbeat.clock_offset or 0
        if calls := heartbeat.queues[self.name].calls:
            yield replace(
                calls,
                periods=[replace(each, since=each.since + offset) for each in calls.periods],
                succeeded_at=calls.succeeded_at and calls.succeeded_at + offset,
                retries=[replace(each, due_at=each.due_at + offset) for each in calls.retries],
            )

    def _calls_of_first_release(self) -> RecentCalls:
        """An estimate for workers of Postroad's first release, which report only their totals."""
        queue = self.activity
        lifetime = Totals.of([queue.before, queue.recent])
        totals = queue.recent if lifetime.count("ok") else lifetime
        succeeded, failed = totals.count("ok"), totals.count("retried", "dead")
        timing = _timing_of(totals) if succeeded else CallTimes()
        return RecentCalls(
            [Period(self.now - queue.seconds, succeeded, failed, timing=timing)],
            succeeded_at=self.now if succeeded else 0,
            failed_in_a_row=0 if succeeded else failed,
        )


def held_by(workers: list[QueueHeartbeat]) -> int:
    return sum(worker.held for worker in workers)


def _timing_of(totals: Totals) -> CallTimes:
    """Totals have no variance, so this takes all calls to be equally long."""
    calls, seconds = totals.handling.count, totals.handling.total
    return CallTimes(calls, seconds, seconds**2 / calls, calls) if calls else CallTimes()
