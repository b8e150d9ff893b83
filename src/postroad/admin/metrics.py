"""Serves `/metrics` for Prometheus and `/healthz`, for all the processes of one supervisor."""

import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from postroad.core.errors import ConfigError
from postroad.core.text import one_line
from postroad.telemetry.heartbeats import (
    BOUNDS,
    OUTCOMES,
    Histogram,
    ProcessMetrics,
    QueueHeartbeat,
    Totals,
)

_SILENCE_TIMEOUT = 10.0

_DEPTH_HELP = {
    "ready": "Messages that wait for a worker, or for an earlier one with their key.",
    "unacked": "Messages that workers hold.",
    "delayed": "Messages that wait for a delay or a backoff.",
    "dead": "Dead letters.",
}
# For each histogram in `Totals`, the metric's name and its help text.
_TIMINGS = {
    "broker_wait": ("broker_wait", "From becoming due to reaching a worker, for first attempts."),
    "worker_wait": ("worker_wait", "From reaching a worker to the start of the handler."),
    "handling": ("handler", "How long handlers run."),
    "to_ack": ("time_to_ack", "From reaching a worker to being settled."),
}


class MetricsCollector:
    """A Prometheus collector that sums what the worker processes report.

    It keeps the totals of processes that have ended, so that counters never go down.
    """

    def __init__(self, processes: int) -> None:
        self._processes = processes
        self._lock = threading.Lock()
        self._latest: dict[int, tuple[float, ProcessMetrics]] = {}
        """By pid: when the process last reported, and what."""
        self._outgoing: set[int] = set()
        self._ended_totals: dict[str, Totals] = defaultdict(Totals)

    def record(self, pid: int, metrics: ProcessMetrics) -> None:
        with self._lock:
            self._latest[pid] = time.monotonic(), metrics

    def retiring(self, pid: int) -> None:
        with self._lock:
            self._outgoing.add(pid)

    def ended(self, pid: int) -> None:
        with self._lock:
            self._outgoing.discard(pid)
            if pid in self._latest:
                for queue, heartbeat in _queue_heartbeats([self._latest.pop(pid)[1]]):
                    self._ended_totals[queue].add(heartbeat.totals)

    def troubles(self) -> list[str]:
        """Empty if enough processes are well. A successor may start while its predecessor works."""
        by_process = [_troubles_of(*latest) for latest in self._current()]
        if by_process.count([]) >= self._processes:
            return []
        missing = ["A process has not started, or has ended."] * (self._processes - len(by_process))
        return missing + [trouble for troubles in by_process for trouble in troubles]

    def _current(self) -> list[tuple[float, ProcessMetrics]]:
        with self._lock:
            return [latest for pid, latest in self._latest.items() if pid not in self._outgoing]

    def collect(self) -> Iterator[Metric]:
        totals: dict[str, Totals] = defaultdict(Totals)
        with self._lock:
            processes = [metrics for _, metrics in self._latest.values()]
            for queue, past in self._ended_totals.items():
                totals[queue].add(past)
        for queue, heartbeat in _queue_heartbeats(processes):
            totals[queue].add(heartbeat.totals)
        fresh = [each for at, each in self._current() if time.monotonic() - at <= _SILENCE_TIMEOUT]
        yield from _broker_gauges(fresh)
        yield from _counters(totals)
        yield _breakers(fresh)
        yield _limited_tenants(fresh)
        healthy = not self.troubles()
        yield GaugeMetricFamily("postroad_healthy", "1 while every process consumes.", healthy)


def _troubles_of(reported_at: float, metrics: ProcessMetrics) -> list[str]:
    if (silence := time.monotonic() - reported_at) > _SILENCE_TIMEOUT:
        return [f"A process has been silent for {silence:.0f} s."]
    return [f"{r.app} in {r.process}: {r.trouble}" for r in metrics.reports if r.trouble]


def serve(collector: MetricsCollector, host: str, port: int) -> None:
    """Start the HTTP server on a thread of its own, which runs until the process exits."""

    class MetricsHandler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._respond(200, generate_latest(collector), "; version=0.0.4")
            elif path == "/healthz":
                lines = [f"{one_line(trouble)}\n" for trouble in collector.troubles()]
                self._respond(503 if lines else 200, "".join(lines or "ok\n").encode())
            else:
                self._respond(404, b"There are /metrics and /healthz.\n")

        def _respond(self, status: int, body: bytes, version: str = "") -> None:
            self.send_response(status)
            self.send_header("Content-Type", f"text/plain{version}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Log nothing. A line for each scrape would drown out the worker's own log."""

    class MetricsServer(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = MetricsServer((host, port), MetricsHandler)
    except OSError as error:
        raise ConfigError(
            f"--metrics cannot listen on {host}:{port}: {error.strerror}. Give another address."
        ) from None
    threading.Thread(target=server.serve_forever, name="postroad-metrics", daemon=True).start()


def _queue_heartbeats(processes: list[ProcessMetrics]) -> Iterator[tuple[str, QueueHeartbeat]]:
    for metrics in processes:
        for heartbeat in metrics.reports:
            yield from heartbeat.queues.items()


def _broker_gauges(processes: list[ProcessMetrics]) -> Iterator[Metric]:
    """A figure that the broker cannot give has no sample, rather than a false zero."""
    stats = [each for metrics in processes for each in metrics.stats]
    for field, help_text in _DEPTH_HELP.items():
        yield _gauge(f"{field}_messages", help_text, {s.name: getattr(s, field) for s in stats})
    yield _gauge(
        "oldest_age_seconds",
        "How long the oldest ready message has waited.",
        {s.name: 0 if s.ready == 0 else s.oldest_age for s in stats},
    )
    yield _gauge(
        "lag_messages",
        "Messages that are due and not yet settled.",
        {s.name: None if s.ready is None else s.ready + (s.unacked or 0) for s in stats},
    )
    if backlogs := [metrics.outbox for metrics in processes if metrics.outbox is not None]:
        help_text = "Committed messages that have yet to reach the broker."
        yield GaugeMetricFamily("postroad_outbox_messages", help_text, backlogs[-1])


def _gauge(name: str, help_text: str, values: dict[str, float | None]) -> Metric:
    family = GaugeMetricFamily(f"postroad_{name}", help_text, labels=["queue"])
    for queue, value in values.items():
        if value is not None:
            family.add_metric([queue], value)
    return family


def _counters(totals: dict[str, Totals]) -> Iterator[Metric]:
    outcomes = CounterMetricFamily(
        "postroad_messages",
        "Settled messages. A redelivered one is also counted by how it ended.",
        labels=["queue", "outcome"],
    )
    for queue, total in totals.items():
        for outcome in OUTCOMES:
            outcomes.add_metric([queue, outcome], total.count(outcome))
    yield outcomes
    for field, (name, help_text) in _TIMINGS.items():
        family = HistogramMetricFamily(f"postroad_{name}_seconds", help_text, labels=["queue"])
        for queue, total in totals.items():
            histogram: Histogram = getattr(total, field)
            counts = accumulate(histogram.buckets.get(at, 0) for at in range(len(BOUNDS) + 1))
            buckets = list(zip([*map(str, BOUNDS), "+Inf"], counts, strict=True))
            family.add_metric([queue], buckets, histogram.total)
        yield family


def _breakers(processes: list[ProcessMetrics]) -> Metric:
    family = GaugeMetricFamily(
        "postroad_breaker_processes",
        "Processes whose breaker is in this state, which is open or probing.",
        labels=["queue", "state"],
    )
    states = defaultdict(list)
    for queue, heartbeat in _queue_heartbeats(processes):
        states[queue].append(heartbeat.breaker)
    for queue, found in states.items():
        for state in ("open", "probing"):
            family.add_metric([queue, state], found.count(state))
    return family


def _limited_tenants(processes: list[ProcessMetrics]) -> Metric:
    """Tenants are counted and not named, since there may be far too many for a label."""
    tenants: dict[str, set[str]] = defaultdict(set)
    for queue, heartbeat in _queue_heartbeats(processes):
        tenants[queue].update(heartbeat.limited_tenants)
    return _gauge(
        "limited_tenants",
        "Tenants whose messages wait for tenant_concurrency or tenant_rate.",
        {queue: len(names) for queue, names in tenants.items()},
    )
