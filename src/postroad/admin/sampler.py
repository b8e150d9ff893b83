"""Takes a snapshot every few seconds, for the dashboard's charts and findings."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from postroad.admin.doctor import add_workflow_findings, check_settings, examine
from postroad.admin.snapshots import QueueActivity, Snapshot, compare, take_snapshot
from postroad.client.connections import Connections
from postroad.core.errors import PostroadError
from postroad.core.text import summarise
from postroad.ports.broker import Finding
from postroad.runtime.loops import SupervisedLoop
from postroad.telemetry.heartbeats import Totals

_INTERVAL = 2.0
_MAX_INTERVAL = 30.0
_MAX_SAMPLES = 450
_TREND_SNAPSHOTS = 6
"""The doctor compares the newest snapshot with the oldest of this many."""
_SETTINGS_INTERVAL = 30.0
_IDLE_TIMEOUT = 3_600.0
"""Sampling puts load on the broker, so it stops after this long without a reader."""


@dataclass(slots=True)
class Sample:
    """One point on the charts. `wait` and `handling` are mean times in seconds."""

    at: float
    ready: int
    unacked: int | None
    success_rate: float
    failure_rate: float
    wait: float | None
    handling: float | None


@dataclass
class LiveState:
    """All that the sampler knows. It is replaced, never changed, so any thread may read it."""

    snapshot: Snapshot | None = None
    queues: dict[str, QueueActivity] = field(default_factory=dict)
    series: dict[str | None, Sequence[Sample]] = field(default_factory=dict)
    """The samples of each queue. The key None has the sums over all queues."""
    findings: list[Finding] = field(default_factory=list)
    error: str | None = None
    """Why the last snapshot failed. The other fields are then from the last one that worked."""


class Sampler:
    """Keeps a `LiveState` up to date for as long as somebody reads it."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._state = LiveState()
        self._snapshots: deque[Snapshot] = deque(maxlen=_TREND_SNAPSHOTS)
        self._settings: list[Finding] = []
        self._settings_at = self._read_at = -math.inf
        self._lock = asyncio.Lock()
        self._loop = SupervisedLoop("Sampling the queues", self._step)
        self._is_sampling = False
        self._has_state = asyncio.Event()

    async def latest(self) -> LiveState:
        """Return the latest state. If sampling is not running, start it and wait for a sample."""
        self._read_at = time.monotonic()
        if not self._is_sampling:
            self._is_sampling, self._state = True, LiveState()
            self._snapshots.clear()
            self._has_state.clear()
            self._loop.wake()
        await self._has_state.wait()
        return self._state

    async def refresh(self) -> None:
        """Take a sample now. A failure is recorded in the state, for the dashboard to show."""
        async with self._lock:
            try:
                await self._sample()
            except Exception as error:
                why = str(error) if isinstance(error, PostroadError) else summarise(error)
                self._state = replace(self._state, error=why)
        self._has_state.set()

    async def _step(self) -> float | None:
        started = time.monotonic()
        if started - self._read_at >= _IDLE_TIMEOUT:
            self._is_sampling = False
            return None
        await self.refresh()
        # A broker that is slow to answer is asked less often.
        return min(max(_INTERVAL, 5 * (time.monotonic() - started)), _MAX_INTERVAL)

    async def _sample(self) -> None:
        if not self._snapshots:  # A rate needs two snapshots.
            self._snapshots.append(await take_snapshot(self._connections))
            await asyncio.sleep(0.5)
        if time.monotonic() - self._settings_at > _SETTINGS_INTERVAL:
            self._settings = await check_settings(self._connections)
            self._settings_at = time.monotonic()
        now = await take_snapshot(self._connections)
        series = self._state.series
        # A snapshot right after an action updates the figures, but comes too soon to give a rate.
        if now.at - self._snapshots[-1].at > _INTERVAL / 2 or not series:
            series = _append_samples(series, now.at, compare(self._snapshots[-1], now))
            self._snapshots.append(now)
        queues = {queue.name: queue for queue in compare(list(self._snapshots)[-3:][0], now)}
        earlier, count = self._snapshots[0], len(self._snapshots)
        midway = self._snapshots[count // 2 - 1] if count > 3 else None
        findings = examine(self._connections, earlier, now, self._settings, midway=midway)
        findings = await add_workflow_findings(self._connections, now, findings)
        self._state = LiveState(now, queues, series, findings)


def _append_samples(
    series: dict[str | None, Sequence[Sample]], at: float, queues: list[QueueActivity]
) -> dict[str | None, Sequence[Sample]]:
    groups: dict[str | None, list[QueueActivity]] = {None: queues, **{q.name: [q] for q in queues}}
    return {
        name: [*series.get(name, ())[1 - _MAX_SAMPLES :], _to_sample(at, group)]
        for name, group in groups.items()
    }


def _to_sample(at: float, queues: list[QueueActivity]) -> Sample:
    recent = Totals.of(queue.recent for queue in queues)
    unacked = [queue.unacked for queue in queues if queue.unacked is not None]
    return Sample(
        at,
        ready=sum(queue.depth for queue in queues),
        unacked=sum(unacked) if unacked else None,
        success_rate=sum(queue.success_rate for queue in queues),
        failure_rate=sum(queue.failure_rate for queue in queues),
        wait=recent.broker_wait.mean,
        handling=recent.handling.mean,
    )
