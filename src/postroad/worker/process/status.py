"""What a worker process tells its supervisor: notices, and the figures for `/metrics`."""

import time
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy

from postroad.client.registry import Registry
from postroad.core.handler import Handler
from postroad.ports.broker import QueueStats
from postroad.runtime.loops import SupervisedLoop
from postroad.runtime.threads import run_blocking
from postroad.telemetry.heartbeats import Heartbeat, ProcessMetrics
from postroad.worker.process.launch import Notice, Pipe

_REPORT_INTERVAL = 1.0


class StatusReporter:
    """Sends notices and metrics through the pipe to the supervisor. Use it on the I/O thread."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._heartbeats: Callable[[], list[Heartbeat]] | None = None
        self._measured: dict[Registry, list[Handler]] = {}
        self._stats: list[QueueStats] = []
        self._outbox: int | None = None
        self._notices: list[Notice] = []
        self._reporting = SupervisedLoop("Reporting to the supervisor", self._report)
        self._measuring = SupervisedLoop("Measuring the queues", self._measure)

    def notify(self, notice: Notice) -> None:
        if self._heartbeats is None:  # With nothing else in the pipe, this cannot block.
            self._pipe.send(notice)
        else:
            self._notices.append(notice)
            self._reporting.wake()

    def report_metrics(
        self, heartbeats: Callable[[], list[Heartbeat]], measured: dict[Registry, list[Handler]]
    ) -> None:
        """From now on send the heartbeats, and the depths of the queues in `measured`."""
        self._heartbeats, self._measured = heartbeats, measured
        self._reporting.wake()
        if measured:
            self._measuring.wake()

    async def close(self) -> None:
        """Send the final counts, so that the supervisor's totals miss nothing."""
        self._measuring.cancel()
        self._reporting.cancel()
        with suppress(RuntimeError):  # No thread can be started.
            await self._report()

    async def _report(self) -> float:
        # Fresh metrics go before any notice, so that a process never looks unhealthy once it has
        # said that it is ready.
        notices = len(self._notices)
        if self._heartbeats is not None:
            metrics = ProcessMetrics(self._heartbeats(), self._stats, self._outbox)
            # The figures are copied here, because the I/O thread goes on changing them.
            await run_blocking(self._pipe.send, deepcopy(metrics))
        for _ in range(notices):
            await run_blocking(self._pipe.send, self._notices[0])
            del self._notices[0]
        return _REPORT_INTERVAL

    async def _measure(self) -> float:
        started = time.monotonic()
        stats, backlogs = [], {}
        try:
            for registry, handlers in self._measured.items():
                connections, queues = registry.connections(), [h.spec for h in handlers]
                stats += await connections.connection.broker.inspector.stats(queues)
                if connections.outbox is not None:
                    backlog = await connections.outbox.backlog(connections.backend)
                    backlogs[connections.urls] = backlog.count
        except Exception:
            self._stats, self._outbox = [], None
            raise
        self._stats, self._outbox = stats, sum(backlogs.values()) if backlogs else None
        # Counting a deep queue is slow, so it may take at most a twentieth of the time.
        return min(max(2, 20 * (time.monotonic() - started)), 60)
