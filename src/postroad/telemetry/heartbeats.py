"""Heartbeats: what each worker process reports about itself, for `doctor` and the dashboard.

The store holds them as JSON that other releases read, so never remove or rename a field.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import partial

import msgspec
from msgspec import Struct, field

from postroad.ports.broker import QueueStats
from postroad.ports.store import LAST_REPORTS, USUAL_TIMES, WORKERS, Store
from postroad.telemetry.recent_calls import RecentCalls, UsualTime

BOUNDS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1_800.0, 7_200.0),
)
"""The upper ends of a histogram's buckets, in seconds. One more bucket takes the rest."""

ACKED = "ok", "duplicate", "cancelled", "skipped", "suspended", "expired", "replaced"
SUCCEEDED = "ok", "duplicate", "suspended"
OUTCOMES = *ACKED, "snoozed", "retried", "dead", "redelivered"

STARTING, STOPPING = "It is starting.", "It is stopping."
"""The two values of `Heartbeat.trouble` that every deploy brings."""


class Histogram(Struct, omit_defaults=True):
    """Counts of durations, by the index of their bucket in `BOUNDS`."""

    buckets: dict[int, int] = {}
    total: float = 0

    @property
    def count(self) -> int:
        return sum(self.buckets.values())

    @property
    def mean(self) -> float | None:
        return self.total / count if (count := self.count) else None

    def observe(self, seconds: list[float]) -> None:
        self.total += sum(seconds)
        # Sorting and then searching once for each bucket is quicker than a search for each value.
        ordered, start = sorted(seconds), 0
        while start < len(ordered):
            bucket = bisect_left(BOUNDS, ordered[start])
            end = bisect_right(ordered, BOUNDS[bucket]) if bucket < len(BOUNDS) else len(ordered)
            self.buckets[bucket] = self.buckets.get(bucket, 0) + end - start
            start = end

    def add(self, other: "Histogram", sign: int = 1) -> None:
        """Add another histogram's counts to this one, or subtract them if `sign` is -1."""
        self.total += sign * other.total
        for bucket, count in other.buckets.items():
            self.buckets[bucket] = self.buckets.get(bucket, 0) + sign * count


class Totals(Struct, omit_defaults=True):
    """Counts and timings of the messages that have been settled on one queue."""

    outcomes: dict[str, int] = {}
    broker_wait: Histogram = field(default_factory=Histogram)
    """From when a message was due until a worker received it. First attempts only."""
    worker_wait: Histogram = field(default_factory=Histogram)
    """From when a worker received a message until its call started."""
    handling: Histogram = field(default_factory=Histogram)
    """How long the call took. A batch counts once here, and once for each event in the others."""
    to_ack: Histogram = field(default_factory=Histogram)
    """From when a worker received a message until the broker stored its outcome."""

    @classmethod
    def of(cls, parts: Iterable["Totals"]) -> "Totals":
        totals = cls()
        for part in parts:
            totals.add(part)
        return totals

    def count(self, *outcomes: str) -> int:
        return sum(self.outcomes.get(outcome, 0) for outcome in outcomes)

    def add(self, other: "Totals", sign: int = 1) -> None:
        for outcome, count in other.outcomes.items():
            self.outcomes[outcome] = self.count(outcome) + sign * count
        self.broker_wait.add(other.broker_wait, sign)
        self.worker_wait.add(other.worker_wait, sign)
        self.handling.add(other.handling, sign)
        self.to_ack.add(other.to_ack, sign)


class RunningCall(Struct):
    """A handler call that has been running for `seconds`."""

    id: str
    tid: str
    seconds: float


class LastFailure(Struct):
    """The latest failed attempt on a queue."""

    tid: str
    error: str
    at: float


class QueueHeartbeat(Struct, omit_defaults=True):
    """How one process is doing with one queue."""

    concurrency: int
    totals: Totals
    """All that it has settled since the process started."""
    rate: float | None = None
    held: int = 0
    running: int = 0
    slowest: list[RunningCall] = []
    """Some of the calls that are running, the longest first."""
    limited_tenants: list[str] = []
    """Up to 100 of the tenants whose messages wait for their limit."""
    breaker: str | None = None
    """The state of the circuit breaker, unless it is closed."""
    last_failure: LastFailure | None = None
    batch_size: int = 1
    """The most messages that one call takes."""
    calls: RecentCalls | None = None
    """The first release does not report these."""
    gated: int = 0
    """How many of the held messages wait at a gate, such as a rate limit."""
    lease: float = 0
    limits_tenants: bool = False


class Heartbeat(Struct):
    """How one app is doing in one process. The times are by that machine's clock."""

    app: str
    process: str
    started_at: float
    at: float
    trouble: str | None
    """Why it is not consuming, if it is not."""
    queues: dict[str, QueueHeartbeat]
    left_out: list[str]
    """The app's other queues, which `--only` or `--except` keeps from this process."""
    max_calls: int = 0
    """How many calls it can run at once."""
    connection_limit: int | None = None
    """If each call holds a database connection: how many connections that database allows."""
    cpu_seconds: float = 0
    """The processor time that the process has used."""
    clock_offset: float | None = None
    """What to add to its times to get those of the store's clock, if it knows."""
    has_stopped: bool = False
    """Set in the last report of a process that stopped in good order."""

    @property
    def identity(self) -> str:
        return f"{self.app} {self.process} {self.started_at}"


class ProcessMetrics(Struct):
    """What a worker process sends to its supervisor, for `/metrics` and `/healthz`."""

    reports: list[Heartbeat]
    stats: list[QueueStats]
    outbox: int | None
    """How many messages wait in the outbox, or None if this process has not measured that."""


async def read_heartbeats(store: Store) -> list[Heartbeat]:
    return await _read_reports(store, WORKERS)


async def read_last_reports(store: Store) -> list[Heartbeat]:
    return await _read_reports(store, LAST_REPORTS)


async def read_usual_times(store: Store) -> tuple[dict[str, UsualTime], float]:
    """Return the usual time of each queue, and the time by the store's clock."""
    marks = await store.marks(USUAL_TIMES)
    decode = partial(msgspec.json.decode, type=UsualTime)
    return {queue: decode(text) for queue, text in marks.values.items()}, marks.now


async def _read_reports(store: Store, kind: str) -> list[Heartbeat]:
    marks = await store.marks(kind)
    heartbeats = [msgspec.json.decode(text, type=Heartbeat) for text in marks.values.values()]
    return sorted(heartbeats, key=lambda heartbeat: (heartbeat.app, heartbeat.process))
