"""Takes snapshots of a deployment, and compares two to see how each queue is moving."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from postroad.admin.existing import require_existing_store
from postroad.admin.queues import QueueStatus, status_of
from postroad.client.connections import Connections
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.store import PAUSES, OutboxBacklog
from postroad.telemetry.heartbeats import (
    ACKED,
    SUCCEEDED,
    Heartbeat,
    LastFailure,
    QueueHeartbeat,
    Totals,
    read_heartbeats,
    read_last_reports,
    read_usual_times,
)
from postroad.telemetry.recent_calls import UsualTime

_MAX_TENANTS = 5


@dataclass
class Snapshot:
    """What the broker and the store said at one moment."""

    at: float
    catalog: Catalog
    queues: dict[str, QueueStatus]
    heartbeats: list[Heartbeat]
    outbox: OutboxBacklog
    store_error: str | None
    """Why the store could not be read, if it could not."""
    is_unused: bool = False
    """Whether the broker itself knows no queue."""
    store_time: float = 0
    """The moment by the store's clock, with which workers' reports are compared."""
    last_reports: list[Heartbeat] = field(default_factory=list)
    """A recent heartbeat of each worker, also of those that have died or stopped."""
    usual_times: dict[str, UsualTime] = field(default_factory=dict)


@dataclass
class QueueActivity:
    """How one queue changed between two snapshots. Rates are per second."""

    spec: QueueSpec
    earlier: QueueStatus
    status: QueueStatus
    seconds: float
    workers: list[QueueHeartbeat] = field(default_factory=list)
    recent: Totals = field(default_factory=Totals)
    """What the workers did between the two snapshots."""
    before: Totals = field(default_factory=Totals)
    """What the same workers had done before the earlier snapshot."""
    done_rate: float = 0
    """Messages a second that were acked or dead-lettered."""
    success_rate: float = 0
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
        """The number of workers, or None if it cannot be known.

        The broker's count is preferred, because the broker notices a dead worker sooner.
        """
        if self.status.consumers is not None:
            return self.status.consumers
        # Workers with another store, or none, write no heartbeats here. Only their unacked
        # messages reveal them.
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


async def take_snapshot(connections: Connections, declared: Sequence[QueueSpec] = ()) -> Snapshot:
    """Measure every queue that the broker knows, and also those in `declared`.

    With `declared`, a SQLite broker is created if need be, so that an app's queues can be shown
    before their first use. Without it, a missing file is an error.
    """
    inspector = connections.connection.broker.inspector
    if not declared:
        await inspector.require_existing()
    known = await inspector.catalog()
    catalog = Catalog({queue.name: queue for queue in declared} | known.queues, known.events)
    stats = await inspector.stats([catalog.queues[name] for name in sorted(catalog.queues)])
    at = time.time()
    snapshot = Snapshot(at, catalog, {}, [], OutboxBacklog(0, None), None, store_time=at)
    snapshot.is_unused = not known.queues
    paused = None
    try:
        if store := connections.store:
            await require_existing_store(connections)
            paused = (await store.marks(PAUSES)).values
            snapshot.heartbeats = await read_heartbeats(store)
            snapshot.last_reports = await read_last_reports(store)
            snapshot.usual_times, snapshot.store_time = await read_usual_times(store)
        if connections.outbox is not None:
            snapshot.outbox = await connections.outbox.backlog(connections.backend)
    except (Unavailable, ConfigError) as error:
        snapshot.store_error = str(error)
    snapshot.queues = {each.name: status_of(each, paused, snapshot.heartbeats) for each in stats}
    return snapshot


async def list_queues(connections: Connections, declared: Sequence[QueueSpec]) -> list[QueueStatus]:
    """Every queue's status with its `tenants`, which are too slow to count for each snapshot."""
    snapshot = await take_snapshot(connections, declared)
    inspector = connections.connection.broker.inspector
    for name, status in snapshot.queues.items():
        if (spec := snapshot.catalog.queues[name]).tenant:
            deepest = await inspector.tenants(spec, _MAX_TENANTS)
            status.tenants = {tenant.name: tenant.ready for tenant in deepest}
    return list(snapshot.queues.values())


def compare(earlier: Snapshot, later: Snapshot) -> list[QueueActivity]:
    """Return the activity of each queue in the later snapshot."""
    seconds = max(later.at - earlier.at, 0.001)
    activities = {
        name: QueueActivity(
            later.catalog.queues[name], earlier.queues.get(name, status), status, seconds
        )
        for name, status in later.queues.items()
    }
    previous = {heartbeat.identity: heartbeat for heartbeat in earlier.heartbeats}
    for heartbeat in later.heartbeats:
        for name in heartbeat.queues.keys() & activities.keys():
            _add_worker(activities[name], heartbeat, previous.get(heartbeat.identity))
    return list(activities.values())


def _add_worker(activity: QueueActivity, heartbeat: Heartbeat, previous: Heartbeat | None) -> None:
    """Add what one worker did for this queue since its previous heartbeat."""
    worker = heartbeat.queues[activity.name]
    activity.workers.append(worker)
    recent = Totals.of([worker.totals])
    if old := previous and previous.queues.get(activity.name):
        recent.add(old.totals, sign=-1)
        activity.before.add(old.totals)
    activity.recent.add(recent)
    # Rates use the worker's own clock, because heartbeats are not in step with snapshots.
    if (seconds := heartbeat.at - (previous.at if previous else heartbeat.started_at)) > 0:
        activity.done_rate += recent.count(*ACKED, "dead") / seconds
        activity.success_rate += recent.count(*SUCCEEDED) / seconds
        activity.failure_rate += recent.count("retried", "dead") / seconds
