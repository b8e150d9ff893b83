"""Looking at a deployment again and again, for charts and for findings that stay current."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from postroad.admin.doctor import check_settings, examine
from postroad.admin.observe import Activity, Snapshot, compare, look
from postroad.client.connections import Connections
from postroad.core.errors import PostroadError
from postroad.core.text import summarise
from postroad.ports.broker import Finding
from postroad.telemetry.heartbeats import Totals

_EVERY = 2.0
_POINTS = 450
_TREND_LOOKS = 6
_SETTINGS_EVERY = 30.0
_IDLE_AFTER = 3_600.0
"""With no reader for this long it stops, since looking costs the broker something."""


@dataclass(slots=True)
class Point:
    at: float
    ready: int
    unacked: int | None
    done_rate: float
    failure_rate: float
    wait: float | None
    handling: float | None


@dataclass
class Picture:
    """Replaced whole at each look, so that another thread can read it."""

    now: Snapshot | None = None
    queues: dict[str, Activity] = field(default_factory=dict)
    series: dict[str | None, Sequence[Point]] = field(default_factory=dict)
    """By queue, and under None for all of them together."""
    findings: list[Finding] = field(default_factory=list)
    error: str | None = None
    """Why the last look failed. The rest is then from the look before."""


class Watcher:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._picture = Picture()
        self._looks: deque[Snapshot] = deque(maxlen=_TREND_LOOKS)
        self._settings: list[Finding] = []
        self._settings_at = self._read_at = -math.inf
        self._turn = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None
        self._has_looked = asyncio.Event()

    async def picture(self) -> Picture:
        self._read_at = time.monotonic()
        if self._watching is None or self._watching.done():
            self._picture = Picture()
            self._looks.clear()
            self._has_looked.clear()
            self._watching = asyncio.create_task(self._watch())
        await self._has_looked.wait()
        return self._picture

    async def refresh(self) -> None:
        async with self._turn:
            try:
                await self._look()
            except Exception as error:
                why = str(error) if isinstance(error, PostroadError) else summarise(error)
                old = self._picture
                self._picture = Picture(old.now, old.queues, old.series, old.findings, why)
        self._has_looked.set()

    async def _watch(self) -> None:
        while (started := time.monotonic()) - self._read_at < _IDLE_AFTER:
            await self.refresh()
            await asyncio.sleep(min(max(_EVERY, 5 * (time.monotonic() - started)), 30))

    async def _look(self) -> None:
        if not self._looks:
            self._looks.append(await look(self._connections))
            await asyncio.sleep(0.5)
        if time.monotonic() - self._settings_at > _SETTINGS_EVERY:
            self._settings = await check_settings(self._connections)
            self._settings_at = time.monotonic()
        now = await look(self._connections)
        series = self._picture.series
        # A look right after an action updates the figures, but is too short for a rate.
        if now.at - self._looks[-1].at > _EVERY / 2 or not series:
            series = _extended(series, now.at, compare(self._looks[-1], now))
            self._looks.append(now)
        queues = {queue.name: queue for queue in compare(list(self._looks)[-3:][0], now)}
        findings = examine(self._connections, self._looks[0], now, self._settings)
        self._picture = Picture(now, queues, series, findings)


def _extended(
    series: dict[str | None, Sequence[Point]], at: float, queues: list[Activity]
) -> dict[str | None, Sequence[Point]]:
    groups: dict[str | None, list[Activity]] = {None: queues, **{q.name: [q] for q in queues}}
    return {
        name: [*series.get(name, ())[1 - _POINTS :], _point(at, group)]
        for name, group in groups.items()
    }


def _point(at: float, queues: list[Activity]) -> Point:
    recent = Totals.of(queue.recent for queue in queues)
    unacked = [queue.unacked for queue in queues if queue.unacked is not None]
    return Point(
        at,
        ready=sum(queue.depth for queue in queues),
        unacked=sum(unacked) if unacked else None,
        done_rate=sum(queue.done_rate for queue in queues),
        failure_rate=sum(queue.failure_rate for queue in queues),
        wait=recent.broker_wait.mean,
        handling=recent.handling.mean,
    )
