"""Looking at a deployment, and working out from two looks how each queue is moving."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from postroad.admin.queues import QueueStatus, status_of
from postroad.client.connections import Connections
from postroad.core.errors import Unavailable
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.store import PAUSES, OutboxBacklog
from postroad.telemetry.heartbeats import (
    Heartbeat,
    LastFailure,
    QueueHeartbeat,
    Totals,
    read_heartbeats,
)


@dataclass
class Snapshot:
    at: float
    catalog: Catalog
    queues: dict[str, QueueStatus]
    reports: list[Heartbeat]
    outbox: OutboxBacklog
    store_error: str | None


@dataclass
class Activity:
    """One queue between two snapshots. Rates are per second."""

    spec: QueueSpec
    earlier: QueueStatus
    status: QueueStatus
    seconds: float
    workers: list[QueueHeartbeat] = field(default_factory=list)
    recent: Totals = field(default_factory=Totals)
    before: Totals = field(default_factory=Totals)
    """What the same workers had done before that."""
    done_rate: float = 0
    """Messages that left the queue."""
    failure_rate: float = 0

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def depth(self) -> int:
        return self.status.ready or 0

    @property
    def growth(self) -> float:
        return (self.depth - (self.earlier.ready or 0)) / self.seconds

    @property
    def consumers(self) -> int | None:
        """The broker's word comes first, since it notices a death sooner."""
        if self.status.consumers is not None:
            return self.status.consumers
        # Workers with another store, or none, show only in what they hold.
        is_untouched = self.status.unacked == self.earlier.unacked == 0
        has_store = self.status.paused is not None
        return len(self.workers) or (0 if has_store and is_untouched else None)

    @property
    def unacked(self) -> int | None:
        if self.status.unacked is None and self.workers:
            return sum(worker.held for worker in self.workers)
        return self.status.unacked

    @property
    def last_failure(self) -> LastFailure | None:
        failures = filter(None, (worker.last_failure for worker in self.workers))
        return max(failures, key=lambda failure: failure.at, default=None)


async def look(connections: Connections, more: Sequence[QueueSpec] = ()) -> Snapshot:
    """At every queue that the broker knows, and `more`."""
    inspector = connections.connection.broker.inspector
    known = await inspector.catalog()
    catalog = Catalog({queue.name: queue for queue in more} | known.queues, known.events)
    stats = await inspector.stats([catalog.queues[name] for name in sorted(catalog.queues)])
    at = time.time()
    paused, reports, outbox, store_error = None, [], OutboxBacklog(0, None), None
    try:
        if connections.store is not None:
            paused = (await connections.store.marks(PAUSES)).values
            reports = await read_heartbeats(connections.store)
        if connections.outbox is not None:
            outbox = await connections.outbox.backlog(connections.backend)
    except Unavailable as error:
        store_error = str(error)
    queues = {each.name: status_of(each, paused, reports) for each in stats}
    return Snapshot(at, catalog, queues, reports, outbox, store_error)


def compare(earlier: Snapshot, later: Snapshot) -> list[Activity]:
    seconds = max(later.at - earlier.at, 0.001)
    activities = {
        name: Activity(
            later.catalog.queues[name], earlier.queues.get(name, status), status, seconds
        )
        for name, status in later.queues.items()
    }
    previous = {report.identity: report for report in earlier.reports}
    for report in later.reports:
        for name in report.queues.keys() & activities.keys():
            _add_share(activities[name], report, previous.get(report.identity))
    return list(activities.values())


def _add_share(activity: Activity, report: Heartbeat, previous: Heartbeat | None) -> None:
    share = report.queues[activity.name]
    activity.workers.append(share)
    recent = Totals.of([share.totals])
    if old := previous and previous.queues.get(activity.name):
        recent.add(old.totals, sign=-1)
        activity.before.add(old.totals)
    activity.recent.add(recent)
    # By the worker's own clock, since its reports are not in step with our looks.
    if (seconds := report.at - (previous.at if previous else report.started_at)) > 0:
        activity.done_rate += recent.count("ok", "duplicate", "dead") / seconds
        activity.failure_rate += recent.count("retried", "dead") / seconds
